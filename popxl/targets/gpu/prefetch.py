"""Loading remote entries one turn ahead, so that the copy overlaps the arithmetic before it.

    loop(x, i):                         w = load(buffer, i)
      w = load(buffer, i)               loop(x, i, w):
      return layer(x, w), i + 1   ->      ahead = load(buffer, i + 1)
                                          return layer(x, w), i + 1, ahead

The last turn loads an entry that nobody uses. That does no harm, since a load clamps its offset,
and the check that reports a bad offset is a step of its own, which stays where it is.

A load that moves ahead of a store may miss what that writes, so the store is *forwarded*: where
the two offsets are equal, the stored row replaces the loaded one.

Outside loops, XLA's scheduler starts loads early by itself. Only a store to the same buffer stops
it, so there each load moves ahead of the store before it.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from popxl._base.log import Logger
from popxl.lowering.functionalise import tables
from popxl.lowering.functionalise.guards import NEEDS_A_GUARD
from popxl.lowering.functionalise.scope import FLAG
from popxl.ssa.inline import inline
from popxl.ssa.ir import (
    CONSTANT,
    LOOP,
    Builder,
    FoldOp,
    Function,
    Step,
    Temp,
    all_steps,
    internal_op,
)
from popxl.ssa.rewrite import NoMatch, Rewriter, pattern, rewrite
from popxl.targets.attention.chain import PRODUCTS, forward_op
from popxl.targets.gpu.in_place import functions_with, order_accesses
from popxl.targets.gpu.offsets import are_different_entries, settle_offsets

# A program with no entry of this size waits too little for its loads to gain from overlapping them.
LARGE_ENTRY_BYTES = 1 << 20
# A step with a larger result is real work, and is not repeated to find an offset early.
_MOST_OFFSET_ELEMENTS = 64

_log = Logger("pattern")


def prefetch_entries(main: Function) -> Function:
    """Move loads ahead. Run it before folding, since it gives loops more values to carry."""
    if not any(_is_large(step.inputs[0]) for step in all_steps(main) if _is_an_access(step)):
        return main

    accessing = functions_with(main, tables.load_entry, tables.store_entry)
    main = inline(main, lambda site: site.functions[0] in accessing)
    main = rewrite(settle_offsets(main), _drop_ordering, _unmask_store)
    main = _merge_equal_loads(main)
    main = rewrite(main, _pass_store, _pipeline_loop)
    return order_accesses(main)


def _is_an_access(step: Step) -> bool:
    return step.op is tables.load_entry or step.op is tables.store_entry


def _is_large(table: Temp) -> bool:
    return table.nelms * table.dtype._native.itemsize >= LARGE_ENTRY_BYTES * table.shape[0]


def _load(builder: Builder, table: Temp, offset: Temp) -> Temp:
    return builder.emit(tables.load_entry, table, offset, out=Temp(table.shape[1:], table.dtype))


@internal_op
def _overwrite_if(condition: Array, old: Array, new: Array) -> Array:
    return jnp.where(condition, new, old)


@internal_op
def _same_entry(first: Array, second: Array, *, entries: int) -> Array:
    return tables.clamped(first, entries) == tables.clamped(second, entries)


@pattern(tables.IN_ORDER)
def _drop_ordering(rewriter: Rewriter, step: Step) -> Sequence[Temp]:
    """While loads are being moved, only stores make new versions of a buffer."""
    return step.inputs


@pattern(tables.store_entry)
def _unmask_store(rewriter: Rewriter, step: Step) -> Sequence[Temp] | None:
    """A store that may be refused writes the old entry back. Make that load one like any other."""
    table, offset, row, *allowed = step.inputs
    if not allowed:
        return None
    old = _load(rewriter, table, offset)
    return rewriter.copy(
        step, [table, offset, rewriter.emit(_overwrite_if, *allowed, old, row, out=old)]
    )


def _merge_equal_loads(main: Function) -> Function:
    loaded: dict[tuple[object, ...], Sequence[Temp]] = {}

    @pattern(tables.load_entry)
    def merge(rewriter: Rewriter, step: Step) -> Sequence[Temp] | None:
        first = loaded.setdefault((rewriter.original, *step.inputs), step.outputs)
        return None if first is step.outputs else first

    return rewrite(main, merge)


@pattern(tables.load_entry, is_for_speed=True)
def _pass_store(rewriter: Rewriter, step: Step) -> Sequence[Temp] | None:
    table, offset = step.inputs
    store = rewriter.producer(table)
    if store is None or store.op is not tables.store_entry:
        return None
    arithmetic = _offset_arithmetic(rewriter, [offset])
    row = _load(rewriter, store.inputs[0], offset)
    _move_up(rewriter, rewriter.steps.index(store), {*arithmetic, rewriter.steps[-1]})
    return [_forwarded(rewriter, row, offset, store)]


def _move_up(builder: Builder, position: int, steps: set[Step]) -> None:
    """Move those of `steps` that come after `position` to there, in their order."""
    builder.steps[position:] = sorted(builder.steps[position:], key=lambda step: step not in steps)


def _forwarded(rewriter: Rewriter, row: Temp, offset: Temp, store: Step) -> Temp:
    """Return what the entry at `offset` holds after `store`, given the `row` that it held."""
    table, stored_offset, stored_row = store.inputs
    if are_different_entries(rewriter, offset, stored_offset, table.shape[0]):
        return row
    is_hit = rewriter.emit(_same_entry, offset, stored_offset, entries=table.shape[0], out=FLAG)
    return rewriter.emit(_overwrite_if, is_hit, row, stored_row, out=row)


def _offset_arithmetic(rewriter: Rewriter, temps: Iterable[Temp]) -> set[Step]:
    """Return the steps that make `temps` from the parameters, which must all be cheap and pure."""
    steps: set[Step] = set()
    pending = list(temps)
    while pending:
        step = rewriter.producer(pending.pop())
        if step is None or step in steps:
            continue
        is_small = all(temp.nelms <= _MOST_OFFSET_ELEMENTS for temp in step.outputs)
        is_plain = not (isinstance(step.op, FoldOp) or step.functions or step.op in NEEDS_A_GUARD)
        if step.op is not CONSTANT and (_is_an_access(step) or not (is_small and is_plain)):
            raise NoMatch(f"the offset is not known before {step.node} has run")
        steps.add(step)
        pending += step.inputs
    return steps


@pattern(LOOP, is_for_speed=True)
def _pipeline_loop(rewriter: Rewriter, site: Step) -> Sequence[Temp] | None:
    loop = _Loop(site.functions[0])
    loads = [step for step in loop.body.steps if step.op is tables.load_entry]
    loads = [load for load in loads if loop.is_needed_early(load) and loop.can_load_ahead(load)]
    if not loads:
        return None
    firsts = loop.loads_given(rewriter, loads, site.inputs)
    body, carried = loop.pipelined(loads), len(site.outputs)
    inputs = [*site.inputs[:carried], *firsts, *site.inputs[carried:]]
    return rewriter.emit_all(LOOP, inputs, body.results, site.attrs, (body,))[:carried]


class _Loop:
    """The body of a loop, to which the loads for the next turn are added."""

    def __init__(self, body: Function) -> None:
        self.body = body
        # What each carried parameter is in the next turn.
        self._next = dict(zip(body.params, body.results, strict=False))
        self._builder = Rewriter(body)
        for step in body.steps:
            self._builder.append(step)

    def is_needed_early(self, load: Step) -> bool:
        """A row that is read after the last product, as by an optimizer, has time to arrive."""
        readers = self.body.users[load.outputs[0]]
        return not self._until_last_product or not self._until_last_product.isdisjoint(readers)

    @functools.cached_property
    def _until_last_product(self) -> set[Step]:
        steps, multiplying = self.body.steps, functions_with(self.body, *PRODUCTS)
        ends = (
            i + 1
            for i, step in enumerate(steps)
            if {step.op, forward_op(step)} & {*PRODUCTS} or multiplying.intersection(step.functions)
        )
        return set(steps[: max(ends, default=0)])

    def can_load_ahead(self, load: Step) -> bool:
        """Whether the offset changes, and that of the next turn is known when a turn starts."""
        table, offset = load.inputs
        try:
            self._stores(table)
            steps = _offset_arithmetic(self._builder, [offset])
            sources = {offset, *(temp for step in steps for temp in step.inputs)}
            changing = [self._next[temp] for temp in sources if temp in self._next]
            _offset_arithmetic(self._builder, changing)
        except NoMatch as reason:
            _log.debug(f"{load.node} is not loaded one turn ahead: {reason}")
            return False
        return bool(changing)

    def _stores(self, table: Temp) -> list[Step]:
        """Return the stores, in order, by which the parameter `table` reaches the next turn."""
        stores, version = [], self._next.get(table, table)
        while (step := self.body.producers.get(version)) and step.op is tables.store_entry:
            stores.append(step)
            version = step.inputs[0]
        if version is not table or table in self.body.producers:
            raise NoMatch("the buffer is stored to before it, or in an inner loop or branch")
        return stores[::-1]

    def _offsets_given(
        self, builder: Rewriter, loads: Sequence[Step], arguments: Sequence[Temp]
    ) -> dict[Temp, Temp]:
        """Emit the offsets of `loads` for a turn with these `arguments`. Map the old to them."""
        known = dict(zip(self.body.params, arguments, strict=True))
        offsets = [load.inputs[1] for load in loads]
        needed = _offset_arithmetic(self._builder, offsets)
        for step in self.body.steps:
            if step in needed:
                outputs = builder.copy(step, [known[temp] for temp in step.inputs])
                known.update(zip(step.outputs, outputs, strict=True))
        return {offset: known[offset] for offset in offsets}

    def loads_given(
        self, builder: Rewriter, loads: Sequence[Step], arguments: Sequence[Temp]
    ) -> list[Temp]:
        """Emit `loads` as a turn with these `arguments` would do them."""
        builder.node = loads[0].node
        offsets = self._offsets_given(builder, loads, arguments)
        buffers = dict(zip(self.body.params, arguments, strict=True))
        return [_load(builder, buffers[load.inputs[0]], offsets[load.inputs[1]]) for load in loads]

    def pipelined(self, loads: Sequence[Step]) -> Function:
        """Return the body with the rows of `loads` carried, after the values that it had."""
        body, builder = self.body, self._builder
        builder.node = loads[0].node
        offsets = self._offsets_given(builder, loads, [self._next.get(x, x) for x in body.params])
        arithmetic, end = _offset_arithmetic(builder, offsets.values()), len(builder.steps)

        # This turn's rows wait for the next offsets. Otherwise XLA may update a counter in place
        # after its last reader, which is too late for the loads.
        rows = [load.outputs[0] for load in loads]
        given, early = list(map(replace, rows)), {old: replace(old) for old in offsets}
        inputs, outputs = (*given, *offsets.values()), (*rows, *early.values())
        builder.append(Step(tables.IN_ORDER, inputs, outputs, {}, builder.node))
        ahead = [_load(builder, load.inputs[0], early[load.inputs[1]]) for load in loads]
        _move_up(builder, 0, {*arithmetic, *builder.steps[end:]})

        for i, load in enumerate(loads):
            for store in self._stores(load.inputs[0]):
                ahead[i] = _forwarded(builder, ahead[i], offsets[load.inputs[1]], store)
        builder.steps = [step for step in builder.steps if step not in loads]
        carried = len(body.results)
        params = [*body.params[:carried], *given, *body.params[carried:]]
        return builder.finish(body.name, params, [*body.results, *ahead])
