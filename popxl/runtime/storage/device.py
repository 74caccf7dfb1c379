"""State in an array of its own on each device."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array

from popxl._base import heap, pages
from popxl.core.ir import Weight
from popxl.runtime.storage.base import Storage, holds_data
from popxl.runtime.storage.weight_layout import content_for


class DeviceVariable(Storage):
    """A variable, or each replica's shard of one."""

    def upload(self, weights: Sequence[Weight]) -> None:
        """See `Storage.upload`."""
        for weight in weights:
            self.release()  # First, so that there is never a third copy.
            self.array = self._put(functools.partial(content_for, weight))

    def _block(self, data: np.ndarray, target: Any) -> Array:
        array = super()._block(data, target)
        if self._computation.target.shares_host_memory and pages.is_large_and_zero(data):
            # A key/value cache, say, then takes memory only as it fills.
            heap.release_pages(array.unsafe_buffer_pointer(), data.nbytes)
        return array


class DeviceCounter(Storage):
    """The count of stochastic roundings. It outlives a detach, so that no bits are used twice."""

    _count = np.zeros((), np.uint64)

    def upload(self, weights: Sequence[Weight]) -> None:
        """See `Storage.upload`."""
        if self.array is None:
            self.array = self._put(lambda replica: self._count)

    def release(self) -> None:
        """See `Storage.release`."""
        if holds_data(self.array):
            self._count = np.array(self.array.addressable_data(0)).reshape(())
        super().release()
