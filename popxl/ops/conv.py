"""Convolutions and transposed convolutions, with channels first."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from popxl import dtypes
from popxl._build.emit import check_operands, emit
from popxl.core.gradient import STOP, by_vjp
from popxl.core.ipu_tags import on_any_ipu
from popxl.core.ir import Value
from popxl.core.op import Op, Shape, Spec, define_op
from popxl.errors import PopartError
from popxl.lowering.functionalise.faults import takes_log2_scale
from popxl.lowering.replicas.linearity import contracts, linear_in
from popxl.lowering.saturation import Overflow, overflows
from popxl.ops._shared.choices import require_one_of
from popxl.ops._shared.float8 import NO_GRADIENT, check_float8_operands, pow2scaled
from popxl.ops._shared.numbers import as_int, as_ints, as_items
from popxl.ops._shared.precision import widened
from popxl.ops._shared.rules import listed, require_floats, require_same_dtype
from popxl.ops._shared.windows import PadType, Window, filled, make_windows, require_fit, steps
from popxl.tensor import Tensor

__all__ = ["PadType", "conv", "conv_pow2scaled", "conv_transpose", "conv_transpose_pow2scaled"]

# The defaults are spelled for two spatial axes. Left untouched, they fit any number.
_ONES, _NO_PADDING = (1, 1), (0, 0, 0, 0)

_Ints = Sequence[int] | None


def _kernel_size(t: Tensor, weight: Tensor, pad_type: str) -> Shape:
    check_operands(t=t, weight=weight)
    require_one_of("pad_type", pad_type, PadType)
    if not t.rank == weight.rank >= 3:
        raise PopartError(
            f"{listed(t._value, weight._value)} must each have two leading axes, and then the same "
            "number of spatial axes."
        )
    return weight.shape[2:]


def _check_operands(t: Value, weight: Value, log2_scale: Value | None, groups: int) -> None:
    if log2_scale is None:
        require_floats(t, weight)
        require_same_dtype(t, weight)
    if weight.shape[0] % groups:
        raise PopartError(f"axis 0 of {weight} does not divide into {groups} `groups`.")


def _for_float8(op: Op) -> Op:
    """Return the form of a convolution that takes float8 operands and a scale."""

    def compute(t: Array, weight: Array, log2_scale: Array, **attrs: Any) -> Array:
        y = op.compute(widened(t), widened(weight), **attrs)
        return pow2scaled(y, log2_scale).astype(jnp.float16)

    def infer(t: Value, weight: Value, log2_scale: Value, **attrs: Any) -> Spec:
        return Spec(op.infer(t, weight, **attrs).shape, dtypes.float16)

    grad = (NO_GRADIENT, NO_GRADIENT, STOP)
    scaled = Op(f"{op.name}_pow2scaled", compute, infer, op.check, grad)
    overflows(Overflow.NEVER_SATURATES)(scaled)
    return takes_log2_scale(operand=2)(on_any_ipu(2)(scaled))


def _conv_attrs(
    t: Tensor,
    weight: Tensor,
    stride: _Ints,
    padding: _Ints,
    dilation: _Ints,
    groups: int,
    pad_type: str,
) -> dict[str, Any]:
    sizes = _kernel_size(t, weight, pad_type)
    for name, entries, default, count in (
        ("stride", stride, _ONES, len(sizes)),
        ("dilation", dilation, _ONES, len(sizes)),
        ("padding", padding, _NO_PADDING, 2 * len(sizes)),
    ):
        if (
            entries is not default
            and entries is not None
            and len(as_items(entries)) not in (0, count)
        ):
            raise PopartError(f"`{name}` is {entries}, but needs {count} entries for {t._value}.")
    windows = make_windows(sizes, stride, dilation, padding)
    windows = tuple(w.padded_by(pad_type, n) for w, n in zip(windows, t.shape[2:], strict=True))
    return {"windows": windows, "groups": as_int("groups", groups)}


def _infer_conv(t: Value, weight: Value, *, windows: Sequence[Window], groups: int) -> Spec:
    if groups < 1 or t.shape[1] != groups * weight.shape[1]:
        raise PopartError(
            f"{t} has {t.shape[1]} channels, but {weight} takes {weight.shape[1]} for each of "
            f"{groups} `groups`. The weight has the shape (C_out, C / groups, kernel...)."
        )
    return Spec((t.shape[0], weight.shape[0], *steps(windows, t.shape[2:])), t.dtype)


def _check_conv(
    t: Value,
    weight: Value,
    log2_scale: Value | None = None,
    *,
    windows: Sequence[Window],
    groups: int,
) -> None:
    _check_operands(t, weight, log2_scale, groups)
    require_fit(t, windows)


@contracts
@linear_in((0,), (1,))
@define_op(infer=_infer_conv, check=_check_conv, grad=(by_vjp(1), by_vjp(0)))
def _conv(t: Array, weight: Array, *, windows: Sequence[Window], groups: int) -> Array:
    return lax.conv_general_dilated(
        t,
        weight,
        window_strides=[w.stride for w in windows],
        padding=[(w.before, w.after) for w in windows],
        rhs_dilation=[w.dilation for w in windows],
        feature_group_count=groups,
    )


_conv_pow2scaled = _for_float8(_conv)


def conv(
    t: Tensor,
    weight: Tensor,
    stride: Sequence[int] | None = _ONES,
    padding: Sequence[int] | None = _NO_PADDING,
    dilation: Sequence[int] | None = _ONES,
    groups: int = 1,
    pad_type: PadType = "not_set",
    available_memory_proportions: Sequence[float] | None = None,
    partials_types: Sequence[str] | None = None,
    enable_conv_dithering: Sequence[int] | None = None,
) -> Tensor:
    """Return the cross-correlation of `t` with `weight`, over any number of spatial axes.

    Args:
        t: The input, of shape `(N, C, spatial...)`.
        weight: The kernels, of shape `(C_out, C / groups, kernel...)`.
        stride: The step along each spatial axis.
        padding: The zeros to add: **all the starts, then all the ends**, so in two dimensions
            `(top, left, bottom, right)`.
        dilation: The distance between the kernel's elements along each spatial axis.
        groups: The number of blocks of channels that are convolved separately.
        pad_type: Anything but `"not_set"` replaces `padding`. `"valid"` is none. `"same_upper"` and
            `"same_lower"` make each length `ceil(length / stride)`, with the odd zero at the end
            and at the start respectively.
        available_memory_proportions: Has no effect.
        partials_types: Has no effect. Sums are float32 or wider.
        enable_conv_dithering: Has no effect.
    """
    attrs = _conv_attrs(t, weight, stride, padding, dilation, groups, pad_type)
    return emit(_conv, t, weight, **attrs)


def conv_pow2scaled(
    t: Tensor,
    weight: Tensor,
    log2_scale: Tensor,
    stride: Sequence[int] | None = _ONES,
    padding: Sequence[int] | None = _NO_PADDING,
    dilation: Sequence[int] | None = _ONES,
    groups: int = 1,
    pad_type: PadType = "not_set",
    available_memory_proportions: Sequence[float] | None = None,
    enable_conv_dithering: Sequence[int] | None = None,
) -> Tensor:
    """Return `conv` of two float8 tensors, times `2**log2_scale`, as float16.

    `log2_scale` is an int32 scalar. A run raises if it is outside `[-32, 32)`.
    """
    check_float8_operands(log2_scale, t=t, weight=weight)
    attrs = _conv_attrs(t, weight, stride, padding, dilation, groups, pad_type)
    return emit(_conv_pow2scaled, t, weight, log2_scale, **attrs)


def _transposed_lengths(t: Value, windows: Sequence[Window], extensions: Shape) -> Shape:
    """Invert `steps`. A transposed convolution crops its result where a convolution pads."""
    return tuple(
        w.stride * (length - 1) + w.span + extension - w.before - w.after
        for w, length, extension in zip(windows, t.shape[2:], extensions, strict=True)
    )


def _conv_transpose_attrs(
    t: Tensor,
    weight: Tensor,
    stride: _Ints,
    padding: _Ints,
    dilation: _Ints,
    groups: int,
    pad_type: str,
    output_padding: _Ints,
    output_shape: _Ints,
) -> dict[str, Any]:
    windows = make_windows(_kernel_size(t, weight, pad_type), stride, dilation, padding)
    extensions = filled("output_padding", output_padding, len(windows), 0)
    shape = () if output_shape is None else as_ints("output_shape", output_shape)
    if len(shape) not in (0, len(windows), t.rank):
        raise PopartError(f"`output_shape` {shape} needs {len(windows)} or {t.rank} entries.")
    leading, wanted = shape[: -len(windows)], shape[-len(windows) :]
    lengths = _transposed_lengths(t._value, windows, extensions)
    # A full shape that agrees with `padding` only restates it, which PopXL allows.
    if wanted and not (leading and wanted == lengths):
        if pad_type == "valid":
            raise PopartError('`output_shape` sets the padding, so `pad_type` cannot be "valid".')
        windows = tuple(
            w.padded_evenly(w.before + w.after + length - target, pad_type == "same_upper")
            for w, length, target in zip(windows, lengths, wanted, strict=True)
        )
    groups = as_int("groups", groups)
    return {"windows": windows, "extensions": extensions, "groups": groups, "leading": leading}


def _infer_conv_transpose(
    t: Value,
    weight: Value,
    *,
    windows: Sequence[Window],
    extensions: Shape,
    groups: int,
    leading: Shape,
) -> Spec:
    if groups < 1 or t.shape[1] != weight.shape[0]:
        raise PopartError(
            f"{weight} must have the shape (C, C_out / groups, kernel...), for the {t.shape[1]} "
            f"channels of {t} and a positive number of `groups` ({groups})."
        )
    lengths = [max(length, 0) for length in _transposed_lengths(t, windows, extensions)]
    return Spec((*(leading or (t.shape[0], weight.shape[1] * groups)), *lengths), t.dtype)


def _check_conv_transpose(
    t: Value,
    weight: Value,
    log2_scale: Value | None = None,
    *,
    windows: Sequence[Window],
    extensions: Shape,
    groups: int,
    leading: Shape,
) -> None:
    _check_operands(t, weight, log2_scale, groups)
    if leading not in ((), found := (t.shape[0], weight.shape[1] * groups)):
        raise PopartError(
            f"`output_shape` starts with {leading}, but {listed(t, weight)} give {found}."
        )
    if min(lengths := _transposed_lengths(t, windows, extensions)) < 1:
        raise PopartError(f"nothing is left of {t}: it is cropped to {lengths}. Pad it less.")


@contracts
@linear_in((0,), (1,))
@define_op(infer=_infer_conv_transpose, check=_check_conv_transpose, grad=(by_vjp(1), by_vjp(0)))
def _conv_transpose(
    t: Array,
    weight: Array,
    *,
    windows: Sequence[Window],
    extensions: Shape,
    groups: int,
    leading: Shape,
) -> Array:
    channels, outputs, *sizes = weight.shape
    swapped = weight.reshape(groups, channels // groups, outputs, *sizes).swapaxes(1, 2)
    kernel = swapped.reshape(groups * outputs, channels // groups, *sizes)
    return lax.conv_general_dilated(
        t,
        jnp.flip(kernel, range(2, kernel.ndim)),
        window_strides=[1] * len(windows),
        padding=[
            (w.span - 1 - w.before, w.span - 1 - w.after + extension)
            for w, extension in zip(windows, extensions, strict=True)
        ],
        lhs_dilation=[w.stride for w in windows],
        rhs_dilation=[w.dilation for w in windows],
        feature_group_count=groups,
    )


_conv_transpose_pow2scaled = _for_float8(_conv_transpose)


def conv_transpose(
    t: Tensor,
    weight: Tensor,
    stride: Sequence[int] | None = _ONES,
    padding: Sequence[int] | None = _NO_PADDING,
    dilation: Sequence[int] | None = _ONES,
    groups: int = 1,
    pad_type: PadType = "not_set",
    output_padding: Sequence[int] | None = (),
    output_shape: Sequence[int] | None = (),
    available_memory_proportions: Sequence[float] | None = None,
    partials_types: Sequence[str] | None = None,
    enable_conv_dithering: Sequence[int] | None = None,
) -> Tensor:
    """Return the adjoint of `conv` with respect to its input, as PyTorch defines it.

    `stride`, `padding`, `dilation` and `output_padding` are cut or filled with neutral values to
    the length that they need.

    Args:
        t: The input, of shape `(N, C, spatial...)`.
        weight: The kernels, of shape `(C, C_out / groups, kernel...)`.
        stride: The step in the result for each step in `t`.
        padding: What to crop from the result: all the starts, then all the ends.
        dilation: The distance between the kernel's elements along each spatial axis.
        groups: The number of blocks of channels that are convolved separately.
        pad_type: Matters only with `output_shape`. `"same_upper"` crops the odd element from the
            start, `"same_lower"` and `"not_set"` from the end, and `"valid"` is an error.
        output_padding: What to add at the end of each spatial axis.
        output_shape: The spatial or the full shape of the result. It replaces `padding`.
        available_memory_proportions: Has no effect.
        partials_types: Has no effect. Sums are float32 or wider.
        enable_conv_dithering: Has no effect.
    """
    attrs = _conv_transpose_attrs(
        t, weight, stride, padding, dilation, groups, pad_type, output_padding, output_shape
    )
    return emit(_conv_transpose, t, weight, **attrs)


def conv_transpose_pow2scaled(
    t: Tensor,
    weight: Tensor,
    log2_scale: Tensor,
    stride: Sequence[int] | None = _ONES,
    padding: Sequence[int] | None = _NO_PADDING,
    dilation: Sequence[int] | None = _ONES,
    groups: int = 1,
    pad_type: PadType = "not_set",
    output_padding: Sequence[int] | None = (),
    output_shape: Sequence[int] | None = (),
    available_memory_proportions: Sequence[float] | None = None,
    enable_conv_dithering: Sequence[int] | None = None,
) -> Tensor:
    """Return `conv_transpose` of two float8 tensors, times `2**log2_scale`, as float16.

    `log2_scale` is an int32 scalar. A run raises if it is outside `[-32, 32)`.
    """
    check_float8_operands(log2_scale, t=t, weight=weight)
    attrs = _conv_transpose_attrs(
        t, weight, stride, padding, dilation, groups, pad_type, output_padding, output_shape
    )
    return emit(_conv_transpose_pow2scaled, t, weight, log2_scale, **attrs)
