"""Collectives, for any grouping and placement, in terms of `primitives.py`.

A grouping is usually the product of some axes of the fold and a grouping of the devices, and a
collective is then one stage of each. Any other grouping gathers everything and picks its members.
"""

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from popxl import dtypes
from popxl.core.ir import Program
from popxl.core.op import Op, OpTable, Shape, Spec
from popxl.core.reductions import combination, working_dtype
from popxl.lowering.replicas import exchanges
from popxl.lowering.replicas.axes import rows
from popxl.lowering.replicas.placement import Placement
from popxl.lowering.replicas.widening import convert
from popxl.replica_grouping import Assignment, members_of, ranks_of
from popxl.ssa.ir import Builder, Temp, internal_op


class Receives(enum.Enum):
    """What a collective's `compute` is given in place of its operand."""

    REDUCED = "the reduction over the group"
    SCATTERED = "this member's piece of the flattened, padded reduction"
    GATHERED = "the members' operands, stacked"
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

    def exchange(self, receives: Receives, x: Temp, op: str | None) -> tuple[Temp, ...]:
        """Return the operands that a collective's own function is applied to."""
        if receives is Receives.GATHERED:
            return (self.gather(x),)
        if receives is Receives.RANK:
            return x, self.rank()
        assert op is not None
        return (self.reduce(x, op, scatter=receives is Receives.SCATTERED),)

    def rank(self) -> Temp:
        """Return each replica's position in its group."""
        return self._own_row(ranks_of(self.assignment), ())

    def gather(self, x: Temp) -> Temp:
        """Return the stack of the members' `x`."""
        emit, stack = self.builder.emit, Spec((self.size, *x.shape), x.dtype)
        if self._factors is None:
            members = members_of(self.assignment)
            own = self._own_row(tuple(members[group] for group in self.assignment), (self.size,))
            return emit(_pick, self._gather_all(x), own, out=stack)
        across, within = self._factors
        if within:
            x = emit(exchanges.GATHER_IN_FOLD, x, axes=within, out=_stack(x, rows(within)))
        if across.count(0) > 1:
            x = emit(exchanges.GATHER_ACROSS, x, groups=across, out=_stack(x, across.count(0)))
        return emit(_reshape, x, shape=stack.shape, out=stack)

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
