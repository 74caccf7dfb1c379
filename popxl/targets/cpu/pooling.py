"""Max pooling as a maximum of shifted images, since XLA's own takes one element at a time."""

import functools
import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from popxl.lowering.kernel import Kernel
from popxl.targets.cpu.tuning import TUNING
from popxl.targets.cpu.windows import Axis, gathered, pixels_met
from popxl.xla.primitives import names


def _axes(x: Array, params: dict[str, Any]) -> list[Axis]:
    geometry = [
        params[k] for k in ("window_strides", "padding", "base_dilation", "window_dilation")
    ]
    return [*map(Axis, *geometry, x.shape, params["window_dimensions"])]


def _applies(x: Array, **params: Any) -> bool:
    *axes, channels = _axes(x, params)
    keeps_channels = channels == Axis(1, (0, 0), 1, 1, x.shape[-1], 1)
    is_float = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize > 1
    is_large = x.shape[-1] >= TUNING.lanes and x.size >= TUNING.large_array
    fits = math.prod(params["window_dimensions"]) <= TUNING.largest_window
    return (
        keeps_channels and is_float and is_large and fits and all(a.result_length > 0 for a in axes)
    )


def _max_pool(x: Array, **params: Any) -> Array:
    *axes, _ = _axes(x, params)
    numbers = pixels_met(x[None], axes, [axis.for_each_kernel_entry() for axis in axes])[0]
    wide = jnp.promote_types(x.dtype, jnp.float32)
    shifts = [gathered(x, each, -math.inf, wide) for each in jnp.unstack(numbers, axis=-1)]
    # XLA would otherwise compute the maximum again in each of its readers.
    return lax.optimization_barrier(functools.reduce(lax.max, shifts).astype(x.dtype))


KERNEL = Kernel(names("reduce_window_max")[0], _max_pool, _applies)
