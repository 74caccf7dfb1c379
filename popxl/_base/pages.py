"""Large host arrays in memory pages of their own.

Those are aligned, so that a CPU device can use them where they lie. They go back to the system when
the array is freed, and they take no memory until they are first written.
"""

import math
import mmap
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from popxl._base.heap import libc

LARGE_BYTES = 1 << 17
_HEAD_BYTES, _ALIGNMENT = 1 << 12, 64


def zeros(shape: tuple[int, ...], dtype: DTypeLike, is_writable: bool = True) -> np.ndarray:
    """Return zeros. Large ones that cannot be written count against no limit on memory."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < LARGE_BYTES:
        return np.zeros(shape, dtype)
    access = mmap.PROT_READ | mmap.PROT_WRITE * is_writable
    return np.ndarray(shape, dtype, mmap.mmap(-1, size, mmap.MAP_PRIVATE, access))


def copy_of(array: np.ndarray) -> np.ndarray:
    """Return a C-ordered copy of `array`, which has pages of its own if it is large."""
    if array.nbytes < LARGE_BYTES:
        return np.array(array, order="C")
    copy = zeros(array.shape, array.dtype)
    if not is_large_and_zero(array):
        prepare_to_fill(copy)
        copy[...] = array
    return copy


def is_aligned(array: np.ndarray) -> bool:
    """Whether a CPU device can use `array` where it lies."""
    return array.ctypes.data % _ALIGNMENT == 0


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return zeros that are aligned, however few they are."""
    raw = zeros((math.prod(shape) * np.dtype(dtype).itemsize + _ALIGNMENT,), np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % _ALIGNMENT)


def prepare_to_fill(array: np.ndarray) -> None:
    """Ask for huge pages for a part of `zeros`, all of which is about to be written.

    Neighbouring arrays can share a huge page, so one that stays empty must not ask for them.
    """
    is_ours = isinstance(owner_of(array), mmap.mmap) and not isinstance(array, np.memmap)
    if is_ours and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = array.ctypes.data % mmap.PAGESIZE
        libc().madvise(array.ctypes.data - skipped, skipped + array.nbytes, mmap.MADV_HUGEPAGE)


def is_large_and_zero(array: np.ndarray) -> bool:
    """Whether `array` is large and contiguous, and has no bit set."""
    if not (array.flags.c_contiguous and array.nbytes >= LARGE_BYTES):
        return False
    bits = array.reshape(-1).view(np.uint8)
    return not (bits[:_HEAD_BYTES].max() or bits.max())


def owner_of(array: Any) -> Any:
    """Return the object whose memory `array` is a view of."""
    while getattr(array, "base", None) is not None:
        array = array.base
    return array


def rebased(part: np.ndarray, old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Return the view of `new` that `part` is of `old`, or else `part`."""
    if 0 <= (offset := part.ctypes.data - old.ctypes.data) < old.nbytes:
        return np.ndarray(
            part.shape, part.dtype, new.reshape(-1).view(np.uint8), offset, part.strides
        )
    return part
