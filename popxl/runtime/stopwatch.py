"""A line on stderr that shows that something slow is under way."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from typing import TextIO

_FIRST_SHOWN_AFTER_SECONDS = 2.0
_FIRST_LOGGED_AFTER_SECONDS = 5.0


@contextlib.contextmanager
def shown_if_slow(activity: str, in_logs_too: bool = False) -> Iterator[None]:
    """Count the block's seconds on stderr, if that is a terminal, and wipe the line at the end.

    With `in_logs_too`, a stderr that is a pipe or a file gets whole lines, at growing intervals.
    """
    is_terminal = _is_terminal(sys.stderr)
    if not is_terminal and not in_logs_too:
        yield
        return
    done, show = threading.Event(), _count if is_terminal else _log_lines
    counter = threading.Thread(target=show, args=(activity, sys.stderr, done), daemon=True)
    with contextlib.suppress(RuntimeError):  # Early Python 3.12 starts no thread in `atexit`.
        counter.start()
    try:
        yield
    finally:
        done.set()
        if counter.is_alive():
            counter.join()


def _is_terminal(stream: TextIO) -> bool:
    try:
        return stream.isatty()
    except (AttributeError, ValueError):  # Programs replace stderr with anything, or close it.
        return False


def _count(activity: str, terminal: TextIO, done: threading.Event) -> None:
    start, line = time.monotonic(), ""
    with contextlib.suppress(OSError, ValueError):
        while not done.wait(1 if line else _FIRST_SHOWN_AFTER_SECONDS):
            line = _progress(activity, start)
            print(f"\r{line}", end="", file=terminal, flush=True)
        if line:
            print(f"\r{' ' * len(line)}\r", end="", file=terminal, flush=True)


def _log_lines(activity: str, stream: TextIO, done: threading.Event) -> None:
    start, interval = time.monotonic(), _FIRST_LOGGED_AFTER_SECONDS
    with contextlib.suppress(OSError, ValueError):
        while not done.wait(interval):
            print(_progress(activity, start), file=stream, flush=True)
            interval *= 2


def _progress(activity: str, start: float) -> str:
    return f"popxl: {activity}... {time.monotonic() - start:.0f} s"
