"""Keeping the memory of a run's temporaries mapped from one run to the next.

On a CPU, XLA takes them from `malloc` for each run. glibc hands a large block back to the system as
soon as it is freed, so the next run faults every page in again: a third of a transformer's step.
The settings that stop this are process-wide and cannot be undone. But glibc keeps a free gap that
lies below a block in use, and serves later requests from it. So this module makes such a gap.
A small block can settle in it and split it, and runs then fault until it is made again.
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
# Counting page faults slows a short run down, so it pauses for this long after a run with few.
_REST_SECONDS = 0.1


def workspace_for(size: int, input_bytes: int) -> "Workspace | None":
    """Return a workspace for runs that allocate `size` bytes, if one could help.

    An input may be copied twice: to convert it, and to align it.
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
        # The block in use that keeps the gap from being freed.
        self._block_above: int | None = None
        self._faults_before: int | None = None
        self._faulting_runs, self._patience, self._rests_until = 0, 1, 0.0

    def before_run(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        """Start counting page faults, unless a recent run had few. Return the inputs to pass.

        JAX would copy an unaligned input in another thread and then start the run there, out
        of the gap's reach. So that copy is made here.
        """
        is_resting = time.monotonic() < self._rests_until
        self._faults_before = None if is_resting else self._usage().ru_minflt
        return list(map(pages.aligned, inputs))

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
            self._block_above = _make_gap(self._size + self._size // 8 + _SLACK_BYTES)
            self._faulting_runs, self._patience = 0, 2 * self._patience

    def release(self) -> None:
        """Give the gap back to the system."""
        if self._block_above:
            gc.collect(0)  # JAX lets go of the last run's inputs at a collection.
        self._free_gap()
        self._faulting_runs, self._patience = 0, 1

    __del__ = release

    def _free_gap(self) -> None:
        block, self._block_above = self._block_above, None
        if block:
            self._libc.free(block)
            self._libc.malloc_trim(0)


def _make_gap(size: int) -> int | None:
    """Allocate blocks until `size` bytes lie side by side. Free all but the last, and return it."""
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
                return block
            blocks.append(block)
        return None
    finally:
        for block in blocks:
            libc.free(block)
