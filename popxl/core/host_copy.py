"""A variable's data on the host, which every Session of its Ir shares."""

import functools
import weakref
from typing import Protocol

import numpy as np

from popxl._base import mappings, memory_limits, pages
from popxl._base.mappings import Mapping


class DeviceCopy(Protocol):
    """What a host copy knows of one Session's copy of the variable."""

    is_in_sync: bool


class Borrower(Protocol):
    """What reads a host copy where it lies."""

    def move(self, host: "HostCopy", copy: np.ndarray) -> None:
        """Read `copy` from now on, in place of the array of `host`."""


# Those that are the user's files. Several, even of different Irs, may lie in one.
_IN_FILES: weakref.WeakSet["HostCopy"] = weakref.WeakSet()


class HostCopy:
    """The array, and who else may be relying on its content.

    Attributes:
        array: One row for each group, with no such axis if there is only one. Write it only
            through `for_writing`.
        is_declared: Whether the variable was made without data.
        mapping: The file that the array lies in: the user's `np.memmap`, or a checkpoint.
        suspect: What a fault left on a device that has since been detached. It stands in for
            `array`, which keeps the last good value, until that is next written.
        version: Counts the changes, so that a device copy can tell that it is behind.
    """

    def __init__(self, array: np.ndarray, is_declared: bool = False) -> None:
        self.array, self.is_declared, self.mapping = array, is_declared, Mapping.of(array)
        self.suspect: np.ndarray | None = None
        self.version = 0
        self._is_exposed = False
        if self.mapping:
            _IN_FILES.add(self)

    # These sets are made when first used, since each is larger than a node. With `setdefault`,
    # threads that come at once get the same.

    @functools.cached_property
    def device_copies(self) -> weakref.WeakSet[DeviceCopy]:
        """One for each Session."""
        return vars(self).setdefault("device_copies", weakref.WeakSet())

    @functools.cached_property
    def borrowers(self) -> weakref.WeakSet[Borrower]:
        """Those who read `array` where it lies. They see no change but the user's to a file."""
        return vars(self).setdefault("borrowers", weakref.WeakSet())

    @property
    def latest(self) -> np.ndarray:
        """The value that reads and uploads get."""
        if self.mapping:
            self.mapping.require_whole()
        return self.array if self.suspect is None else self.suspect

    @property
    def is_file(self) -> bool:
        """Whether the array is the user's `np.memmap`."""
        return isinstance(self.array, np.memmap)

    @property
    def is_read_only(self) -> bool:
        """Whether it is such a file that cannot be written. Any other array can be replaced."""
        return self.is_file and not self.array.flags.writeable

    @property
    def is_all_zeros(self) -> bool:
        """Whether the latest value is known to have no bit set."""
        return (self._is_blank and self.suspect is None) or pages.is_large_and_zero(self.latest)

    @property
    def _is_blank(self) -> bool:
        return not (self.array.flags.writeable or self.is_file or self.mapping)

    @property
    def can_be_lent(self) -> bool:
        """Whether the array is worth lending to a device, and none of its views can change it."""
        return (
            not self._is_exposed and self.suspect is None and self.array.nbytes >= pages.LARGE_BYTES
        )

    def for_writing(self, is_partial: bool = False) -> np.ndarray:
        """Return the array, all of which the caller is about to overwrite unless `is_partial`."""
        self._reclaim(keeps_content=is_partial)
        if self.mapping:
            self.mapping.require_whole()
            self.mapping.require_room(self.array, is_written=True)
            for host in [host for host in [*_IN_FILES] if host.borrowers and self._overlaps(host)]:
                host._part_with_borrowers()
        self.set_suspect(None)
        pages.prepare_to_fill(self.array)
        return self.array

    def map(self, array: np.ndarray, mapping: Mapping) -> None:
        """Make a checkpoint's read-only pages the array, until it is next written."""
        self.array, self.mapping, self._is_exposed = array, mapping, False
        self.borrowers.clear()
        self.set_suspect(None)

    def set_suspect(self, data: np.ndarray | None) -> None:
        """Make `data` stand in for the array, or go back to the array."""
        self.suspect = data
        self.version += 1

    def spare(self) -> np.ndarray:
        """Return a copy of the latest value."""
        copy = self._blank()
        copy[...] = self.latest
        return copy

    def exposed(self) -> np.ndarray:
        """Return a view of the array for the user, who may write it unless it is a checkpoint's."""
        if not self.mapping:
            self._reclaim(keeps_content=True)
            self._is_exposed = True
        return self.array.view()

    def flush(self) -> None:
        """Write a file through to the disk."""
        if isinstance(self.array, np.memmap) and self.array.flags.writeable:
            self.array.flush()

    def _blank(self) -> np.ndarray:
        """Return zeros like the array. Those for a large file are in a file too, if they can be."""
        if self.mapping and self.array.nbytes >= pages.LARGE_BYTES:
            try:
                return mappings.scratch(self.array.shape, self.array.dtype)
            except OSError:
                if self.array.nbytes > memory_limits.free_bytes() / 2:
                    raise
        return pages.zeros(self.array.shape, self.array.dtype)

    def _reclaim(self, keeps_content: bool) -> None:
        """Make the array writable and our own. Borrowers keep the old one."""
        if self.is_file or (self.array.flags.writeable and not self.borrowers):
            return
        array = self._blank()
        if keeps_content and not self._is_blank:
            pages.prepare_to_fill(array)
            array[...] = self.latest if self.mapping else self.array
        self.array, self.mapping = array, None
        self.borrowers.clear()

    def _overlaps(self, other: "HostCopy") -> bool:
        ours, theirs = self.mapping, other.mapping
        if not (ours and theirs and ours.file and ours.file == theirs.file):
            return other is self
        one, two = ours.span_of(self.array), theirs.span_of(other.array)
        return max(one.start, two.start) < min(one.stop, two.stop)

    def _part_with_borrowers(self) -> None:
        """The file is about to change, so they get a copy."""
        copy = self._blank()
        copy[...] = self.array
        for borrower in [*self.borrowers]:
            borrower.move(self, copy)
        self.borrowers.clear()
