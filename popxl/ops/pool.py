"""Average and maximum pooling, with channels first.

The arithmetic is done with the channels last, so that whole runs of channels move together. XLA's
own gradients scatter from each window, which is slow and gives a tie to just one element. Here each
element collects from the few windows that cover it, which fuses with the elementwise ops around it.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from popxl._build.emit import check_operands, emit
from popxl.core.gradient import by_hand
from popxl.core.ir import Value
from popxl.core.op import Shape, Spec, define_op
from popxl.errors import PopartError
from popxl.lowering.replicas.linearity import linear_in
from popxl.lowering.saturation import Overflow, overflows
from popxl.ops._shared.choices import require_one_of
from popxl.ops._shared.numbers import as_ints
from popxl.ops._shared.precision import extreme, widened
from popxl.ops._shared.rules import require_floats, require_reals
from popxl.ops._shared.windows import PadType, Window, filled, make_windows, require_fit, steps
from popxl.tensor import Tensor

__all__ = ["average_pool", "max_pool"]

# An element that is in more windows than this collects from them axis by axis, and then in a loop.
_MAX_UNROLLED = 9

_IDENTITY = Window(size=1, stride=1, dilation=1, before=0, after=0)


def _window_mean(t: Array, windows: Sequence[Window]) -> Array:
    """Return the mean of the real elements of each window."""
    sums = _reduce(widened(_channels_last(t)), windows, lax.add)
    return _channels_first(_per_element(sums, t.shape[2:], windows).astype(t.dtype))


def _window_max(t: Array, windows: Sequence[Window]) -> Array:
    """Return the maximum of the real elements of each window, or 0 if it has none."""
    maxima, counts = _reduce(_channels_last(t), windows, lax.max), _counts(t.shape[2:], windows)
    return _channels_first(maxima if counts.all() else jnp.where(counts > 0, maxima, 0))


def _window_mean_grad(grad: Array, lengths: Shape, windows: Sequence[Window]) -> Array:
    """Return the gradient of `_window_mean`, for an input with the spatial shape `lengths`."""
    shares = _per_element(widened(_channels_last(grad)), lengths, windows)
    for axis, length in enumerate(lengths):
        reached = (*shares.shape[1 : axis + 1], length, *shares.shape[axis + 2 : -1])
        shares = _collect(lambda share: share, [shares], reached, _only(windows, [axis]))
    return _channels_first(shares)


def _window_max_grad(grad: Array, t: Array, out: Array, windows: Sequence[Window]) -> Array:
    """Return the gradient of `_window_max`. Each element that equals a maximum gets all of it."""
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
        # An element is the maximum of a window if it is the maximum of its row in that window,
        # and that row holds the window's maximum.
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


_Ints = Iterable[int] | None


class _Reshaping(NamedTuple):
    """The arguments that change the inferred shape, but that no kernel has ever computed."""

    in_dilations: Shape
    out_pads: Shape

    def input_lengths(self, t: Value) -> Shape:
        """The spatial shape of `t` once it is dilated."""
        return tuple(d * (n - 1) + 1 for d, n in zip(self.in_dilations, t.shape[2:], strict=True))


def _pool_attrs(
    t: Tensor,
    kernel_size: Iterable[int],
    stride: _Ints,
    padding: _Ints,
    out_pads: _Ints,
    dilation: _Ints,
    in_dilations: _Ints,
    auto_pad: str,
    ceil_mode: bool,
) -> dict[str, Any]:
    check_operands(t=t)
    require_one_of("auto_pad", auto_pad, PadType, KeyError)
    sizes = as_ints("kernel_size", kernel_size)
    if not sizes or len(sizes) != t.rank - 2:
        raise PopartError(
            f"`kernel_size` is {sizes}, but needs an entry for each axis of {t._value} after the "
            "batch and the channels."
        )
    padding = () if padding is None else as_ints("padding", padding)
    if 0 < len(padding) < 2 * len(sizes):
        raise PopartError(
            f"`padding` is {padding}, but needs {2 * len(sizes)} entries for {t._value}: all the "
            "starts, then all the ends."
        )
    reshaping = _Reshaping(
        filled("in_dilations", in_dilations, len(sizes), 1),
        filled("out_pads", out_pads, 2 * len(sizes), 0),
    )
    windows = make_windows(sizes, stride, dilation, padding)
    if ceil_mode:
        # `ceil_mode` rounds the number of windows up, which this extra padding brings about.
        windows = tuple(w._replace(after=w.after + w.stride - 1) for w in windows)
    lengths = reshaping.input_lengths(t._value)
    windows = tuple(w.padded_by(auto_pad, n) for w, n in zip(windows, lengths, strict=True))
    return {"windows": windows, "reshaping": reshaping}


def _pooled(t: Value, *, windows: Sequence[Window], reshaping: _Reshaping) -> Spec:
    pads, n = reshaping.out_pads, len(windows)
    lengths = zip(pads[:n], steps(windows, reshaping.input_lengths(t)), pads[n:], strict=True)
    return Spec((*t.shape[:2], *map(sum, lengths)), t.dtype)


def _check_pool(t: Value, *, windows: Sequence[Window], reshaping: _Reshaping) -> None:
    require_reals(t)
    if any(reshaping.out_pads) or set(reshaping.in_dilations) != {1}:
        raise PopartError(
            f"`in_dilations` {reshaping.in_dilations} and `out_pads` {reshaping.out_pads} are not "
            "supported. Leave them out, and use `ops.pad` on the result."
        )
    require_fit(t, windows)


def _check_average_pool(t: Value, **attrs: Any) -> None:
    require_floats(t)
    _check_pool(t, **attrs)


def _average_pool_grad(
    grad: Array, t: Array, out: Array, *, windows: Sequence[Window], reshaping: _Reshaping
) -> Array:
    return _window_mean_grad(grad, t.shape[2:], windows)


@overflows(Overflow.IN_ROUNDING)
@linear_in((0,))
@define_op(
    infer=_pooled, check=_check_average_pool, grad=by_hand(_average_pool_grad, 0, results=(0,))
)
def _average_pool(t: Array, *, windows: Sequence[Window], reshaping: _Reshaping) -> Array:
    return _window_mean(t, windows)


def average_pool(
    t: Tensor,
    kernel_size: Iterable[int],
    stride: Iterable[int] | None = None,
    padding: Iterable[int] | None = None,
    out_pads: Iterable[int] | None = None,
    dilation: Iterable[int] | None = None,
    in_dilations: Iterable[int] | None = None,
    auto_pad: PadType = "not_set",
    ceil_mode: bool = False,
) -> Tensor:
    """Return the mean of each window of `t`. Padding never counts, and a window of only it is 0.

    Args:
        t: The input, of shape `(N, C, spatial...)`.
        kernel_size: The window's length along each spatial axis.
        stride: The step along each spatial axis. It is **1 by default**, not the kernel size.
        padding: All the starts, then all the ends.
        out_pads: Not supported, unless all 0.
        dilation: The distance between the window's elements along each spatial axis.
        in_dilations: Not supported, unless all 1.
        auto_pad: Replaces `padding`, like the `pad_type` of `conv`.
        ceil_mode: Whether to keep a last window that overhangs the padded end.
    """
    attrs = _pool_attrs(
        t, kernel_size, stride, padding, out_pads, dilation, in_dilations, auto_pad, ceil_mode
    )
    return emit(_average_pool, t, **attrs)


def _max_pool_grad(
    grad: Array, t: Array, out: Array, *, windows: Sequence[Window], reshaping: _Reshaping
) -> Array:
    return _window_max_grad(grad, t, out, windows)


@define_op(infer=_pooled, check=_check_pool, grad=by_hand(_max_pool_grad, 0, results=(0,)))
def _max_pool(t: Array, *, windows: Sequence[Window], reshaping: _Reshaping) -> Array:
    return _window_max(t, windows)


def max_pool(
    t: Tensor,
    kernel_size: Iterable[int],
    stride: Iterable[int] | None = None,
    padding: Iterable[int] | None = None,
    out_pads: Iterable[int] | None = None,
    dilation: Iterable[int] | None = None,
    in_dilations: Iterable[int] | None = None,
    auto_pad: PadType = "not_set",
    ceil_mode: bool = False,
    storage_order: Literal["row", "column"] = "row",
) -> Tensor:
    """Return the maximum of each window of `t`. The arguments are those of `average_pool`.

    Every element that equals its window's maximum gets the whole gradient. `storage_order` cannot
    be `"column"`.
    """
    attrs = _pool_attrs(
        t, kernel_size, stride, padding, out_pads, dilation, in_dilations, auto_pad, ceil_mode
    )
    if storage_order == "column":
        raise PopartError('`max_pool` returns no indices, so `storage_order` must be "row".')
    return emit(_max_pool, t, **attrs)
