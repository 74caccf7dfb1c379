"""Collectives, for any grouping and placement, in terms of `exchanges.py`.

A grouping is usually the product of some axes of the fold and a grouping of the devices, and a
collective is then one stage of each. Any other grouping gathers everything and picks its members.
"""

import enum
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from popxl import dtypes
from popxl.core.ir import Program
from popxl.core.op import Op, OpTable, Shape, Spec
from popxl.core.reductions import combination, working_dtype
from popxl.lowering.replicas import exchanges
from popxl.lowering.replicas.axes import rows
from popxl.lowering.replicas.placement import Placement
from popxl.lowering.replicas.routes import routes_for
from popxl.lowering.replicas.widening import convert
from popxl.replica_grouping import Assignment, members_of, ranks_of
from popxl.ssa.ir import Builder, Temp, internal_op


class Receives(enum.Enum):
    """What a collective's `compute` is given in place of its operand."""

    REDUCED = "the reduction over the group"
    SCATTERED = "this member's piece of the flattened, padded reduction"
    GATHERED = "the members' operands, stacked"
    TRANSPOSED = "its own block of each member's operand, cut along `split_axis`, stacked"
    PERMUTED = "the operand of the member that `pairs` makes its source, or else zeros"
    RANK = "the operand itself, then this member's position in the group"


COLLECTIVES = OpTable[Receives]()


def collective(receives: Receives) -> Callable[[Op], Op]:
    """Declare an op to be a collective. It has the attribute `group`, and perhaps `reduction`."""
    return COLLECTIVES.declare(receives)


def groupings_of(program: Program) -> dict[tuple[int, ...], int]:
    """Return the ways in which `program` labels replicas, for `Placement.split_for`."""
    nodes = (node for body in program.bodies.values() for node in body.nodes)
    labels = [node.attrs["group"] for node in nodes if node.op in COLLECTIVES]
    labels += [weight.pieces for weight in program.weights.values()]
    sizes = dict.fromkeys(filter(None, labels), 0)
    for weight in program.weights.values():
        if weight.assignment:
            sizes[weight.assignment] = sizes.get(weight.assignment, 0) + weight.value.nelms
    # A grouping that was made for another number of replicas is reported by the checks.
    return {labels: size for labels, size in sizes.items() if len(labels) == program.replicas}


@internal_op
def _square(x: Array) -> Array:
    return x * x


@internal_op
def _divide(x: Array, *, by: int) -> Array:
    return lax.div(x, jnp.asarray(by, x.dtype))


@internal_op
def _reshape(x: Array, *, shape: Shape) -> Array:
    return x.reshape(shape)


@internal_op
def _pick(rows: Array, index: Array) -> Array:
    return rows.at[index].get(mode="promise_in_bounds")


@internal_op
def _cut(x: Array, *, shape: Shape) -> Array:
    return jnp.pad(x.ravel(), (0, math.prod(shape) - x.size)).reshape(shape)


@internal_op
def _blocks(x: Array, *, axis: int, count: int) -> Array:
    cut = x.reshape(*x.shape[:axis], count, x.shape[axis] // count, *x.shape[axis + 1 :])
    return jnp.moveaxis(cut, axis, 0)


@internal_op
def _joined_with_zeros(*stacks: Array) -> Array:
    return jnp.concatenate([*stacks, jnp.zeros_like(stacks[0][:1])])


@dataclass
class Group:
    """Emits collectives over one grouping."""

    builder: Builder
    placement: Placement
    assignment: Assignment

    def __post_init__(self) -> None:
        self.size = self.assignment.count(0)
        self._factors = self.placement.factor(self.assignment)

    @classmethod
    def of(cls, builder: Builder, placement: Placement, assignment: Assignment | None) -> "Group":
        """Return the emitter for `assignment`, where None is all replicas."""
        return cls(builder, placement, assignment or (0,) * placement.replicas)

    def exchange(self, receives: Receives, x: Temp, attrs: Mapping[str, Any]) -> tuple[Temp, ...]:
        """Return the operands that a collective's own function is applied to."""
        if receives is Receives.GATHERED:
            return (self.gather(x),)
        if receives is Receives.RANK:
            return x, self.rank()
        if receives is Receives.TRANSPOSED:
            return (self.transpose(x, attrs["split_axis"]),)
        if receives is Receives.PERMUTED:
            return (self.permute(x, attrs["pairs"]),)
        return (self.reduce(x, attrs["reduction"], scatter=receives is Receives.SCATTERED),)

    def rank(self) -> Temp:
        """Return each replica's position in its group."""
        return self._own_row(ranks_of(self.assignment), ())

    def gather(self, x: Temp) -> Temp:
        """Return the stack of the members' `x`."""
        emit, stack = self.builder.emit, _stack(x, self.size)
        if self._factors is None:
            members = members_of(self.assignment)
            own = self._own_row(tuple(members[group] for group in self.assignment), (self.size,))
            return emit(_pick, self._gather_all(x), own, out=stack)
        across, within = self._factors
        if within:
            x = emit(exchanges.GATHER_IN_FOLD, x, axes=within, out=_stack(x, rows(within)))
        if across.count(0) > 1:
            x = emit(exchanges.GATHER_ACROSS, x, groups=across, out=_stack(x, across.count(0)))
        return self._reshape(x, stack.shape)

    def transpose(self, x: Temp, axis: int) -> Temp:
        """Cut `x` into a block for each member, and return the stack of the blocks for this one."""
        emit = self.builder.emit
        block = (*x.shape[:axis], x.shape[axis] // self.size, *x.shape[axis + 1 :])
        stack = Spec((self.size, *block), x.dtype)
        x = emit(_blocks, x, axis=axis, count=self.size, out=stack)
        if self._factors is None:
            members = members_of(self.assignment)
            table = tuple(
                tuple(member * self.size + rank for member in members[group])
                for group, rank in zip(self.assignment, ranks_of(self.assignment), strict=True)
            )
            every = self._reshape(self._gather_all(x), (len(table) * self.size, *block))
            return emit(_pick, every, self._own_row(table, (self.size,)), out=stack)
        across, within = self._factors
        x = self._reshape(x, (across.count(0), rows(within), *block))
        if within:
            x = emit(exchanges.TRANSPOSE_IN_FOLD, x, self.rank(), out=x)
        if across.count(0) > 1:
            x = emit(exchanges.TRANSPOSE_ACROSS, x, groups=across, out=x)
        return self._reshape(x, stack.shape)

    def permute(self, x: Temp, pairs: exchanges.Pairs) -> Temp:
        """Return the `x` of the member whose rank `pairs` pairs with this one's, or else zeros."""
        emit, groups = self.builder.emit, members_of(self.assignment)
        within = self._factors[1] if self._factors else self.placement.axes
        sources = {members[to]: members[source] for members in groups for source, to in pairs}
        rounds, picks = routes_for(sources, self.placement, within)
        if within:
            local = emit(exchanges.GATHER_IN_FOLD, x, axes=within, out=_stack(x, rows(within)))
        else:
            local = self._reshape(x, (1, *x.shape))
        stacks = [local]
        for devices, table in rounds:
            count = len(table[0])
            sent = emit(_pick, local, self._own_row(table, (count,)), out=_stack(x, count))
            stacks.append(emit(exchanges.SEND_ACROSS, sent, pairs=devices, out=sent))
        total = sum(stack.shape[0] for stack in stacks) + 1
        pool = emit(_joined_with_zeros, *stacks, out=_stack(x, total))
        return emit(_pick, pool, self._own_row(picks, ()), out=x)

    def reduce(self, x: Temp, op: str, scatter: bool = False) -> Temp:
        """Return one of PopXL's reductions of the members' `x`, or only this member's piece."""
        dtype = x.dtype
        x = self._convert(x, working_dtype(dtype, op))
        if op == "square_add" and x.dtype is not dtypes.bool:
            x = self.builder.emit(_square, x, out=x)
        kind = combination(x.dtype, op)
        x = self._combine_and_scatter(x, kind) if scatter else self._combine(x, kind)
        if op == "mean":
            x = self.builder.emit(_divide, x, by=self.size, out=x)
        return self._convert(x, dtype)

    def _combine(self, x: Temp, kind: str) -> Temp:
        emit = self.builder.emit
        if self._factors is None:
            return self._combine_irregular(x, kind)
        across, within = self._factors
        if within:
            x = emit(exchanges.REDUCE_IN_FOLD, x, axes=within, kind=kind, out=x)
        if across.count(0) == 1:
            return x
        if kind == "add":
            return emit(exchanges.SUM_ACROSS, x, groups=across, out=x)
        # XLA has no product across devices, and its maximum drops NaN.
        stack = emit(exchanges.GATHER_ACROSS, x, groups=across, out=_stack(x, across.count(0)))
        return emit(exchanges.REDUCE_STACK, stack, kind=kind, out=x)

    def _combine_irregular(self, x: Temp, kind: str) -> Temp:
        """Reduce each group once on every device, and not once for each of its members."""
        emit, members = self.builder.emit, members_of(self.assignment)
        totals = Spec((len(members), *x.shape), x.dtype)
        by_rank = emit(
            exchanges.TAKE_ROWS,
            self._gather_all(x),
            table=tuple(zip(*members, strict=True)),
            out=Spec((self.size, *totals.shape), x.dtype),
        )
        by_group = emit(exchanges.REDUCE_STACK, by_rank, kind=kind, out=totals)
        return emit(_pick, by_group, self._own_row(self.assignment, ()), out=x)

    def _gather_all(self, x: Temp) -> Temp:
        return Group.of(self.builder, self.placement, None).gather(x)

    def _combine_and_scatter(self, x: Temp, kind: str) -> Temp:
        emit = self.builder.emit
        piece = Spec((-(-math.prod(x.shape) // self.size),), x.dtype)
        pieces = Spec((self.size, *piece.shape), x.dtype)
        if kind == "add" and self.placement.fold == 1 and self.size > 1:
            x = emit(_cut, x, shape=pieces.shape, out=pieces)
            return emit(exchanges.SCATTER_SUM_ACROSS, x, groups=self.assignment, out=piece)
        x = emit(_cut, self._combine(x, kind), shape=pieces.shape, out=pieces)
        return emit(_pick, x, self.rank(), out=piece)

    def _reshape(self, x: Temp, shape: Shape) -> Temp:
        return self.builder.emit(_reshape, x, shape=shape, out=Spec(shape, x.dtype))

    def _convert(self, x: Temp, dtype: dtypes.dtype) -> Temp:
        if x.dtype is dtype:
            return x
        return self.builder.emit(convert, x, dtype=dtype, out=Spec(x.shape, dtype))

    def _own_row(self, table: tuple[object, ...], shape: Shape) -> Temp:
        return self.builder.emit(
            exchanges.OWN_ROW,
            table=table,
            placement=self.placement,
            out=Spec(shape, dtypes.int32),
        )


def _stack(x: Temp, count: int) -> Spec:
    return Spec((count, *x.shape), x.dtype)
