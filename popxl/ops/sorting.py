"""Ops that depend on the order of the values. NaN ranks highest, and -0.0 equals 0.0."""

import dataclasses
import itertools
import math
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from popxl import dtypes
from popxl._build.emit import check_operands, emit, emit_all
from popxl._build.surprises import warn_unless_held
from popxl.core.gradient import STOP, by_hand
from popxl.core.ir import Value
from popxl.core.op import Shape, Spec, define_op
from popxl.errors import PopartError
from popxl.ops._shared.numbers import as_int, as_number, scalar
from popxl.ops._shared.ranking import at_positions, falling_keys_of, highest, key_of_rank, keys_of
from popxl.ops._shared.reduced_axes import (
    Axes,
    emit_reduction,
    reduced,
    reduced_shape,
    require_candidates,
)
from popxl.ops._shared.rules import require_ordered, require_reals, resized, resolve_axis
from popxl.ops.shape import flatten
from popxl.tensor import Tensor

__all__ = ["argmax", "argmin", "argsort", "histogram", "median", "sort", "topk"]

# Up to this many, a pass over the tensor for each level of a histogram beats a search for its bins.
_FEW_LEVELS = 64


def _position(t: Value, *, axes: Shape, keepdims: bool) -> Spec:
    return Spec(reduced(t, axes=axes, keepdims=keepdims).shape, dtypes.int32)


def _require_int32_positions(t: Value, axes: Shape) -> None:
    if (count := math.prod(t.shape[axis] for axis in axes)) > 2**31:
        raise PopartError(
            f"positions are int32, which cannot tell {count} elements of {t} apart. Reshape it "
            "into rows of at most 2**31 elements, and work on those."
        )


def _check_selection(t: Value, *, axes: Shape, keepdims: bool) -> None:
    require_candidates(t, axes=axes)
    _require_int32_positions(t, axes)


def _as_rows(t: Array, axes: Shape) -> Array:
    """Return a matrix with a row for each set of elements that lie along `axes`."""
    moved, kept = jnp.moveaxis(t, axes, range(-len(axes), 0)), t.ndim - len(axes)
    return moved.reshape(math.prod(moved.shape[:kept]), math.prod(moved.shape[kept:]))


@define_op(infer=_position, check=_check_selection, grad=STOP)
def _argmax(t: Array, *, axes: Shape, keepdims: bool) -> Array:
    return highest(_as_rows(t, axes), 1).reshape(reduced_shape(t.shape, axes, keepdims))


def argmax(t: Tensor, dim: int = 0, keepdim: bool = False) -> Tensor:
    """Return the int32 position of the first largest value along `dim`. NaN counts as largest."""
    return emit_reduction(_argmax, t, as_int("dim", dim), keepdim)


@define_op(infer=_position, check=_check_selection, grad=STOP)
def _argmin(t: Array, *, axes: Shape, keepdims: bool) -> Array:
    positions = highest(_as_rows(t, axes), 1, falling_keys_of)
    return positions.reshape(reduced_shape(t.shape, axes, keepdims))


def argmin(t: Tensor, dim: int = 0, keepdim: bool = False) -> Tensor:
    """Return the int32 position of the first smallest value along `dim`. NaN counts as largest."""
    return emit_reduction(_argmin, t, as_int("dim", dim), keepdim)


def _positions_within(shape: Shape, axes: Shape) -> Array:
    """Return the position of each element among those that it is reduced with, to broadcast."""
    block = [size if axis in axes else 1 for axis, size in enumerate(shape)]
    return jnp.arange(math.prod(block), dtype=jnp.int32).reshape(block)


def _median_grad(grad: Array, t: Array, index: Array, *, axes: Shape, keepdims: bool) -> Array:
    kept = reduced_shape(t.shape, axes, keepdims=True)
    is_median = _positions_within(t.shape, axes) == index.reshape(kept)
    return jnp.where(is_median, grad.reshape(kept), 0)


@define_op(
    infer=lambda t, **attrs: [reduced(t, **attrs), _position(t, **attrs)],
    check=_check_selection,
    grad=by_hand(_median_grad, results=(1,)),
)
def _median(t: Array, *, axes: Shape, keepdims: bool) -> tuple[Array, Array]:
    rows, shape = _as_rows(t, axes), reduced_shape(t.shape, axes, keepdims)
    keys = keys_of(rows)
    middle = key_of_rank(keys, (rows.shape[1] - 1) // 2)[:, None]
    # The first NaN is preferred to the first element with the middle key.
    preference = jnp.where(jnp.isnan(rows), np.uint8(2), keys == middle)
    positions = highest(preference, 1)
    return at_positions(rows, positions).reshape(shape), positions.reshape(shape)


def median(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return the middle value over `axis`. Of two it is the lower one, never their average.

    Any NaN makes it NaN. Of equal elements, the first gets the gradient.
    """
    return emit_reduction(_median, t, axis, keepdims)


def _top_types(t: Value, *, k: int, axis: int, largest: bool) -> list[Spec]:
    axis = resolve_axis(axis, t.rank, t)
    if not 0 <= k <= t.shape[axis]:
        raise PopartError(f"`k` is {k}, but axis {axis} of {t} has {t.shape[axis]} elements.")
    shape = resized(t.shape, axis, k)
    return [Spec(shape, t.dtype), Spec(shape, dtypes.int32)]


def _topk_grad(grad: Array, t: Array, indices: Array, *, k: int, axis: int, largest: bool) -> Array:
    return jnp.put_along_axis(jnp.zeros(t.shape, t.dtype), indices, grad, axis, inplace=False)


def _check_topk(t: Value, *, axis: int, **attrs: Any) -> None:
    require_reals(t)
    _require_int32_positions(t, (axis,))


@define_op(infer=_top_types, check=_check_topk, grad=by_hand(_topk_grad, results=(1,)))
def _topk(t: Array, *, k: int, axis: int, largest: bool) -> tuple[Array, Array]:
    rows, others = _as_rows(t, (axis,)), reduced_shape(t.shape, (axis % t.ndim,), keepdims=False)
    positions = highest(rows, k, keys_of if largest else falling_keys_of)

    def along_axis(found: Array) -> Array:
        return jnp.moveaxis(found.reshape(*others, k), -1, axis)

    return along_axis(at_positions(rows, positions)), along_axis(positions)


def topk(
    t: Tensor,
    k: int,
    axis: int,
    largest: bool,
    sorted: bool,
    available_memory_proportion: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the `k` largest or smallest values along `axis`, and their int32 positions.

    They are always sorted, the most extreme first. Of equal values, the earlier comes first. NaN
    counts as largest.
    """
    k, axis = as_int("k", k), as_int("axis", axis)
    values, indices = emit_all(_topk, t, k=k, axis=axis, largest=bool(largest))
    return values, indices


_sort = dataclasses.replace(_topk, name="sort")


def sort(t: Tensor, axis: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
    """Return the values of `t` in order along `axis`, and the int32 positions that they had.

    Equal values keep their order, and NaN counts as largest. For the first few, `topk` is faster.
    """
    check_operands(t=t)
    axis = as_int("axis", axis)
    # An axis that is out of range is left for the shape rule to report.
    length = t.shape[axis] if -t.rank <= axis < t.rank else 0
    values, indices = emit_all(_sort, t, k=length, axis=axis, largest=bool(descending))
    return values, indices


def _order_type(t: Value, *, axis: int, descending: bool) -> Spec:
    resolve_axis(axis, t.rank, t)
    return Spec(t.shape, dtypes.int32)


def _check_argsort(t: Value, *, axis: int, descending: bool) -> None:
    require_ordered(t)
    _require_int32_positions(t, (axis,))


@define_op(infer=_order_type, check=_check_argsort, grad=STOP)
def _argsort(t: Array, *, axis: int, descending: bool) -> Array:
    return _topk.compute(t, k=t.shape[axis], axis=axis, largest=descending)[1]


def argsort(t: Tensor, axis: int | None = -1, descending: bool = False) -> Tensor:
    """Return the int32 positions that would sort `t` along `axis`. With None, `t` is flattened.

    Equal values keep their order, and NaN counts as largest.
    """
    if axis is None:
        t, axis = flatten(t), 0
    return emit(_argsort, t, axis=as_int("axis", axis), descending=bool(descending))


def _counts(t: Value, *, levels: tuple[float, ...], absolute: bool) -> Spec:
    if t.dtype not in (dtypes.float16, dtypes.bfloat16, dtypes.float32):
        raise PopartError(f"{t} is not float16, bfloat16 or float32. Convert it with `ops.cast`.")
    return Spec((len(levels) + 1,), dtypes.uint32)


@define_op(infer=_counts, grad=STOP)
def _histogram(t: Array, *, levels: tuple[float, ...], absolute: bool) -> Array:
    edges = np.array([scalar(level, t.dtype) for level in levels], t.dtype)
    x = (jnp.abs(t) if absolute else t).ravel()
    if len(levels) <= _FEW_LEVELS:
        below = (keys_of(x) < keys_of(jnp.asarray(edges))[:, None]).sum(1, jnp.uint32)
        return jnp.diff(below, prepend=np.uint32(0), append=np.uint32(x.size % 2**32))
    bins = jnp.searchsorted(edges, x, "right", method="scan_unrolled")
    return jnp.zeros(len(levels) + 1, jnp.uint32).at[bins].add(1)


def histogram(t: Tensor, levels: Iterable[float], absolute_of_input: bool) -> Tensor:
    """Return uint32 counts of the elements of `t`, or of their magnitudes, between `levels`.

    Bin `i` counts `levels[i-1] <= x < levels[i]`, with the levels rounded to the dtype of `t`. The
    first and last bins are unbounded, and NaN goes to the last.
    """
    levels = tuple(as_number("levels", level) for level in levels)
    if not all(low < high for low, high in itertools.pairwise(levels)):
        raise ValueError(f"`levels` must be strictly increasing, but is {list(levels)}.")
    counts = emit(_histogram, t, levels=levels, absolute=bool(absolute_of_input))
    for level in levels:
        warn_unless_held(level, t.dtype, "The level")
    return counts
