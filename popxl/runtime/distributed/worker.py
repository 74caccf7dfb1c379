"""A thread for calls into XLA that wait for other instances.

Nothing can interrupt such a call. Its caller stays outside, so that it can watch the links and
raise if the call will never end.
"""

import concurrent.futures
import queue
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class Worker:
    """Makes one call at a time. Unlike an executor's threads, it does not hold up the exit.

    Attributes:
        bell: Gets a byte whenever a call has ended.
    """

    def __init__(self) -> None:
        self.bell, self._button = socket.socketpair()
        self._calls = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]]()
        self._unfinished: set[Future[Any]] = set()
        threading.Thread(target=self._serve, name="popxl-collectives", daemon=True).start()

    def start(self, call: Callable[[], T]) -> Future[T]:
        """Begin `call`."""
        future = Future[T]()
        self._unfinished.add(future)
        self._calls.put((call, future))
        return future

    def becomes_idle(self, seconds: float) -> bool:
        """Return whether every call has ended, or does within `seconds`."""
        return not concurrent.futures.wait(self._unfinished.copy(), seconds).not_done

    def _serve(self) -> None:
        while True:
            self._make(*self._calls.get())  # No local variable keeps the arrays of a run alive.
            self._button.send(b"\0")

    def _make(self, call: Callable[[], Any], future: Future[Any]) -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
        self._unfinished.remove(future)
