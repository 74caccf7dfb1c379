"""Switching off a rewrite for speed that fails, as one may after JAX changes its internals."""

from collections.abc import Callable
from typing import Any, TypeVar

from popxl._base.log import Logger

T = TypeVar("T")

_log = Logger("session")

# The names of the rewrites that have failed in this process.
switched_off: set[str] = set()


def switch_off(name: str, error: Exception) -> None:
    """Warn that a rewrite has failed, and keep it from being tried again."""
    if name not in switched_off:
        switched_off.add(name)
        _log.warn(
            f"The rewrite `{name}` failed, so it is switched off. Results are not affected, but "
            f"programs may run slower. {type(error).__name__}: {error}"
        )


def attempt(name: str, rewrite: Callable[..., T], *arguments: Any) -> T | None:
    """Return what `rewrite` does, or None if it fails now or has failed before."""
    if name in switched_off:
        return None
    try:
        return rewrite(*arguments)
    except Exception as error:
        switch_off(name, error)
        return None
