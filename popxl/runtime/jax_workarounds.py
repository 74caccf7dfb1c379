"""Two savings that need what is not public JAX API. Each is done without if that is gone."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax


def direct_call(compiled: Any) -> Callable[..., Any]:
    """Return what `compiled(...)` forwards to. Forwarding is a tenth of a small run."""
    try:
        return compiled._executable.create_cpp_call(compiled._params) or compiled
    except (AttributeError, TypeError):
        return compiled


def lower_unpinned(traced: jax.stages.Traced) -> jax.stages.Lowered:
    """Return `traced.lower()`, without leaving the program and its executable in JAX's caches.

    With `keep_unused`, jax 0.12 stores a jaxpr in a weak cache under itself, so it is never freed.
    """
    lowered = traced.lower()
    with contextlib.suppress(ImportError, AttributeError):
        from jax._src.interpreters.pxla import _dce_jaxpr

        _dce_jaxpr.cache_clear()
    return lowered
