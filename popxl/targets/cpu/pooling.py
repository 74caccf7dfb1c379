"""Max pooling as a maximum of shifted images, since XLA's own takes one element at a time."""

import functools
import math

import jax.numpy as jnp
from jax import lax

from popxl.lowering.equations import Equation, Operand, plain
from popxl.targets.cpu.windows import Axis, gathered, pixels_met

_FEWEST_CHANNELS, _LARGEST_WINDOW, _LARGE = 16, 16, 4096


def max_pools(equation: Equation, operand: Operand) -> Operand | None:
    """The rule for `reduce_window_max`."""
    x, params = plain(operand), equation.params
    sizes = params["window_dimensions"]
    geometry = [
        params[k] for k in ("window_strides", "padding", "base_dilation", "window_dilation")
    ]
    *axes, channels = map(Axis, *geometry, x.shape, sizes)
    is_wide = channels == Axis(1, (0, 0), 1, 1, x.shape[-1], 1) and x.shape[-1] >= _FEWEST_CHANNELS
    is_empty = any(axis.result_length < 1 for axis in axes)
    is_float = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize > 1
    if (
        is_empty
        or not (is_float and is_wide)
        or x.size < _LARGE
        or math.prod(sizes) > _LARGEST_WINDOW
    ):
        return None
    numbers = pixels_met(x[None], axes, [axis.for_each_kernel_entry() for axis in axes])[0]
    shifts = [gathered(x, each, -math.inf) for each in jnp.unstack(numbers, axis=-1)]
    # XLA would otherwise compute the maximum again in each of its readers.
    return lax.optimization_barrier(functools.reduce(lax.max, shifts))
