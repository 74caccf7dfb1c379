"""Convolutions in the forms that XLA runs fast on a CPU.

XLA has one fast convolution there: float32, ungrouped, and with the channels last. In a loop it
does not even transpose into that layout. So each convolution is transposed here, and computed in
the way that suits its proportions. The gradient of a kernel is a convolution whose own kernel is
larger than its result, and is called a *correlation*.

|                         | Forward, and input gradient | Correlation                    |
|-------------------------|-----------------------------|--------------------------------|
| wide groups             | XLA's own, group by group   | XLA's own, group by group      |
| few channels, pointwise | a matmul over patches       | a matmul over patches          |
| few pixels              | a matmul over patches       | as for wide groups             |
| depthwise               | a sum of shifted products   | one pass that sums all of them |

A wide correlation is also a matmul over patches before jax 0.11, or if it has many channels. Where
there is a choice, a large kernel keeps its output channels outermost, as PopXL stores it. A
transpose that exchanges them with the input channels misses the cache.

Below, each of `G` groups has `C` input channels and `O` output channels.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from popxl.lowering.equations import Equation, Operand, plain
from popxl.targets.cpu.layouts import transposed

# The largest `C * O` for which shifted products beat a matmul for each group.
_NARROW_TO_SLIDE, _NARROW_TO_CORRELATE = 16, 2
# The smallest `C` for which XLA's own convolution beats a matmul over patches.
_WIDE = 4
# It also does with fewer channels, once a patch has this many elements.
_LONG_PATCH = 128
# The smallest `C * O` for which a matmul over patches beats even XLA's fast correlation.
_MANY_CHANNELS = 64 * 64
_XLA_CORRELATES_FAST = jax.__version_info__ >= (0, 11)
# How much is written out in full, for the sake of compile time.
_MAX_SLICES, _MAX_UNROLLED_GROUPS = 128, 4
# Patches are made for as many samples as stay in the cache, and not at all for a huge sample.
_CACHED_ELEMENTS, _MAX_PATCH_ELEMENTS = 1 << 20, 1 << 23
_LARGE_KERNEL = 1 << 18

_Slices = Sequence[list[slice]]


class _Axis(NamedTuple):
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

    def commuted(self) -> "_Axis":
        """The axis that gives the same results in reverse, when input and kernel change roles."""
        before = self.padding[0]
        padding = (self.result_length - 1) * self.stride - before, self.travel + before
        lengths = self.kernel_length, self.input_length
        return _Axis(self.stride, padding, self.dilation, self.input_dilation, *lengths)


def convolutions(equation: Equation, images: Operand, kernels: Operand) -> Operand | None:
    """The rule for `conv_general_dilated`. It leaves one that is empty or not of floats."""
    params, lhs, rhs = equation.params, plain(images), plain(kernels)
    (batch, feature, *spatial), (outputs, inputs, *entries), result_axes = params[
        "dimension_numbers"
    ]
    lengths, sizes = [lhs.shape[a] for a in spatial], [rhs.shape[a] for a in entries]
    geometry = [
        params[name] for name in ("window_strides", "padding", "lhs_dilation", "rhs_dilation")
    ]
    axes = [*map(_Axis, *geometry, lengths, sizes)]
    results = [axis.result_length for axis in axes]
    dtype = params["preferred_element_type"] or lhs.dtype
    if not jnp.issubdtype(dtype, jnp.floating) or min(lhs.size, rhs.size, *results) < 1:
        return None
    wide = jnp.float64 if jnp.float64 in (dtype, lhs.dtype) else jnp.float32
    feature_groups, batch_groups = params["feature_group_count"], params["batch_group_count"]
    groups = feature_groups * batch_groups

    def arranged(operand: Operand, *order: int) -> Array:
        return plain(transposed(operand, order)).astype(wide)

    if math.prod(results) < math.prod(sizes):
        # A correlation sums over what were the samples, which are its features here.
        x = _groups_last(arranged(images, feature, *spatial, batch), feature_groups)
        w = arranged(kernels, inputs, *entries, outputs)
        y = _correlate(x, w, axes, groups, outputs_first=result_axes[1] < result_axes[0])
        order = [*result_axes[2:], result_axes[0], result_axes[1]]
        return transposed(y.astype(dtype), np.argsort(order))
    x = _groups_last(arranged(images, batch, *spatial, feature), batch_groups)
    w = arranged(kernels, *entries, inputs, outputs)
    if groups == 1 and _has_few_pixels(x, w, axes):
        y = _slide_over_few_pixels(x, w, axes, outputs_first=outputs < inputs)
    else:
        y = _slide(x, w, axes, groups)
    order = [result_axes[0], *result_axes[2:], result_axes[1]]
    is_image = tuple(result_axes) == tuple(range(y.ndim))
    return transposed(y.astype(dtype), np.argsort(order), is_image)


def _slide(x: Array, w: Array, axes: Sequence[_Axis], groups: int) -> Array:
    """Turn `(N, spatial..., G * C)` and `(kernel..., C, G * O)` into `(N, result..., G * O)`."""
    channels, outputs = w.shape[-2], w.shape[-1] // groups
    slices = [axis.for_each_kernel_entry() for axis in axes]
    if _is_narrow(groups, channels, outputs, slices, _NARROW_TO_SLIDE):
        shifts = _shifts(x, axes, slices, channels, outputs)
        total = functools.reduce(jnp.add, map(jnp.multiply, shifts, w.reshape(-1, w.shape[-1])))
        # XLA would otherwise compute the sum again in each of its readers.
        return lax.optimization_barrier(total)
    return _by_group(functools.partial(_slide_one_group, axes=axes), x, w, groups)


def _slide_one_group(x: Array, w: Array, axes: Sequence[_Axis]) -> Array:
    slices = [axis.for_each_kernel_entry() for axis in axes]
    matrix = w.reshape(-1, w.shape[-1])

    def multiply(samples: Array) -> Array:
        return _patches(_padded(samples, axes), slices, first_spatial=1, channels=-1) @ matrix

    if len(matrix) == x.shape[-1]:
        return multiply(x)
    patch_size = len(matrix) * math.prod(axis.result_length for axis in axes)
    if _suits_xla(x, len(matrix)) or not _can_make_patches(slices, patch_size):
        return _xla_convolution(x, w, axes)
    return lax.collapse(lax.map(multiply, _in_chunks(x, patch_size)), 0, 2)


def _has_few_pixels(x: Array, w: Array, axes: Sequence[_Axis]) -> bool:
    """Whether the kernel is large, and the patches of the whole batch are not much larger."""
    pixels = len(x) * math.prod(axis.result_length for axis in axes)
    slices = [axis.for_each_kernel_entry() for axis in axes]
    is_large = w.size >= _LARGE_KERNEL and pixels <= 4 * w.shape[-1]
    has_gaps = any(axis.input_dilation > 1 for axis in axes)
    return is_large and not has_gaps and _can_make_patches(slices, w.size // w.shape[-1] * pixels)


def _slide_over_few_pixels(x: Array, w: Array, axes: Sequence[_Axis], outputs_first: bool) -> Array:
    slices = [axis.for_each_kernel_entry() for axis in axes]
    patches = _patches(_padded(x, axes), slices, first_spatial=1, channels=-1)
    rows = lax.collapse(patches, 0, patches.ndim - 1)
    if outputs_first:
        matrix = lax.optimization_barrier(lax.collapse(jnp.moveaxis(w, -1, 0), 1)).T
    else:
        matrix = w.reshape(-1, w.shape[-1])
    return (rows @ matrix).reshape(*patches.shape[:-1], -1)


def _correlate(
    x: Array, w: Array, axes: Sequence[_Axis], groups: int, outputs_first: bool = False
) -> Array:
    """Turn `(N, spatial..., G * C)` and `(N, kernel..., G * O)` into `(result..., C, G * O)`."""
    channels, outputs = x.shape[-1] // groups, w.shape[-1] // groups
    results = [axis.result_length for axis in axes]
    slices = [axis.for_each_result() for axis in axes]
    # The gaps in a dilated kernel are skipped, but those in a dilated input are multiplied.
    input_gaps = math.prod(axis.input_dilation for axis in axes)
    kernel_gaps = math.prod(axis.dilation for axis in axes)
    is_large = math.prod(results) * channels * outputs >= _LARGE_KERNEL
    is_as_cheap = w.size <= x.size and kernel_gaps == math.prod(a.stride for a in axes) == 1
    if input_gaps > kernel_gaps or (outputs_first and is_large and is_as_cheap):
        y = jnp.flip(_correlate(w, x, [axis.commuted() for axis in axes], groups), range(len(axes)))
        y = y.reshape(-1, outputs, groups, channels).swapaxes(1, 3)
    elif _is_narrow(groups, channels, outputs, slices, _NARROW_TO_CORRELATE):
        products = [shift * w for shift in _shifts(x, axes, slices, channels, outputs)]
        zeros = [np.zeros((), w.dtype)] * len(products)
        sums = lax.reduce(products, zeros, lambda a, b: [*map(jnp.add, a, b)], range(w.ndim - 1))
        y = jnp.stack(sums)
    else:
        y = _by_group(functools.partial(_correlate_one_group, axes=axes), x, w, groups)
    return y.reshape(*results, channels, -1)


def _correlate_one_group(x: Array, w: Array, axes: Sequence[_Axis]) -> Array:
    slices = [axis.for_each_result() for axis in axes]
    rows, outputs = math.prod(map(len, slices)) * x.shape[-1], w.shape[-1]
    patch_size = rows * math.prod(w.shape[1:-1])
    xla_is_fast = _XLA_CORRELATES_FAST and _suits_xla(x) and rows > x.shape[-1]
    xla_is_fast &= x.shape[-1] * outputs < _MANY_CHANNELS
    if xla_is_fast or not _can_make_patches(slices, patch_size):
        y = _xla_convolution(x.swapaxes(0, -1), jnp.moveaxis(w, 0, -2), axes)
        return jnp.moveaxis(y, 0, -2)

    def add_samples(total: Array, samples: Sequence[Array]) -> tuple[Array, None]:
        # Transposed before it is padded, or XLA would transpose it again for each slice.
        planes = _padded(jnp.moveaxis(samples[0], -1, 0), axes, first_spatial=2)
        patches = _patches(planes, slices, first_spatial=2, channels=0)
        return total + patches.reshape(rows, -1) @ samples[1].reshape(-1, outputs), None

    chunks = [_in_chunks(x, patch_size), _in_chunks(w, patch_size)]
    return lax.scan(add_samples, jnp.zeros((rows, outputs), x.dtype), chunks)[0]


def _suits_xla(x: Array, patch_length: int = 0) -> bool:
    is_wide = x.shape[-1] >= _WIDE or patch_length >= _LONG_PATCH
    return is_wide and x.ndim <= 4 and x.dtype == jnp.float32


def _xla_convolution(x: Array, w: Array, axes: Sequence[_Axis]) -> Array:
    # Before jax 0.12, XLA gives wrong values for a negative padding, unless the input has gaps.
    if any(min(a.padding) < 0 for a in axes) and all(a.input_dilation == 1 for a in axes):
        x, axes = _padded(x, axes), [axis._replace(padding=(0, 0)) for axis in axes]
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


def _groups_last(x: Array, groups: int) -> Array:
    """Turn `(G * N, spatial..., C)` into `(N, spatial..., G * C)`."""
    if groups == 1:
        return x
    x = jnp.moveaxis(x.reshape(groups, -1, *x.shape[1:]), 0, -2)
    return lax.collapse(x, x.ndim - 2)


def _by_group(function: Callable[..., Array], x: Array, w: Array, groups: int) -> Array:
    """Apply `function` to each block of the last axes, and join the results along theirs."""
    if groups > 1:  # XLA would otherwise compute the operands again for each block, and slowly.
        x, w = lax.optimization_barrier((x, w))
    if groups <= _MAX_UNROLLED_GROUPS:
        blocks = jnp.split(x, groups, -1), jnp.split(w, groups, -1)
        return jnp.concatenate([*map(function, *blocks)], -1)
    stacks = [jnp.moveaxis(a.reshape(*a.shape[:-1], groups, -1), -2, 0) for a in (x, w)]
    return _groups_last(lax.collapse(lax.map(lambda pair: function(*pair), stacks), 0, 2), groups)


def _slices(count: int, distance: int, length: int, step: int) -> list[slice]:
    starts = range(0, count * distance, distance)
    return [slice(start, start + (length - 1) * step + 1, step) for start in starts]


def _padded(x: Array, axes: Sequence[_Axis], first_spatial: int = 1) -> Array:
    widths = [(0, 0, 0)] * x.ndim
    for i, axis in enumerate(axes, first_spatial):
        widths[i] = (*axis.padding, axis.input_dilation - 1)
    return lax.pad(x, np.zeros((), x.dtype), widths)


def _is_narrow(groups: int, channels: int, outputs: int, slices: _Slices, limit: int) -> bool:
    shifts = channels * math.prod(map(len, slices))
    return groups > 1 and channels * outputs <= limit and shifts <= _MAX_SLICES


def _shifts(
    x: Array, axes: Sequence[_Axis], slices: _Slices, channels: int, outputs: int
) -> Iterator[Array]:
    """Yield `x` for each position and each input channel, lined up with the `G * O` outputs."""
    sources = [_padded(jnp.repeat(x[..., c::channels], outputs, -1), axes) for c in range(channels)]
    # XLA would otherwise compute the padding, and all that leads to it, once for each position.
    sources = lax.optimization_barrier(sources)
    for position in itertools.product(*slices):
        yield from (source[:, *position] for source in sources)


def _can_make_patches(slices: _Slices, patch_size: int) -> bool:
    return sum(map(len, slices)) <= _MAX_SLICES and patch_size <= _MAX_PATCH_ELEMENTS


def _patches(x: Array, slices: _Slices, first_spatial: int, channels: int) -> Array:
    """Join all the shifts of `x` along its axis of `channels`, in the order `(position..., C)`."""
    for axis, parts in reversed([*enumerate(slices, first_spatial)]):
        x = jnp.concatenate([x[*[slice(None)] * axis, part] for part in parts], channels)
    return x


def _in_chunks(x: Array, patch_size: int) -> Array:
    """Split the batch evenly, given how many elements the patches of one sample have."""
    most = min(len(x), max(_CACHED_ELEMENTS // patch_size, 1))
    return x.reshape(-1, max(n for n in range(1, most + 1) if len(x) % n == 0), *x.shape[1:])
