"""Predication: a two-way branch as two one-way branches, each under its own mask.

    branch(c, then, else)   ->   a = branch(active & c, then, skip)
                                 b = branch(active & ~c, else, skip)
                                 select(c, a, b)

State passes through both in order. A side changes it only where its mask is true.
"""

from collections.abc import Callable, Sequence

from jax import Array

from popxl.lowering.functionalise.masks import select
from popxl.lowering.functionalise.scope import FLAG, full
from popxl.ssa.ir import Builder, Function, Temp, internal_op

# Emits a `BRANCH` between two functions, given their operands. The first operand is the mask.
EmitBranch = Callable[[tuple[Function, Function], Sequence[Temp]], Sequence[Temp]]


@internal_op
def _masks(active: Array, condition: Array) -> tuple[Array, Array]:
    return active & condition.reshape(()), active & ~condition.reshape(())


def predicate_sides(
    builder: Builder,
    sides: Sequence[Function],
    inputs: Sequence[Temp],
    threaded: int,
    branch: EmitBranch,
) -> list[Temp]:
    """Return the results of a `BRANCH` on `inputs`. Each side's `ACTIVE` says who takes it."""
    condition, active, *operands = inputs
    state, others = operands[:threaded], operands[threaded:]
    masks = builder.emit_all(_masks, (active, condition), (FLAG, FLAG), {})
    outputs = []
    for side, mask in zip(sides, masks, strict=True):
        results = branch((side, _skipping(side, threaded)), [mask, *state, *others])
        state = list(results[:threaded])
        outputs.append(results[threaded:])
    selected = [builder.emit(select, condition, a, b, out=a) for a, b in zip(*outputs, strict=True)]
    return [*state, *selected]


def _skipping(side: Function, threaded: int) -> Function:
    """Return the stand-in for a side that no replica takes."""
    builder = Builder()
    unused = [full(builder, result, 0) for result in side.results[threaded:]]
    return builder.finish("skip", side.params, [*side.params[1 : 1 + threaded], *unused])
