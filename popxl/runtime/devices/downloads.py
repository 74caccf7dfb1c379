"""Getting large arrays to the host.

A GPU copies them through pinned memory, which it writes at the link's speed. On a CPU, a run's
large outputs are handed to the user where they lie.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
from jax import Array

from popxl.lowering.computation import Computation
from popxl.lowering.target import HOST_MEMORY

# For a smaller array, the extra step would cost more than it saves.
_LARGE_BYTES = 1 << 20


def pinned(array: Array) -> Array:
    """Return a copy of `array` in pinned memory, or itself if it is small or there is no room."""
    if array.nbytes < _LARGE_BYTES:
        return array
    try:
        with jax.enable_x64(True):
            copy = jax.device_put(array, array.sharding.with_memory_kind(HOST_MEMORY))
        return copy.block_until_ready()
    except jax.errors.JaxRuntimeError:
        return array  # If the run itself failed, reading the array reports that.


def with_pinned_outputs(
    compiled: Callable[..., Any], computation: Computation
) -> Callable[..., Any]:
    """Return `compiled`, as a function whose large outputs are already on the host."""
    is_pinned = computation.target.pins_downloads and computation.lowered.placement.instances == 1
    if not (is_pinned and _has_large_outputs(computation)):
        return compiled

    def call(*arguments: Any) -> tuple[Any, list[Array]]:
        written, results = compiled(*arguments)
        return written, list(map(pinned, results))

    return call


def output_reader(computation: Computation) -> Callable[[Any], np.ndarray]:
    """Return what makes a writable array, which shares nothing, of each result of a run."""
    is_on_one_cpu = computation.mesh.size == 1 and computation.target.shares_host_memory
    if is_on_one_cpu and _has_large_outputs(computation):
        return _taken_over
    return np.array


def _has_large_outputs(computation: Computation) -> bool:
    types = map(computation.stream_type, computation.lowered.outputs)
    return any(each.size * each.dtype.itemsize >= _LARGE_BYTES for each in types)


def _taken_over(result: Array) -> np.ndarray:
    """Return a writable view of `result`, or a copy if it is small.

    XLA gives each result memory of its own, and no later run reads it.
    """
    view = np.asarray(result)
    if view.nbytes < _LARGE_BYTES:
        return view.copy()
    raw = view.view(np.uint8)  # NumPy's array interface has no names for the types of ml_dtypes.
    writable = raw.__array_interface__ | {"data": (raw.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=writable, owner=raw)).view(view.dtype)
