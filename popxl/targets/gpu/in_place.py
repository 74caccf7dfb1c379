"""Keeping XLA from copying a whole remote buffer in order to store one entry.

| XLA copies it if | Cure |
|---|---|
| a store could start before an earlier load has ended | `order_accesses` |
| a branch hands it on, with jax 0.10.2 | `branches_as_loops` |
"""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from popxl.lowering.functionalise import tables
from popxl.lowering.functionalise.scope import FLAG, full
from popxl.ssa.ir import (
    BRANCH,
    CALL,
    LOOP,
    AnyOp,
    Builder,
    Function,
    Step,
    Temp,
    callees_first,
    primitive,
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


@primitive
def _as_flag(predicate: Array) -> Array:
    return jnp.reshape(predicate, ())


def branches_as_loops(main: Function) -> Function:
    """Run each branch that hands on a buffer as a loop of one turn or none, which works in place.

    Predication has left such a branch one real side, and a stand-in for skipping it.
    """
    handing_on = functions_with(main, tables.store_entry, tables.IN_ORDER)

    @pattern(BRANCH)
    def as_loop(rewriter: Rewriter, site: Step) -> Sequence[Temp] | None:
        side, skip = site.functions
        if side not in handing_on:
            return None
        predicate, *operands = site.inputs
        taken = rewriter.emit(_as_flag, predicate, out=FLAG)
        skipped = rewriter.emit_all(CALL, operands, site.outputs, {}, (skip,))
        body, fixed = _one_turn(side, site.attrs["threaded"])
        inputs = [taken, *skipped, *(operands[i] for i in fixed)]
        return rewriter.emit_all(LOOP, inputs, body.results, {"count": None}, (body,))[1:]

    return rewrite(main, as_loop)


def _one_turn(side: Function, threaded: int) -> tuple[Function, list[int]]:
    """Return the loop's body, and the positions of the side's operands that it does not carry."""
    carried = [replace(temp) for temp in side.results]
    for i, param in enumerate(side.params[1 : 1 + threaded]):
        # Folding may have widened the result, and then it cannot stand for the parameter.
        if param.varying == carried[i].varying:
            carried[i] = param
    fixed = [i for i, param in enumerate(side.params) if param not in carried]
    builder = Builder(list(side.steps))
    params = [Temp(FLAG.shape, FLAG.dtype), *carried, *(side.params[i] for i in fixed)]
    results = [full(builder, FLAG, False), *side.results]
    return builder.finish(side.name, params, results), fixed
