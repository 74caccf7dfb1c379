"""Stopping a `repeat_while` on Ctrl-C, though no Python handler can run while it goes on.

Python's own C handler writes each signal's number to a pipe, if it is given one. A thread that
sleeps on that pipe raises a flag, which every iteration reads.
"""

import contextlib
import functools
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from popxl.runtime.storage.base import Storage
from popxl.runtime.storage.borrowed import StopFlag
from popxl.runtime.turns import is_stopped_by_ctrl_c

# A run that ends within this time leaves whole state. A second Ctrl-C does not wait.
_GRACE_SECONDS = 1


@dataclass
class _Watch:
    """One run. `pipe` is the one that Python had before, which is owed every signal."""

    flag: np.ndarray | None = None
    pipe: int = -1
    presses: int = 0


_latest, _lock = _Watch(), threading.Lock()


def stoppable(read: Iterable[Storage]) -> Callable[[], contextlib.AbstractContextManager[object]]:
    """Return what makes the block to wait in, for a run that reads this state."""
    flag = next((storage for storage in read if isinstance(storage, StopFlag)), None)
    return functools.partial(_watched, flag) if flag else contextlib.nullcontext


@contextlib.contextmanager
def _watched(flag: StopFlag) -> Iterator[None]:
    global _latest
    flag.bytes[...] = 0
    if not is_stopped_by_ctrl_c():
        yield
        return
    watch = _latest = _Watch(flag.bytes)
    watch.pipe = signal.set_wakeup_fd(_pipe())
    try:
        yield
    except KeyboardInterrupt:
        _stop(watch)
        raise
    finally:
        signal.set_wakeup_fd(watch.pipe)
        with _lock:
            watch.flag = None


@functools.cache
def _pipe() -> int:
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    threading.Thread(target=_listen, args=[reader], name="popxl-ctrl-c", daemon=True).start()
    return writer


def _listen(reader: int) -> None:
    while number := os.read(reader, 1):
        watch = _latest
        with contextlib.suppress(OSError):
            os.write(watch.pipe, number)
        if number[0] == signal.SIGINT:
            watch.presses += 1
            threading.Timer(_GRACE_SECONDS * (watch.presses == 1), _stop, [watch]).start()


def _stop(watch: _Watch) -> None:
    with _lock:
        if watch.flag is not None:
            watch.flag[...] = 1
