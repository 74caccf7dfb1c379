"""Removing mutation: each body becomes a pure function, with what it writes as extra results."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from popxl.core import builtins
from popxl.core.aliasing import Aliases
from popxl.core.checks.validation import blame, unwritable
from popxl.core.ir import Body, Buffer, Kind, Mode, Node, Value
from popxl.core.op import Forward, Op, OpTable
from popxl.core.options import Option, SessionOptions
from popxl.lowering.functionalise import checks, faults, loops, masks, rounding, sites, tables
from popxl.lowering.functionalise.contents import Contents
from popxl.lowering.functionalise.guards import GUARDED, NEEDS_A_GUARD
from popxl.lowering.functionalise.printing import PRINTING_OPS, SHOW
from popxl.lowering.functionalise.scope import COUNTER, FLAG, Cursor, Register, Scope, full
from popxl.lowering.functionalise.survey import Survey, constant_integer
from popxl.lowering.functionalise.watching import Watcher, message_for
from popxl.lowering.replicas.agreement import disagreement
from popxl.lowering.replicas.collectives import COLLECTIVES, Group, Receives
from popxl.lowering.replicas.placement import Placement
from popxl.ssa.ir import Temp, internal_op

_OVERWRITING = OpTable[bool]()
# Declares that only the type of an op's first operand matters, so its content can be dropped.
ignores_target = _OVERWRITING.declare(True)


class Functionaliser:
    """Functionalises the bodies of one program. A body's callees must have been added before it.

    Attributes:
        watchers: The values to send to the host, each time that they are computed.
        checked: The nodes that get the floating-point checks.
        compared: The nodes that check that the members of their group agree.
        fault_sites: What the fault record can refer to. It numbers them from 1.
    """

    def __init__(
        self,
        survey: Survey,
        placement: Placement,
        watchers: Mapping[Value, Watcher],
        checked: Collection[Node],
        compared: Collection[Node],
    ) -> None:
        self.program, self.survey, self.placement = survey.root.program, survey, placement
        self.watchers, self.checked, self.compared = watchers, checked, compared
        self.fault_record = checks.record_for(survey.root) if checked else faults.FAULT_RECORD
        self.callees: dict[Body, sites.Callee] = {}
        self.fault_sites: list[faults.Bound | Node] = []

    def add(self, body: Body, aliases: Aliases) -> None:
        """Functionalise `body` into `callees`."""
        self.callees[body] = _BodyPass(self, body, aliases).run()


@internal_op
def _count(flag: Array) -> Array:
    return flag.astype(jnp.int32)


@internal_op
def _not(flag: Array) -> Array:
    return ~flag


class _BodyPass:
    """Runs the nodes of one body in order, symbolically."""

    def __init__(self, whole: Functionaliser, body: Body, aliases: Aliases) -> None:
        self._whole, self._body, self._aliases = whole, body, aliases
        self._scope = Scope()
        self._contents = Contents(self._scope, aliases)
        self._checker = checks.Checker(self._scope, whole.fault_sites, whole.fault_record)
        # A replica may idle through a branch or an iteration, so its effects are masked.
        self._is_masked = body in whole.survey.conditional
        self._outcomes: dict[tuple[Temp, range, Temp | None], Temp] = {}

    def run(self) -> sites.Callee:
        scope, body, watchers = self._scope, self._body, self._whole.watchers
        self._watch([v for v in watchers if v.kind is not Kind.RESULT and body.can_use(v)])
        for node in body.nodes:
            scope.node = node
            if node.mode is not Mode.VIEW:
                _RULES.get(node.op, _BodyPass._compute)(self, node)
            if watchers:
                self._watch([value for value in node.outputs if value in watchers])
        outputs = [self._contents.read(value) for value in body.outputs]
        self._contents.flush()
        self._checker.flush(self._active)

        by_ref = {
            body.inputs[i]
            for _, site in body.sites
            for k, callee in enumerate(site.callees)
            if callee is body
            for i in site.references(k)
        }
        private = {value for value in body.inputs if value not in by_ref}
        writes = [key for key in scope.changed() if key not in private]
        function = scope.close(body.name or "main", list(scope.params), writes, outputs)
        return sites.Callee(body, function, list(scope.params), writes)

    def _compute(self, node: Node) -> None:
        op, operands = node.op, self._operands(node)
        given, is_checked = operands, node in self._whole.checked
        self._check_operand(node)
        self._checker.indices(node, operands)
        self._check_reads(node, operands)
        if printing := PRINTING_OPS.get(op):
            self._show(printing.show, operands[0], node.attrs)
        if receives := COLLECTIVES.get(op):
            group = self._group(node, communicates=receives is not Receives.RANK)
            if node in self._whole.compared:
                self._check(disagreement(group, operands[0]), faults.agreement_bound(node))
            operands = group.exchange(receives, operands[0], node.attrs)
        if stochastic := rounding.stochastic_form(node, self._whole.program.options):
            op, operands = stochastic, (*operands, rounding.take_count(self._scope))
        attrs = _with_options(node.attrs, self._whole.program.options)
        updated = () if op.updates is None else node.written
        types = node.outputs + updated
        by_index = None
        if node.mode is Mode.IN_PLACE and self._needs_a_mask(node.inputs[0]):
            by_index = masks.with_masked_indices(self._scope, node.op, operands, self._active())
            operands = by_index or operands
        if self._is_masked and op in NEEDS_A_GUARD:
            guard = {"op": op, "attrs": attrs, "results": len(types)}
            results = self._scope.emit_all(GUARDED, (self._active(), *operands), types, guard)
        else:
            results = self._scope.emit_all(op, operands, types, attrs)
        if is_checked and receives in (Receives.REDUCED, Receives.SCATTERED):
            self._checker.reduction(node, group, given[0], results[0])
        elif is_checked:
            results = self._checker.results(node, op, attrs, operands, results)
        for value, result in zip(node.outputs, results, strict=False):
            self._contents.define(value, result if by_index else self._masked(value, result))
        for value in updated:
            self._overwrite(node, value, self._masked(value, results[-1]))

    def _operands(self, node: Node) -> tuple[Temp, ...]:
        operands = list(self._read(node.inputs))
        if node.op in _OVERWRITING:
            operands[0] = full(self._scope, operands[0], 0)
        return tuple(operands)

    def _site(self, node: Node) -> None:
        scope, (callee,) = self._scope, self._callees(node)
        arguments, carried = self._read(node.inputs), len(node.outputs)
        if node.op is builtins.CALL:
            result = sites.call(scope, callee, arguments)
        elif node.op is builtins.REPEAT:
            count = node.attrs["count"]
            result = loops.repeat(scope, callee, arguments, count, carried, node.by_ref)
        elif node.op is builtins.SCAN:
            result = loops.scan(scope, callee, arguments, node)
        else:
            whole = self._whole
            whole.fault_sites.append(faults.stop_bound(node))
            stop = whole.fault_record, len(whole.fault_sites)
            result = loops.repeat_while(
                scope, callee, arguments, carried, node.by_ref, whole.placement, *stop
            )
        self._define(node.outputs, result.outputs)
        self._write_back(node, 0, arguments, result.inputs)

    def _conditional(self, node: Node) -> None:
        scope, condition = self._scope, self._contents.read(node.inputs[0])
        callees = self._callees(node)
        stores = any(isinstance(key, Buffer) for callee in callees for key in callee.writes)
        if not (stores or node.by_ref):
            both = [self._read(node.arguments(k)) for k in (0, 1)]
            outputs = sites.conditional(scope, callees, condition, both, node.outputs)
            self._define(node.outputs, outputs)
            return
        # XLA may copy a whole array that one side of a branch writes and the other uses, so each
        # side gets a one-way branch of its own.
        sides = []
        for k, is_taken in enumerate((condition, scope.emit(_not, condition, out=condition))):
            arguments, by_ref = self._read(node.arguments(k)), node.references(k)
            result = sites.call_if(scope, callees[k], is_taken, arguments, node.outputs, by_ref)
            self._write_back(node, k, arguments, result.inputs)
            sides.append(result.outputs)
        pairs = zip(*sides, strict=True)
        self._define(
            node.outputs, [scope.emit(masks.select, condition, a, b, out=a) for a, b in pairs]
        )

    def _write_back(
        self, site: Node, callee: int, before: Sequence[Temp], changed: dict[int, Temp]
    ) -> None:
        """Overwrite what `site` passed to one of its callees by reference."""
        overwritten: set[Value] = set()
        for i in site.references(callee):
            target, content = site.arguments(callee)[i], changed.get(i, before[i])
            roots = self._aliases.roots(target)
            # An unchanged input is written back only if it overlaps an earlier one that changed,
            # because the later input wins.
            if i in changed or not overwritten.isdisjoint(roots):
                if site.op is builtins.REPEAT and i < len(site.outputs):
                    # The callee masks its writes, but this input is also given its outputs.
                    content = self._masked(target, content, before[i])
                self._overwrite(site, target, content)
                overwritten.update(roots)

    def _callees(self, site: Node) -> list[sites.Callee]:
        whole = self._whole
        callees = [whole.callees[body] for body in site.callees]
        self._checker.flush(self._active)
        if not whole.checked:
            return callees
        whole.fault_sites.append(site)
        number = len(whole.fault_sites) if site in whole.checked else None
        return [checks.leaving_a_trail(self._scope, callee, site, number) for callee in callees]

    def _host_load(self, node: Node) -> None:
        table, cursor, _ = self._next_transfer(node)
        row = self._scope.emit(tables.read_row, table, cursor, out=_row_of(table))
        self._contents.define(node.outputs[0], self._masked(node.outputs[0], row))

    def _host_store(self, node: Node) -> None:
        self._check_reads(node, self._read(node.inputs))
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
        offset = self._contents.read(node.inputs[1])
        row = self._scope.emit(tables.load_entry, table, offset, out=_row_of(table))
        if buffer in self._whole.survey.stored:
            table, row = self._scope.emit_all(tables.IN_ORDER, (table, row), (table, row), {})
            self._scope.write(buffer, table)
        self._contents.define(node.outputs[0], self._masked(node.outputs[0], row))

    def _remote_store(self, node: Node) -> None:
        self._check_reads(node, self._read(node.inputs))
        allowed = self._check_operand(node) or self._mask()
        offset = self._contents.read(node.inputs[1])
        buffer, table = node.attrs["buffer"], self._buffer(node)
        table = self._with_row(tables.store_entry, table, offset, node.inputs[0], allowed)
        self._scope.write(buffer, table)

    def _buffer(self, node: Node) -> Temp:
        buffer = node.attrs["buffer"]
        return self._scope.read(
            buffer, tables.table_spec(buffer.entries, buffer.shape, buffer.dtype)
        )

    def _with_row(
        self, write: Op, table: Temp, index: Temp, t: Value, allowed: Temp | None
    ) -> Temp:
        operands = [table, index, self._contents.read(t), *([allowed] if allowed else [])]
        return self._scope.emit(write, *operands, out=table)

    def _watch(self, values: list[Value]) -> None:
        whole = self._whole
        for value in values:
            content = self._contents.read(value)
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
        """Check the operand that has a range, unless it is a constant within it.

        A check that was made before cannot be the first to fail, so its outcome is used again.
        """
        if bounded := faults.operand_bound(node, self._whole.program):
            operand, bound = bounded
            known = constant_integer(operand)
            if known is None or known not in bound.allowed:
                value = self._contents.read(operand)
                if (key := (value, bound.allowed, self._mask())) not in self._outcomes:
                    self._outcomes[key] = self._check(value, bound)
                return self._outcomes[key]
        return None

    def _check_reads(self, node: Node, operands: Sequence[Temp]) -> None:
        if node in self._whole.checked:
            self._checker.reads(self._body, node, operands, self._whole.survey.sources)

    def _check(self, value: Temp, bound: faults.Bound) -> Temp:
        self._checker.flush(self._active)
        self._whole.fault_sites.append(bound)
        record = self._scope.read(Register.FAULT, self._whole.fault_record)
        attrs = {"number": len(self._whole.fault_sites), "allowed": bound.allowed}
        record, allowed = self._scope.emit_all(
            faults.check, (record, self._active(), value), (record, FLAG), attrs
        )
        self._scope.write(Register.FAULT, record)
        return allowed

    def _mask(self) -> Temp | None:
        return self._scope.read(Register.ACTIVE, FLAG) if self._is_masked else None

    def _active(self) -> Temp:
        return self._mask() or full(self._scope, FLAG, True)

    def _needs_a_mask(self, value: Value) -> bool:
        """Whether `value` names storage that an idle replica must leave as it is."""
        masked = self._whole.survey.masked
        return bool(masked) and not masked.isdisjoint(self._aliases.roots(value))

    def _masked(self, value: Value, content: Temp, old: Temp | None = None) -> Temp:
        """Return what to write to `value`: `content`, or for an idle replica what it holds."""
        if not self._needs_a_mask(value):
            return content
        old = old or self._contents.read(value)
        return self._scope.emit(masks.select, self._active(), content, old, out=content)

    def _define(self, values: Sequence[Value], contents: Sequence[Temp]) -> None:
        for value, content in zip(values, contents, strict=False):
            self._contents.define(value, content)

    def _read(self, values: tuple[Value, ...]) -> tuple[Temp, ...]:
        return tuple([self._contents.read(value) for value in values])

    def _overwrite(self, node: Node, value: Value, content: Temp) -> None:
        if not self._aliases.is_writable(value):
            raise blame(node, unwritable(value))
        self._contents.write(value, content)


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
    builtins.REPEAT_WHILE: _BodyPass._site,
    builtins.SCAN: _BodyPass._site,
    builtins.CONDITIONAL: _BodyPass._conditional,
    builtins.HOST_LOAD: _BodyPass._host_load,
    builtins.HOST_STORE: _BodyPass._host_store,
    builtins.REMOTE_LOAD: _BodyPass._remote_load,
    builtins.REMOTE_STORE: _BodyPass._remote_store,
    builtins.CODE_LOAD: lambda body_pass, node: None,
}
