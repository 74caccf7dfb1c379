"""Keeping XLA from copying a whole remote buffer in order to store one entry.

XLA does so if a store could start before an earlier load has ended.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence

from popxl.lowering.functionalise import tables
from popxl.ssa.ir import (
    BRANCH,
    LOOP,
    AnyOp,
    Builder,
    Function,
    Step,
    Temp,
    callees_first,
)
from popxl.ssa.rewrite import Rewriter, pattern, rewrite


def functions_with(main: Function, *ops: AnyOp) -> set[Function]:
    """Return the functions that use one of `ops`, themselves or through those that they run."""
    found: set[Function] = set()
    for function in callees_first(main):
        if any(step.op in ops or found.intersection(step.functions) for step in function.steps):
            found.add(function)
    return found


def order_accesses(main: Function) -> Function:
    """Make each step that may store wait for the loads before it. No call may load or store.

    For a row that is not needed until after that step, the step waits together with its other
    operands. An earlier barrier would let XLA wait before the arithmetic that should overlap it.
    """
    accessing = functions_with(main, tables.load_entry, tables.store_entry)
    awaited: dict[Step, list[Temp]] = defaultdict(list)

    @functools.cache
    def positions(function: Function) -> dict[Step | None, int]:
        return {step: i for i, step in enumerate([*function.steps, None])}

    @pattern(tables.load_entry)
    def after_load(rewriter: Rewriter, step: Step) -> Sequence[Temp] | None:
        function, (row,) = rewriter.original, step.outputs
        version, position = function.producers[row].inputs[0], positions(function).__getitem__
        others = [use for use in function.users[version] if use and use.op is not tables.load_entry]
        if not others:
            return None
        if min(map(position, function.users[row])) > position(others[0]):
            awaited[others[0]].append(row)
            return None
        table, row = _together(rewriter, [step.inputs[0], *rewriter.copy(step)])
        rewriter.substitute([version], [table])
        return [row]

    @pattern(tables.store_entry, LOOP, BRANCH)
    def around_store(rewriter: Rewriter, step: Step) -> Sequence[Temp] | None:
        if step.functions and accessing.isdisjoint(step.functions):
            return None
        inputs, count = step.inputs, len(step.inputs)
        if rows := awaited.pop(rewriter.original.producers[step.outputs[0]], None):
            ready = _together(rewriter, [*inputs, *rows])
            # XLA drops from a barrier what nothing reads from it.
            rewriter.substitute(rows, ready[count:])
            inputs = ready[:count]
        outputs = rewriter.copy(step, inputs)
        # XLA sees through a loop or branch that only loads, so the next store is tied to its end.
        return _together(rewriter, outputs) if step.functions else outputs

    return rewrite(main, after_load, around_store)


def _together(builder: Builder, temps: Sequence[Temp]) -> tuple[Temp, ...]:
    return builder.emit_all(tables.IN_ORDER, temps, temps, {})
