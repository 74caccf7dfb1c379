"""Keeping the results of a program's preparation, for as long as their variables stay the same."""

import weakref
from collections.abc import Callable
from typing import Any

import jax

from popxl.runtime.compile.compiler import Preparation


class Prepared:
    """Calls an executable with those results after its `read` state.

    Each upload gives a variable a new array, and nothing changes one that no root writes.
    """

    def __init__(self, preparation: Preparation, run: Callable[..., Any]) -> None:
        self._preparation, self._run = preparation, run
        self._sources: list[weakref.ref[Any]] = []
        self._results: list[Any] = []

    def __call__(self, written: list[Any], read: list[Any], inputs: list[Any]) -> Any:
        """Prepare if need be, and run."""
        sources, kept = [read[i] for i in self._preparation.sources], self._results
        if not (results := [*kept]) or any(
            old() is not x for old, x in zip(self._sources, sources, strict=True)
        ):
            results.clear()
            self.release()
            with jax.enable_x64(True):
                results = jax.block_until_ready(self._preparation.compiled(*sources))
            # An idle entry point must not keep replaced weights alive, nor what it made of them.
            self._sources = [weakref.ref(x, lambda _: kept.clear()) for x in sources]
            kept += results
        return self._run(written, [*read, *results], inputs)

    def release(self) -> None:
        """Free the results."""
        self._sources.clear()
        self._results.clear()
