"""Giving a `dot_general` to the native product, which reads one operand where it lies.

That is the *matrix*: the one that is loaded from a table, or else the larger, unless transposing
the result for that would cost too much. Of its runs, the closest that are contracted are the depth,
and the closest of its own the width. All others make a stack, along which the results are added up
if they are contracted.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from popxl.core.op import Shape
from popxl.lowering.kernel import Kernel
from popxl.lowering.preparation import is_fixed
from popxl.ssa.ir import Step, Temp
from popxl.ssa.rewrite import NoMatch, Rewriter
from popxl.targets.cpu.epilogues import LAST_STEPS, chains
from popxl.targets.cpu.native import isa
from popxl.targets.cpu.native.builder import FLOAT
from popxl.targets.cpu.native.epilogue import Epilogue
from popxl.targets.cpu.native.product import Matrices, multiplies_pairs, product
from popxl.targets.cpu.native.vectors import BFLOAT16, READABLE
from popxl.targets.cpu.native.weights import Floats
from popxl.targets.cpu.strides import Run, View, joined, offsets_of, view_in
from popxl.targets.cpu.tuning import TUNING
from popxl.xla.primitives import DOT

# A sum of this many products of int8 is exact in float32.
_EXACT_DEPTH = 1024


class _Part(NamedTuple):
    """An axis of the product, or one run of it.

    Attributes:
        in_rows, in_result: Where it goes among the axes of those, or None if they lack it.
    """

    run: Run
    in_rows: tuple[int, ...] | None
    in_result: tuple[int, ...] | None


class _Plan(NamedTuple):
    """A product as `(stack, height, depth) @ (stack, depth, width)`, with the parts of each."""

    view: View
    stack: list[_Part]
    height: list[_Part]
    depth: list[_Part]
    width: list[_Part]


def _sizes(parts: Sequence[_Part]) -> list[int]:
    return [part.run.size for part in parts]


def _closest(view: View, parts: Sequence[_Part]) -> list[_Part]:
    """Return the parts that make the run with the least stride, within one entry."""
    chosen: list[_Part] = []
    for part in sorted(parts, key=lambda part: part.run.stride):
        if 0 < part.run.stride < view.span and (
            not chosen or view.continues(part.run, chosen[0].run)
        ):
            chosen.insert(0, part)
    return chosen


def _plan(step: Step, side: int, view: View) -> _Plan:
    (contracted, batch), other = step.attrs["dimension_numbers"], 1 - side
    places = iter(range(len(batch[0]), len(step.outputs[0].shape)))
    in_result = [
        [
            batch[i].index(a) if a in batch[i] else None if a in contracted[i] else next(places)
            for a in range(len(x.shape))
        ]
        for i, x in enumerate(step.inputs)
    ]
    paired = dict(
        zip((*contracted[side], *batch[side]), (*contracted[other], *batch[other]), strict=True)
    )
    axes = [(runs, paired.get(a), in_result[side][a]) for a, runs in enumerate(view.axes)]
    for a, size in enumerate(step.inputs[other].shape):
        if a not in paired.values():
            axes.append(((Run(size, 0),), a, in_result[other][a]))
    parts = [
        _Part(run, *(None if place is None else (place, i) for place in places))
        for runs, *places in axes
        for i, run in enumerate(runs)
    ]
    height = [part for part in parts if part.in_rows and part.in_result and not part.run.stride]
    depth = _closest(view, [part for part in parts if not part.in_result])
    width = _closest(view, [part for part in parts if not part.in_rows])
    stack = [part for part in parts if part not in height + depth + width]
    return _Plan(view, stack, height, depth, width)


def _exact(plan: _Plan) -> _Plan:
    """Return a plan for integers, whose sums are short enough."""
    *outer, (run, place, _) = plan.depth
    length = max(n for n in range(1, min(run.size, _EXACT_DEPTH) + 1) if run.size % n == 0)
    pieces = _Part(Run(run.size // length, run.stride * length), place, None)
    depth = _Part(Run(length, run.stride), place and (*place, 1), None)
    return plan._replace(stack=[*plan.stack, *outer, pieces], depth=[depth])


def _planned(rewriter: Rewriter, step: Step) -> tuple[Sequence[Temp], dict[str, Any]]:
    views = [view_in(rewriter, step.outputs[0], operand) for operand in range(2)]
    side = max((1, 0), key=lambda i: (bool(views[i][0].rows), views[i][0].stored))
    if side == 0 and _turns_a_large_result(_plan(step, 0, views[0][0])):
        side = 1
    (view, arrays), rows, result = views[side], views[1 - side][0], step.outputs[0].dtype._native
    is_integer = view.dtype == rows.dtype == np.int8 and result.kind == "i"
    if not (is_integer or {view.dtype, rows.dtype, result} <= set(READABLE)):
        raise NoMatch("it has other types")
    if not rows.stored or view.stored < TUNING.large_array:
        raise NoMatch("it is small")
    plan = _plan(step, side, view)
    plan = _exact(plan) if is_integer and plan.depth else plan
    operands = rewriter.original.producers[step.outputs[0]].inputs
    is_prepared = is_fixed(rewriter, operands[side]) and not is_fixed(rewriter, operands[1 - side])
    height = math.prod(_sizes(plan.height))
    is_prepared &= not is_integer and TUNING.fewest_prepared_rows <= height <= TUNING.many_rows
    if not _is_faster(plan, rows.dtype, is_prepared):
        raise NoMatch("XLA is as fast")
    return [*rewriter.current([operands[1 - side]]), *arrays], {
        "plan": plan,
        "shape": step.outputs[0].shape,
        "dtype": result,
        "is_prepared": is_prepared,
    }


def _with_epilogue(rewriter: Rewriter, step: Step) -> tuple[Sequence[Temp], dict[str, Any]]:
    def takes_one(product: Step) -> bool:
        """Whether it is prepared, and is one product whose result needs no transpose."""
        if product.op != DOT or not is_fixed(rewriter, product.inputs[1]):
            return False
        try:
            _, attrs = _planned(rewriter, product)
        except NoMatch:
            return False
        plan = attrs["plan"]
        order = [part.in_result for part in plan.height + plan.width]
        is_plain = not plan.stack and order == sorted(order)
        return attrs["is_prepared"] and is_plain and _sizes(plan.width) == [attrs["shape"][-1]]

    if (key := (_with_epilogue, rewriter.original)) not in rewriter.memo:
        rewriter.memo[key] = chains(rewriter.original, takes_one)
    if not (chain := rewriter.memo[key].get(step.outputs[0])):
        if step.op == DOT and not takes_one(step):
            return _planned(rewriter, step)
        raise NoMatch("it is not the last step of a native product")
    (arrays, attrs), (epilogue, sides) = _planned(rewriter, chain.product), chain.epilogue(rewriter)
    return [*arrays, *sides], attrs | {"epilogue": epilogue, "shape": step.outputs[0].shape}


def _turns_a_large_result(plan: _Plan) -> bool:
    """With the left operand as the matrix, the result comes out transposed."""
    height, depth = (math.prod(_sizes(parts)) for parts in (plan.height, plan.depth))
    return not plan.view.rows and height > max(TUNING.several_rows, depth / TUNING.lopsided)


def _is_faster(plan: _Plan, rows: np.dtype, is_prepared: bool) -> bool:
    height, depth, width = (
        math.prod(_sizes(parts)) for parts in (plan.height, plan.depth, plan.width)
    )
    strides = [parts[-1].run.stride for parts in (plan.depth, plan.width) if parts]
    if 1 not in strides or depth < TUNING.shortest_depth or depth * width < TUNING.smallest_matrix:
        return False
    if height > depth and not all(part.in_result for part in plan.stack):
        return False  # The terms that are left to add would be larger than the matrix.
    if not isa.current().lanes:
        return False
    if plan.view.dtype == np.int8:
        return height <= TUNING.few_rows
    if plan.view.rows or is_prepared:
        return True
    if plan.view.dtype == rows == BFLOAT16:  # XLA's library is slow without the instruction.
        return height <= TUNING.several_rows or not multiplies_pairs()
    is_copied = plan.view.dtype != FLOAT or plan.view.shifts
    return height <= (TUNING.many_rows if is_copied else TUNING.several_rows)


def _native_product(
    rows: Array,
    *arrays: Array,
    plan: _Plan,
    shape: Shape,
    dtype: np.dtype,
    is_prepared: bool,
    epilogue: Epilogue = Epilogue(),  # noqa: B008
) -> Array:
    arrays, sides = (
        arrays[: len(arrays) - len(epilogue.sides)],
        arrays[len(arrays) - len(epilogue.sides) :],
    )
    view, stack, height, depth, width = plan
    stacked = [part for part in stack if part.in_rows]
    stored = sorted(stacked + height + depth, key=lambda part: part.in_rows or ())
    rows = rows.reshape(_sizes(stored)).transpose([*map(stored.index, stacked + height + depth)])
    rows = rows.reshape([math.prod(_sizes(parts)) for parts in (stacked, height, depth)])
    numbers = np.arange(len(rows)).reshape([part.run.size if part.in_rows else 1 for part in stack])

    (along_depth,), (along_width,) = (
        joined(view, (p.run for p in parts)) or [Run(1, 0)] for parts in (depth, width)
    )
    records, starts = view.locate(arrays, offsets_of(part.run for part in stack))
    matrices = Matrices(
        arrays[0],
        Floats(view.dtype),
        along_depth,
        along_width,
        starts,
        records if view.rows else None,
    )
    numbers = np.broadcast_to(numbers, _sizes(stack)).ravel()
    result = product(rows, matrices, numbers, None, epilogue, sides, is_prepared)
    if epilogue.instructions:
        return result.reshape(shape)

    parts = stack + height + width
    result = result.reshape(_sizes(parts)).astype(np.int64 if view.dtype == np.int8 else FLOAT)
    if summed := [i for i, part in enumerate(parts) if not part.in_result]:
        result = jnp.sum(result, summed)
    kept = [part.in_result for part in parts if part.in_result]
    return result.astype(dtype).transpose([*map(kept.index, sorted(kept))]).reshape(shape)


KERNELS = [
    Kernel(name, _native_product, reads=_with_epilogue, is_vendor=True)
    for name in (DOT, *LAST_STEPS)
]
