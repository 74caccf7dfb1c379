"""A remote buffer that a GPU keeps in the host's pinned memory."""

from collections.abc import Callable

import jax
import numpy as np
from jax import Array

from popxl.runtime.storage.table import Table
from popxl.targets.gpu import host_memory

_fetch = jax.jit(host_memory.fetch)


class Pinned(Table):
    """It is read an entry at a time, because NumPy would copy the whole table."""

    def _reader(self, block: Array) -> Callable[..., np.ndarray]:
        def read(*index: int) -> np.ndarray:
            with jax.enable_x64(True):
                return self._downloaded(_fetch(block, *index))

        return read
