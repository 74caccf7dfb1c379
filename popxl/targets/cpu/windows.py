"""Where a convolution's kernel, or a pooling window, meets an image `(N, spatial..., channels)`."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from popxl.targets.cpu.tuning import TUNING

_PADDING = -(2**56)  # Any few offsets leave it below 0.


class Axis(NamedTuple):
    """One spatial axis. Result `p` and kernel entry `k` meet at `p * stride + k * dilation`."""

    stride: int
    padding: tuple[int, int]
    input_dilation: int
    dilation: int
    input_length: int
    kernel_length: int

    @property
    def travel(self) -> int:
        """How far the kernel can move over the input, without the padding."""
        last_input = (self.input_length - 1) * self.input_dilation
        return last_input - (self.kernel_length - 1) * self.dilation

    @property
    def result_length(self) -> int:
        """How many steps the kernel takes."""
        return (self.travel + sum(self.padding)) // self.stride + 1

    def for_each_kernel_entry(self) -> list[slice]:
        """What each entry of the kernel meets in the padded input."""
        return _slices(self.kernel_length, self.dilation, self.result_length, self.stride)

    def for_each_result(self) -> list[slice]:
        """What the kernel meets in the padded input for each result."""
        return _slices(self.result_length, self.stride, self.kernel_length, self.dilation)

    def met(self, results: int) -> np.ndarray:
        """Return `(results, kernel entries)`: where they meet in the dilated input."""
        places, entries = np.arange(results)[:, None], np.arange(self.kernel_length)
        return places * self.stride + entries * self.dilation - self.padding[0]

    def offsets(self, met: np.ndarray, stride: int) -> np.ndarray:
        """Return where those pixels lie, given their `stride`. A gap or padding is far below 0."""
        pixels, rest = divmod(met, self.input_dilation)
        is_there = (pixels >= 0) & (pixels < self.input_length) & (rest == 0)
        return np.where(is_there, pixels * stride, _PADDING)

    def commuted(self) -> "Axis":
        """The axis that gives the same results in reverse, when input and kernel change roles."""
        before = self.padding[0]
        padding = (self.result_length - 1) * self.stride - before, self.travel + before
        lengths = self.kernel_length, self.input_length
        return Axis(self.stride, padding, self.dilation, self.input_dilation, *lengths)


def axes_of(lhs: Any, rhs: Any, params: Mapping[str, Any]) -> list[Axis]:
    """Return those of a convolution's primitive, given operands that have shapes."""
    (_, _, *spatial), (_, _, *entries), _ = params["dimension_numbers"]
    geometry = [params[k] for k in ("window_strides", "padding", "lhs_dilation", "rhs_dilation")]
    return [*map(Axis, *geometry, [lhs.shape[a] for a in spatial], [rhs.shape[a] for a in entries])]


def is_a_correlation(axes: Sequence[Axis]) -> bool:
    """Whether a convolution's kernel is larger than its result, as in the gradient of a kernel."""
    return math.prod(a.result_length for a in axes) < math.prod(a.kernel_length for a in axes)


def joined_offsets(axes: Sequence[np.ndarray]) -> np.ndarray:
    """Return the offsets `(places, taps)` over several axes, from those along each."""
    met = np.zeros((1, 1), np.int64)
    for axis in axes:
        met = (met[:, None, :, None] + axis[:, None]).reshape(len(met) * len(axis), -1)
    return met


def has_few_offsets(axes: Sequence[Axis], elements: int) -> bool:
    """Whether a table of where all places and taps meet is small, or no larger than the images."""
    *across, along = (axis.result_length * axis.kernel_length for axis in axes)
    return math.prod(across) + along <= max(elements, TUNING.most_offsets)


def is_better_commuted(axes: Sequence[Axis]) -> bool:
    """The gaps in a correlation's kernel are skipped, but those in its input are multiplied."""
    return math.prod(a.input_dilation for a in axes) > math.prod(a.dilation for a in axes)


def groups_last(x: Array, groups: int) -> Array:
    """Turn `(G * N, spatial..., C)` into `(N, spatial..., G * C)`."""
    if groups == 1:
        return x
    x = jnp.moveaxis(x.reshape(groups, -1, *x.shape[1:]), 0, -2)
    return lax.collapse(x, x.ndim - 2)


def as_an_operand(x: Array) -> Array:
    """Return images in the shape in which XLA computes them fastest. Native code takes any.

    XLA loops over the last axis. If that is not the channels, it divides to find each one's factor.
    """
    return x if x.shape[-1] >= TUNING.lanes else x.reshape(len(x), -1)


def _slices(count: int, distance: int, length: int, step: int) -> list[slice]:
    starts = range(0, count * distance, distance)
    return [slice(start, start + (length - 1) * step + 1, step) for start in starts]


def padded(x: Array, axes: Sequence[Axis], first_spatial: int = 1) -> Array:
    """Return `x` with the zeros of its padding and its dilation."""
    widths = [(0, 0, 0)] * x.ndim
    for i, axis in enumerate(axes, first_spatial):
        widths[i] = (*axis.padding, axis.input_dilation - 1)
    return lax.pad(x, np.zeros((), x.dtype), widths)


def pixels_met(x: Array, axes: Sequence[Axis], slices: Sequence[list[slice]]) -> Array:
    """Return `(N, place..., slice)`: the number of the pixel that is met, or -1 for padding.

    XLA pads with scalar code, but gathers whole pixels with vectors. So only numbers are padded.
    """
    numbers = lax.iota(np.int32, math.prod(x.shape[:-1])).reshape(x.shape[:-1])
    numbers = padded(numbers + 1, axes) - 1
    shifts = [numbers[:, *position] for position in itertools.product(*slices)]
    return lax.optimization_barrier(jnp.stack(shifts, -1))


def gathered(x: Array, numbers: Array, padding: float, dtype: Any) -> Array:
    """Return as `dtype` the pixels of `x` with these numbers, and `padding` for those below 0."""
    # XLA would otherwise compute a pixel again each time that it is gathered.
    pixels = lax.optimization_barrier(x).reshape(-1, x.shape[-1])
    found = pixels.at[numbers].get(mode="clip", wrap_negative_indices=False)
    return jnp.where(numbers[..., None] < 0, padding, found.astype(dtype))
