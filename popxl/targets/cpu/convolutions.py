"""The convolutions that are left to XLA, in the forms that it runs fast on a CPU.

Those are the ones that the native kernels decline, as too small, too narrow or too long, and all if
native kernels are off.

XLA has one fast convolution there: float32, ungrouped, and with the channels last. In a loop it
does not even transpose into that layout. So each convolution is transposed here, and computed in
the way that suits its proportions. The gradient of a kernel is a convolution whose own kernel is
larger than its result, and is called a *correlation*.

|                          | Forward, and input gradient | Correlation                    |
|--------------------------|-----------------------------|--------------------------------|
| wide groups              | XLA's own, group by group   | a matmul over patches          |
| few channels, pointwise  | a matmul over patches       | a matmul over patches          |
| depthwise                | a sum of shifted products   | one pass that sums all of them |

Below, each of `G` groups has `C` input channels and `O` output channels.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from popxl.lowering.kernel import Kernel
from popxl.targets.cpu.tuning import TUNING
from popxl.targets.cpu.windows import (
    Axis,
    axes_of,
    groups_last,
    is_a_correlation,
    is_better_commuted,
    padded,
)
from popxl.xla.primitives import CONVOLUTION

_Slices = Sequence[list[slice]]


def _applies(lhs: Array, rhs: Array, **params: Any) -> bool:
    results = [axis.result_length for axis in axes_of(lhs, rhs, params)]
    is_float = jnp.issubdtype(params["preferred_element_type"] or lhs.dtype, jnp.floating)
    return is_float and min(lhs.size, rhs.size, *results) > 0


def _convolution(lhs: Array, rhs: Array, **params: Any) -> Array:
    """`layouts.py` has arranged the images and the result so that they need no transpose here."""
    (batch, feature, *spatial), (outputs, inputs, *entries), result_axes = params[
        "dimension_numbers"
    ]
    axes, dtype = axes_of(lhs, rhs, params), params["preferred_element_type"] or lhs.dtype
    wide = jnp.float64 if jnp.float64 in (dtype, lhs.dtype) else jnp.float32
    feature_groups, batch_groups = params["feature_group_count"], params["batch_group_count"]
    groups = feature_groups * batch_groups

    def arranged(operand: Array, *order: int) -> Array:
        return operand.transpose(order).astype(wide)

    if is_a_correlation(axes):
        # A correlation sums over what were the samples, which are its features here.
        x = groups_last(arranged(lhs, feature, *spatial, batch), feature_groups)
        w = arranged(rhs, inputs, *entries, outputs)
        y = _correlate(x, w, axes, groups)
        return y.astype(dtype).transpose(np.argsort([*result_axes[2:], *result_axes[:2]]))
    x = groups_last(arranged(lhs, batch, *spatial, feature), batch_groups)
    y = _slide(x, arranged(rhs, *entries, inputs, outputs), axes, groups)
    return y.astype(dtype).transpose(np.argsort([result_axes[0], *result_axes[2:], result_axes[1]]))


KERNEL = Kernel(CONVOLUTION, _convolution, _applies)


def _slide(x: Array, w: Array, axes: Sequence[Axis], groups: int) -> Array:
    """Turn `(N, spatial..., G * C)` and `(kernel..., C, G * O)` into `(N, result..., G * O)`."""
    channels, outputs = w.shape[-2], w.shape[-1] // groups
    slices = [axis.for_each_kernel_entry() for axis in axes]
    if _is_narrow(groups, channels, outputs, slices, TUNING.narrow_to_slide):
        shifts = _shifts(x, axes, slices, channels, outputs)
        total = functools.reduce(jnp.add, map(jnp.multiply, shifts, w.reshape(-1, w.shape[-1])))
        # XLA would otherwise compute the sum again in each of its readers.
        return lax.optimization_barrier(total)
    return _by_group(functools.partial(_slide_one_group, axes=axes), x, w, groups)


def _slide_one_group(x: Array, w: Array, axes: Sequence[Axis]) -> Array:
    slices = [axis.for_each_kernel_entry() for axis in axes]
    matrix = w.reshape(-1, w.shape[-1])

    def multiply(samples: Array) -> Array:
        return _patches(padded(samples, axes), slices, first_spatial=1, channels=-1) @ matrix

    if len(matrix) == x.shape[-1]:
        return multiply(x)
    patch_size = len(matrix) * math.prod(axis.result_length for axis in axes)
    if _suits_xla(x, len(matrix)) or not _can_make_patches(slices, patch_size):
        return _xla_convolution(x, w, axes)
    return lax.collapse(lax.map(multiply, _in_chunks(x, patch_size)), 0, 2)


def _correlate(x: Array, w: Array, axes: Sequence[Axis], groups: int) -> Array:
    """Turn `(N, spatial..., G * C)` and `(N, kernel..., G * O)` into `(result..., C, G * O)`."""
    channels, outputs = x.shape[-1] // groups, w.shape[-1] // groups
    results = [axis.result_length for axis in axes]
    slices = [axis.for_each_result() for axis in axes]
    if is_better_commuted(axes):
        y = jnp.flip(_correlate(w, x, [axis.commuted() for axis in axes], groups), range(len(axes)))
        y = y.reshape(-1, outputs, groups, channels).swapaxes(1, 3)
    elif _is_narrow(groups, channels, outputs, slices, TUNING.narrow_to_correlate):
        products = [shift * w for shift in _shifts(x, axes, slices, channels, outputs)]
        zeros = [np.zeros((), w.dtype)] * len(products)
        sums = lax.reduce(products, zeros, lambda a, b: [*map(jnp.add, a, b)], range(w.ndim - 1))
        y = jnp.stack(sums)
    else:
        y = _by_group(functools.partial(_correlate_one_group, axes=axes), x, w, groups)
    return y.reshape(*results, channels, -1)


def _correlate_one_group(x: Array, w: Array, axes: Sequence[Axis]) -> Array:
    slices = [axis.for_each_result() for axis in axes]
    rows, outputs = math.prod(map(len, slices)) * x.shape[-1], w.shape[-1]
    patch_size = rows * math.prod(w.shape[1:-1])
    if not _can_make_patches(slices, patch_size):
        y = _xla_convolution(x.swapaxes(0, -1), jnp.moveaxis(w, 0, -2), axes)
        return jnp.moveaxis(y, 0, -2)

    def multiply(x: Array, w: Array) -> Array:
        # Transposed before it is padded, or XLA would transpose it again for each slice.
        planes = padded(jnp.moveaxis(x, -1, 0), axes, first_spatial=2)
        patches = _patches(planes, slices, first_spatial=2, channels=0)
        return patches.reshape(rows, -1) @ w.reshape(-1, outputs)

    chunks = [_in_chunks(x, patch_size), _in_chunks(w, patch_size)]
    if len(chunks[0]) == 1:
        return multiply(*lax.optimization_barrier((x, w)))
    zeros = jnp.zeros((rows, outputs), x.dtype)
    return lax.scan(lambda total, pair: (total + multiply(*pair), None), zeros, chunks)[0]


def _suits_xla(x: Array, patch_length: int) -> bool:
    is_wide = x.shape[-1] >= TUNING.wide_input or patch_length >= TUNING.long_patch
    return is_wide and x.ndim <= 4 and x.dtype == jnp.float32


def _xla_convolution(x: Array, w: Array, axes: Sequence[Axis]) -> Array:
    # Before jax 0.12, XLA gives wrong values for a negative padding, unless the input has gaps.
    if any(min(a.padding) < 0 for a in axes) and all(a.input_dilation == 1 for a in axes):
        x, axes = padded(x, axes), [axis._replace(padding=(0, 0)) for axis in axes]
    last = x.ndim - 1
    images, kernels = (0, last, *range(1, last)), (last, last - 1, *range(last - 1))
    return lax.conv_general_dilated(
        x,
        w,
        window_strides=[axis.stride for axis in axes],
        padding=[axis.padding for axis in axes],
        lhs_dilation=[axis.input_dilation for axis in axes],
        rhs_dilation=[axis.dilation for axis in axes],
        dimension_numbers=lax.ConvDimensionNumbers(images, kernels, images),
    )


def _by_group(function: Callable[..., Array], x: Array, w: Array, groups: int) -> Array:
    """Apply `function` to each block of the last axes, and join the results along theirs."""
    if groups > 1:  # XLA would otherwise compute the operands again for each block, and slowly.
        x, w = lax.optimization_barrier((x, w))
    if groups <= TUNING.most_unrolled_groups:
        blocks = jnp.split(x, groups, -1), jnp.split(w, groups, -1)
        return jnp.concatenate([*map(function, *blocks)], -1)
    stacks = [jnp.moveaxis(a.reshape(*a.shape[:-1], groups, -1), -2, 0) for a in (x, w)]
    return groups_last(lax.collapse(lax.map(lambda pair: function(*pair), stacks), 0, 2), groups)


def _is_narrow(groups: int, channels: int, outputs: int, slices: _Slices, limit: int) -> bool:
    shifts = channels * math.prod(map(len, slices))
    return groups > 1 and channels * outputs <= limit and shifts <= TUNING.most_shifts


def _shifts(
    x: Array, axes: Sequence[Axis], slices: _Slices, channels: int, outputs: int
) -> Iterator[Array]:
    """Yield `x` for each position and each input channel, lined up with the `G * O` outputs."""
    sources = [padded(jnp.repeat(x[..., c::channels], outputs, -1), axes) for c in range(channels)]
    # XLA would otherwise compute the padding, and all that leads to it, once for each position.
    sources = lax.optimization_barrier(sources)
    for position in itertools.product(*slices):
        yield from (source[:, *position] for source in sources)


def _can_make_patches(slices: _Slices, patch_size: int) -> bool:
    return sum(map(len, slices)) <= TUNING.most_shifts and patch_size <= TUNING.most_patches


def _patches(x: Array, slices: _Slices, first_spatial: int, channels: int) -> Array:
    """Join all the shifts of `x` along its axis of `channels`, in the order `(position..., C)`."""
    for axis, parts in reversed([*enumerate(slices, first_spatial)]):
        x = jnp.concatenate([x[*[slice(None)] * axis, part] for part in parts], channels)
    return x


def _in_chunks(x: Array, patch_size: int) -> Array:
    """Split the batch evenly, given how many elements the patches of one sample have."""
    most = min(len(x), max(TUNING.cached_patches // patch_size, 1))
    return x.reshape(-1, max(n for n in range(1, most + 1) if len(x) % n == 0), *x.shape[1:])
