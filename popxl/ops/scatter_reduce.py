"""Scattering elements and combining those that collide."""

from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from popxl._build.emit import emit
from popxl.core.gradient import STOP, Chosen, Computed, by_hand
from popxl.core.ir import Node, Value
from popxl.core.op import Shape, Spec, define_op
from popxl.errors import PopartError
from popxl.lowering.functionalise.contents import patches_with
from popxl.lowering.functionalise.index_ranges import IndexRange, takes_indices
from popxl.ops._shared.choices import require_one_of
from popxl.ops._shared.numbers import as_int
from popxl.ops._shared.precision import extreme, widened
from popxl.ops._shared.rules import (
    listed,
    require_ints,
    require_numbers,
    require_reals,
    require_same_dtype,
    resized,
    resolve_axis,
)
from popxl.ops._shared.scattering import Destinations, require_no_larger, require_room
from popxl.tensor import Tensor

__all__ = ["scatter_reduce"]

ScatterReductionType = Literal["sum", "min", "max", "none"]


class _Layout(NamedTuple):
    """How the indices relate to the data and to the result."""

    axis: int
    axis_size: int | None
    groups: int
    broadcast: bool

    def shared_axes(self, rank: int) -> list[int]:
        """The axes along which a vector of indices is repeated."""
        return [a for a in range(self.groups > 1, rank) if a != self.axis % rank]

    def vector(self, data: Shape) -> Shape:
        """The shape of a vector of indices, at the rank of the data."""
        shared = self.shared_axes(len(data))
        return tuple(1 if axis in shared else size for axis, size in enumerate(data))

    def result(self, data: Shape, indices: Shape) -> Shape:
        """The shape of the result when there are no initial values."""
        assert self.axis_size is not None
        return resized(data if self.broadcast else indices, self.axis % len(data), self.axis_size)

    def destinations(self, data: Shape, indices: Array) -> Destinations:
        """Where the elements of the data go."""
        if not self.broadcast or indices.shape == data:
            return Destinations(data, indices, self.axis)
        vector = indices.reshape(self.vector(data))
        return Destinations(data, vector, self.axis, self.shared_axes(len(data)))


def _infer(data: Value, indices: Value, *initial: Value, reduction: str, layout: _Layout) -> Spec:
    axis = resolve_axis(layout.axis, data.rank, data)
    if layout.groups > 1 and axis == 0:
        raise PopartError(f"axis 0 of {data} holds the groups. Scatter along a later axis.")
    if not layout.broadcast:
        require_no_larger(indices, data)
    elif indices.shape != data.shape:
        bare = (data.shape[0], data.shape[axis]) if layout.groups > 1 else (data.shape[axis],)
        if indices.shape not in (bare, layout.vector(data.shape)):
            raise PopartError(
                f"the indices {indices} must have the shape of {data}, or be a vector along axis "
                f"{axis}, of shape {bare}. For fewer indices, pass `enable_index_broadcast=False`."
            )
    if initial:
        return Spec(initial[0].shape, initial[0].dtype)
    if layout.axis_size is not None and layout.axis_size < 0:
        raise PopartError(f"`axis_size` cannot be negative, but is {layout.axis_size}.")
    return Spec(layout.result(data.shape, indices.shape), data.dtype)


def _check(data: Value, indices: Value, *initial: Value, reduction: str, layout: _Layout) -> None:
    require_ints(indices)
    require_same_dtype(data, *initial)
    if reduction != "none":
        (require_numbers if reduction == "sum" else require_reals)(data)
    if not layout.broadcast:
        require_room(indices, data, layout.axis)
    for t in initial:
        require_room(data if layout.broadcast else indices, t, layout.axis)
    if layout.groups != 1 and any(t.shape[0] != layout.groups for t in (data, indices, *initial)):
        raise PopartError(
            f"axis 0 of {listed(data, indices, *initial)} must have `group_size`={layout.groups} "
            "entries."
        )


def _data_grad(
    grad: Array, data: Any, indices: Array, *others: Any, reduction: str, layout: _Layout
) -> Array:
    destinations = layout.destinations(data.shape, indices)
    if reduction in ("sum", "none"):
        return destinations.read(grad)
    return jnp.where(data == destinations.read(others[-1]), destinations.read(grad), 0)


def _initial_grad(
    grad: Array, data: Any, indices: Any, initial: Any, *out: Array, reduction: str, layout: _Layout
) -> Array:
    if reduction == "sum":
        return grad
    if reduction == "none":
        return layout.destinations(data.shape, indices).selection.write(grad, 0)
    return jnp.where(initial == out[0], grad, 0)


def _saving_for_ties(formula: Any, operand: int) -> Chosen:
    """Only `min` and `max` compare an operand with the result, so only they save the two."""
    plain, comparing = by_hand(formula, 1), by_hand(formula, *sorted((1, operand)), results=(0,))

    def choose(node: Node, operand: int) -> Computed:
        return comparing if node.attrs["reduction"] in ("min", "max") else plain

    return Chosen(choose)


def _index_range(data: Value, indices: Value, *initial: Value, **attrs: Any) -> list[IndexRange]:
    axis = attrs["layout"].axis % data.rank
    size = _infer(data, indices, *initial, **attrs).shape[axis]
    return [IndexRange(indices, size, f"axis {axis} of the result, whose length is {size}")]


@takes_indices(_index_range)
@patches_with(operand=0)
@define_op(
    infer=_infer,
    check=_check,
    grad=(_saving_for_ties(_data_grad, 0), STOP, _saving_for_ties(_initial_grad, 2)),
)
def _scatter_reduce(
    data: Array,
    indices: Array,
    initial_values: Array | None = None,
    *,
    reduction: str,
    layout: _Layout,
) -> Array:
    destinations = layout.destinations(data.shape, indices)
    selection, used = destinations.selection, destinations.used(data)
    start = initial_values
    if start is None:
        start = jnp.zeros(layout.result(data.shape, indices.shape), data.dtype)
    if reduction == "none":
        return destinations.overwrite(start, data)
    if reduction == "sum":
        return selection.write(widened(start), used, lax.scatter_add).astype(data.dtype)
    if initial_values is None:
        # The zeros stay only where nothing arrives.
        start = selection.write(start, extreme(data.dtype, lowest=reduction == "max"))
    return selection.write(start, used, lax.scatter_max if reduction == "max" else lax.scatter_min)


def scatter_reduce(
    data: Tensor,
    indices: Tensor,
    reduction: ScatterReductionType,
    initial_values: Tensor | None = None,
    axis: int = 0,
    axis_size: int | None = None,
    enable_index_broadcast: bool = True,
    available_memory_proportion: float | None = None,
) -> Tensor:
    """Place `data` as `scatter` does, and combine the elements that land in one position.

    Args:
        data: The elements to place.
        indices: The new coordinate along `axis` of each. A run raises for one out of range.
        reduction: `"sum"`, `"min"`, `"max"`, or `"none"` to keep the last. In a tie for `"min"` or
            `"max"`, each of the elements gets the whole gradient.
        initial_values: What the result starts as. They take part in the reduction. Without them,
            positions that receive nothing are 0, and the others reduce only what they receive.
        axis: The axis that is indexed.
        axis_size: The length of that axis in the result, if there are no initial values.
        enable_index_broadcast: If true, `indices` has the shape of `data`, or is a vector along
            `axis` that all other positions share. If false, it may be a leading block of `data`.
        available_memory_proportion: Has no effect.
    """
    return grouped_scatter_reduce(
        data, indices, reduction, initial_values, axis, axis_size, 1, enable_index_broadcast
    )


def grouped_scatter_reduce(
    data: Tensor,
    indices: Tensor,
    reduction: ScatterReductionType,
    initial_values: Tensor | None = None,
    axis: int = 0,
    axis_size: int | None = None,
    group_size: int = 1,
    enable_index_broadcast: bool = True,
    available_memory_proportion: float | None = None,
) -> Tensor:
    """Return `scatter_reduce` for each of `group_size` groups, which have their own indices.

    With more than one group, axis 0 of every operand is the group, and `axis` counts it.
    """
    require_one_of("reduction", reduction, ScatterReductionType)
    if initial_values is None and axis_size is None:
        raise ValueError("Pass `initial_values` or `axis_size`, to give the result its shape.")
    layout = _Layout(
        as_int("axis", axis),
        None if axis_size is None else as_int("axis_size", axis_size),
        as_int("group_size", group_size),
        bool(enable_index_broadcast),
    )
    initial = () if initial_values is None else (initial_values,)
    return emit(_scatter_reduce, data, indices, *initial, reduction=reduction, layout=layout)
