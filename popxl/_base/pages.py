"""Large host arrays in memory pages of their own.

Those are aligned, so that a CPU device can use them where they lie. They go back to the system when
the array is freed, and they take no memory until they are first written.
"""

import contextlib
import mmap

import numpy as np

LARGE_BYTES = 1 << 17
_HEAD_BYTES, _ALIGNMENT = 1 << 12, 64


def copy_of(array: np.ndarray) -> np.ndarray:
    """Return a C-ordered copy of `array`, which has pages of its own if it is large."""
    if array.nbytes < LARGE_BYTES:
        return np.array(array, order="C")
    copy = np.ndarray(
        array.shape, array.dtype, mmap.mmap(-1, array.nbytes, access=mmap.ACCESS_COPY)
    )
    if not is_large_and_zero(array):
        prepare_to_fill(copy)
        copy[...] = array
    return copy


def aligned(array: np.ndarray) -> np.ndarray:
    """Return `array`, or a copy of it, so that a CPU device can use it where it lies."""
    if array.ctypes.data % _ALIGNMENT == 0:
        return array
    raw = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, raw, -raw.ctypes.data % _ALIGNMENT)
    copy[...] = array
    return copy


def prepare_to_fill(array: np.ndarray) -> None:
    """Ask for huge pages for a result of `copy_of`, all of which is about to be written.

    Neighbouring arrays can share a huge page, so one that stays empty must not ask for them.
    """
    if isinstance(array.base, mmap.mmap) and not isinstance(array, np.memmap):
        with contextlib.suppress(AttributeError, OSError):  # Only Linux has them, and may refuse.
            array.base.madvise(mmap.MADV_HUGEPAGE)


def is_large_and_zero(array: np.ndarray) -> bool:
    """Whether `array` is large and contiguous, and has no bit set."""
    if not (array.flags.c_contiguous and array.nbytes >= LARGE_BYTES):
        return False
    bits = array.reshape(-1).view(np.uint8)
    return not (bits[:_HEAD_BYTES].max() or bits.max())
