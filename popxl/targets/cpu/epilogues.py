"""Finding the elementwise steps after a product that its kernel can apply to its results.

    y = conv(x, w)
    z = max(y + bias + skip, 0)      ->      z = conv(x, w, bias, skip, 0)

Nothing else may read what lies between. A reshape that keeps the last axis is no obstacle.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from popxl.lowering.preparation import is_fixed, prepared
from popxl.ssa.ir import Function, Step, Temp
from popxl.ssa.rewrite import Rewriter
from popxl.targets.cpu.native.builder import BOOL, FLOAT
from popxl.targets.cpu.native.epilogue import FORMULAS, Epilogue, Instruction, Side
from popxl.targets.cpu.native.vectors import BFLOAT16, HALF
from popxl.targets.cpu.strides import Run, view_in
from popxl.xla.primitives import CONVERT, LITERAL, RESHAPE, SQUEEZE
from popxl.xla.tracing import apply

_FLOATS = FLOAT, HALF, BFLOAT16
_MOST_STEPS = 32
LAST_STEPS = *FORMULAS, RESHAPE, SQUEEZE


class Chain(NamedTuple):
    """A product, and the steps that are its epilogue."""

    product: Step
    steps: Sequence[Step]

    def epilogue(self, rewriter: Rewriter) -> tuple[Epilogue, list[Temp]]:
        """Return it, and its sides. The steps that are emitted next stand for the product."""
        rewriter.node = self.product.node
        (first,), computed = self.product.outputs, [step.outputs[0] for step in self.steps]
        sides = {
            x: _side(rewriter, step, i)
            for step in self.steps
            for i, x in enumerate(step.inputs)
            if x not in (first, *computed)
        }
        numbers = {x: i for i, x in enumerate([*sides, first, *computed], 1)}
        instructions = [Instruction(CONVERT, (0,), first.dtype._native)]
        for step in self.steps:
            name = str(step.op) if step.op in FORMULAS else CONVERT
            operands = tuple(numbers[x] for x in step.inputs)
            instructions.append(Instruction(name, operands, step.outputs[0].dtype._native))
        kinds = tuple(kind for kind, _ in sides.values())
        return Epilogue(kinds, tuple(instructions)), [x for _, x in sides.values()]


def chains(function: Function, is_a_start: Callable[[Step], bool]) -> dict[Temp, Chain]:
    """Return the longest chain from each such product, by its result. No two share a step."""
    found, positions = {}, {step: i for i, step in enumerate(function.steps)}
    for product in filter(is_a_start, function.steps):
        steps = _longest(function, product, positions)
        found[(product, *steps)[-1].outputs[0]] = Chain(product, steps)
        for step in steps:
            del positions[step]
    return found


def _longest(function: Function, product: Step, free: dict[Step, int]) -> list[Step]:
    (result,), waiting, length = product.outputs, [free[product]], 0
    steps: list[Step] = []
    values: set[Temp] = set()
    while waiting and len(steps) <= _MOST_STEPS:
        step = function.steps[waiting.pop(0)]
        if steps and not _can_follow(step, values, result):
            break
        steps.append(step)
        values.add(x := step.outputs[0])
        if not waiting and x.dtype._native in _FLOATS:
            length = len(steps)
        readers = {free.get(user, -1) if user else -1 for user in function.users.get(x, ())}
        if -1 in readers:
            break
        waiting = sorted({*waiting, *readers})
    return steps[1:length]


def _can_follow(step: Step, values: set[Temp], product: Temp) -> bool:
    if step.op not in LAST_STEPS or step.attrs.get("dimensions" if step.op == RESHAPE else ""):
        return False
    (result,), width = step.outputs, product.shape[-1]
    sides = [x for x in step.inputs if x not in values]
    types = [x.dtype._native for x in (*step.inputs, result)]
    is_boolean = step.op not in (CONVERT, "select_n") and BOOL in types[:-1]
    return (
        (result.nelms, result.shape[-1:]) == (product.nelms, (width,))
        and all(x.dtype._native in _FLOATS for x in sides)
        and all(x.nelms in (1, result.nelms) or x.nelms == x.shape[-1] for x in sides)
        and all(dtype in (*_FLOATS, BOOL) for dtype in types)
        and not (is_boolean or (step.op == CONVERT and BOOL in types))
    )


def _side(rewriter: Rewriter, step: Step, operand: int) -> tuple[Side, Temp]:
    """A side that is a broadcast is given as what it repeats.

    A row that is computed from weights, as a batch norm's factors are, is prepared.
    """
    (result,), (x,) = step.outputs, rewriter.current([step.inputs[operand]])
    view, (source, *indices) = view_in(rewriter, result, operand)
    runs = [run for axis in view.axes[:-1] for run in axis if run.stride]
    last = [run for axis in view.axes[-1:] for run in axis if run.stride]
    is_one_row = not runs and last in ([], [Run(result.shape[-1], 1)])
    if (
        is_one_row
        and not indices
        and (source.nelms, source.dtype._native) == (view.stored, view.dtype)
    ):
        x = source if view.dtype in _FLOATS else x
    is_computed = rewriter.producer(x) and not rewriter.made_by(x, LITERAL, RESHAPE)
    if is_computed and x.nelms == result.shape[-1] and is_fixed(rewriter, step.inputs[operand]):
        (x,) = apply(rewriter, prepared, x)
    return Side(x.dtype._native, x.nelms > result.shape[-1], x.nelms > 1), x
