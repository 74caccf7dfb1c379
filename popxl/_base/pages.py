"""Large host arrays in memory pages of their own.

Those are aligned, so that a CPU device can use them where they lie. They go back to the system when
the array is freed, and they take no memory until they are first written.
"""

import contextlib
import mmap

import numpy as np

LARGE_BYTES = 1 << 18
_HEAD_BYTES = 1 << 12


def copy_of(array: np.ndarray) -> np.ndarray:
    """Return a C-ordered copy of `array`, which has pages of its own if it is large."""
    if array.nbytes < LARGE_BYTES:
        return np.array(array, order="C")
    pages = mmap.mmap(-1, array.nbytes, access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):  # Only Linux has these, and may refuse.
        pages.madvise(mmap.MADV_HUGEPAGE)
    copy = np.ndarray(array.shape, array.dtype, pages)
    if not _is_all_zero_bits(array):
        copy[...] = array
    return copy


def _is_all_zero_bits(array: np.ndarray) -> bool:
    if not array.flags.c_contiguous:
        return False
    bits = array.reshape(-1).view(np.uint8)
    return not (bits[:_HEAD_BYTES].max() or bits.max())
