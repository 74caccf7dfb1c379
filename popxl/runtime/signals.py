"""Deferring Ctrl-C and SIGTERM while state is half updated."""

import contextlib
import ctypes

# The public `signal` module converts handlers to enums, which alone takes as long as a small run.
from _signal import SIGINT, SIGTERM, getsignal, signal  # type: ignore[import-not-found]
from collections.abc import Iterator
from types import FrameType
from typing import Any

_sigaction = ctypes.PyDLL(None).sigaction
# This has room for any platform's `struct sigaction`, whose first field is the C handler.
_Action = ctypes.c_size_t * 32


class _Deferral:
    """Replaces the Python handler of one signal for a while, and leaves its C handler alone.

    Setting a Python handler also installs CPython's own C handler. That would remove one that
    `faulthandler` or another library has put in front of it, so such a handler is put back.
    """

    def __init__(self, number: int) -> None:
        self._number = number
        self._handler: Any = None
        self._pending: list[FrameType | None] = []
        self._action = _Action()
        self._cpython_handler: int | None = None

    def start(self) -> None:
        self._handler = getsignal(self._number)
        if not callable(self._handler):
            return
        _sigaction(self._number, None, self._action)
        try:
            self._install(self._receive)
        except ValueError:  # This is not the main thread, so no handler runs here.
            self._handler = None

    def stop(self) -> None:
        if callable(self._handler):
            self._install(self._handler)

    def deliver(self) -> None:
        if self._pending:
            self._handler(self._number, self._pending.pop())

    def _install(self, handler: Any) -> None:
        signal(self._number, handler)
        if self._action[0] != self._cpython_handler:
            replaced = _Action()
            _sigaction(self._number, self._action, replaced)
            self._cpython_handler = replaced[0]

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if self._pending:
            self._pending.clear()
            self._handler(number, frame)
        else:
            self._pending.append(frame)


class SignalGate:
    """While it is shut, the Python handlers of SIGINT and SIGTERM wait, unless one comes twice.

    A handler runs between any two bytecodes, so no `try` can protect what a call returns.
    """

    def __init__(self) -> None:
        self._interrupt, self._terminate = _Deferral(SIGINT), _Deferral(SIGTERM)

    def shut(self) -> None:
        """Start holding signals back."""
        self._interrupt.start()
        self._terminate.start()

    def open(self) -> None:
        """Put the handlers back, and run those whose signal came."""
        # SIGINT is deferred first and restored last, so Ctrl-C cannot leave SIGTERM deferred.
        self._terminate.stop()
        self._interrupt.stop()
        self._terminate.deliver()
        self._interrupt.deliver()


@contextlib.contextmanager
def signals_held() -> Iterator[None]:
    """Keep a gate shut for the block."""
    gate = SignalGate()
    gate.shut()
    try:
        yield
    finally:
        gate.open()
