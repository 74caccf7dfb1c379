"""Fetching from memory a little at a time, while a loop computes.

A CPU has only a dozen requests in flight, so a burst of prefetches stalls it as loads would. They
are put in a queue instead, and each turn of the loop takes a few.
"""

from popxl.targets.cpu.native.builder import (
    INDEX,
    Number,
    Pointer,
    Value,
    Variable,
    array,
    constant,
    loop,
)

CACHE_LINE = 64
_AT_ONCE = 4  # The addresses that one store adds.


class Prefetches:
    """A queue of at most `size` cache lines, of which a loop takes at most `taken`."""

    def __init__(self, size: int, taken: int) -> None:
        self._addresses, self._end = array(INDEX, size + _AT_ONCE), Variable(constant(0))
        # A place that is not filled names a line at hand. An invalid address takes long to reject.
        for i in loop(0, taken, _AT_ONCE):
            (self._addresses + i).store(self._addresses.address.spread(_AT_ONCE))

    def add(self, place: Pointer, length: Number) -> None:
        """Queue the lines of `length` bytes."""
        count, offsets = (length + CACHE_LINE - 1) // CACHE_LINE, range(_AT_ONCE)
        first = place.address + constant([i * CACHE_LINE for i in offsets])
        for line in loop(0, count, _AT_ONCE):
            (self._addresses + (self._end.value + line)).store(first + line * CACHE_LINE)
        self._end.value += count

    def taken(self, count: Value) -> Pointer:
        """Empty the queue, and return `count` addresses. Any further ones are asked for now."""
        for i in loop(count, self._end.value):
            fetch(self._addresses + i)
        self._end.value = constant(0)
        return self._addresses


def fetch(queued: Pointer) -> None:
    """Ask for the line whose address lies there."""
    queued.pointer().prefetch(is_for_later=True)
