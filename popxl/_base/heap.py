"""Giving memory that `malloc` holds back to the system. Without glibc, this does nothing."""

import ctypes
import functools
import mmap
import platform


@functools.cache
def is_glibc() -> bool:
    """Whether the C library is the one whose ways are relied on here."""
    return platform.libc_ver()[0] == "glibc"


@functools.cache
def libc() -> ctypes.CDLL:
    """Return the C library."""
    library = ctypes.CDLL(None, use_errno=True)
    library.malloc.argtypes, library.malloc.restype = [ctypes.c_size_t], ctypes.c_void_p
    library.realloc.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    library.realloc.restype = ctypes.c_void_p
    library.free.argtypes, library.free.restype = [ctypes.c_void_p], None
    library.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    library.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    library.mmap.restype = ctypes.c_ssize_t
    library.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return library


def return_free_memory() -> None:
    """Give back the free memory that glibc would otherwise keep for this process."""
    if is_glibc():
        libc().malloc_trim(0)


def release_pages(address: int, size: int) -> None:
    """Give back the whole pages of a block. They read as zeros until they are written."""
    skipped = -address % mmap.PAGESIZE
    length = (size - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
    if is_glibc() and length > 0:
        libc().madvise(address + skipped, length, mmap.MADV_DONTNEED)
