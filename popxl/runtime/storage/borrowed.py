"""State that a CPU only reads, and so can read where it lies."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from popxl._base import pages
from popxl.core.host_copy import HostCopy
from popxl.core.ir import Weight
from popxl.runtime.storage.base import Storage
from popxl.runtime.storage.device import DeviceVariable
from popxl.runtime.storage.weight_layout import content_for


class Borrowed(DeviceVariable):
    """It borrows the host copy if that can be lent, and otherwise makes a copy."""

    _lender: HostCopy | None = None

    def upload(self, weights: Sequence[Weight]) -> None:
        """See `Storage.upload`."""
        for weight in weights:
            self.release()
            if weight.host_copy.can_be_lent:
                self._lender = weight.host_copy
                self._lender.borrowers.add(self)
            self._content = functools.partial(content_for, weight)
            self.array = self._put(self._content)

    def move(self, host: HostCopy, copy: np.ndarray) -> None:
        """See `Borrower.move`."""
        with jax.enable_x64(True):
            self.array = self._put(lambda i: pages.rebased(self._content(i), host.array, copy))

    def host_bytes(self, weights: Sequence[Weight]) -> int:
        """See `Storage.host_bytes`."""
        return 0 if all(w.host_copy.can_be_lent for w in weights) else super().host_bytes(weights)

    def release(self) -> None:
        """See `Storage.release`."""
        super().release()
        if self._lender:
            self._lender.borrowers.discard(self)
            self._lender = None

    def _block(self, data: np.ndarray, target: Any) -> Array:
        if self._lender is None:
            return super()._block(data, target)
        return jax.device_put(data, target).block_until_ready()


class StopFlag(Storage):
    """What stops a `repeat_while`. A CPU reads `bytes` where they lie, even during a run."""

    bytes = np.zeros(0)

    def upload(self, weights: Sequence[Weight]) -> None:
        """See `Storage.upload`."""
        if self.array is None:
            self.bytes = pages.aligned_zeros(self._temp.shape, self._temp.dtype._native)
            self.array = self._put(lambda replica: self.bytes)

    def _block(self, data: np.ndarray, target: Any) -> Array:
        return jax.device_put(data, target).block_until_ready()
