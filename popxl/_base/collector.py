"""Keeping Python's cycle collector out of work that makes many objects and little garbage."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused(is_lasting: bool = False) -> Iterator[None]:
    """Collect nothing in the block. If what it makes `is_lasting`, count that as old afterwards."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if is_lasting and not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()  # That puts them in the oldest generation, without a walk over them.
        if was_enabled:
            gc.enable()
