"""Adding the gradient of a lookup to a running total, at a cost that follows the lookup's size.

    dense = dynamic_slice_grad(g, i)         row = add(dynamic_slice(total, i), g)
    total = add(total, dense)          ->    total = dynamic_update(total, i, row)

A loop that reads one row of a sequence in each iteration would otherwise have a gradient that
passes over all of it in each. Only lookups that meet no element twice are rewritten, so every sum
keeps its terms.
"""

from collections.abc import Sequence

from jax import Array

from popxl.lowering.functionalise.contents import patches_with
from popxl.ops._shared.indices import bounded
from popxl.ops.arithmetic import _add
from popxl.ops.dynamic import _dynamic_slice, _dynamic_update
from popxl.ops.gather import _gather
from popxl.ssa.ir import Function, Step, Temp, internal_op
from popxl.ssa.rewrite import Rewriter, pattern, rewrite
from popxl.transforms.autodiff._gradient_ops import copy, gradient


def add_sparse_gradients(main: Function) -> Function:
    """Rewrite each such sum whose total is a parameter, as that of a loop is."""
    return rewrite(main, _sparse_gradient)


@patches_with(operand=2)
@internal_op
def _put_slice(t: Array, index: Array, row: Array, *, axis: int) -> Array:
    position = *[slice(None)] * (axis % t.ndim), bounded(index, t.shape[axis])
    return t.at[position].set(row, mode="drop", unique_indices=True)


@pattern(_add, is_for_speed=True)
def _sparse_gradient(rewriter: Rewriter, step: Step) -> Sequence[Temp] | None:
    total, dense = step.inputs
    while copied := rewriter.made_by(dense, copy):
        (dense,) = copied.inputs
    source = rewriter.made_by(dense, gradient)
    if not source or rewriter.producer(total) or total.shape != dense.shape or not total.nelms:
        return None
    op, attrs = source.attrs["forward"].op, dict(source.attrs["forward"].attrs)
    if op is _dynamic_slice:
        write, write_attrs = _dynamic_update, attrs
    elif op is _gather and attrs["groups"] == 1 and source.inputs[1].nelms == 1:
        write, write_attrs = _put_slice, {"axis": attrs["axis"]}
    else:
        return None
    grad, index = source.inputs
    row = rewriter.emit(_add, rewriter.emit(op, total, index, out=grad, **attrs), grad, out=grad)
    return [rewriter.emit(write, total, index, row, out=total, **write_attrs)]
