"""Notes and progress, on the standard error."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

QUIET_SECONDS = 0.7  # A stage that ends sooner is not mentioned.


def note(text: str) -> None:
    """Show a line that is no part of the output."""
    print(f"[{text}]", file=sys.stderr, flush=True)


@contextlib.contextmanager
def stage(title: str, is_shown: bool, steps: int | None = None) -> Iterator[Callable[[], None]]:
    """Show that the block is at work, and yield a function to call after each of its `steps`.

    A terminal gets a bar or a clock, which vanishes at the end. A file gets one line.
    """
    has_ended, done = threading.Event(), 0

    def advance() -> None:
        nonlocal done
        done += 1

    def show() -> None:
        if has_ended.wait(QUIET_SECONDS):
            return
        if not sys.stderr.isatty():
            note(f"{title}.")
            return
        from tqdm import tqdm

        layout = None if steps else "{desc}: {elapsed}"
        with tqdm(desc=title, total=steps, initial=done, leave=False, bar_format=layout) as bar:
            while not has_ended.wait(0.2):
                bar.n = done
                bar.refresh()

    shower = threading.Thread(target=show if is_shown else None, daemon=True)
    shower.start()
    try:
        yield advance
    finally:
        has_ended.set()
        shower.join()
