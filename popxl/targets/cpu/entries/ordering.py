"""Making each store wait for the steps that read the memory which it overwrites.

XLA sees only tables, and so knows that a load follows the store that gave its table. Nothing tells
it that the next store must follow the load.
"""

import functools
from collections.abc import Callable, Sequence

from popxl.lowering.addresses import STORE
from popxl.ssa.ir import Function, Step, Temp, arguments_of, callees_first
from popxl.ssa.rewrite import Rewriter
from popxl.targets.cpu.native import entries
from popxl.xla.tracing import apply

Overwritten = Callable[[Step], dict[Temp, Temp]]


def overwritten_tables() -> Overwritten:
    """Return a function from a step to the tables that it stores to, by those that it gives."""

    @functools.cache
    def by_position(function: Function) -> dict[int, int]:
        origins: dict[Temp, Temp] = {}
        for step in function.steps:
            origins |= {new: origins.get(old, old) for new, old in of(step).items()}
        stored = ((i, origins[y]) for i, y in enumerate(function.results) if y in origins)
        return {i: function.params.index(origin) for i, origin in stored}

    def of(step: Step) -> dict[Temp, Temp]:
        if step.op == STORE or entries.is_a_store(step):
            return {step.outputs[0]: step.inputs[0]}
        pairs = (pair for function in step.functions for pair in by_position(function).items())
        return {step.outputs[result]: arguments_of(step)[param] for result, param in pairs}

    return of


def store_after_reading(main: Function) -> Function:
    """Hold each table back until its readers have ended, before it is stored to or returned."""
    overwritten, ordered = overwritten_tables(), dict[Function, Function]()
    for function in callees_first(main):
        ordered[function] = _ordered(function, overwritten, ordered)
    return ordered[main]


def _ordered(
    function: Function, overwritten: Overwritten, callees: dict[Function, Function]
) -> Function:
    tables = {step: overwritten(step) for step in function.steps}
    if not any(tables.values()) and all(
        callees[f] is f for s in function.steps for f in s.functions
    ):
        return function
    rewriter, places = Rewriter(function), {step: i for i, step in enumerate(function.steps)}

    def hold_back(table: Temp, last: Step | None) -> None:
        readers = {step for step in function.users[table] if step and step is not last}
        first = min(map(places.__getitem__, readers), default=0)
        if (
            last
            and not last.functions
            and readers
            and readers <= _ancestors(function, last, places, first)
        ):
            return
        awaited = [y for step in sorted(readers, key=places.__getitem__) for y in step.outputs]
        if awaited:
            rewriter.substitute(
                [table], apply(rewriter, entries.after, *rewriter.current([table, *awaited]))
            )

    for step in function.steps:
        rewriter.node = step.node
        for table in tables[step].values():
            hold_back(table, step)
        functions = tuple(callees[callee] for callee in step.functions)
        rewriter.append(
            Step(
                step.op,
                rewriter.current(step.inputs),
                step.outputs,
                step.attrs,
                step.node,
                functions,
            )
        )
    given = {table for each in tables.values() for table in each}
    for table in filter(given.__contains__, function.results):
        hold_back(table, None)
    return rewriter.finish(function.name, function.params, rewriter.current(function.results))


def _ancestors(function: Function, last: Step, places: dict[Step, int], first: int) -> set[Step]:
    """Return the kernels from the `first` step on that `last` certainly waits for."""
    found: set[Step] = set()
    pending: Sequence[Step] = [last]
    while pending:
        producers = {function.producers.get(x) for step in pending for x in step.inputs} - found
        # XLA inlines a call, and then a result of it need not wait for every argument.
        pending = [
            step for step in producers if step and places[step] >= first and not step.functions
        ]
        found.update(pending)
    return found
