"""Keeping Ctrl-C out of the moments when state is neither the old nor the new."""

import contextlib

# The public `signal` module converts handlers to enums, which alone takes as long as a small run.
from _signal import SIGINT, SIGTERM, getsignal, signal  # type: ignore[import-not-found]
from collections.abc import Iterator
from types import FrameType
from typing import Any


class SignalGate:
    """While it is shut, the Python handlers of SIGINT and SIGTERM wait, unless one comes twice.

    A handler runs between any two bytecodes, so no `try` can protect what a call returns.
    """

    def __init__(self) -> None:
        self._on_interrupt: Any = None
        self._on_terminate: Any = None
        self._waiting: dict[int, FrameType | None] = {}

    def shut(self) -> None:
        """Start holding signals back."""
        self._on_interrupt, self._on_terminate = getsignal(SIGINT), getsignal(SIGTERM)
        try:
            if callable(self._on_interrupt):
                signal(SIGINT, self._receive)
            if callable(self._on_terminate):
                signal(SIGTERM, self._receive)
        except ValueError:  # This is not the main thread, so no handler runs here.
            self._on_interrupt = self._on_terminate = None

    def open(self) -> None:
        """Put the handlers back, and run those whose signal came."""
        # SIGINT is taken first and given back last, so Ctrl-C cannot strand the other.
        if callable(self._on_terminate):
            signal(SIGTERM, self._on_terminate)
        if callable(self._on_interrupt):
            signal(SIGINT, self._on_interrupt)
        while self._waiting:
            self._deliver(*self._waiting.popitem())

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if number in self._waiting:
            del self._waiting[number]
            self._deliver(number, frame)
        else:
            self._waiting[number] = frame

    def _deliver(self, number: int, frame: FrameType | None) -> None:
        (self._on_interrupt if number == SIGINT else self._on_terminate)(number, frame)


@contextlib.contextmanager
def signals_held() -> Iterator[None]:
    """Keep a gate shut for the block."""
    gate = SignalGate()
    gate.shut()
    try:
        yield
    finally:
        gate.open()
