"""Keeping the memory of a run's temporaries mapped from one run to the next.

On a CPU, XLA takes them from `malloc` for each run. glibc hands a large block back to the system as
soon as it is freed, so the next run faults every page in again: a third of a transformer's step.
The settings that stop this are process-wide and cannot be undone. But glibc keeps a free gap that
lies below a block in use, and serves later requests from it. So this module makes such a gap.
A small block can settle in it and split it. Most are the scraps that aligning the temporaries cuts
off, and are merged before the next run. After any other, runs fault until the gap is made again.
"""

import functools
import gc
import mmap
import time

import numpy as np

from popxl._base import heap, pages

_SMALLEST_BYTES = 1 << 20
# Small enough that glibc takes it from the heap, and does not map it on its own.
_BLOCK_BYTES = 120 << 10
_MOST_HEADER_BYTES = 32
# For the other requests that the gap will serve.
_SLACK_BYTES = 8 << 20
# Aligning a block to 64 bytes cuts off scraps of these sizes. A thread caches 7 freed blocks of
# each small size, and those count as in use.
_SCRAP_BYTES, _CACHED_BLOCKS, _UNCACHED_BYTES = range(24, 105, 16), 7, 1 << 11
# Counting page faults slows a short run down, so it pauses for this long after a run with few.
_REST_SECONDS = 0.1


def workspace_for(size: int, input_bytes: int) -> "Workspace | None":
    """Return a workspace for runs that allocate `size` bytes, if one could help.

    An input may be converted too, while JAX still holds the last run's.
    """
    is_worth_it = size >= _SMALLEST_BYTES and heap.is_glibc()
    return Workspace(size + 2 * input_bytes) if is_worth_it else None


class Workspace:
    """Makes a gap once runs keep faulting, and again if something else has moved into it.

    Each attempt doubles the number of such runs that it waits for, so one that fails costs little.
    """

    def __init__(self, size: int) -> None:
        import resource  # Imported here, because only Unix has this module.

        self._usage = functools.partial(resource.getrusage, resource.RUSAGE_SELF)
        self._size, self._libc = size, heap.libc()
        # The free addresses. The block in use that keeps glibc from returning them is at `stop`.
        self._gap = range(0)
        self._copies: dict[int, np.ndarray] = {}
        self._faults_before: int | None = None
        self._faulting_runs, self._patience, self._rests_until = 0, 1, 0.0

    def before_run(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        """Start counting page faults, unless a recent run had few. Return the inputs to pass.

        JAX would copy an unaligned input in another thread and then start the run there, out
        of the gap's reach. So that copy is made here.
        """
        # Smaller temporaries fit into the slack, however the rest of the gap is split.
        if self._gap and self._size > _SLACK_BYTES:
            _merge_scraps(self._gap)
        is_resting = time.monotonic() < self._rests_until
        self._faults_before = None if is_resting else self._usage().ru_minflt
        return [x if pages.is_aligned(x) else self._staged(i, x) for i, x in enumerate(inputs)]

    def _staged(self, index: int, array: np.ndarray) -> np.ndarray:
        # JAX holds on to an input for a while, so new copies would pile up in the gap.
        if index not in self._copies:
            self._copies[index] = pages.aligned_zeros(array.shape, array.dtype)
        self._copies[index][...] = array
        return self._copies[index]

    def after_run(self) -> None:
        """Make a gap if it is time to."""
        if self._faults_before is None:
            return
        if (self._usage().ru_minflt - self._faults_before) * mmap.PAGESIZE <= self._size // 8:
            self._rests_until = time.monotonic() + _REST_SECONDS
            return
        self._faulting_runs += 1
        if self._faulting_runs > self._patience:
            self._free_gap()
            self._gap = _make_gap(self._size + self._size // 8 + _SLACK_BYTES)
            self._faulting_runs, self._patience = 0, 2 * self._patience

    def release(self) -> None:
        """Give the gap back to the system."""
        is_holding = self._gap or self._copies
        self._copies.clear()
        if is_holding:
            gc.collect(0)  # JAX lets go of the last run's inputs at a collection.
        self._free_gap()
        self._faulting_runs, self._patience = 0, 1

    __del__ = release

    def _free_gap(self) -> None:
        gap, self._gap = self._gap, range(0)
        if gap:
            self._libc.free(gap.stop)
            self._libc.malloc_trim(0)


def _make_gap(size: int) -> range:
    """Allocate blocks until `size` bytes lie side by side, and free all but the last."""
    libc, blocks, start = heap.libc(), list[int](), 0
    try:
        # Older gaps are filled first. Other allocators, and other threads' heaps, may never do.
        for _ in range(4 * size // _BLOCK_BYTES):
            if not (block := libc.malloc(_BLOCK_BYTES)):
                break
            if not (blocks and 0 <= block - blocks[-1] - _BLOCK_BYTES <= _MOST_HEADER_BYTES):
                start = block
            if block - start >= size:
                libc.madvise(start - start % mmap.PAGESIZE, size, mmap.MADV_HUGEPAGE)
                return range(start, block)
            blocks.append(block)
        return range(0)
    finally:
        for block in blocks:
            libc.free(block)


def _merge_scraps(gap: range) -> None:
    """Grow each cached block that lies in `gap` until it is too large to cache, and free it."""
    libc = heap.libc()
    blocks = [libc.malloc(size) for size in _SCRAP_BYTES for _ in range(_CACHED_BLOCKS)]
    for block in sorted(filter(None, blocks), reverse=True):
        libc.free(libc.realloc(block, _UNCACHED_BYTES) if block in gap else block)
