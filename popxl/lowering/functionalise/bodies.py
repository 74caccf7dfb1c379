"""Removing mutation: each body becomes a pure function, with what it writes as extra results."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from popxl.core import builtins
from popxl.core.aliasing import Aliases
from popxl.core.checks.validation import blame, unwritable
from popxl.core.ir import Body, Kind, Mode, Node, Program, Value
from popxl.core.op import Forward, Op, OpTable
from popxl.core.options import Option, SessionOptions
from popxl.lowering.functionalise import checks, faults, rounding, sites, tables
from popxl.lowering.functionalise.guards import GUARDED, NEEDS_A_GUARD
from popxl.lowering.functionalise.printing import PRINTING_OPS, SHOW
from popxl.lowering.functionalise.scope import COUNTER, FLAG, Cursor, Register, Scope, full
from popxl.lowering.functionalise.storage import Storage
from popxl.lowering.functionalise.survey import Survey, constant_integer
from popxl.lowering.functionalise.watching import Watcher, message_for
from popxl.lowering.replicas.collectives import COLLECTIVES, Group, Receives
from popxl.lowering.replicas.placement import Placement
from popxl.ssa.ir import Temp, primitive

_OVERWRITING = OpTable[bool]("ops that ignore their target")
# Declares that only the type of an op's first operand matters, so its content can be dropped.
ignores_target = _OVERWRITING.declare(True)


class Functionaliser:
    """Functionalises the bodies of one program. A body's callees must have been added before it.

    Attributes:
        watchers: The values to send to the host, each time that they are computed.
        checked: The nodes that get the checks of `enableFloatingPointChecks`.
        landmarks: What the fault record can refer to. It numbers them from 1.
    """

    def __init__(
        self,
        program: Program,
        survey: Survey,
        placement: Placement,
        watchers: Mapping[Value, Watcher],
        checked: Collection[Node] = (),
    ) -> None:
        self.program, self.survey, self.placement = program, survey, placement
        self.watchers, self.checked = watchers, checked
        self.fault_record = checks.record_for(survey.root) if checked else faults.FAULT_RECORD
        self.callees: dict[Body, sites.Callee] = {}
        self.landmarks: list[faults.Bound | Node] = []

    def add(self, body: Body, aliases: Aliases) -> None:
        """Functionalise `body` into `callees`."""
        self.callees[body] = _BodyPass(self, body, aliases).run()


@primitive
def _count(flag: Array) -> Array:
    return flag.astype(jnp.int32)


class _BodyPass:
    """Runs the nodes of one body in order, symbolically."""

    def __init__(self, whole: Functionaliser, body: Body, aliases: Aliases) -> None:
        self._whole, self._body, self._aliases = whole, body, aliases
        self._scope = Scope()
        self._storage = Storage(self._scope, aliases)
        # Replicas that do not take a branch may run it all the same, so its effects are masked.
        self._is_masked = body in whole.survey.conditional

    def run(self) -> sites.Callee:
        scope, body, watchers = self._scope, self._body, self._whole.watchers
        self._watch([v for v in watchers if v.kind is not Kind.RESULT and body.can_use(v)])
        for node in body.nodes:
            scope.node = node
            if node.mode is not Mode.VIEW:
                _RULES.get(node.op, _BodyPass._compute)(self, node)
            if watchers:
                self._watch([value for value in node.outputs if value in watchers])
        outputs = [self._storage.read(value) for value in body.outputs]
        self._storage.flush()

        by_ref = {body.inputs[i] for _, site in body.sites for i in site.by_ref}
        private = {value for value in body.inputs if value not in by_ref}
        writes = [key for key in scope.changed() if key not in private]
        results = [*(scope.current[key] for key in writes), *outputs]
        function = scope.finish(body.name or "main", list(scope.params.values()), results)
        return sites.Callee(body, function, list(scope.params), writes)

    def _compute(self, node: Node) -> None:
        op, operands = node.op, self._operands(node)
        given, is_checked = operands, node in self._whole.checked
        self._check_operand(node)
        if is_checked:
            self._check_all(checks.of_indices(self._scope, node, operands))
        if printing := PRINTING_OPS.get(op):
            self._show(printing.show, operands[0], node.attrs)
        if receives := COLLECTIVES.get(op):
            group = self._group(node, communicates=receives is not Receives.RANK)
            operands = group.exchange(receives, operands[0], node.attrs.get("reduction"))
        if stochastic := rounding.stochastic_form(node, self._whole.program.options):
            op, operands = stochastic, (*operands, rounding.take_count(self._scope))
        attrs = _with_options(node.attrs, self._whole.program.options)
        updated = () if op.updates is None else node.written
        types = node.outputs + updated
        if self._is_masked and op in NEEDS_A_GUARD:
            guard = {"op": op, "attrs": attrs, "results": len(types)}
            results = self._scope.emit_all(GUARDED, (self._active(), *operands), types, guard)
        else:
            results = self._scope.emit_all(op, operands, types, attrs)
        if is_checked and receives in (Receives.REDUCED, Receives.SCATTERED):
            self._check_all(checks.of_reduction(self._scope, node, group, given[0], results[0]))
        elif is_checked:
            self._check_all(checks.of_results(self._scope, node, op, attrs, operands, results))
        for value, result in zip(node.outputs, results, strict=False):
            self._storage.define(value, result)
        for value in updated:
            self._overwrite(node, value, results[-1])

    def _operands(self, node: Node) -> tuple[Temp, ...]:
        operands = list(self._read(node.inputs))
        if node.op in _OVERWRITING:
            operands[0] = full(self._scope, operands[0], 0)
        return tuple(operands)

    def _site(self, node: Node) -> None:
        callees = self._callees(node)
        arguments = [self._read(node.arguments(i)) for i in range(len(callees))]
        if node.op is builtins.CALL:
            result = sites.call(self._scope, callees[0], arguments[0])
        elif node.op is builtins.REPEAT:
            count, carried = node.attrs["count"], len(node.outputs)
            result = sites.repeat(
                self._scope, callees[0], arguments[0], count, carried, node.by_ref
            )
        else:
            condition = self._storage.read(node.inputs[0])
            result = sites.conditional(self._scope, callees, condition, arguments, node.outputs)
        for value, content in zip(node.outputs, result.outputs, strict=False):
            self._storage.define(value, content)
        overwritten: set[Value] = set()
        for i in sorted(node.by_ref):
            roots = self._aliases.roots(node.inputs[i])
            # An unchanged input is written back only if it overlaps an earlier one that changed,
            # because the later input wins.
            if i in result.inputs or not overwritten.isdisjoint(roots):
                self._overwrite(node, node.inputs[i], result.inputs.get(i, arguments[0][i]))
                overwritten.update(roots)

    def _callees(self, site: Node) -> list[sites.Callee]:
        whole = self._whole
        callees = [whole.callees[body] for body in site.callees]
        if not whole.checked:
            return callees
        whole.landmarks.append(site)
        number = len(whole.landmarks) if site in whole.checked else None
        return [checks.leaving_a_trail(self._scope, callee, site, number) for callee in callees]

    def _host_load(self, node: Node) -> None:
        table, cursor, _ = self._next_transfer(node)
        row = self._scope.emit(tables.read_row, table, cursor, out=_row_of(table))
        self._define_from_row(node.outputs[0], row)

    def _host_store(self, node: Node) -> None:
        table, cursor, allowed = self._next_transfer(node)
        self._scope.write(
            node.attrs["stream"],
            self._with_row(tables.write_row, table, cursor, node.inputs[0], allowed),
        )

    def _next_transfer(self, node: Node) -> tuple[Temp, Temp, Temp | None]:
        """Advance a stream's cursor. Return its table, the row, and whether to transfer."""
        scope, stream, root = self._scope, node.attrs["stream"], self._whole.survey.root
        table = scope.read(stream, tables.table_spec(root.transfers, stream.shape, stream.dtype))
        cursor = scope.read(Cursor(stream), COUNTER)
        if self._whole.survey.most[stream] > root.transfers:
            allowed: Temp | None = self._check(cursor, faults.cursor_bound(node, root))
        else:
            allowed = self._mask()
        step = allowed or full(scope, FLAG, True)
        scope.write(Cursor(stream), scope.emit(tables.advance, cursor, step, out=cursor))
        return table, cursor, allowed

    def _remote_load(self, node: Node) -> None:
        buffer, table = node.attrs["buffer"], self._buffer(node)
        self._check_operand(node)
        offset = self._storage.read(node.inputs[1])
        row = self._scope.emit(tables.load_entry, table, offset, out=_row_of(table))
        if buffer in self._whole.survey.stored:
            table, row = self._scope.emit_all(tables.IN_ORDER, (table, row), (table, row), {})
            self._scope.write(buffer, table)
        self._define_from_row(node.outputs[0], row)

    def _remote_store(self, node: Node) -> None:
        allowed = self._check_operand(node) or self._mask()
        offset = self._storage.read(node.inputs[1])
        buffer, table = node.attrs["buffer"], self._buffer(node)
        table = self._with_row(tables.store_entry, table, offset, node.inputs[0], allowed)
        self._scope.write(buffer, table)

    def _buffer(self, node: Node) -> Temp:
        buffer = node.attrs["buffer"]
        return self._scope.read(
            buffer, tables.table_spec(buffer.entries, buffer.shape, buffer.dtype)
        )

    def _define_from_row(self, value: Value, row: Temp) -> None:
        if row.dtype is not value.dtype:
            row = self._scope.emit(tables.decode, row, dtype=value.dtype, out=value)
        self._storage.define(value, row)

    def _with_row(
        self, write: Op, table: Temp, index: Temp, t: Value, allowed: Temp | None
    ) -> Temp:
        operands = [table, index, self._storage.read(t), *([allowed] if allowed else [])]
        return self._scope.emit(write, *operands, out=table)

    def _watch(self, values: list[Value]) -> None:
        whole = self._whole
        for value in values:
            content = self._storage.read(value)
            show, message = message_for(
                whole.watchers[value], self._scope, whole.placement, content
            )
            self._show(show, message, {})

    def _show(self, show: Callable[..., None], x: Temp, attrs: dict[str, Any]) -> None:
        attrs = {"show": show, "attrs": attrs, "fold": self._whole.placement.fold}
        token = self._scope.read(Register.PRINTS, COUNTER)
        (token,) = self._scope.emit_all(SHOW, (token, self._active(), x), (token,), attrs)
        self._scope.write(Register.PRINTS, token)

    def _group(self, node: Node, communicates: bool) -> Group:
        group = Group.of(self._scope, self._whole.placement, node.attrs["group"])
        if self._is_masked and group.size > 1 and communicates:
            present = group.reduce(self._scope.emit(_count, self._active(), out=COUNTER), "add")
            self._check(present, faults.attendance_bound(node, group.size))
        return group

    def _check_operand(self, node: Node) -> Temp | None:
        """Check the operand that has a range, unless it is a constant within it."""
        if bounded := faults.operand_bound(node, self._whole.program):
            operand, bound = bounded
            known = constant_integer(operand)
            if known is None or known not in bound.allowed:
                return self._check(self._storage.read(operand), bound)
        return None

    def _check_all(self, found: checks.Checks) -> None:
        for value, bound in found:
            self._check(value, bound)

    def _check(self, value: Temp, bound: faults.Bound) -> Temp:
        self._whole.landmarks.append(bound)
        record = self._scope.read(Register.FAULT, self._whole.fault_record)
        attrs = {"number": len(self._whole.landmarks), "allowed": bound.allowed}
        record, allowed = self._scope.emit_all(
            faults.check, (record, self._active(), value), (record, FLAG), attrs
        )
        self._scope.write(Register.FAULT, record)
        return allowed

    def _mask(self) -> Temp | None:
        return self._scope.read(Register.ACTIVE, FLAG) if self._is_masked else None

    def _active(self) -> Temp:
        return self._mask() or full(self._scope, FLAG, True)

    def _read(self, values: tuple[Value, ...]) -> tuple[Temp, ...]:
        return tuple([self._storage.read(value) for value in values])

    def _overwrite(self, node: Node, value: Value, content: Temp) -> None:
        if not self._aliases.is_writable(value):
            raise blame(node, unwritable(value))
        self._storage.write(value, content)


def _with_options(attrs: dict[str, Any], options: SessionOptions) -> dict[str, Any]:
    """Read the options that attributes stand for, so that setting one later changes nothing."""
    for name, attribute in attrs.items():
        if isinstance(attribute, Option):
            attrs = {**attrs, name: getattr(options, attribute.name)}
        elif isinstance(attribute, Forward) and attribute.attrs:
            given = dict(attribute.attrs)
            if (read := _with_options(given, options)) is not given:
                attrs = {**attrs, name: replace(attribute, attrs=tuple(read.items()))}
    return attrs


def _row_of(table: Temp) -> Temp:
    return Temp(table.shape[1:], table.dtype)


_RULES: dict[Op, Callable[[_BodyPass, Node], None]] = {
    builtins.CALL: _BodyPass._site,
    builtins.REPEAT: _BodyPass._site,
    builtins.CONDITIONAL: _BodyPass._site,
    builtins.HOST_LOAD: _BodyPass._host_load,
    builtins.HOST_STORE: _BodyPass._host_store,
    builtins.REMOTE_LOAD: _BodyPass._remote_load,
    builtins.REMOTE_STORE: _BodyPass._remote_store,
    builtins.CODE_LOAD: lambda body_pass, node: None,
}
