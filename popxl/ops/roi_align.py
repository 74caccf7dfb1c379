"""Pooling regions of interest to a fixed size."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from popxl._build.emit import emit
from popxl.core.gradient import STOP, by_vjp
from popxl.core.ir import Value
from popxl.core.op import Shape, Spec, define_op
from popxl.errors import PopartError, PoplibsError
from popxl.lowering.functionalise.index_ranges import along, takes_indices
from popxl.lowering.replicas.linearity import linear_in
from popxl.ops._shared.indices import bounded
from popxl.ops._shared.numbers import as_int, as_ints, as_number
from popxl.ops._shared.precision import widened
from popxl.ops._shared.rules import listed, require_floats, require_ints
from popxl.tensor import Tensor

__all__ = ["roi_align"]

_MOST_TERMS = 16


def _pooled(t: Value, rois: Value, batch_index: Value, *, bins: Shape, **attrs: Any) -> Spec:
    if (t.rank, rois.rank, batch_index.rank) != (4, 2, 1):
        raise PopartError(
            f"{listed(t, rois, batch_index)} must have the shapes (N, C, H, W), (R, 4) and (R,)."
        )
    if len(bins) != 2 or min(bins) < 1:
        raise PopartError(f"`output_size` must be a positive height and width, not {bins}.")
    return Spec((rois.shape[0], t.shape[1], *bins), t.dtype)


def _check_roi_align(
    t: Value, rois: Value, batch_index: Value, *, bins: Shape, scale: float, samples: int
) -> None:
    if samples < 1 or not scale > 0:
        raise PoplibsError(
            f"`sampling_ratio` ({samples}) and `spatial_scale` ({scale}) must be positive. "
            "There is no adaptive sampling."
        )
    require_floats(t, rois)
    require_ints(batch_index)
    if rois.shape != (*batch_index.shape, 4):
        raise PopartError(f"{rois} must hold x1, y1, x2, y2 for each entry of {batch_index}.")


def _taps(start: Array, end: Array, length: int, bins: int, samples: int) -> tuple[Array, Array]:
    """Return the indices and weights that each bin blends along one axis, as (box, bin, tap)."""
    extent = jnp.maximum(end - start, 1)
    centres = jnp.arange(bins * samples, dtype=start.dtype).reshape(bins, samples) + 0.5
    x = start[:, None, None] + centres * (extent / (bins * samples))[:, None, None]
    clamped = jnp.clip(x, 0, length - 1)
    low = jnp.floor(clamped)
    indices = jnp.concatenate([low, jnp.minimum(low + 1, length - 1)], -1).astype(jnp.int32)
    weights = jnp.concatenate([1 - (clamped - low), clamped - low], -1) / samples
    return jnp.where(jnp.tile(x > length, 2), length, indices), weights


@takes_indices(lambda t, rois, batch_index, **attrs: [along(batch_index, t, 0)])
@linear_in((0,))
@define_op(infer=_pooled, check=_check_roi_align, grad=(by_vjp(1, 2), STOP))
def _roi_align(
    t: Array, rois: Array, batch_index: Array, *, bins: Shape, scale: float, samples: int
) -> Array:
    images = widened(t).transpose(0, 2, 3, 1)
    x1, y1, x2, y2 = rois.astype(images.dtype).T * scale
    rows, row_weights = _taps(y1, y2, t.shape[2], bins[0], samples)
    columns, column_weights = _taps(x1, x2, t.shape[3], bins[1], samples)
    # The axes are box, bin row, bin column, row tap, column tap, and then channel.
    image = bounded(batch_index, len(t)).astype(jnp.int64).reshape(-1, 1, 1, 1, 1)
    rows, columns = rows[:, :, None, :, None], columns[:, None, :, None, :]
    is_inside = (image < len(t)) & (rows < t.shape[2]) & (columns < t.shape[3])
    # What lies outside reads a further pixel of zeros.
    pixels = jnp.pad(lax.collapse(images, 0, 3), [(0, 1), (0, 0)])
    numbers = jnp.where(
        is_inside, (image * t.shape[2] + rows) * t.shape[3] + columns, len(pixels) - 1
    )
    weights = row_weights[:, :, None, :, None] * column_weights[:, None, :, None, :]
    # XLA makes vector code of a sum that is written out, but not of a reduction of a gather.
    written_out = math.gcd(taps := (2 * samples) ** 2, _MOST_TERMS)
    numbers, weights = (
        x.reshape(len(rois), *bins, written_out, taps // written_out) for x in (numbers, weights)
    )
    terms = (
        pixels.at[numbers[..., i, :]].get(mode="clip") * weights[..., i, :, None]
        for i in range(written_out)
    )
    pooled = functools.reduce(jnp.add, terms).sum(3)
    return pooled.transpose(0, 3, 1, 2).astype(t.dtype)


def roi_align(
    t: Tensor,
    rois: Tensor,
    batch_index: Tensor,
    output_size: Iterable[int],
    spatial_scale: float,
    sampling_ratio: int,
) -> Tensor:
    """Return each box of `rois` averaged into a grid of bins, in shape `(R, C, *output_size)`.

    There is no half-pixel shift, as in torchvision with `aligned=False`. Negative coordinates are
    clamped to 0. A sample with `y > H` or `x > W` is 0, and still counts in the mean.

    Args:
        t: The images, of shape `(N, C, H, W)`.
        rois: `x1, y1, x2, y2` for each box, in shape `(R, 4)`. A box is at least 1 by 1 pixels.
        batch_index: The image of each box. One that is out of range gives zeros.
        output_size: The number of bins, down and across.
        spatial_scale: The factor from the coordinates of `rois` to pixels.
        sampling_ratio: Each bin is the mean of this many bilinear samples, squared.
    """
    return emit(
        _roi_align,
        t,
        rois,
        batch_index,
        bins=as_ints("output_size", output_size),
        scale=as_number("spatial_scale", spatial_scale),
        samples=as_int("sampling_ratio", sampling_ratio),
    )
