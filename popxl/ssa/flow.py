"""Following values through a whole program, in and out of its calls, loops and branches."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable

from popxl.ssa.ir import LOOP, Function, Primitive, Step, Temp, arguments_of, callees_first

# For a step, pairs of an input and an output that has a property if the input does. The input is
# None if the output has it anyway.
Passing = Callable[[Step], Iterable[tuple[Temp | None, Temp]]]


def reached(main: Function, passing: Passing, seeds: Iterable[Temp] = ()) -> set[Hashable]:
    """Return the temporaries that have a property, and `(function, position)` for such results.

    The `seeds` have it anyway. Parameters and results have it at all of a function's sites or at
    none. Likewise, both sides of a branch agree, and so do the start and the end of an iteration.
    """
    edges: dict[Hashable, list[Hashable]] = defaultdict(list, {None: list(seeds)})

    def join(these: Iterable[Hashable], those: Iterable[Hashable], both_ways: bool = True) -> None:
        for one, other in zip(these, those, strict=False):
            edges[one].append(other)
            if both_ways:
                edges[other].append(one)

    def results(function: Function) -> list[Hashable]:
        return [(function, position) for position in range(len(function.results))]

    for function in callees_first(main):
        join(function.results, results(function), both_ways=False)
        for step in function.steps:
            if not step.functions or isinstance(step.op, Primitive):
                for source, output in passing(step):
                    edges[source].append(output)
                continue
            first, last = step.functions[0], step.functions[-1]
            join(arguments_of(step), first.params, both_ways=False)
            join(first.params, last.params)
            join(results(first), step.outputs)
            join(results(last), step.outputs)
            if step.op is LOOP:
                join(results(first), first.params)

    pending, found = list(edges[None]), set(edges[None])
    while pending:
        new = set(edges.get(pending.pop(), ())) - found
        found |= new
        pending += new
    return found
