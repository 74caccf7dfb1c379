"""Reading and writing a window whose position is known only at run time."""

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from popxl._build.emit import emit, emit_inplace
from popxl.core.gradient import STOP, by_hand, by_vjp
from popxl.core.ir import Value
from popxl.core.op import Shape, Spec, define_op
from popxl.errors import PopartError
from popxl.lowering.functionalise.contents import patches_with
from popxl.lowering.functionalise.index_ranges import IndexRange, takes_indices
from popxl.lowering.functionalise.masks import drops_negative_indices
from popxl.lowering.replicas.linearity import linear_in
from popxl.ops._shared.indices import Selection, signed
from popxl.ops._shared.numbers import as_ints
from popxl.ops._shared.rules import require_ints, require_same_dtype, resolve_axis, same_as_input
from popxl.tensor import Tensor

__all__ = ["dynamic_slice", "dynamic_update", "dynamic_update_"]


def _window_attrs(axes: Iterable[int], sizes: Iterable[int]) -> dict[str, Any]:
    return {"axes": as_ints("axes", axes), "sizes": as_ints("sizes", sizes)}


def _window_shape(shape: Shape, axes: Shape, sizes: Shape) -> Shape:
    window = list(shape)
    for axis, size in zip(axes, sizes, strict=True):
        window[axis] = size
    return tuple(window)


def _window_type(t: Value, index: Value, *, axes: Shape, sizes: Shape) -> Spec:
    if len(axes) != len(sizes) or min(sizes, default=0) < 0:
        raise PopartError(f"`sizes` {sizes} must hold a length for each of the axes {axes}.")
    if len({resolve_axis(axis, t.rank, t) for axis in axes}) != len(axes):
        raise PopartError(f"`axes` {axes} names an axis of {t} twice.")
    return Spec(_window_shape(t.shape, axes, sizes), t.dtype)


def _check_index(t: Value, index: Value, *, axes: Shape, sizes: Shape) -> None:
    require_ints(index)
    if index.nelms == len(axes):
        return
    problem = f"the index {index} must hold one start for each of the axes {axes}"
    if not t.rank or any(axis % t.rank == 0 for axis in axes):
        raise PopartError(f"{problem}.")
    by_row = (t.shape[0], len(axes))
    if by_row not in (index.shape, (*index.shape, 1)):
        raise PopartError(f"{problem}, or have shape {by_row} to hold them for each row of {t}.")


def _check_update(t: Value, index: Value, t_update: Value, *, axes: Shape, sizes: Shape) -> None:
    window = _window_type(t, index, axes=axes, sizes=sizes).shape
    _check_index(t, index, axes=axes, sizes=sizes)
    require_same_dtype(t, t_update)
    if window not in (t_update.shape, (1, *t_update.shape)):
        raise PopartError(f"{t_update} must have the shape of the window in {t}, {window}.")


def _window(shape: Shape, index: Array, axes: Shape, sizes: Shape) -> Selection:
    """Select the window by coordinates, or nothing if it overhangs. XLA would slide it back."""
    positions, starts = {}, index.ravel()
    if index.size != len(axes):  # Each row has starts of its own, so it is selected by number.
        column = (shape[0], *[1] * (len(shape) - 1))
        starts = index.reshape(shape[0], len(axes)).T.reshape(len(axes), *column)
        positions[0] = lax.broadcasted_iota(jnp.int32, column, 0)
    for axis, size, start in zip(axes, sizes, starts, strict=True):
        axis, length = axis % len(shape), shape[axis]
        start = signed(start, length + size)
        along_axis = [size if other == axis else 1 for other in range(len(shape))]
        offsets = lax.broadcasted_iota(start.dtype, along_axis, axis)
        is_inside = (start >= 0) & (start <= length - size)
        positions[axis] = jnp.where(is_inside, start + offsets, length)
    return Selection(_window_shape(shape, axes, sizes), positions)


def _start_ranges(
    t: Value, index: Value, *update: Value, axes: Shape, sizes: Shape
) -> Iterable[IndexRange]:
    for i, (axis, size) in enumerate(zip(axes, sizes, strict=True)):
        within = f"the start of a window of length {size} along axis {axis % t.rank} of {t}"
        yield IndexRange(index, t.shape[axis] - size + 1, within, part=slice(i, None, len(axes)))


def _into_zeros(grad: Array, t: Array, index: Array, *, axes: Shape, sizes: Shape) -> Array:
    """No two elements of a window coincide, so there is nothing to add up."""
    zeros = jnp.zeros(t.shape, grad.dtype)
    return _window(t.shape, index, axes, sizes).write(zeros, grad, unique_indices=True)


@takes_indices(_start_ranges)
@linear_in((0,))
@define_op(infer=_window_type, check=_check_index, grad=(by_hand(_into_zeros, 1), STOP))
def _dynamic_slice(t: Array, index: Array, *, axes: Shape, sizes: Shape) -> Array:
    return _window(t.shape, index, axes, sizes).read(t)


def dynamic_slice(
    t: Tensor, index: Tensor, axes: Iterable[int], sizes: Iterable[int], no_overlap: bool
) -> Tensor:
    """Return the window of `t` that covers `index[i] : index[i] + sizes[i]` along `axes[i]`.

    The other axes are whole. A run raises if the window is not wholly inside `t`. `no_overlap`
    has no effect.

    Each row `t[r]` can have a window of its own, if axis 0 is not in `axes`. Then `index` has shape
    `(len(t), len(axes))`, or `(len(t),)` for one axis.
    """
    return emit(_dynamic_slice, t, index, **_window_attrs(axes, sizes))


@takes_indices(_start_ranges)
@linear_in((0, 2))
@drops_negative_indices(operand=1)
@patches_with(operand=2)
@define_op(infer=same_as_input, check=_check_update, grad=(by_vjp(1), STOP, by_vjp(1)))
def _dynamic_update(t: Array, index: Array, t_update: Array, *, axes: Shape, sizes: Shape) -> Array:
    return _window(t.shape, index, axes, sizes).write(t, t_update, unique_indices=True)


def dynamic_update(
    t: Tensor,
    index: Tensor,
    t_update: Tensor,
    axes: Iterable[int],
    sizes: Iterable[int],
    no_overlap: bool,
) -> Tensor:
    """Return a copy of `t` with `t_update` in the window that `dynamic_slice` would read.

    `t_update` has the window's shape, or that shape without a leading 1.
    """
    return emit(_dynamic_update, t, index, t_update, **_window_attrs(axes, sizes))


def dynamic_update_(
    t: Tensor,
    index: Tensor,
    t_update: Tensor,
    axes: Iterable[int],
    sizes: Iterable[int],
    no_overlap: bool,
) -> Tensor:
    """Like `dynamic_update`, but write into `t`, at the cost of the window, and return an alias.

    To add `n` tokens to a cache of shape `(batch, heads, length, d)`, at a position for each
    sequence, give an `index` of shape `(batch,)`, with `axes=[2]` and `sizes=[n]`.
    """
    return emit_inplace(_dynamic_update, t, index, t_update, **_window_attrs(axes, sizes))
