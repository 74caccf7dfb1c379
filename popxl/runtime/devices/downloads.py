"""Copying large arrays from a GPU through pinned memory, which it writes at the link's speed."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from popxl.lowering.entry import Entry
from popxl.lowering.target import HOST_MEMORY

# For a smaller array, the extra step would cost more than it saves.
_SMALLEST_PINNED_BYTES = 1 << 20


def pinned(array: Array) -> Array:
    """Return a copy of `array` in pinned memory, or itself if it is small or there is no room."""
    if array.nbytes < _SMALLEST_PINNED_BYTES:
        return array
    try:
        with jax.enable_x64(True):
            copy = jax.device_put(array, array.sharding.with_memory_kind(HOST_MEMORY))
        return copy.block_until_ready()
    except jax.errors.JaxRuntimeError:
        return array  # If the run itself failed, reading the array reports that.


def with_pinned_outputs(compiled: Callable[..., Any], entry: Entry) -> Callable[..., Any]:
    """Return `compiled`, as a function whose large outputs are already on the host."""
    types = map(entry.stream_type, entry.lowered.outputs)
    has_large = any(each.size * each.dtype.itemsize >= _SMALLEST_PINNED_BYTES for each in types)
    if not (has_large and entry.target.pins_downloads and entry.lowered.placement.instances == 1):
        return compiled

    def call(*arguments: Any) -> tuple[Any, list[Array]]:
        written, results = compiled(*arguments)
        return written, list(map(pinned, results))

    return call
