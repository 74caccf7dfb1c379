"""Skipping one use of a rewrite for speed that fails, as one may after JAX changes its internals.

Nothing that keeps a value right may be attempted in this way.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

from popxl._base.log import Logger

T = TypeVar("T")

_log = Logger("session")

_skipped: ContextVar[set[str]] = ContextVar("skipped")


@contextlib.contextmanager
def recording() -> Iterator[set[str]]:
    """Yield the names of the rewrites that this thread skips during the block."""
    token = _skipped.set(set())
    try:
        yield _skipped.get()
    finally:
        _skipped.reset(token)


def skip(name: str, error: Exception, advice: str = "") -> None:
    """Record that a use of a rewrite has failed. Each compilation warns once of each rewrite."""
    skipped = _skipped.get(set())
    if name not in skipped:
        skipped.add(name)
        _log.warn(
            f"The rewrite `{name}` failed and is skipped there. The program may run slower, and is "
            f"not cached. {advice}{type(error).__name__}: {error}"
        )


def attempt(name: str, rewrite: Callable[..., T], *arguments: Any) -> T | None:
    """Return what `rewrite` does, or None if it fails."""
    try:
        return rewrite(*arguments)
    except Exception as error:
        skip(name, error)
        return None
