"""Passing constant offsets to kernels as data, so that many transfers share one kernel.

XLA compiles equal kernels once, which takes tens of milliseconds each. But it copies a scalar
constant into the kernels that use it, so each load and store of a remote buffer would get its own.
"""

from collections.abc import Sequence

import numpy as np
from jax import Array, lax

from popxl import dtypes
from popxl.core.op import Shape
from popxl.lowering.functionalise import tables
from popxl.ssa.ir import CALL, CONSTANT, Function, Step, Temp, internal_op
from popxl.ssa.rewrite import Rewriter, pattern, rewrite


@internal_op
def _hidden_constant(*, number: int, shape: Shape, dtype: dtypes.dtype) -> Array:
    return lax.optimization_barrier(np.full(shape, number, dtype._native))


def hide_offsets(main: Function) -> Function:
    """Hide the constant integers that transfers are given, directly or by a call in `main`."""

    @pattern(tables.load_entry, tables.store_entry, CALL)
    def hide(rewriter: Rewriter, step: Step) -> Sequence[Temp] | None:
        if step.op is CALL and rewriter.original is not main:
            return None  # It may be in a small loop, which a barrier would slow down.
        inputs = tuple(_hidden(rewriter, temp) for temp in step.inputs)
        return None if inputs == step.inputs else rewriter.copy(step, inputs)

    return rewrite(main, hide)


def _hidden(rewriter: Rewriter, temp: Temp) -> Temp:
    step = rewriter.producer(temp)
    if (
        step is None
        or step.op is not CONSTANT
        or temp.nelms != 1
        or temp.dtype._native.kind not in "iu"
    ):
        return temp
    number = step.attrs["value"].data.item()
    return rewriter.emit(
        _hidden_constant, out=temp, number=number, shape=temp.shape, dtype=temp.dtype
    )
