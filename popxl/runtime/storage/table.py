"""A remote buffer as one array, with a row for each entry."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import Sharding

from popxl.core.ir import Slot, Weight
from popxl.lowering.target import HOST_MEMORY
from popxl.runtime.storage.base import Storage
from popxl.runtime.storage.weight_layout import content_for

# A larger table is filled slot by slot, rather than from a second copy on the host.
_LARGEST_STAGED_BYTES = 1 << 26


class Table(Storage):
    """Entries that hold no variable start as zeros."""

    def upload(self, weights: Sequence[Weight]) -> None:
        """See `Storage.upload`."""
        slots = {
            weight.location.offset: weight
            for weight in weights
            if isinstance(weight.location, Slot)
        }
        if self.array is not None:
            for offset, weight in slots.items():
                table, self.array = self.array, None  # It is consumed, even by a write that fails.
                self.array = self._filled(table, offset, weight)
        elif math.prod(self._type.shape) * self._type.dtype.itemsize <= _LARGEST_STAGED_BYTES:
            self.array = self._new(slots)
        else:
            table = self._new({})
            for offset, weight in slots.items():
                table = self._filled(table, offset, weight)
            self.array = table

    def _new(self, slots: dict[int, Weight]) -> Array:
        def table(replica: int) -> np.ndarray:
            rows = np.zeros(self._temp.shape, self._temp.dtype._native)
            for offset, weight in slots.items():
                rows[offset] = content_for(weight, replica).view(rows.dtype)
            return rows

        return self._put(table, self._type.sharding.memory_kind)

    def _filled(self, table: Array, offset: int, weight: Weight) -> Array:
        row = self._put(lambda replica: content_for(weight, replica)[None])
        write = _slot_writer(table.sharding, row.ndim - len(self._temp.shape))
        return write(table, row, np.uint32(offset)).block_until_ready()


@functools.lru_cache(maxsize=16)
def _slot_writer(sharding: Sharding, axis: int) -> Callable[..., Array]:
    def write(table: Array, row: Array, offset: Array) -> Array:
        if sharding.memory_kind == HOST_MEMORY:
            row = jax.device_put(row, jax.memory.Space.Host)
        return lax.dynamic_update_slice_in_dim(
            table, row, offset, axis, allow_negative_indices=False
        )

    return jax.jit(write, donate_argnums=0, out_shardings=sharding)
