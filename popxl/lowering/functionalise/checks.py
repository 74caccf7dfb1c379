"""The checks of an op's operands and results, and the trail that leads to a fault.

Indices are always checked. The floating-point checks add all the rest.

A graph does not know who runs it, so the trail is laid on the way out, like a traceback. Each site
under which the fault arose puts its own number and its iteration in front of what is there:

    [bound, value, 0, 0, 0, 0]  ->  [bound, value, call, -1, 0, 0]  ->  [..., repeat, 7, call, -1]
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from popxl import dtypes
from popxl.core import builtins
from popxl.core.call_graph import callees_first
from popxl.core.ir import Body, Node, Value
from popxl.core.op import Op, Spec
from popxl.errors import ApplicationRuntimeError
from popxl.lowering.functionalise import non_finite
from popxl.lowering.functionalise.faults import FAULT_RECORD, NOT_A_LOOP, Bound, check
from popxl.lowering.functionalise.index_ranges import INDEX_RULES, IndexRange, first_out_of_range
from popxl.lowering.functionalise.non_finite import SEVERITY
from popxl.lowering.functionalise.scope import Register, Scope, full
from popxl.lowering.functionalise.sites import Callee
from popxl.lowering.functionalise.sources import Sources
from popxl.lowering.replicas.collectives import Group
from popxl.ssa.ir import CALL, Temp, internal_op

_INTEGER = Spec((), dtypes.int64)
# This many verdicts are recorded without a barrier, which would slow a small loop down.
_FEW = 4


def record_for(root: Body) -> Spec:
    """Return the type of a fault record with room for the longest trail."""
    depths: dict[Body, int] = {}
    for body in callees_first(root):
        depths[body] = max((depths[callee] + 1 for callee in body.callees), default=0)
    return FAULT_RECORD._replace(shape=(FAULT_RECORD.shape[0] + 2 * depths[root],))


class Checker:
    """Checks the nodes of one body. Their verdicts wait for `flush`, which records them at once.

    A chain of updates to the fault record, one for each op, would be slow to compile.
    """

    def __init__(self, scope: Scope, fault_sites: list[Bound | Node], record: Spec) -> None:
        self._scope, self._fault_sites, self._record = scope, fault_sites, record
        self._pending: list[tuple[Temp, Bound]] = []
        self._done: set[object] = set()

    def _is_new(self, *check: object) -> bool:
        """Only the first fault is recorded, so making a check again would find nothing."""
        is_new = check not in self._done
        self._done.add(check)
        return is_new

    def indices(self, node: Node, operands: Sequence[Temp]) -> None:
        """Check that the indices among the `operands` of `node` are in range."""
        rule = INDEX_RULES.get(node.op)
        for expected in rule(*node.inputs, **node.attrs) if rule else ():
            indices = operands[node.inputs.index(expected.indices)]
            attrs = {"size": expected.size, "ignored": expected.ignored, "part": expected.part}
            if not expected.is_known_to_hold() and self._is_new(indices, repr(attrs)):
                index = self._scope.emit(first_out_of_range, indices, out=_INTEGER, **attrs)
                self._pending.append((index, _index_bound(node, expected)))

    def reads(self, body: Body, node: Node, operands: Sequence[Temp], sources: Sources) -> None:
        """Check that no NaN comes to `node` from a variable or an input."""
        for value, operand in zip(node.inputs, operands, strict=True):
            if _is_inexact(value) and sources.of(body, value) and self._is_new(operand):
                found = self._scope.emit(non_finite.severity, operand, out=SEVERITY)
                self._pending.append((found, _read_bound(body, node, value, sources)))

    def results(
        self,
        node: Node,
        op: Op,
        attrs: dict[str, Any],
        operands: Sequence[Temp],
        results: tuple[Temp, ...],
    ) -> tuple[Temp, ...]:
        """Check that `op`, which computes `node`, made no NaN or infinity. Return the results."""
        if op.write_back or not any(map(_is_inexact, results)):
            return results
        use = {"op": op, "attrs": attrs, "operands": len(operands)}
        made, *judged = self._scope.emit_all(
            non_finite.judge, [*operands, *results], [SEVERITY, *results], use
        )
        self._pending.append((made, _finite_bound(node)))
        return tuple(judged)

    def reduction(self, node: Node, group: Group, operand: Temp, result: Temp) -> None:
        """Like `results`, for a collective, whose operands are those of the whole group."""
        if _is_inexact(result):
            emit = self._scope.emit
            given = group.reduce(emit(non_finite.severity, operand, out=SEVERITY), "max")
            made = emit(non_finite.severity_beyond, result, given, out=SEVERITY)
            self._pending.append((made, _finite_bound(node)))

    def flush(self, active: Callable[[], Temp]) -> None:
        """Bring the fault record up to date, as it must be before anything else uses it."""
        if not self._pending:
            return
        scope, (values, bounds) = self._scope, zip(*self._pending, strict=True)
        attrs = {
            "first": len(self._fault_sites) + 1,
            "stops": tuple(b.allowed.stop for b in bounds),
        }
        self._fault_sites.extend(bounds)
        self._pending.clear()
        record = scope.read(Register.FAULT, self._record)
        scope.write(
            Register.FAULT,
            scope.emit(_record_first, record, active(), *values, out=record, **attrs),
        )


@internal_op
def _record_first(
    record: Array, active: Array, *values: Array, first: int, stops: tuple[int, ...]
) -> Array:
    """Record the first of `values` that is negative or has reached its stop."""
    if len(values) <= _FEW:
        for position, (value, stop) in enumerate(zip(values, stops, strict=True)):
            attrs = {"number": first + position, "allowed": range(max(stop, 0))}
            record, _ = check.compute(record, active, value, **attrs)
        return record
    stacked = lax.optimization_barrier(jnp.stack(values).astype(jnp.int64))
    is_broken = (stacked < 0) | (stacked >= np.array(stops, np.int64))
    culprit = lax.argmax(is_broken, 0, np.int32)
    fault = jnp.pad(jnp.stack([first + culprit, stacked[culprit]]), (0, record.size - 2))
    return jnp.where(active & is_broken[culprit] & (record[0] == 0), fault, record)


def _is_inexact(typed: Temp | Value) -> bool:
    return typed.dtype.is_floating_point or typed.dtype.is_complex


def _index_bound(node: Node, expected: IndexRange) -> Bound:
    def describe(index: int) -> str:
        problem = f"'{expected.indices.name}' holds the index {index}, which is out of range"
        return f"{problem} for {expected.within}. {expected.way_out}".rstrip()

    return Bound(node, range(expected.size), ApplicationRuntimeError, describe)


def _read_bound(body: Body, node: Node, value: Value, sources: Sources) -> Bound:
    return Bound(
        node,
        range(non_finite.NAN),
        ApplicationRuntimeError,
        lambda severity: f"its operand {value} holds a NaN",
        lambda sites: f", which came from {sources.describe(body, value, sites)}.",
    )


def _finite_bound(node: Node) -> Bound:
    results = " or ".join(repr(v.id) for v in node.outputs if _is_inexact(v))
    dtype = next((v.dtype.name for v in (*node.outputs, *node.written) if _is_inexact(v)), "")

    def describe(severity: int) -> str:
        if severity == non_finite.NAN:
            return f"it made a NaN in {results}, from the operands {list(node.inputs)}."
        return (
            f"it overflowed {dtype}, and made an infinity in {results} from the finite operands "
            f"{list(node.inputs)}."
        )

    return Bound(node, range(non_finite.INFINITE), ApplicationRuntimeError, describe)


class _Iteration(NamedTuple):
    """The key of the counter of a loop's iterations."""

    loop: Node


@internal_op
def _extend_trail(before: Array, after: Array, iteration: Array, *, site: int) -> Array:
    (head,) = FAULT_RECORD.shape
    extended = jnp.concatenate([after[:head], jnp.stack([site, iteration]), after[head:-2]])
    # XLA would fuse a chain of these into one kernel, whose size doubles with each link.
    return lax.optimization_barrier(jnp.where(before[0] != after[0], extended, after))


@internal_op
def _next(iteration: Array) -> Array:
    return iteration + 1


def leaving_a_trail(outer: Scope, callee: Callee, site: Node, number: int | None) -> Callee:
    """Return `callee` as `site`, which is about to be added to `outer`, is to run it.

    A site whose results nothing uses has no `number`. Its faults are dropped, and so is the site.
    """
    if Register.FAULT not in callee.writes:
        return callee
    scope, function = Scope(), callee.function
    scope.node = site
    given = [scope.read(*pair) for pair in zip(callee.reads, function.params, strict=True)]
    results = scope.emit_all(CALL, given, function.results, {}, (function,))
    written = dict(zip(callee.writes, results, strict=False))
    after = written.pop(Register.FAULT)
    if number is not None:
        if site.op not in builtins.LOOPS:
            iteration = full(scope, _INTEGER, NOT_A_LOOP)
        else:
            outer.current[_Iteration(site)] = full(outer, _INTEGER, 0)
            iteration = scope.read(_Iteration(site), _INTEGER)
            written[_Iteration(site)] = scope.emit(_next, iteration, out=_INTEGER)
        before = scope.current[Register.FAULT]
        written[Register.FAULT] = scope.emit(
            _extend_trail, before, after, iteration, site=number, out=after
        )
    outputs = [*written.values(), *results[len(callee.writes) :]]
    wrapper = scope.finish(function.name, list(scope.params.values()), outputs)
    return Callee(callee.body, wrapper, list(scope.params), list(written))
