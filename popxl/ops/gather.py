"""Looking up slices by index, and one-hot encoding."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from popxl._build.emit import check_operands, emit
from popxl.core.gradient import STOP, Chosen, by_hand, by_vjp
from popxl.core.ir import Value
from popxl.core.op import Shape, Spec, define_op
from popxl.errors import PopartError
from popxl.lowering.functionalise.index_ranges import IndexRange, along, takes_indices
from popxl.lowering.replicas.linearity import linear_in
from popxl.ops._shared.indices import Selection, bounded, one_hot_mask, signed
from popxl.ops._shared.numbers import as_int
from popxl.ops._shared.precision import repeats_elements, widened
from popxl.ops._shared.rules import broadcast_shapes, listed, require_ints, resized, resolve_axis
from popxl.tensor import Tensor, Variable

__all__ = ["gather", "groupedgather", "onehot", "take_along_axis", "tied_gather"]


def _gathered(t: Value, indices: Value, *, axis: int, groups: int, **attrs: Any) -> Spec:
    axis = resolve_axis(axis, t.rank, t)
    if groups > 1 and axis == 0:
        raise PopartError(f"axis 0 of {t} holds the {groups} groups. Gather along a later axis.")
    taken = indices.shape[1:] if groups > 1 else indices.shape
    return Spec(t.shape[:axis] + taken + t.shape[axis + 1 :], t.dtype)


def _check_gather(t: Value, indices: Value, *, axis: int, groups: int, **attrs: Any) -> None:
    require_ints(indices)
    if groups != 1 and not t.shape[:1] == indices.shape[:1] == (groups,):
        raise PopartError(
            f"axis 0 of {listed(t, indices)} must have `group_size`={groups} entries."
        )


def _take(t: Array, indices: Array, axis: int) -> Array:
    if not t.shape[axis]:
        return jnp.zeros(t.shape[:axis] + indices.shape + t.shape[axis + 1 :], t.dtype)
    return jnp.take(t, bounded(indices, t.shape[axis]), axis, mode="fill", fill_value=0)


def _gather_range(
    t: Value, indices: Value, *, axis: int, groups: int, zero_OOR: bool = False
) -> list[IndexRange]:
    way_out = "To get zeros for such an index, use `ops.gather` with `zero_OOR=True`."
    return [] if zero_OOR else [along(indices, t, axis, way_out)]


@takes_indices(_gather_range)
@linear_in((0,))
@repeats_elements
@define_op(infer=_gathered, check=_check_gather, grad=(by_vjp(1), STOP))
def _gather(t: Array, indices: Array, *, axis: int, groups: int, zero_OOR: bool = False) -> Array:
    axis %= t.ndim
    if groups == 1:
        return _take(t, indices, axis)
    return jax.vmap(lambda t, indices: _take(t, indices, axis - 1))(t, indices)


def gather(
    t: Tensor,
    indices: Tensor,
    axis: int = 0,
    available_memory_proportion: float | None = None,
    zero_OOR: bool | None = None,
) -> Tensor:
    """Return the slices of `t` at `indices` along `axis`, like `numpy.take`.

    A run raises for a negative or too large index. If `zero_OOR` is given, true or false, such an
    index gives zeros instead, and receives no gradient.
    """
    return groupedgather(t, indices, axis, zero_OOR=zero_OOR)


def tied_gather(
    t: Tensor,
    indices: Tensor,
    axis: int = 0,
    available_memory_proportion: float | None = None,
    zero_OOR: bool | None = None,
) -> Tensor:
    """The same as `gather`. On an IPU it lays out a table that a matmul also reads."""
    return groupedgather(t, indices, axis, zero_OOR=zero_OOR)


def groupedgather(
    t: Tensor,
    indices: Tensor,
    axis: int = 0,
    group_size: int = 1,
    available_memory_proportion: float | None = None,
    zero_OOR: bool | None = None,
) -> Tensor:
    """Return `gather` for each of `group_size` groups, which have their own indices.

    With more than one group, axis 0 of both `t` and `indices` is the group, and `axis` counts it.
    """
    axis, groups = as_int("axis", axis), as_int("group_size", group_size)
    asked: dict[str, Any] = {} if zero_OOR is None else {"zero_OOR": True}
    return emit(_gather, t, indices, axis=axis, groups=groups, **asked)


def _taken(t: Value, indices: Value, *, axis: int) -> Spec:
    axis = resolve_axis(axis, t.rank, t)
    require_ints(indices)
    shape = broadcast_shapes(resized(t.shape, axis, 1), indices.shape)
    if indices.rank != t.rank or shape is None:
        raise PopartError(
            f"{listed(t, indices)} must have the same number of axes, and broadcast along all but "
            f"axis {axis}."
        )
    return Spec(shape, t.dtype)


@takes_indices(lambda t, indices, axis: [along(indices, t, axis)])
@linear_in((0,))
@repeats_elements
@define_op(infer=_taken, grad=(by_vjp(1), STOP))
def _take_along_axis(t: Array, indices: Array, *, axis: int) -> Array:
    axis %= t.ndim
    positions = {axis: signed(indices, t.shape[axis])}
    # Along an axis where one index serves all elements, they are moved as one run.
    for other in range(t.ndim):
        if other != axis and indices.shape[other] != 1:
            along_axis = resized((1,) * t.ndim, other, t.shape[other])
            positions[other] = lax.broadcasted_iota(positions[axis].dtype, along_axis, other)
    shape = jnp.broadcast_shapes(resized(t.shape, axis, 1), indices.shape)
    return Selection(shape, positions).read(t)


def take_along_axis(t: Tensor, indices: Tensor, axis: int = -1) -> Tensor:
    """Return one element of `t` for each of `indices`, like `numpy.take_along_axis`.

    Both have the same number of axes, and broadcast along all but `axis`. A run raises for a
    negative or too large index.
    """
    return emit(_take_along_axis, t, indices, axis=as_int("axis", axis))


def _indexed(t: Value, *indices: Value, axes: Shape) -> Spec:
    block = broadcast_shapes(*(each.shape for each in indices))
    if block is None:
        raise IndexError(f"The indices {listed(*indices)} into {t} do not broadcast.")
    return Spec((*block, *(n for axis, n in enumerate(t.shape) if axis not in axes)), t.dtype)


@takes_indices(lambda t, *indices, axes: map(along, indices, [t] * len(axes), axes))
@linear_in((0,))
@repeats_elements
@define_op(
    infer=_indexed, grad=(Chosen(lambda node, operand: by_vjp(*range(1, len(node.inputs)))), STOP)
)
def _index(t: Array, *indices: Array, axes: Shape) -> Array:
    """`t[key]`, for several arrays that index `axes` together. Their axes come first."""
    t = jnp.moveaxis(t, axes, range(len(axes)))
    if not t.size:
        block = jnp.broadcast_shapes(*(each.shape for each in indices))
        return jnp.zeros(block + t.shape[len(axes) :], t.dtype)
    return t.at[tuple(map(bounded, indices, t.shape))].get(mode="fill", fill_value=0)


def _encoded(t: Value, num_classes: Value, values: Value, *, classes: int, axis: int) -> Spec:
    axis = resolve_axis(axis, t.rank + 1, t)
    return Spec((*t.shape[:axis], classes, *t.shape[axis:]), values.dtype)


def _check_onehot(t: Value, num_classes: Value, values: Value, **attrs: Any) -> None:
    require_ints(t)
    if values.nelms != 2:
        raise PopartError(f"{values} must have two elements, the off value and the on value.")


def _values_grad(
    grad: Array, t: Array, num_classes: Any, values: Any, *, classes: int, axis: int
) -> Array:
    is_on, grad = one_hot_mask(t, classes, axis), widened(grad)
    return jnp.stack([grad.sum(where=~is_on), grad.sum(where=is_on)]).reshape(values.shape)


@takes_indices(lambda t, *others, classes, axis: [IndexRange(t, classes, f"{classes} classes")])
@define_op(infer=_encoded, check=_check_onehot, grad=(STOP, STOP, by_hand(_values_grad, 0)))
def _onehot(t: Array, num_classes: Array, values: Array, *, classes: int, axis: int) -> Array:
    off, on = values.ravel()
    return jnp.where(one_hot_mask(t, classes, axis), on, off)


def onehot(t: Tensor, num_classes: Tensor, values: Tensor, axis: int) -> Tensor:
    """Return the one-hot encoding of the indices `t`.

    Args:
        t: The indices. A run raises for a negative or too large one.
        num_classes: A constant with one element, or a variable, whose first value is used.
        values: The two elements `[off, on]`. They give the result its dtype.
        axis: Where the result has its class axis. -1 makes it the last.
    """
    check_operands(t=t, num_classes=num_classes, values=values)
    data = (
        num_classes._weight.host if isinstance(num_classes, Variable) else num_classes._value.data
    )
    if data is None or num_classes.nelms != 1 or data.flat[0] < 0:
        raise PopartError(
            f"`onehot` needs the number of classes now, but {num_classes._value} is not a constant "
            "or a variable with one element of at least 0. Use `popxl.constant`."
        )
    classes = int(data.flat[0])
    return emit(_onehot, t, num_classes, values, classes=classes, axis=as_int("axis", axis))
