"""Arrays whose memory is a file's: scratch files of our own, and the user's.

A page that its file cannot back ends the process with SIGBUS, so each such danger is checked first.
"""

import ctypes
import errno
import mmap
import os
import tempfile
import weakref
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from popxl._base.amounts import with_prefix
from popxl._base.heap import libc

SCRATCH_DIR = "POPXL_SCRATCH_DIR"
_POPULATE_READ, _POPULATE_WRITE = 22, 23  # Linux's advice, which fails where an access would.


class Mapping(NamedTuple):
    """The pages of a file, which end at its byte `end`."""

    pages: mmap.mmap
    path: object
    end: int

    @classmethod
    def of(cls, array: np.ndarray) -> "Mapping | None":
        """Return the mapping behind a `np.memmap`."""
        pages = getattr(array, "_mmap", None)
        if not isinstance(array, np.memmap) or pages is None:
            return None
        start = array.offset - array.offset % mmap.ALLOCATIONGRANULARITY
        return cls(pages, array.filename, start + len(pages))

    def require_whole(self) -> None:
        """Raise if the file has become too short."""
        if (size := self.pages.size()) < self.end:
            raise OSError(
                f"{self.path} is mapped up to byte {self.end:,}, but has been cut to {size:,}. "
                "Restore it. To replace a mapped file, write a new one and rename that."
            )

    def require_room(self, array: np.ndarray, is_written: bool) -> None:
        """Raise unless the disk has room for all of `array`, which may lie in a sparse file."""
        skipped, advice = (
            array.ctypes.data % mmap.PAGESIZE,
            _POPULATE_WRITE if is_written else _POPULATE_READ,
        )
        failed = libc().madvise(array.ctypes.data - skipped, skipped + array.nbytes, advice)
        if failed and ctypes.get_errno() == errno.EFAULT:
            raise OSError(errno.ENOSPC, "The disk is full. Free some space for", str(self.path))


def scratch(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return zeros in a file that has no name, and goes away with them."""
    # /tmp is often held in memory.
    usual = "/var/tmp" if os.access("/var/tmp", os.W_OK) else tempfile.gettempdir()
    folder = os.path.expanduser(os.environ.get(SCRATCH_DIR) or os.environ.get("TMPDIR") or usual)
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            getattr(os, "posix_fallocate", lambda fd, _, n: os.truncate(fd, n))(
                file.fileno(), 0, size
            )
            # Python's own `mmap` would hold a descriptor, of which there may be too few.
            address = libc().mmap(
                None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, file.fileno(), 0
            )
            if address == -1:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    except OSError as error:
        raise OSError(
            error.errno,
            f"{error.strerror}: {folder} cannot take a scratch file of {with_prefix(size, 'B')}. "
            f"Set {SCRATCH_DIR} to a folder on a disk that has room.",
        ) from None
    pages = (ctypes.c_char * size).from_address(address)
    weakref.finalize(pages, libc().munmap, address, size).atexit = False
    return np.frombuffer(memoryview(pages), dtype).reshape(shape)
