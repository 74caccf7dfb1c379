"""The pass that moves a lookup of rows above the products that make them.

    h = layer_norm(x)                       h = layer_norm(x[i])
    logits = matmul(h, w) + b      ->       last = matmul(h, w) + b
    last = logits[i]

It passes each step that works row by row and whose result nothing else reads, so no tensor is
computed twice. The check of the indices is a step of its own, and stays where it is.

Every kind of lookup is treated alike: applied to the numbers of the rows, it says which it wants.
The members of a collective may want different ones, so each then computes those of its whole group.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from popxl.core.op import Shape, Spec
from popxl.dtypes import int32
from popxl.lowering.replicas import exchanges
from popxl.lowering.replicas.axes import rows as members_along
from popxl.ops.dynamic import _dynamic_slice
from popxl.ops.gather import _gather, _index, _take_along_axis
from popxl.ops.shape import _reshape
from popxl.ops.slice import _slice
from popxl.ssa.inline import inline
from popxl.ssa.ir import CALL, CONSTANT, Function, Step, Temp, callees_first, internal_op
from popxl.ssa.rewrite import Rewriter, pattern, rewrite
from popxl.targets.rows import row_wise
from popxl.targets.rows.row_wise import PRODUCTS, Needs, Rows

_LOOKUPS = _gather, _take_along_axis, _index, _dynamic_slice, _slice
# Keeping more of the rows than this saves too little to pay for copying them.
_LARGEST_SHARE = 1 / 2
# How many calls in a row are inlined for one lookup. The last products are the large ones.
_MOST_CALLS = 4


def compute_only_used_rows(main: Function) -> Function:
    """Move each lookup of few rows as far up as it goes, if that is past a product."""
    exposed = main
    for _ in range(_MOST_CALLS):
        if not (calls := _calls_in_the_way(exposed)):
            break
        exposed = inline(exposed, lambda site: site.outputs in calls)
    moved = rewrite(exposed, _lookup_of_rows)
    return main if moved is exposed else moved


def _leading_axes(lookup: Step) -> int:
    """Return how many axes of its operand a lookup chooses along. The rest make up a row."""
    (t, *indices), attrs = lookup.inputs, lookup.attrs
    rank = len(t.shape)
    if lookup.op is _slice:  # It may also cut the rows short.
        cut = [a for a, size in enumerate(t.shape[:-1]) if attrs["runs"][a][1] < size]
    elif lookup.op is _take_along_axis:
        cut = [attrs["axis"], *(axis for axis, size in enumerate(indices[0].shape) if size > 1)]
    else:
        cut = attrs["axes"] if "axes" in attrs else [attrs["axis"]]
    return max((axis % rank + 1 for axis in cut), default=0)


class _Region:
    """The steps that a lookup of `function` can move above.

    Attributes:
        rows, row: Those of the lookup's operand, and the shape of one.
        numbered: The operand's shape, with one number in place of each row.
        choice, chosen: The attributes with which the lookup chooses numbers, and their shape.
        steps: Each step, with its result's rows and its needs, from the last to the first.
        pools: The gathers that tell each replica which rows its group wants, and their sizes.
        ends: The temporaries that only these steps read, but whose own step is not among them.
    """

    def __init__(self, function: Function, lookup: Step) -> None:
        self.steps: list[tuple[Step, Rows, Needs]] = []
        self.pools: dict[Any, tuple[dict[str, Any], int]] = {}
        self.ends: list[Temp] = []
        (t, *indices), (result,), rank = lookup.inputs, lookup.outputs, _leading_axes(lookup)
        self.rows, self.row = Rows.along(t.shape, 0, rank), t.shape[rank:]
        self.numbered = t.shape[:rank] + (1,) * len(self.row)
        self.choice, self.chosen = lookup.attrs, result.shape[: len(result.shape) - len(self.row)]
        if lookup.op is _slice:
            self.choice = {"runs": lookup.attrs["runs"][:rank] + ((0, 1, 1),) * len(self.row)}
        producers = [function.producers.get(each) for each in indices]
        self._is_fixed = all(step and step.op is CONSTANT for step in producers)
        if rank and self.row and t.nelms and result.nelms and self._is_few(1):
            self._grow(function, t)

    @property
    def kept(self) -> int:
        """How many rows are computed."""
        return math.prod(self.chosen) * math.prod(size for _, size in self.pools.values())

    def _is_few(self, members: int) -> bool:
        return self.kept * members <= _LARGEST_SHARE * self.rows.length

    def _grow(self, function: Function, t: Temp) -> None:
        reads: dict[Temp, list[Rows | None]] = defaultdict(list)
        pending: list[tuple[Temp, Rows | None]] = [(t, self.rows)]
        while pending:
            temp, rows = pending.pop()
            reads[temp].append(rows)
            if not rows or reads[temp].count(rows) < len(function.users[temp]):
                continue
            if math.prod(rows.shape) != temp.nelms:
                continue  # It is broadcast.
            step, rows = function.producers.get(temp), rows._replace(shape=temp.shape)
            is_alone = step and not any(function.users[other] for other in step.outputs[1:])
            needs = row_wise.needs_of(step, rows) if step and is_alone else None
            if step and needs and self._can_pool_for(step):
                self.steps.append((step, rows, needs))
                pending += zip(step.inputs, needs, strict=True)
            else:
                self.ends.append(temp)

    def _can_pool_for(self, step: Step) -> bool:
        """See to it that all who meet in `step` compute the same rows, if they are still few."""
        if self._is_fixed:
            return True
        if step.op in row_wise.EXCHANGES_IN_FOLD:
            axes = step.attrs["axes"]
            gather, pool = exchanges.GATHER_IN_FOLD, ({"axes": axes}, members_along(axes))
        elif step.op in row_wise.EXCHANGES_ACROSS:
            groups = step.attrs["groups"]
            gather, pool = exchanges.GATHER_ACROSS, ({"groups": groups}, groups.count(0))
        else:
            return True
        if gather not in self.pools and self._is_few(pool[1]):
            self.pools[gather] = pool
        return self.pools.get(gather) == pool


def _calls_in_the_way(main: Function) -> set[tuple[Temp, ...]]:
    """Return the outputs of the calls that may stand between a lookup and a product."""
    calls, looked_up = set(), set()
    for function in callees_first(main):
        for step in function.steps:
            if step.op is CALL:
                pairs = zip(step.functions[0].params, step.inputs, strict=True)
                made = [x for param, x in pairs if param in looked_up and x in function.producers]
                if any(len(function.users[x]) == 1 for x in made):
                    calls.add(step.outputs)
            for end in _Region(function, step).ends if step.op in _LOOKUPS else ():
                source = function.producers.get(end)
                if source is None:
                    looked_up.add(end)
                elif source.op is CALL:
                    calls.add(source.outputs)
    return calls


@pattern(*_LOOKUPS, is_for_speed=True)
def _lookup_of_rows(rewriter: Rewriter, lookup: Step) -> Sequence[Temp] | None:
    (_, *indices), (result,), function = lookup.inputs, lookup.outputs, rewriter.original
    original = function.producers[result]
    region = _Region(function, original)
    if not any(step.op in PRODUCTS for step, _, _ in region.steps):
        return None

    numbers = rewriter.emit(_numbers, shape=region.numbered, out=Spec(region.numbered, int32))
    like = Spec(region.chosen + (1,) * len(region.row), int32)
    wanted = kept = rewriter.emit_all(lookup.op, [numbers, *indices], [like], region.choice)[0]
    for gather, (attrs, members) in region.pools.items():
        kept = rewriter.emit(gather, kept, out=Spec((members, *kept.shape), int32), **attrs)

    few = _computed(rewriter, region, kept)[original.inputs[0]]
    rewriter.node, like = lookup.node, Spec(region.chosen + region.row, result.dtype)
    found = rewriter.emit(_picked, few, kept, wanted, count=region.rows.length, out=like, like=like)
    if lookup.op is not _slice:
        return [found]
    runs = *((0, size, 1) for size in region.chosen), *lookup.attrs["runs"][len(region.chosen) :]
    return [rewriter.emit(_slice, found, runs=runs, out=result)]


def _computed(rewriter: Rewriter, region: _Region, kept: Temp) -> dict[Temp, Temp]:
    """Emit the region's steps for the rows with the numbers `kept`, and return their results."""
    few: dict[Temp, Temp] = {}

    def reshaped(x: Temp, shape: Shape) -> Temp:
        like = Spec(shape, x.dtype)
        return x if x.shape == shape else rewriter.emit(_reshape, x, shape=shape, out=like)

    def operand(x: Temp, rows: Rows | None) -> Temp:
        if rows is None:
            return rewriter.current([x])[0]
        like = Spec(rows.narrowed(region.kept), x.dtype)
        if x in few:
            return reshaped(few[x], like.shape)
        return rewriter.emit(_taken, *rewriter.current([x]), kept, rows=rows, out=like)

    for step, rows, needs in reversed(region.steps):
        rewriter.node, (result, *others) = step.node, step.outputs
        inputs, shape = [*map(operand, step.inputs, needs)], rows.narrowed(region.kept)
        if row_wise.is_a_reshape(step):
            few[result] = reshaped(inputs[0], shape)
            continue
        # Only the statistics of a norm are further results.
        types = [Spec((other.nelms // rows.length * region.kept,), other.dtype) for other in others]
        attrs = row_wise.narrowed_attrs(step, rows, region.kept)
        few[result], *_ = rewriter.emit_all(
            step.op, inputs, [Spec(shape, result.dtype), *types], attrs
        )
    return few


@internal_op
def _numbers(*, shape: Shape) -> Array:
    """Rows are numbered from 1, since a lookup gives 0 for an index that is out of range."""
    return jnp.arange(1, math.prod(shape) + 1, dtype=jnp.int32).reshape(shape)


@internal_op
def _taken(x: Array, numbers: Array, *, rows: Rows) -> Array:
    whole = jnp.broadcast_to(x, rows.shape).reshape(-1, rows.length, rows.stride)
    return jnp.take(whole, numbers.ravel() - 1, 1, mode="clip").reshape(rows.narrowed(numbers.size))


@internal_op
def _picked(few: Array, kept: Array, wanted: Array, *, count: int, like: Spec) -> Array:
    """Return the `wanted` rows, out of the `few` that have the numbers `kept`."""
    turns = jnp.arange(kept.size, dtype=jnp.int32)
    places = jnp.zeros(count + 1, jnp.int32).at[kept.ravel()].max(turns)[wanted.ravel()]
    places = jnp.where(wanted.ravel() > 0, places, kept.size)
    return _gather.compute(few.reshape(kept.size, -1), places, axis=0, groups=1).reshape(like.shape)
