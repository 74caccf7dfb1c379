"""Input arrays that the host and the CPU device share."""

import math
from typing import Any

import jax
import numpy as np

_ALIGNMENT = 64
# A run with a larger input uses no inbox, since that would take much memory and save little time.
# On jax 0.10 a long copy even loses time: XLA's idle threads go to sleep, and are slow to wake.
_LARGEST_BYTES = 1 << (22 if jax.__version_info__ >= (0, 11) else 17)


def inbox_for(typed: jax.ShapeDtypeStruct) -> tuple[np.ndarray, Any] | None:
    """Return a NumPy array and a device array with the same memory, if there can be such a pair.

    Wrapping a NumPy array takes JAX a third of a small call's time, whereas copying into the inbox
    takes next to none. It may be written only while no run is under way.
    """
    device, *others = typed.sharding.device_set
    size = math.prod(typed.shape) * typed.dtype.itemsize
    if others or device.platform != "cpu" or not 0 < size <= _LARGEST_BYTES:
        return None
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    host = np.ndarray(typed.shape, typed.dtype, raw, -raw.ctypes.data % _ALIGNMENT)
    with jax.enable_x64(True):
        array = jax.device_put(host, typed.sharding)
    return (host, array) if array.unsafe_buffer_pointer() == host.ctypes.data else None
