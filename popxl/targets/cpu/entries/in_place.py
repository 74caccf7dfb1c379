"""Loading each entry anew for each reader, so that its kernel can read the entry where it lies.

    x = load(t0, i)
    y = scatter(x, at, row)       ->      t1 = store the row in t0
    z = dot(q, y)                         z = dot(q, load(t1, i))
    t1 = store(t0, i, y)

Afterwards no store comes between a load and a step that sees it through views. A reader of an entry
that has since been overwritten gets a copy, which a barrier hides from such steps.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from popxl import dtypes
from popxl.lowering.addresses import LOAD, STORE
from popxl.ssa.flow import reached
from popxl.ssa.inline import inline
from popxl.ssa.ir import CALL, Function, Step, Temp, all_steps, callees_first
from popxl.ssa.rewrite import Rewriter
from popxl.targets.cpu.entries.copies import Indexing, is_worth_it, store_patch
from popxl.targets.cpu.entries.indices import Index, Indices
from popxl.targets.cpu.entries.ordering import Overwritten, overwritten_tables
from popxl.targets.cpu.strides import is_a_view, of_entries
from popxl.targets.cpu.tuning import TUNING
from popxl.xla.primitives import (
    BARRIER,
    BITCAST,
    DYNAMIC_SLICE,
    LITERAL,
    RESHAPE,
    SQUEEZE,
    is_a_patch,
)
from popxl.xla.tracing import apply


def read_in_place(main: Function) -> Function:
    """Move loads to their readers, and stores to the patches that they write back."""
    if not any(map(_is_a_large_load, all_steps(main))):
        return main
    while (inlined := _with_transfers_inlined(main)) is not main:
        main = inlined
    overwritten, done = overwritten_tables(), dict[Function, Function]()
    for function in callees_first(main):
        done[function] = _Loader(function, overwritten, done).run()
    return done[main]


def _is_a_large_load(step: Step) -> bool:
    return step.op == LOAD and step.outputs[0].nelms >= TUNING.large_array


def _keeps_the_order(step: Step) -> bool:
    if step.op == RESHAPE:
        return step.attrs["dimensions"] is None
    is_plain = step.op in (SQUEEZE, BITCAST, BARRIER) and len(step.inputs) == 1
    return is_plain and step.inputs[0].nelms == step.outputs[0].nelms


def _before_reshapes(function: Function, x: Temp) -> list[Temp]:
    """Return `x`, and then the earlier arrays that have the same bytes."""
    same = [x]
    while (step := function.producers.get(same[-1])) and _keeps_the_order(step):
        same.append(step.inputs[0])
    return same


def _with_transfers_inlined(main: Function) -> Function:
    """Inline the calls that return a loaded entry, store a patched one, or patch what is stored."""

    def loaded(step: Step) -> Iterator[tuple[Temp | None, Temp]]:
        if _is_a_large_load(step) or is_a_view(step):
            yield None if step.op == LOAD else step.inputs[0], step.outputs[0]

    def patched(step: Step) -> Iterator[tuple[Temp | None, Temp]]:
        if _keeps_the_order(step) or (is_a_patch(step) and step.inputs[0] in loads):
            yield None if is_a_patch(step) else step.inputs[0], step.outputs[0]

    loads = reached(main, loaded)
    patches, stored, storing = reached(main, patched), set[Temp](), set[Function]()
    for function in callees_first(main):
        for step in function.steps:
            if step.op == STORE and step.inputs[2] in patches:
                stored.add(source := _before_reshapes(function, step.inputs[2])[-1])
                storing.update([function] if source in function.params else [])

    def is_wanted(site: Step) -> bool:
        is_between = any(y in loads or y in stored for y in site.outputs)
        return site.op is CALL and (is_between or site.functions[0] in storing)

    return inline(main, is_wanted)


class _Entry(NamedTuple):
    """What a load would give now. `table` is of the original function."""

    table: Temp
    number: Index
    load: Step


class _Loader:
    """Rewrites one function.

    Attributes:
        _entries: The arrays that are still what a load would give.
        _derived: The views and patches of those, which are made anew for each reader too.
    """

    def __init__(
        self, function: Function, overwritten: Overwritten, callees: dict[Function, Function]
    ) -> None:
        self._function, self._overwritten, self._callees = function, overwritten, callees
        self._rewriter, self._indices = Rewriter(function), Indices(function)
        self._entries: dict[Temp, _Entry] = {}
        self._derived: dict[Temp, Step] = {}
        self._fresh: dict[tuple[Temp, Temp], Temp] = {}

    def run(self) -> Function:
        function, rewriter = self._function, self._rewriter
        for step in _with_early_stores(function):
            rewriter.node = step.node
            if _is_a_large_load(step):
                table, index = step.inputs
                self._entries[step.outputs[0]] = _Entry(table, self._indices.of(index), step)
                self._keep_a_copy(step.outputs[0])
            elif step.op == STORE:
                self._store(step)
            elif step.op == BARRIER:
                self._barrier(step)
            elif (is_a_view(step) or is_a_patch(step) or step.op == DYNAMIC_SLICE) and self._path(
                step.inputs[0]
            ):
                self._derive(step)
            else:
                for table in self._overwritten(step).values():
                    self._overwrite(table)
                self._append(step)
        return rewriter.finish(function.name, function.params, [*map(self._read, function.results)])

    def _append(self, step: Step) -> None:
        functions = tuple(self._callees[callee] for callee in step.functions)
        self._rewriter.append(
            replace(step, inputs=tuple(map(self._read, step.inputs)), functions=functions)
        )

    def _path(self, x: Temp) -> list[Step]:
        """Return the load and the steps that would make `x` now, or nothing if none would."""
        steps = []
        while x in self._derived and x not in self._entries:
            steps.append(self._derived[x])
            x = steps[-1].inputs[0]
        return [self._entries[x].load, *reversed(steps)] if x in self._entries else []

    def _read(self, x: Temp) -> Temp:
        rewriter = self._rewriter
        if not (path := self._path(x)):
            return rewriter.current([x])[0]
        entry = self._entries[path[1].inputs[0] if path[1:] else x]
        if (key := (x, entry.table)) in self._fresh:
            return self._fresh[key]
        if x in self._entries:
            inputs, like = (
                rewriter.current([entry.table, entry.load.inputs[1]]),
                Temp(entry.load.outputs[0].shape, x.dtype),
            )
            loaded = rewriter.emit(
                entry.load.op, *inputs, out=like, **entry.load.attrs | {"dtype": x.dtype._native}
            )
            (self._fresh[key],) = apply(rewriter, lax.reshape, loaded, new_sizes=x.shape)
        else:
            inputs = tuple(map(self._read, path[-1].inputs))
            is_needless = path[-1].op == BARRIER and not any(map(is_a_patch, path))
            (self._fresh[key],) = inputs if is_needless else rewriter.copy(path[-1], inputs)
        return self._fresh[key]

    def _keep_a_copy(self, x: Temp) -> None:
        """It is dead unless something reads `x` after a store."""
        self._rewriter.substitute(
            [x], apply(self._rewriter, lax.optimization_barrier, self._read(x))
        )

    def _derive(self, step: Step) -> None:
        self._derived[step.outputs[0]] = step
        if step.outputs[0].nelms < step.inputs[0].nelms:
            self._keep_a_copy(step.outputs[0])
        else:
            self._rewriter.append(replace(step, inputs=self._rewriter.current(step.inputs)))

    def _barrier(self, step: Step) -> None:
        """An entry lies in memory already, so it need not wait for the other operands."""
        others = []
        for x, y in zip(step.inputs, step.outputs, strict=True):
            if self._path(x):
                self._derive(replace(step, inputs=(x,), outputs=(y,)))
            else:
                others.append((x, y))
        if others:
            inputs, outputs = zip(*others, strict=True)
            self._append(replace(step, inputs=inputs, outputs=outputs))

    def _overwrite(self, table: Temp, store: Step | None = None) -> None:
        """Forget the entries of `table`, but for those that `store` certainly leaves alone."""
        for x, entry in [*self._entries.items()]:
            if entry.table is table:
                del self._entries[x]
                if store and entry.number.differs_from(self._indices.of(store.inputs[1])):
                    self._entries[x] = entry._replace(table=store.outputs[0])

    def _store(self, step: Step) -> None:
        rewriter, (table, index, data, *allowed), patches = (
            self._rewriter,
            step.inputs,
            self._patches(step),
        )
        if not patches:
            self._append(step)
            self._overwrite(table, step)
            return
        load, (current, index) = self._path(data)[0], rewriter.current([table, index])
        (flag,) = rewriter.current(allowed) or [
            rewriter.emit(LITERAL, out=Temp((), dtypes.bool), data=np.True_)
        ]
        # An operand that is itself a view of the table is copied before anything is overwritten.
        operands = [[*map(self._read, patch.inputs[1:])] for patch, _ in patches]
        for (_, attrs), own in zip(patches, operands, strict=True):
            (current,) = apply(rewriter, store_patch, current, index, flag, *own, **attrs)
        rewriter.substitute(step.outputs, [current])
        self._overwrite(table, step)
        for x in _before_reshapes(self._function, data):
            self._entries[x] = _Entry(step.outputs[0], self._indices.of(step.inputs[1]), load)
            self._keep_a_copy(x)

    def _patches(self, store: Step) -> list[tuple[Step, dict[str, Any]]]:
        """Return the small patches that `store` comes down to, with `store_patch`'s options."""
        (table, index, data, *_), found = store.inputs, []
        if not (path := self._path(data)):
            return []
        (load, *steps), rows = path, tuple(range(math.prod(table.shape[:-2])))
        entry = self._entries[steps[0].inputs[0] if steps else data]
        if (entry.table, entry.number, load.attrs["rows"]) != (
            table,
            self._indices.of(index),
            rows,
        ):
            return []
        for step in (step for step in steps if not _keeps_the_order(step)):
            if not is_a_patch(step):
                return []
            x, indexing = (
                step.inputs[0],
                Indexing.of(step) if "dimension_numbers" in step.attrs else None,
            )
            view = of_entries(x.shape, x.dtype._native, rows)
            update = step.inputs[2 if indexing else 1]
            if not view or not is_worth_it(
                view, indexing.sizes if indexing else update.shape, update.nelms
            ):
                return []
            found.append((step, {"view": view, "indexing": indexing}))
        return found


def _with_early_stores(function: Function) -> Sequence[Step]:
    """Return the steps with the store of a patched array that others read right after its patch."""
    stores: dict[Step, Step] = {}
    for step in function.steps:
        if step.op == STORE:
            same = _before_reshapes(function, step.inputs[2])
            patch = function.producers.get(same[-1])
            if patch and is_a_patch(patch) and any(len(function.users[x]) > 1 for x in same):
                stores[patch] = step
    places, order = {step: i for i, step in enumerate(function.steps)}, dict[Step, None]()
    for step in function.steps:
        order[step] = None
        pending, needed = [stores[step]] if step in stores else [], set[Step]()
        while pending:
            if (each := pending.pop()) not in order and each not in needed:
                needed.add(each)
                pending += filter(None, map(function.producers.get, each.inputs))
                # Whatever takes a table or the like that comes earlier must stay earlier.
                stored = (
                    each.inputs if each.functions else each.inputs[:1] if each.op == STORE else ()
                )
                pending += (
                    user
                    for x in stored
                    for user in function.users[x]
                    if user and places[user] < places[each]
                )
        if not any(getattr(each.op, "has_effect", False) for each in needed):
            order |= dict.fromkeys(sorted(needed, key=places.__getitem__))
    return [*order]
