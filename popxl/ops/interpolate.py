"""Resizing by interpolation, as ONNX defines it."""

from collections.abc import Iterable
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

from popxl._build.emit import emit
from popxl.core.gradient import by_vjp
from popxl.core.ir import Value
from popxl.core.op import Spec, define_op
from popxl.errors import PopartError
from popxl.lowering.replicas.linearity import linear_in
from popxl.ops._shared.choices import require_one_of
from popxl.ops._shared.numbers import as_items, as_number
from popxl.ops._shared.precision import repeats_elements, widened
from popxl.ops._shared.rules import require_floats
from popxl.tensor import Tensor

__all__ = ["interpolate"]

InterpolateType = Literal["nearest", "linear", "cubic"]
InterpolateNearestType = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
InterpolateCoordinateTransformationType = Literal[
    "half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners", "tf_crop_and_resize"
]

_KEYS_A = -0.75


def _exact_length(length: int, scale: float) -> np.float32:
    """Return the new length before rounding. Like the coordinates, it is a float32."""
    return np.float32(length) * np.float32(scale)


def _source_coordinates(length: int, scale: float, transformation: str) -> np.ndarray:
    exact = _exact_length(length, scale)
    i = np.arange(int(exact), dtype=np.float32)
    if transformation == "asymmetric":
        return i / scale
    if transformation != "half_pixel" and exact <= 1:
        return np.zeros_like(i)
    if transformation == "align_corners":
        return i * (length - 1) / (exact - 1)
    return (i + 0.5) / scale - 0.5


def _nearest(x: np.ndarray, rounding: str) -> np.ndarray:
    fraction = x - np.floor(x)
    goes_up = {
        "round_prefer_floor": fraction > 0.5,
        "round_prefer_ceil": fraction >= 0.5,
        "floor": False,
        "ceil": fraction > 0,
    }
    return np.floor(x) + goes_up[rounding]


def _weighted_taps(x: np.ndarray, mode: str) -> list[tuple[np.ndarray, np.ndarray]]:
    left = np.floor(x)
    fraction = (x - left).astype(np.float64)
    if mode == "linear":
        return [(left, 1 - fraction), (np.ceil(x), fraction)]
    return [(left + tap, _keys_kernel(np.abs(fraction - tap))) for tap in (-1, 0, 1, 2)]


def _keys_kernel(distance: np.ndarray) -> np.ndarray:
    near = np.polyval([_KEYS_A + 2, -_KEYS_A - 3, 0, 1], distance)
    far = _KEYS_A * np.polyval([1, -5, 8, -4], distance)
    return np.where(distance <= 1, near, far)


def _take_clamped(t: Array, taps: np.ndarray, axis: int) -> Array:
    length = t.shape[axis]
    indices = np.clip(taps, 0, length - 1).astype(np.int32)
    times = len(indices) // max(length, 1)
    if np.array_equal(indices, np.arange(length).repeat(times)):
        # A broadcast, whose gradient is a sum rather than a scatter.
        return jnp.repeat(t, times, axis)
    return jnp.take(t, indices, axis, mode="clip")


def _resized(t: Value, *, scales: tuple[float, ...], **attrs: Any) -> Spec:
    if len(scales) != t.rank or not all(0 <= scale < np.inf for scale in scales):
        raise PopartError(
            f"`scale_factor` {scales} needs a positive entry for every axis of {t}. "
            "Use 1 for those that keep their length, such as batch and channel."
        )
    return Spec(tuple(map(int, map(_exact_length, t.shape, scales))), t.dtype)


def _check_interpolate(
    t: Value, *, scales: tuple[float, ...], mode: str, rounding: str, transformation: str
) -> None:
    if mode != "nearest":
        require_floats(t)
    if transformation == "tf_crop_and_resize" and any(scale != 1 for scale in scales):
        raise PopartError(
            '"tf_crop_and_resize" needs a region to crop, which this op does not take. '
            f'Slice {t} first, and use "align_corners".'
        )


@linear_in((0,))
@repeats_elements
@define_op(infer=_resized, check=_check_interpolate, grad=by_vjp())
def _interpolate(
    t: Array, *, scales: tuple[float, ...], mode: str, rounding: str, transformation: str
) -> Array:
    y = t if mode == "nearest" else widened(t)
    # Elements are dearer to move along a later axis, so that goes first, before the tensor grows.
    for axis, scale in reversed([*enumerate(scales)]):
        if scale == 1:
            continue
        x = _source_coordinates(t.shape[axis], scale, transformation)
        if mode == "nearest":
            y = _take_clamped(y, _nearest(x, rounding), axis)
            continue
        along_axis = (-1, *[1] * (t.ndim - axis - 1))
        first, *others = (
            _take_clamped(y, taps, axis) * weights.astype(y.dtype).reshape(along_axis)
            for taps, weights in _weighted_taps(x, mode)
        )
        y = sum(others, first)
    return y.astype(t.dtype)


def interpolate(
    t: Tensor,
    scale_factor: Iterable[float] = (1.0, 1.0, 1.0, 1.0),
    mode: InterpolateType = "nearest",
    nearest_mode: InterpolateNearestType = "round_prefer_floor",
    coordinate_transformation_mode: InterpolateCoordinateTransformationType = "half_pixel",
) -> Tensor:
    """Return `t` resized like ONNX's `Resize`, one axis at a time and with no antialiasing.

    Args:
        t: The tensor to resize. Reads beyond its border repeat the border.
        scale_factor: A factor for **every** axis. The new length is `floor(length * factor)`.
        mode: `"nearest"`, `"linear"`, or `"cubic"` (the Keys kernel with a = -0.75).
        nearest_mode: How `"nearest"` rounds a source coordinate.
        coordinate_transformation_mode: How a result's index maps to a source coordinate. It uses
            the given factor, not the ratio of the lengths. `"tf_crop_and_resize"` cannot resize.
    """
    require_one_of("mode", mode, InterpolateType)
    require_one_of("nearest_mode", nearest_mode, InterpolateNearestType)
    require_one_of(
        "coordinate_transformation_mode",
        coordinate_transformation_mode,
        InterpolateCoordinateTransformationType,
    )
    return emit(
        _interpolate,
        t,
        scales=tuple(as_number("scale_factor", scale) for scale in as_items(scale_factor)),
        mode=mode,
        rounding=nearest_mode,
        transformation=coordinate_transformation_mode,
    )
