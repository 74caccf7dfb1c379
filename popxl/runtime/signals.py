"""Keeping Ctrl-C out of the moments when state is neither the old nor the new."""

# The public `signal` module converts handlers to enums, which alone takes as long as a small run.
import _signal  # type: ignore[import-not-found]
from collections.abc import Callable
from types import FrameType

_HELD = (_signal.SIGINT, _signal.SIGTERM)


class HeldSignals:
    """A block that the Python handlers of SIGINT and SIGTERM wait for, unless a signal comes twice.

    A handler runs between any two bytecodes, so no `try` can protect what a call returns.
    """

    __slots__ = ("_arrived", "_handlers")

    def __enter__(self) -> None:
        self._arrived: dict[int, FrameType | None] = {}
        self._handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
        for number in _HELD:
            if callable(handler := _signal.getsignal(number)):
                self._handlers[number] = handler
                try:
                    _signal.signal(number, self._receive)
                except ValueError:  # This is not the main thread, so no handler runs here.
                    self._handlers.clear()
                    return

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if number in self._arrived:
            del self._arrived[number]
            self._handlers[number](number, frame)
        else:
            self._arrived[number] = frame

    def __exit__(self, *exception: object) -> None:
        # SIGINT is taken first and given back last, so Ctrl-C cannot strand the other.
        for number in reversed(self._handlers):
            _signal.signal(number, self._handlers[number])
        while self._arrived:
            number, frame = self._arrived.popitem()
            self._handlers[number](number, frame)
