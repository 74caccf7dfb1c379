"""Ops that rearrange elements. All of them also take float8."""

import itertools
import math
from collections.abc import Iterable
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from popxl._build.emit import check_operands, emit, emit_all, emit_view
from popxl._build.surprises import warn_unless_held
from popxl.core.gradient import by_hand, by_vjp
from popxl.core.ir import Value
from popxl.core.op import Shape, Spec, define_op
from popxl.errors import PopartError
from popxl.lowering.replicas.linearity import LINEAR, linear_in
from popxl.ops._shared.choices import require_one_of
from popxl.ops._shared.numbers import as_int, as_ints, as_items, as_number, scalar
from popxl.ops._shared.precision import repeats_elements
from popxl.ops._shared.rules import (
    broadcast_shapes,
    listed,
    require_same_dtype,
    resized,
    resolve_axis,
)
from popxl.tensor import Tensor

__all__ = [
    "broadcast_to",
    "concat",
    "concat_",
    "flatten",
    "flatten_",
    "pad",
    "reshape",
    "reshape_",
    "split",
    "squeeze",
    "stack",
    "transpose",
    "transpose_",
]


def _reshaped(t: Value, *, shape: Shape) -> Spec:
    sizes = shape
    if -1 in shape:
        missing = t.nelms // -math.prod(shape)
        sizes = tuple([missing if size == -1 else size for size in shape])
    if math.prod(sizes) != t.nelms:
        raise PopartError(f"the {t.nelms} elements of {t} do not fit the shape {shape}.")
    return Spec(sizes, t.dtype)


@linear_in((0,))
@define_op(infer=_reshaped, grad=by_vjp(), write_back=lambda new, t, shape: (new.reshape(t.shape),))
def _reshape(t: Array, *, shape: Shape) -> Array:
    return t.reshape(shape)


def emit_reshape(t: Tensor, shape: Iterable[int]) -> Tensor:
    """Like `reshape`, for a shape that was worked out and may have empty axes."""
    return emit(_reshape, t, shape=tuple(shape))


def _requested(shape: Iterable[int]) -> Shape:
    sizes = as_ints("shape", shape)
    if any(size == 0 or size < -1 for size in sizes):
        raise ValueError(f"Invalid shape value in reshape: {shape}. Use positive sizes, or -1.")
    if sizes.count(-1) > 1:
        raise ValueError(f"Reshape shape can contain at most one '-1' value, but is {shape}.")
    return sizes


def reshape(t: Tensor, shape: Iterable[int]) -> Tensor:
    """Return a copy of `t` in `shape`, row-major. One size may be -1, and none may be 0."""
    return emit(_reshape, t, shape=_requested(shape))


def reshape_(t: Tensor, shape: Iterable[int]) -> Tensor:
    """Like `reshape`, but return a view."""
    return emit_view(_reshape, t, shape=_requested(shape))


def flatten(t: Tensor) -> Tensor:
    """Return a copy of `t` with one axis."""
    return emit(_reshape, t, shape=(-1,))


def flatten_(t: Tensor) -> Tensor:
    """Like `flatten`, but return a view."""
    return emit_view(_reshape, t, shape=(-1,))


def squeeze(t: Tensor, axes: Iterable[int] | None = None) -> Tensor:
    """Return a copy of `t` without `axes`, which have size 1. By default, without all such axes."""
    check_operands(t=t)
    if axes is None:
        return emit_reshape(t, [size for size in t.shape if size != 1])
    given = as_ints("axes", axes)
    for axis in given:
        if not -t.rank <= axis < t.rank or t.shape[axis] != 1:
            raise ValueError(f"Cannot squeeze {t._value}: it has no axis {axis} of size 1.")
    dropped = {axis % t.rank for axis in given}
    if len(dropped) < len(given):
        raise ValueError(f"Cannot squeeze {t._value}: the axes {list(given)} contain duplicates.")
    return emit_reshape(t, [size for axis, size in enumerate(t.shape) if axis not in dropped])


def _broadcast_type(t: Value, *, shape: Shape) -> Spec:
    if min(shape, default=0) < 0 or broadcast_shapes(t.shape, shape) != shape:
        raise PopartError(
            f"{t} cannot be broadcast to {shape}. Axes can only be added in front, or grow from "
            "size 1."
        )
    return Spec(shape, t.dtype)


@linear_in((0,))
@define_op(infer=_broadcast_type, grad=by_hand(lambda grad, t, shape: grad))
def _broadcast_to(t: Array, *, shape: Shape) -> Array:
    return jnp.broadcast_to(t, shape)


def broadcast_to(t: Tensor, shape: Iterable[int]) -> Tensor:
    """Return a copy of `t` that is repeated to fill `shape`, by NumPy's rules."""
    return emit(_broadcast_to, t, shape=as_ints("shape", shape))


def _transposed(t: Value, *, permutation: Shape) -> Spec:
    if len(permutation) != t.rank:
        raise PopartError(f"the permutation {permutation} needs an entry for each axis of {t}.")
    if len(set(permutation)) != t.rank:
        raise ValueError(f"The permutation {permutation} repeats an axis of {t}.")
    return Spec(tuple([t.shape[axis] for axis in permutation]), t.dtype)


@linear_in((0,))
@define_op(
    infer=_transposed,
    grad=by_vjp(),
    write_back=lambda new, t, permutation: (new.transpose(np.argsort(permutation).tolist()),),
)
def _transpose(t: Array, *, permutation: Shape) -> Array:
    return t.transpose(permutation)


def _order(t: Tensor, permutation: Iterable[int] | None) -> Shape:
    check_operands(t=t)
    rank = t.rank
    if permutation is None:
        return tuple(range(rank))[::-1]
    axes = as_ints("permutation", permutation)
    if not all(-rank <= axis < rank for axis in axes):
        raise ValueError(
            f"Values in permutation must be less than the tensor's rank {rank}, and at least "
            f"{-rank}, but got {axes} for '{t.name}'."
        )
    return tuple([axis % rank for axis in axes])


def transpose(t: Tensor, permutation: Iterable[int] | None = None) -> Tensor:
    """Return a copy of `t` whose axis `i` is axis `permutation[i]`. The default reverses them."""
    return emit(_transpose, t, permutation=_order(t, permutation))


def transpose_(t: Tensor, permutation: Iterable[int] | None = None) -> Tensor:
    """Like `transpose`, but return a view."""
    return emit_view(_transpose, t, permutation=_order(t, permutation))


def _concatenated(first: Value, *others: Value, axis: int) -> Spec:
    for t in others:
        if t.dtype is not first.dtype:
            raise TypeError(
                f"All inputs to a concat operation must have the same type: got {listed(first, t)}."
            )
    axis = resolve_axis(axis, first.rank, first)
    for t in others:
        if t.rank != first.rank or resized(t.shape, axis, first.shape[axis]) != first.shape:
            raise PopartError(f"{listed(first, t)} may differ only in the size of axis {axis}.")
    size = sum(t.shape[axis] for t in (first, *others))
    return Spec(resized(first.shape, axis, size), first.dtype)


def _take_apart(new: Array, *ts: Array, axis: int) -> tuple[Array, ...]:
    return tuple(lax.split(new, [t.shape[axis] for t in ts], axis))


@LINEAR.declare(lambda operands, attrs: [tuple(range(operands))])
@define_op(infer=_concatenated, grad=by_vjp(), write_back=_take_apart)
def _concat(*ts: Array, axis: int) -> Any:
    return (np if all(isinstance(t, np.ndarray) for t in ts) else jnp).concatenate(ts, axis)


def _at_least_one(ts: Iterable[Tensor], op_name: str = "concat") -> tuple[Tensor, ...]:
    if not (ts := tuple(ts)):
        raise ValueError(f"`{op_name}` needs at least one tensor.")
    return ts


def concat(ts: Iterable[Tensor], axis: int = 0) -> Tensor:
    """Return a copy of the tensors, joined along `axis`."""
    return emit(_concat, *_at_least_one(ts), axis=as_int("axis", axis))


def concat_(ts: Iterable[Tensor], axis: int = 0) -> Tensor:
    """Like `concat`, but return a view of all the tensors."""
    return emit_view(_concat, *_at_least_one(ts), axis=as_int("axis", axis))


def _stacked(first: Value, *others: Value, axis: int) -> Spec:
    require_same_dtype(first, *others)
    for t in others:
        if t.shape != first.shape:
            raise PopartError(f"{listed(first, t)} must have the same shape.")
    axis = resolve_axis(axis, first.rank + 1, first)
    return Spec((*first.shape[:axis], 1 + len(others), *first.shape[axis:]), first.dtype)


@LINEAR.declare(lambda operands, attrs: [tuple(range(operands))])
@define_op(infer=_stacked, grad=by_vjp())
def _stack(*ts: Array, axis: int) -> Array:
    return jnp.stack(ts, axis)


def stack(ts: Iterable[Tensor], axis: int = 0) -> Tensor:
    """Return a copy of the tensors, which have one shape and dtype, joined along a new `axis`."""
    return emit(_stack, *_at_least_one(ts, "stack"), axis=as_int("axis", axis))


def _pieces(t: Value, *, splits: int | Shape, axis: int) -> list[Spec]:
    axis = resolve_axis(axis, t.rank, t)
    size = t.shape[axis]
    if isinstance(splits, int):
        if splits < 1 or size % splits:
            raise ValueError(f"Axis {axis} of {t} cannot be split into {splits} equal pieces.")
        splits = (size // splits,) * splits
    if not splits or min(splits) < 0 or sum(splits) != size:
        raise PopartError(f"the sizes {list(splits)} do not add up to axis {axis} of {t}.")
    return [Spec(resized(t.shape, axis, piece), t.dtype) for piece in splits]


@define_op(infer=_pieces, grad=by_vjp())
def _split(t: Array, *, splits: int | Shape, axis: int) -> tuple[Array, ...]:
    cuts = splits if isinstance(splits, int) else list(itertools.accumulate(splits[:-1]))
    return tuple(jnp.split(t, cuts, axis))


def split(t: Tensor, splits: int | Iterable[int], axis: int = 0) -> list[Tensor]:
    """Return copies of the pieces of `t` along `axis`.

    `splits` is the number of equal pieces, or a list of their sizes (not of cut points).
    """
    sizes = as_ints("splits", splits) if isinstance(splits, Iterable) else as_int("splits", splits)
    return list(emit_all(_split, t, splits=sizes, axis=as_int("axis", axis)))


_PadMode = Literal["constant", "edge", "reflect", "wrap"]


def _padded(t: Value, *, widths: tuple[Shape, ...], mode: str, value: float) -> Spec:
    if len(widths) != t.rank or any(len(pair) != 2 or min(pair) < 0 for pair in widths):
        raise ValueError(
            f"`pad_width` needs a pair (before, after), neither negative, for each axis of {t}, "
            f"but is {widths}."
        )
    axes = list(zip(t.shape, widths, strict=True))
    if mode != "constant" and any(any(pair) and not size for size, pair in axes):
        raise PopartError(f"an empty axis of {t} has no elements to repeat.")
    if t.dtype.is_int and not math.isfinite(value):
        raise PopartError(f"{t} cannot hold the value {value}.")
    return Spec(tuple([size + sum(pair) for size, pair in axes]), t.dtype)


@repeats_elements
@define_op(infer=_padded, grad=by_vjp())
def _pad(t: Array, *, widths: tuple[Shape, ...], mode: str, value: float) -> Array:
    if mode == "constant":
        return lax.pad(t, scalar(value, t.dtype), [(before, after, 0) for before, after in widths])
    return jnp.pad(t, widths, mode) if widths else t


def pad(
    t: Tensor,
    pad_width: int | Iterable[int] | Iterable[Iterable[int]],
    mode: _PadMode = "constant",
    value: float = 0,
) -> Tensor:
    """Return `t` with more elements before and after it, like `numpy.pad`.

    Args:
        t: The tensor.
        pad_width: A pair `(before, after)` for each axis; or one pair, or one int, for all.
        mode: Whether the new elements are `value`, repeat the edge, mirror `t` about the edge,
            or come from the other end.
        value: For the mode `"constant"`. It is converted to the dtype of `t`.
    """
    check_operands(t=t)
    require_one_of("mode", mode, _PadMode)
    items = as_items(pad_width)
    if items and not isinstance(items[0], Iterable):
        items = (items * 2 if len(items) == 1 else items,) * t.rank
    widths = tuple(as_ints("pad_width", pair) for pair in items)
    value = as_number("value", value)
    result = emit(_pad, t, widths=widths, mode=mode, value=value)
    if mode == "constant":
        warn_unless_held(value, t.dtype, "`value` =")
    return result
