"""State that stays outside XLA, and of which a program is given only the addresses.

Its *table* has a record of two addresses for each entry: where its content is now, and where a
store puts it. They differ only in a run that may have to leave no trace. A store returns the table,
so that later loads depend on it. A variable is a table of one entry, loaded first and stored last.

Loads and stores expand to the primitives `LOAD` and `STORE`, for which the target has kernels.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend import core

from popxl import dtypes
from popxl.core.op import Shape
from popxl.lowering.barrier import BARRIER
from popxl.lowering.functionalise import tables
from popxl.lowering.functionalise.scope import COUNTER, full
from popxl.lowering.replicas.axes import holders, leading_shape, repeated, row_of
from popxl.ssa.flow import reached
from popxl.ssa.ir import (
    Builder,
    FoldOp,
    Function,
    Step,
    Temp,
    Varying,
    arguments_of,
    callees_first,
    union,
)
from popxl.ssa.prune import prune

CONTENT, ROOM = range(2)  # The columns of a record.

# `(table, index)` to the entry at `index` in each of the table's `rows`, with the given `shape`.
_load = core.Primitive(LOAD := "load_entries")
_load.def_abstract_eval(lambda *types, rows, shape, dtype: ShapedArray(shape, dtype))
# `(table, index, entries[, allowed])` to the table. There is an entry for each of its rows.
_store = core.Primitive(STORE := "store_entries")
_store.def_abstract_eval(lambda table, *types: table)


def table_for(temp: Temp, is_a_buffer: bool) -> Temp:
    """Return the type of the table of some state."""
    return Temp((temp.shape[0] if is_a_buffer else 1, 2), dtypes.int64, temp.varying)


def _for_each_row(x: Array, own: Any, wanted: Any) -> Array:
    return (repeated(x, own, wanted) if own else x).reshape(leading_shape(wanted) if own else ())


def _load_entries(
    varying: Varying, table: Array, index: Array, *, shape: Shape, dtype: Any
) -> Array:
    axes = union(varying)
    return _load.bind(
        table,
        _for_each_row(index, varying[1], axes),
        rows=tuple(row_of(varying[0], replica) for replica in holders(axes)),
        shape=leading_shape(axes) + shape,
        dtype=np.dtype(dtype._native),
    )


def _store_entries(varying: Varying, table: Array, *operands: Array) -> Array:
    (axes, _, own, *_), entries = varying, operands[1]
    index, *allowed = (
        _for_each_row(operands[i - 1], varying[i], axes) for i in range(1, len(varying), 2)
    )
    return _store.bind(table, index, repeated(entries, own, axes), *allowed)


_LOAD_ENTRY, _STORE_ENTRY = (
    FoldOp(old.name, compute, lambda varying, **attrs: (union(varying),))
    for old, compute in ((tables.load_entry, _load_entries), (tables.store_entry, _store_entries))
)


def by_address(main: Function, is_a_buffer: Mapping[int, bool], written: int) -> Function:
    """Return `main` with tables as its parameters at some positions, and as their results."""
    variables = [i for i in is_a_buffer if not is_a_buffer[i]]
    held = reached(main, _passing, [main.params[i] for i in is_a_buffer if is_a_buffer[i]])
    converted: dict[Function, Function] = {}
    for function in callees_first(main):
        converted[function] = _converted(function, held, converted)
    return prune(_loading(converted[main], variables, written))


def _passing(step: Step) -> Iterator[tuple[Temp, Temp]]:
    if step.op in (tables.store_entry, tables.IN_ORDER, BARRIER):
        yield from zip(step.inputs, step.outputs, strict=False)


def _converted(
    function: Function, held: Collection[object], callees: dict[Function, Function]
) -> Function:
    def typed(temp: Temp) -> Temp:
        return table_for(temp, is_a_buffer=True) if temp in held else temp

    builder, new = Builder(), {temp: typed(temp) for temp in function.params}
    for step in function.steps:
        builder.node, inputs = step.node, [new[temp] for temp in step.inputs]
        outputs: Sequence[Temp] = [*map(typed, step.outputs)]
        is_a_transfer = bool(step.inputs) and step.inputs[0] in held
        if (
            is_a_transfer and step.op is tables.IN_ORDER
        ):  # The target orders what it reads in place.
            outputs = inputs
        elif is_a_transfer and step.op is tables.load_entry:
            outputs = [_loaded(builder, *inputs, like=step.outputs[0])]
        else:
            op = _STORE_ENTRY if is_a_transfer and step.op is tables.store_entry else step.op
            functions = tuple(callees[callee] for callee in step.functions)
            builder.append(
                made := Step(op, tuple(inputs), tuple(outputs), step.attrs, step.node, functions)
            )
            outputs = [_passed_on(made, i) if y in held else y for i, y in enumerate(step.outputs)]
        new.update(zip(step.outputs, outputs, strict=True))
    params, results = (
        [new[temp] for temp in temps] for temps in (function.params, function.results)
    )
    return builder.finish(function.name, params, results)


def _passed_on(step: Step, position: int) -> Temp:
    """Return the table that a step gives. Only a store gives a new name for it."""
    if step.op is BARRIER:
        return step.inputs[position]
    for i, table in enumerate(arguments_of(step) if step.functions else ()):
        if all(each.params[i] is each.results[position] for each in step.functions):
            return table
    return step.outputs[position]


def _loaded(builder: Builder, *operands: Temp, like: Temp) -> Temp:
    return builder.emit(_LOAD_ENTRY, *operands, out=like, shape=like.shape, dtype=like.dtype)


def _loading(main: Function, variables: Collection[int], written: int) -> Function:
    builder, params, results = Builder(), list(main.params), list(main.results)
    first = full(builder, COUNTER, 0)
    for i in variables:
        params[i] = table_for(main.params[i], is_a_buffer=False)
        _loaded(builder, params[i], first, like=main.params[i])
        builder.steps[-1] = replace(builder.steps[-1], outputs=(main.params[i],))
    builder.steps += main.steps
    for i in (i for i in variables if i < written):
        results[i] = builder.emit(_STORE_ENTRY, params[i], first, results[i], out=params[i])
    return builder.finish(main.name, params, results)
