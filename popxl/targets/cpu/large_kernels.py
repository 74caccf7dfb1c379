"""Convolutions whose kernel is large next to their images, as in the last layers of a ResNet.

Rearranging such a kernel costs as much as multiplying by it, most of all if that exchanges its
input and output channels. So a training step uses it in one form, a matrix `W` with a row for each
output channel. XLA makes that once, and the patches too.

    result = patches @ W.T      W's gradient = grad.T @ patches      patches' gradient = grad @ W

Images are `(N, spatial..., channels)`. Each function returns None if the proportions do not suit.
"""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from popxl.targets.cpu.storing import stored
from popxl.targets.cpu.tuning import TUNING
from popxl.targets.cpu.windows import Axis, gathered, pixels_met


def slide(x: Array, w: Array, axes: Sequence[Axis]) -> Array | None:
    """Convolve with a kernel `(O, kernel..., C)`."""
    results = [axis.result_length for axis in axes]
    if _has_gaps(axes) or not _suits(w.shape, len(x) * math.prod(results)):
        return None
    patches = _patches(x, axes, [axis.for_each_kernel_entry() for axis in axes])
    return (patches @ _matrix(w).T).reshape(len(x), *results, len(w))


def correlate(x: Array, grad: Array, axes: Sequence[Axis]) -> Array | None:
    """Return the gradient of a kernel, as `(kernel..., C, O)`."""
    shape = grad.shape[-1], *(axis.result_length for axis in axes), x.shape[-1]
    rows = lax.collapse(grad, 0, grad.ndim - 1)
    if _has_gaps(axes) or not _suits(shape, len(rows)):
        return None
    patches = _patches(x, axes, [axis.for_each_result() for axis in axes])
    return jnp.moveaxis(lax.optimization_barrier(stored(rows.T) @ patches).reshape(shape), 0, -1)


def multiply_then_shift(x: Array, w: Array, axes: Sequence[Axis]) -> Array | None:
    """Convolve with a flipped kernel `(C, kernel..., O)`, as for the gradient of an input.

    Unlike `slide`, this multiplies none of the zeros that a stride leaves in a gradient.
    """
    rows, entries = lax.collapse(x, 0, x.ndim - 1), math.prod(w.shape[1:-1])
    if not _suits(w.shape, len(rows)):
        return None
    products = (rows @ _matrix(w)).reshape(-1, w.shape[-1])
    pixels = pixels_met(x, axes, [axis.for_each_kernel_entry() for axis in axes])
    # Each pixel has a row for each entry, in reverse order. The -1 of the padding stays negative.
    terms = [gathered(products, pixels[..., i] * entries + entries - 1 - i) for i in range(entries)]
    # XLA would otherwise compute the sum again in each of its readers.
    return lax.optimization_barrier(functools.reduce(jnp.add, terms))


def _has_gaps(axes: Sequence[Axis]) -> bool:
    return any(axis.input_dilation > 1 for axis in axes)


def _suits(kernel: Sequence[int], pixels: int) -> bool:
    """Whether a kernel suits these methods, given the shape that `W` is made from."""
    size = math.prod(kernel)
    most = min(TUNING.patches_per_kernel * size, TUNING.most_patches)
    is_short = math.prod(kernel[1:-1]) <= TUNING.most_shifts
    return size >= TUNING.large_kernel and is_short and pixels * math.prod(kernel[1:]) <= most


def _matrix(w: Array) -> Array:
    return lax.optimization_barrier(lax.collapse(w, 1))


def _patches(x: Array, axes: Sequence[Axis], slices: Sequence[list[slice]]) -> Array:
    """Return a matrix with a row `(slice..., C)` for each sample and place."""
    patches = gathered(x, pixels_met(x, axes, slices))
    return patches.reshape(-1, math.prod(patches.shape[-2:]))
