"""Letting other threads and signal handlers in only between two calls on a Session."""

import ctypes
import os
import threading

# The public `signal` module converts handlers to enums, which alone takes as long as a small run.
from _signal import (  # type: ignore[import-not-found]
    SIGINT,
    default_int_handler,
    getsignal,
    signal,
    valid_signals,
)
from itertools import compress
from types import FrameType
from typing import Any

_SIGNALS = sorted(valid_signals())
_sigaction = ctypes.PyDLL(None).sigaction
# This has room for any platform's `struct sigaction`.
_Action = ctypes.c_size_t * 32


class FairLock:
    """A reentrant lock that a thread cannot take back while another is waiting for it.

    With a plain one, a loop of runs would keep a thread that wants to save waiting for many.
    """

    def __init__(self) -> None:
        self._lock, self._queue = threading.RLock(), threading.RLock()

    def __enter__(self) -> None:
        if self._lock._is_owned():  # type: ignore[attr-defined]
            self._lock.acquire()
        else:
            with self._queue:
                self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


class DeferredSignals:
    """In this block, the Python handlers of all signals wait for its end.

    A handler runs between any two bytecodes, so no `try` could protect the state from it. A second
    Ctrl-C raises KeyboardInterrupt at once, unless this block is inside another.
    """

    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._pending: dict[int, FrameType | None] = {}
        self._process: int | None = None

    def __enter__(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return  # No handler runs here.
        try:
            for number in compress(_SIGNALS, map(callable, map(getsignal, _SIGNALS))):
                self._handlers[number] = getsignal(number)
                _set_python_handler(number, self._receive)
            self._process = os.getpid()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        self._process = None
        try:
            for number, handler in self._handlers.items():
                if getsignal(number) == self._receive:
                    _set_python_handler(number, handler)
            while self._pending:
                number = next(iter(self._pending))
                self._handlers[number](number, self._pending.pop(number))
        except BaseException:
            self.__exit__()  # One handler has raised, and the others still have their due.
            raise

    def _receive(self, number: int, frame: FrameType | None) -> None:
        handler = self._handlers[number]
        is_second_ctrl_c = handler is default_int_handler and number in self._pending
        # A child that is forked meanwhile inherits this handler, and never leaves the block.
        if is_second_ctrl_c or self._process != os.getpid():
            self._pending.pop(number, None)
            handler(number, frame)
        else:
            self._pending[number] = frame


def is_stopped_by_ctrl_c() -> bool:
    """Whether Ctrl-C raises KeyboardInterrupt in this thread, once it is no longer deferred."""
    handler = getsignal(SIGINT)
    while isinstance(deferred := getattr(handler, "__self__", None), DeferredSignals):
        handler = deferred._handlers[SIGINT]
    return handler is default_int_handler and threading.current_thread() is threading.main_thread()


def _set_python_handler(number: int, handler: Any) -> None:
    """Like `signal.signal`, but keep flags such as SA_RESTART, and a C handler that is in front."""
    action = _Action()
    _sigaction(number, None, action)
    try:
        signal(number, handler)
    finally:
        _sigaction(number, action, None)
