"""The shortest way into an executable. It is not public JAX API, and is done without if gone."""

from collections.abc import Callable
from typing import Any


def direct_call(compiled: Any) -> Callable[..., Any]:
    """Return what `compiled(...)` forwards to. Forwarding is a tenth of a small run."""
    try:
        return compiled._executable.create_cpp_call(compiled._params) or compiled
    except (AttributeError, TypeError):
        return compiled
