"""Average and maximum pooling, with channels first."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

from jax import Array

from popxl.core.gradient import by_hand
from popxl.core.ir import Value
from popxl.core.op import Shape, Spec, define_op
from popxl.errors import PopartError
from popxl.ops._choices import require_one_of
from popxl.ops._emit import check_operands, emit
from popxl.ops._numbers import as_ints
from popxl.ops._pooling import window_max, window_max_grad, window_mean, window_mean_grad
from popxl.ops._rules import require_floats, require_reals
from popxl.ops._windows import PadType, Window, filled, make_windows, require_fit, steps
from popxl.tensor import Tensor

__all__ = ["average_pool", "max_pool"]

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
    reshaping = _Reshaping(
        filled("in_dilations", in_dilations, len(sizes), 1),
        filled("out_pads", out_pads, 2 * len(sizes), 0),
    )
    windows = make_windows(sizes, stride, dilation, padding)
    if ceil_mode:
        # With this much more padding, rounding the number of steps down rounds it up.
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
    return window_mean_grad(grad, t.shape[2:], windows)


@define_op(
    infer=_pooled,
    check=_check_average_pool,
    grad=by_hand(_average_pool_grad, 0, results=(0,)),
    linear=((0,),),
)
def _average_pool(t: Array, *, windows: Sequence[Window], reshaping: _Reshaping) -> Array:
    return window_mean(t, windows)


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
    return window_max_grad(grad, t, out, windows)


@define_op(infer=_pooled, check=_check_pool, grad=by_hand(_max_pool_grad, 0, results=(0,)))
def _max_pool(t: Array, *, windows: Sequence[Window], reshaping: _Reshaping) -> Array:
    return window_max(t, windows)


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
