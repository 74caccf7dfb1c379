"""Input arrays that the host and the CPU device share."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from popxl._base import heap

_ALIGNMENT = 64
# For a larger input, an inbox would take much memory and save little time. On jax 0.10 a long copy
# even loses time in a short run: XLA's idle threads go to sleep, and are slow to wake.
_LARGEST_BYTES = 1 << (22 if jax.__version_info__ >= (0, 11) else 17)
# But JAX may copy an unaligned input in another thread and then start the run there, out of reach
# of its `Workspace`, as 0.10 does. That costs more than any copy in a run that allocates this much.
_LARGE_RUN_BYTES = 1 << 23


class Inbox(NamedTuple):
    """A NumPy array and a device array with the same memory.

    Wrapping a NumPy array takes JAX a third of a small call's time, whereas copying into an inbox
    takes next to none. It may be written only while no run is under way.
    """

    host: np.ndarray
    device: Any

    def filled(self, data: np.ndarray) -> Any:
        """Return the device array, which now holds `data`."""
        self.host[...] = data
        return self.device

    def release(self) -> None:
        """Give its memory back to the system, until it is next filled."""
        heap.release_pages(self.host.ctypes.data, self.host.nbytes)


def inboxes_for(types: Sequence[jax.ShapeDtypeStruct], run_bytes: int) -> list[Inbox | None]:
    """Return an inbox for each input that gains from one, given what a run allocates."""
    sizes = [math.prod(each.shape) * each.dtype.itemsize for each in types]
    # Inboxes may add half to the memory of such a run.
    is_large_run = run_bytes >= max(_LARGE_RUN_BYTES, 2 * sum(sizes))
    return [
        _inbox(typed, size) if size and (size <= _LARGEST_BYTES or is_large_run) else None
        for typed, size in zip(types, sizes, strict=True)
    ]


def _inbox(typed: jax.ShapeDtypeStruct, size: int) -> Inbox | None:
    device, *others = typed.sharding.device_set
    if others or device.platform != "cpu":
        return None
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    host = np.ndarray(typed.shape, typed.dtype, raw, -raw.ctypes.data % _ALIGNMENT)
    with jax.enable_x64(True):
        array = jax.device_put(host, typed.sharding)
    return Inbox(host, array) if array.unsafe_buffer_pointer() == host.ctypes.data else None
