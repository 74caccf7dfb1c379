"""A line on the terminal that shows that something slow is under way."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from typing import TextIO

_FIRST_SHOWN_AFTER_SECONDS = 2.0


@contextlib.contextmanager
def shown_if_slow(activity: str) -> Iterator[None]:
    """Count the block's seconds on stderr, if that is a terminal, and wipe the line at the end."""
    if not _is_terminal(sys.stderr):
        yield
        return
    done = threading.Event()
    counter = threading.Thread(target=_count, args=(activity, sys.stderr, done), daemon=True)
    counter.start()
    try:
        yield
    finally:
        done.set()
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
            line = f"popxl: {activity}... {time.monotonic() - start:.0f} s"
            print(f"\r{line}", end="", file=terminal, flush=True)
        if line:
            print(f"\r{' ' * len(line)}\r", end="", file=terminal, flush=True)
