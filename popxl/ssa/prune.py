"""Removing the parameters and results that nothing needs, across calls, loops and branches.

    function attend(q, k, v):                   function attend(q, k, v):
      ...                                ->       ...
      return out, scores, probabilities           return out

A graph that has been differentiated returns all that its gradient would take, whether or not that
is ever called. A function gets a version for each set of results that its callers use.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from popxl.ssa.ir import BRANCH, LOOP, Function, Step, Temp

Positions = tuple[int, ...]
T = TypeVar("T")


def prune(main: Function) -> Function:
    """Return `main`, with its own signature as it is, and all below it pruned."""
    params, results = tuple(range(len(main.params))), tuple(range(len(main.results)))
    return _Pruner().version(main, params, results)


class _Signature(NamedTuple):
    """The parameters and results that a site keeps, in their new order."""

    params: Positions
    results: Positions


class _Liveness(NamedTuple):
    """The parameters and steps that some results need. A site comes with what it keeps."""

    params: frozenset[int]
    steps: list[tuple[Step, _Signature | None]]


class _Pruner:
    def __init__(self) -> None:
        self._liveness: dict[tuple[Function, Positions], _Liveness] = {}
        self._versions: dict[tuple[Function, Positions, Positions], Function] = {}

    def version(self, function: Function, params: Positions, results: Positions) -> Function:
        """Return `function` with only these parameters and results."""
        key = function, params, results
        if key not in self._versions:
            live = self._live(function, results).steps
            steps = [self._narrowed(step, kept) if kept else step for step, kept in live]
            self._versions[key] = Function(
                function.name, _at(function.params, params), steps, _at(function.results, results)
            )
        return self._versions[key]

    def _narrowed(self, site: Step, kept: _Signature) -> Step:
        attrs = site.attrs
        if site.op is BRANCH:
            attrs = {**attrs, "threaded": sum(i < attrs["threaded"] for i in kept.results)}
        return replace(
            site,
            inputs=_operands(site, kept.params),
            outputs=_at(site.outputs, kept.results),
            attrs=attrs,
            functions=tuple(self.version(function, *kept) for function in site.functions),
        )

    def _live(self, function: Function, results: Positions) -> _Liveness:
        if (function, results) not in self._liveness:
            needed, steps = set(_at(function.results, results)), []
            for step in reversed(function.steps):
                if needed.isdisjoint(step.outputs):
                    continue
                kept = (
                    self._signature(step, _among(step.outputs, needed)) if step.functions else None
                )
                needed.update(_operands(step, kept.params) if kept else step.inputs)
                steps.append((step, kept))
            params = frozenset(_among(function.params, needed))
            self._liveness[function, results] = _Liveness(params, steps[::-1])
        return self._liveness[function, results]

    def _signature(self, site: Step, results: Positions) -> _Signature:
        """Return what `site` keeps, given the outputs that are used."""
        params = {i for function in site.functions for i in self._live(function, results).params}
        leading: Positions = ()
        if site.op is LOOP:
            # What an iteration reads of the carried values, the one before it must make.
            carried = {*results, *(i for i in params if i < len(site.outputs))}
            if site.attrs["count"] is None:
                carried.add(0)
            leading = tuple(sorted(carried))
            if leading != results:
                return self._signature(site, leading)
        elif site.op is BRANCH:
            leading = (0, *(1 + i for i in results if i < site.attrs["threaded"]))
        return _Signature((*leading, *sorted(params.difference(leading))), results)


def _operands(site: Step, params: Positions) -> tuple[Temp, ...]:
    if site.op is BRANCH:
        return site.inputs[0], *_at(site.inputs[1:], params)
    return _at(site.inputs, params)


def _at(items: Sequence[T], positions: Iterable[int]) -> tuple[T, ...]:
    return tuple([items[i] for i in positions])


def _among(temps: Sequence[Temp], needed: set[Temp]) -> Positions:
    return tuple([i for i, temp in enumerate(temps) if temp in needed])
