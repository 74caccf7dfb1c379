"""The arithmetic of pooling and of its gradients.

It is done with the channels last, so that whole runs of channels move together. XLA's own gradients
scatter from each window, which is slow and gives a tie to just one element. Here each element
collects from the few windows that cover it, which fuses with the elementwise ops around it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from popxl.core.op import Shape
from popxl.ops._precision import extreme, widened
from popxl.ops._windows import Window

# An element that is in more windows than this collects from them axis by axis, and then in a loop.
_MAX_UNROLLED = 9

_IDENTITY = Window(size=1, stride=1, dilation=1, before=0, after=0)


def window_mean(t: Array, windows: Sequence[Window]) -> Array:
    """Return the mean of the real elements of each window."""
    sums = _reduce(widened(_channels_last(t)), windows, lax.add)
    return _channels_first(_per_element(sums, t.shape[2:], windows).astype(t.dtype))


def window_max(t: Array, windows: Sequence[Window]) -> Array:
    """Return the maximum of the real elements of each window, or 0 if it has none."""
    maxima, counts = _reduce(_channels_last(t), windows, lax.max), _counts(t.shape[2:], windows)
    return _channels_first(maxima if counts.all() else jnp.where(counts > 0, maxima, 0))


def window_mean_grad(grad: Array, lengths: Shape, windows: Sequence[Window]) -> Array:
    """Return the gradient of `window_mean`, for an input with the spatial shape `lengths`."""
    shares = _per_element(widened(_channels_last(grad)), lengths, windows)
    for axis, length in enumerate(lengths):
        reached = (*shares.shape[1 : axis + 1], length, *shares.shape[axis + 2 : -1])
        shares = _collect(lambda share: share, [shares], reached, _only(windows, [axis]))
    return _channels_first(shares)


def window_max_grad(grad: Array, t: Array, out: Array, windows: Sequence[Window]) -> Array:
    """Return the gradient of `window_max`. Each element that equals a maximum gets all of it."""
    grad, t, out = map(_channels_last, (widened(grad), t, out))
    return _channels_first(_to_maxima(grad, t, out, windows))


def _channels_last(t: Array) -> Array:
    return jnp.moveaxis(t, 1, -1)


def _channels_first(x: Array) -> Array:
    return jnp.moveaxis(x, -1, 1)


def _only(windows: Sequence[Window], axes: Sequence[int]) -> list[Window]:
    return [window if axis in axes else _IDENTITY for axis, window in enumerate(windows)]


def _reduce(x: Array, windows: Sequence[Window], combine: Callable[..., Array]) -> Array:
    start = extreme(x.dtype, lowest=True) if combine is lax.max else np.zeros((), x.dtype)
    sizes, strides, dilations, befores, afters = zip(_IDENTITY, *windows, _IDENTITY, strict=True)
    padding = [*zip(befores, afters, strict=True)]
    return lax.reduce_window(x, start, combine, sizes, strides, padding, None, dilations)


def _members(length: int, window: Window) -> tuple[np.ndarray, np.ndarray]:
    """Return the step and the input position of each real element of each window."""
    starts = np.arange(window.steps(length)) * window.stride - window.before
    positions = np.add.outer(starts, np.arange(0, window.span, window.dilation))
    is_real = (positions >= 0) & (positions < length)
    return np.nonzero(is_real)[0], positions[is_real]


def _counts(lengths: Shape, windows: Sequence[Window]) -> np.ndarray:
    """Return how many real elements each window has, with a last axis for the channels."""
    along_axes = [
        np.bincount(_members(length, window)[0], minlength=window.steps(length))
        for length, window in zip(lengths, windows, strict=True)
    ]
    return functools.reduce(np.multiply.outer, along_axes)[..., None]


def _per_element(y: Array, lengths: Shape, windows: Sequence[Window]) -> Array:
    return y / np.maximum(_counts(lengths, windows), 1).astype(y.dtype)


def _overlap(length: int, window: Window) -> int:
    """Return the most windows that reach over one position."""
    return min(math.ceil(window.span / window.stride), window.steps(length))


def _to_maxima(grad: Array, x: Array, y: Array, windows: Sequence[Window]) -> Array:
    lengths = x.shape[1:-1]
    overlaps = [*map(_overlap, lengths, windows)]
    if math.prod(overlaps) > max(_MAX_UNROLLED, *overlaps):
        # An element is a window's maximum just if it is its row's, and the row's is the window's.
        worst = overlaps.index(max(overlaps))
        along_rows = _only(windows, [worst])
        across_rows = _only(windows, [axis for axis in range(len(windows)) if axis != worst])
        rows = _reduce(x, along_rows, lax.max)
        return _to_maxima(_to_maxima(grad, rows, y, across_rows), x, rows, along_rows)
    return _collect(lambda grad, y: jnp.where(x == y, grad, 0), [grad, y], lengths, windows)


def _collect(
    term: Callable[..., Array], results: Sequence[Array], lengths: Shape, windows: Sequence[Window]
) -> Array:
    """For each element, sum `term` of the entries of `results` over the windows that it is in."""
    overlaps = [*map(_overlap, lengths, windows)]

    def one_term(number: Any) -> Array:
        arrays = results
        for axis, overlap in enumerate(overlaps):
            number, turn = divmod(number, overlap)
            arrays = [_covering(y, axis + 1, windows[axis], lengths[axis], turn) for y in arrays]
        return term(*arrays)

    if (count := math.prod(overlaps)) <= _MAX_UNROLLED:
        return functools.reduce(jnp.add, map(one_term, range(count)))
    return lax.fori_loop(1, count, lambda number, total: total + one_term(number), one_term(0))


def _covering(y: Array, axis: int, window: Window, length: int, turn: Any) -> Array:
    """Return, for each input position, the entry of `y` for its window of one `turn`, or 0.

    The windows take turns, so that those of one turn are too far apart to meet.
    """
    if window.size == window.span == window.stride:
        tiles = jnp.repeat(y, window.size, axis)
        widths = [(0, 0, 0)] * y.ndim
        widths[axis] = (-window.before, window.before + length - tiles.shape[axis], 0)
        return lax.pad(tiles, np.zeros((), y.dtype), widths)
    steps, positions = _members(length, window)
    owners = np.full((_overlap(length, window), length), y.shape[axis], np.int32)
    owners[steps % len(owners), positions] = steps
    return jnp.take(y, jnp.asarray(owners)[turn], axis, mode="fill", fill_value=0)
