"""Arrays whose memory is a file's: scratch files of our own, and the user's.

A page that its file cannot back ends the process with SIGBUS, so each such danger is checked first.
"""

import contextlib
import ctypes
import errno
import mmap
import os
import tempfile
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, BinaryIO

import numpy as np
from numpy.typing import DTypeLike

from popxl._base.amounts import with_prefix
from popxl._base.heap import libc

SCRATCH_DIR = "POPXL_SCRATCH_DIR"
_POPULATE_READ, _POPULATE_WRITE = 22, 23  # Linux's advice, which fails where an access would.


@dataclass(frozen=True, eq=False)
class Mapping:
    """The pages of a file, which end at its byte `end`.

    Attributes:
        size: Gives the file's size now.
        file: Its device and inode, if they are known.
    """

    pages: np.ndarray
    path: object
    end: int
    size: Callable[[], int]
    file: tuple[int, int] | None = None

    @classmethod
    def of(cls, array: np.ndarray) -> "Mapping | None":
        """Return the mapping behind a `np.memmap`."""
        pages = getattr(array, "_mmap", None)
        if not isinstance(array, np.memmap) or pages is None:
            return None
        end = array.offset - array.offset % mmap.ALLOCATIONGRANULARITY + len(pages)
        status = array.filename and _status(array.filename)
        file = (status.st_dev, status.st_ino) if status else None
        return cls(np.ndarray(len(pages), np.uint8, pages), array.filename, end, pages.size, file)

    @classmethod
    def for_reading(cls, file: BinaryIO) -> "Mapping":
        """Map all of an open file, which may then be closed."""
        path, mapped = os.path.abspath(file.name), os.fstat(file.fileno())

        def size() -> int:
            now = _status(path)  # What has lost its name is in no danger of being cut.
            return (now if now and os.path.samestat(now, mapped) else mapped).st_size

        return cls(_mapped(file, mapped.st_size, is_writable=False), path, mapped.st_size, size)

    def span_of(self, array: np.ndarray) -> range:
        """Return the bytes of the file that `array` is."""
        start = self.end - len(self.pages) + array.ctypes.data - self.pages.ctypes.data
        return range(start, start + array.nbytes)

    def require_whole(self) -> None:
        """Raise if the file has become too short."""
        if (size := self.size()) < self.end:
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
            return _mapped(file, size, is_writable=True).view(dtype).reshape(shape)
    except OSError as error:
        raise OSError(
            error.errno,
            f"{error.strerror}: {folder} cannot take a scratch file of {with_prefix(size, 'B')}. "
            f"Set {SCRATCH_DIR} to a folder on a disk that has room.",
        ) from None


def _mapped(file: IO[bytes], size: int, is_writable: bool) -> np.ndarray:
    """Python's own `mmap` would hold a descriptor, of which there may be too few."""
    access = mmap.PROT_READ | mmap.PROT_WRITE * is_writable
    if (address := libc().mmap(None, size, access, mmap.MAP_SHARED, file.fileno(), 0)) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    pages = (ctypes.c_char * size).from_address(address)
    weakref.finalize(pages, libc().munmap, address, size).atexit = False
    view = memoryview(pages)
    return np.frombuffer(view if is_writable else view.toreadonly(), np.uint8)


def _status(path: str | os.PathLike[str]) -> os.stat_result | None:
    with contextlib.suppress(OSError):
        return os.stat(path)
    return None
