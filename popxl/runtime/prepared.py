"""Keeping the results of a program's preparation, for as long as their variables stay the same."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax

from popxl.runtime.compile.compiler import Preparation


class Prepared:
    """Calls an executable with those results after its `read` state.

    Each upload gives a variable a new array, and nothing changes one that no root writes.
    """

    def __init__(self, preparation: Preparation, run: Callable[..., Any]) -> None:
        self._preparation, self._run = preparation, run
        self._sources: Sequence[Any] = ()
        self._results: Sequence[Any] = ()

    def __call__(self, written: list[Any], read: list[Any], inputs: list[Any]) -> Any:
        """Prepare if need be, and run."""
        sources = [read[i] for i in self._preparation.sources]
        if not (self._results and all(map(operator.is_, sources, self._sources))):
            self.release()
            with jax.enable_x64(True):
                results = jax.block_until_ready(self._preparation.compiled(*sources))
            self._sources, self._results = sources, results
        return self._run(written, [*read, *self._results], inputs)

    def release(self) -> None:
        """Free the results."""
        self._sources = self._results = ()
