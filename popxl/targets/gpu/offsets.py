"""Working out what a loop's counters can be, so that its loads and stores need no checks.

    loop 4 times (i = 0):                       loop 4 times (i = 0):
      is_valid = check(0 <= 3 - i < 4)    ->      store(buffer, 3 - i, x)
      store(buffer, 3 - i, x, if is_valid)        return i + 1
      return i + 1

On a GPU each check is a kernel, and a store that may be refused first fetches the old entry.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jax import Array

from popxl import dtypes
from popxl.lowering.functionalise import faults, tables
from popxl.lowering.functionalise.scope import _full
from popxl.ops.arithmetic import _add, _mul, _sub
from popxl.ops.cast import _cast
from popxl.ops.copies import _identity, _io_tile_copy
from popxl.ops.shape import _reshape
from popxl.ssa.ir import (
    CONSTANT,
    LOOP,
    Function,
    Step,
    Temp,
    arguments_of,
    callees_first,
    internal_op,
)
from popxl.ssa.rewrite import Rewriter, pattern, rewrite
from popxl.xla.types import reinterpreted

# They wrap alike, so a sum that is small and not negative is right however its terms wrapped.
_COUNTERS = (dtypes.int32, dtypes.uint32)
_COPIES = (_cast, _identity, _io_tile_copy, _reshape)
# What lies further back is taken as unknown, to keep clear of Python's limit on recursion.
_DEEPEST = 100

Bounds = tuple[int, int]  # The lowest value and the highest.


@internal_op
def _offset(x: Array, *, bounds: Bounds | None) -> Array:
    """Convert an offset once, where each access would take a kernel for that."""
    return reinterpreted(x, np.uint32) if x.dtype == np.int32 else x.astype(np.uint32)


class Sum(NamedTuple):
    """A number plus whole multiples of temporaries."""

    number: int = 0
    terms: frozenset[tuple[Temp, int]] = frozenset()

    def plus(self, other: "Sum", times: int = 1) -> "Sum":
        """Return `self + other * times`."""
        factors = Counter(dict(self.terms))
        factors.update({temp: factor * times for temp, factor in other.terms})
        terms = frozenset(term for term in factors.items() if term[1])
        return Sum(self.number + other.number * times, terms)

    def bounds(self, known: Mapping[Temp, Bounds | None]) -> Bounds | None:
        """Return its bounds, if all its temporaries have some."""
        lowest = highest = self.number
        for temp, factor in self.terms:
            if (ends := known.get(temp)) is None:
                return None
            low, high = sorted(end * factor for end in ends)
            lowest, highest = lowest + low, highest + high
        return lowest, highest


class Sums:
    """The integers of one function, each as a `Sum` of what cannot be taken apart."""

    def __init__(self, producer: Callable[[Temp], Step | None]) -> None:
        self._producer, self._sums = producer, dict[Temp, Sum]()

    def of(self, temp: Temp, depth: int = 0) -> Sum:
        """Return the sum that `temp` equals."""
        if temp not in self._sums:
            step = self._producer(temp) if depth < _DEEPEST else None
            found = self._made_by(step, depth + 1) if step else None
            self._sums[temp] = found or Sum(0, frozenset({(temp, 1)}))
        return self._sums[temp]

    def _made_by(self, step: Step, depth: int) -> Sum | None:
        if not all(t.nelms == 1 and t.dtype in _COUNTERS for t in (*step.inputs, *step.outputs)):
            return None
        if step.op is CONSTANT:
            return Sum(int(step.attrs["value"].data.item()))
        if step.op in (*_COPIES, _offset):
            return self.of(step.inputs[0], depth)
        if step.op not in (_add, _sub, _mul):
            return None
        lhs, rhs = (self.of(temp, depth) for temp in step.inputs)
        if step.op is not _mul:
            return lhs.plus(rhs, 1 if step.op is _add else -1)
        if lhs.terms and rhs.terms:
            return None
        return Sum().plus(lhs, rhs.number) if lhs.terms else Sum().plus(rhs, lhs.number)


def are_different_entries(rewriter: Rewriter, first: Temp, second: Temp, entries: int) -> bool:
    """Whether two settled offsets never meet. One that is out of range is clamped, and so may."""
    steps = [rewriter.made_by(offset, _offset) for offset in (first, second)]
    sums = Sums(rewriter.producer)
    difference = sums.of(first).plus(sums.of(second), -1)
    are_in_range = all(step and _is_within(step.attrs["bounds"], range(entries)) for step in steps)
    return are_in_range and not difference.terms and difference.number % 2**32 != 0


def _is_within(bounds: Bounds | None, allowed: range) -> bool:
    return bounds is not None and all(0 <= end < 2**31 and end in allowed for end in bounds)


def settle_offsets(main: Function) -> Function:
    """Drop the checks that cannot fail, and give offsets that are equal one temporary."""
    sums = {function: Sums(function.producers.get) for function in callees_first(main)}
    bounds = _bounds_of_params(sums)
    shared: dict[tuple[Function, Sum], Temp] = {}

    def sum_in(rewriter: Rewriter, step: Step, operand: int) -> Sum:
        function = rewriter.original
        return sums[function].of(function.producers[step.outputs[0]].inputs[operand])

    @pattern(faults.check)
    def drop_check(rewriter: Rewriter, step: Step) -> Sequence[Temp] | None:
        ends = sum_in(rewriter, step, 2).bounds(bounds[rewriter.original])
        return step.inputs[:2] if _is_within(ends, step.attrs["allowed"]) else None

    @pattern(tables.load_entry, tables.store_entry)
    def simplify_access(rewriter: Rewriter, step: Step) -> Sequence[Temp]:
        table, offset, *others = step.inputs
        key = rewriter.original, sum_in(rewriter, step, 1)
        if key not in shared:
            ends, unsigned = key[1].bounds(bounds[key[0]]), Temp(offset.shape, dtypes.uint32)
            shared[key] = rewriter.emit(_offset, offset, bounds=ends, out=unsigned)
        allowed = rewriter.made_by(others[1], _full) if others[1:] else None
        others = others[:1] if allowed and allowed.attrs["fill"] else others
        return rewriter.copy(step, [table, shared[key], *others])

    return rewrite(main, drop_check, simplify_access)


def _bounds_of_params(sums: Mapping[Function, Sums]) -> dict[Function, dict[Temp, Bounds | None]]:
    """Return the bounds that hold at every site of a function. `sums` has callees first."""
    bounds: dict[Function, dict[Temp, Bounds | None]] = {function: {} for function in sums}
    for function in reversed(list(sums)):
        for site in function.steps:
            for callee in site.functions:
                given = [sums[function].of(x).bounds(bounds[function]) for x in arguments_of(site)]
                own = dict(zip(callee.params, given, strict=True))
                if site.op is LOOP:
                    own |= _over_all_turns(callee, sums[callee], own, site.attrs["count"])
                for param, ends in own.items():
                    old = bounds[callee].get(param, ends)
                    bounds[callee][param] = ends and old and (min(*old, *ends), max(*old, *ends))
    return bounds


def _over_all_turns(
    body: Function, sums: Sums, at_first: Mapping[Temp, Bounds | None], count: int | None
) -> dict[Temp, Bounds | None]:
    """Bound each carried value that changes by a bounded amount in each turn."""
    fixed = {param: at_first[param] for param in body.params[len(body.results) :]}
    bounds: dict[Temp, Bounds | None] = dict.fromkeys(body.params[: len(body.results)])
    for param, result in zip(body.params, body.results, strict=False):
        start, change = at_first[param], sums.of(result).plus(sums.of(param), -1).bounds(fixed)
        if start and change and count:
            down, up = min(change[0], 0), max(change[1], 0)
            bounds[param] = start[0] + down * (count - 1), start[1] + up * (count - 1)
    return bounds
