"""Max pooling as a maximum of shifted images, since XLA's own takes one element at a time."""

import functools
import math

import jax.numpy as jnp
from jax import lax

from popxl.lowering.equations import Equation, Operand, plain
from popxl.targets.cpu.windows import Axis, gathered, pixels_met

# The channels must fill a vector, and a small image is not worth the barriers.
_FEWEST_CHANNELS, _FEWEST_ELEMENTS = 16, 4096
# Each position in the window is written out.
_LARGEST_WINDOW = 16


def max_pools(equation: Equation, operand: Operand) -> Operand | None:
    """The rule for `reduce_window_max`."""
    x, params = plain(operand), equation.params
    sizes = params["window_dimensions"]
    geometry = [
        params[k] for k in ("window_strides", "padding", "base_dilation", "window_dilation")
    ]
    *axes, channels = map(Axis, *geometry, x.shape, sizes)
    keeps_channels = channels == Axis(1, (0, 0), 1, 1, x.shape[-1], 1)
    is_float = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize > 1
    is_large = x.shape[-1] >= _FEWEST_CHANNELS and x.size >= _FEWEST_ELEMENTS
    fits = math.prod(sizes) <= _LARGEST_WINDOW and all(axis.result_length > 0 for axis in axes)
    if not (keeps_channels and is_float and is_large and fits):
        return None
    numbers = pixels_met(x[None], axes, [axis.for_each_kernel_entry() for axis in axes])[0]
    shifts = [gathered(x, each, -math.inf) for each in jnp.unstack(numbers, axis=-1)]
    # XLA would otherwise compute the maximum again in each of its readers.
    return lax.optimization_barrier(functools.reduce(lax.max, shifts))
