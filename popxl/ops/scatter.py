"""Writing single elements at run-time indices."""

from typing import Any

from jax import Array

from popxl._build.emit import emit
from popxl.core.gradient import STOP, by_hand
from popxl.core.ir import Value
from popxl.core.op import define_op
from popxl.lowering.functionalise.contents import patches_with
from popxl.lowering.functionalise.index_ranges import along, takes_indices
from popxl.lowering.replicas.linearity import linear_in
from popxl.ops._shared.numbers import as_int
from popxl.ops._shared.rules import require_ints, require_same_dtype, resolve_axis
from popxl.ops._shared.scattering import Destinations, require_no_larger, require_room
from popxl.tensor import Tensor

__all__ = ["scatter"]


def _infer_scatter(t: Value, indices: Value, values: Value, *, axis: int) -> Value:
    resolve_axis(axis, t.rank, t)
    require_no_larger(indices, values)
    return t


def _check_scatter(t: Value, indices: Value, values: Value, *, axis: int) -> None:
    require_ints(indices)
    require_same_dtype(t, values)
    require_room(indices, t, axis)
    require_room(indices, values, axis)


def _t_grad(grad: Array, t: Any, indices: Array, values: Any, *, axis: int) -> Array:
    return Destinations(values.shape, indices, axis).selection.write(grad, 0)


def _values_grad(grad: Array, t: Any, indices: Array, values: Any, *, axis: int) -> Array:
    return Destinations(values.shape, indices, axis).read(grad)


@takes_indices(lambda t, indices, values, axis: [along(indices, t, axis)])
@linear_in((0, 2))
@patches_with(operand=2)
@define_op(
    infer=_infer_scatter,
    check=_check_scatter,
    grad=(by_hand(_t_grad, 1), STOP, by_hand(_values_grad, 1)),
)
def _scatter(t: Array, indices: Array, values: Array, *, axis: int) -> Array:
    return Destinations(values.shape, indices, axis).overwrite(t, values)


def scatter(
    t: Tensor,
    indices: Tensor,
    values: Tensor,
    axis: int = 0,
    available_memory_proportion: float | None = None,
) -> Tensor:
    """Return a copy of `t` with elements of `values` written into it, like `torch.scatter`.

    For `axis=0` and two axes, `result[indices[i, j], j] = values[i, j]`. All three operands have
    the same rank, and `indices` may be smaller than the others. A run raises for an index out of
    range. Of several writes to one element the last wins, but each of them gets its gradient.
    """
    return emit(_scatter, t, indices, values, axis=as_int("axis", axis))
