"""A variable's data on the host, which every Session of its Ir shares."""

import weakref
from typing import Protocol

import numpy as np

from popxl._base import pages


class DeviceCopy(Protocol):
    """What a host copy knows of one Session's copy of the variable."""

    is_in_sync: bool


class HostCopy:
    """The array, and who else may be relying on its content.

    Attributes:
        array: One row for each group, with no such axis if there is only one. Write it only
            through `for_writing`.
        suspect: What a fault left on a device that has since been detached. It stands in for
            `array`, which keeps the last good value, until that is next written.
        version: Counts the changes, so that a device copy can tell that it is behind.
        borrowers: Those who read `array` where it lies, and must not see it change.
    """

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self.suspect: np.ndarray | None = None
        self.version = 0
        self.device_copies: weakref.WeakSet[DeviceCopy] = weakref.WeakSet()
        self.borrowers: weakref.WeakSet[object] = weakref.WeakSet()
        self._is_exposed = False

    @property
    def latest(self) -> np.ndarray:
        """The value that reads and uploads get."""
        return self.array if self.suspect is None else self.suspect

    @property
    def is_file(self) -> bool:
        """Whether the array is the user's `np.memmap`."""
        return isinstance(self.array, np.memmap)

    @property
    def can_be_lent(self) -> bool:
        """Whether the array is worth lending to a device, and cannot change behind our back."""
        is_private = not (self._is_exposed or self.is_file) and self.suspect is None
        return is_private and self.array.nbytes >= pages.LARGE_BYTES

    def for_writing(self) -> np.ndarray:
        """Return the array, all of which the caller is about to overwrite."""
        self._reclaim()
        self.set_suspect(None)
        pages.prepare_to_fill(self.array)
        return self.array

    def set_suspect(self, data: np.ndarray | None) -> None:
        """Make `data` stand in for the array, or go back to the array."""
        self.suspect = data
        self.version += 1

    def exposed(self) -> np.ndarray:
        """Return a view of the array for the user, who may write it at any time."""
        self._reclaim()
        self._is_exposed = True
        return self.array.view()

    def flush(self) -> None:
        """Write a file through to the disk."""
        if isinstance(self.array, np.memmap) and self.array.flags.writeable:
            self.array.flush()

    def _reclaim(self) -> None:
        if self.borrowers:  # They keep the old array.
            self.array = pages.copy_of(self.array)
            self.borrowers.clear()
