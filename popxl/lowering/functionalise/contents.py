"""Reads and writes of a body's values, through views, as pure steps.

    v = slice_(x, 0, 2)        x1 = write_back(v1, x0)   where v1 = slice(x0) + 1
    v += 1               ->    y = x1 * 2
    y = x * 2

A view is recomputed when it is read after one of its roots has changed. A write to a view reaches
its root only when that is needed, so a chain of views and writes takes linear time.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import Array

from popxl.core.aliasing import Aliases, Elements
from popxl.core.ir import Kind, Node, Value
from popxl.core.op import Op, OpTable
from popxl.lowering.functionalise.scope import Scope
from popxl.ssa.ir import CONSTANT, Temp, internal_op

PATCHES = OpTable[int]()


def patches_with(operand: int) -> Callable[[Op], Op]:
    """Declare the operand of an op that replaces, or is combined with, a part of a larger one."""
    return PATCHES.declare(operand)


@internal_op
def write_back(new: Array, *operands: Array, view: Op, attrs: dict[str, Any]) -> tuple[Array, ...]:
    """Return the operands of a view, changed so that the view holds `new`."""
    assert view.write_back is not None
    return view.write_back(new, *operands, **attrs)


@internal_op
def _put(root: Array, new: Array, *, source: tuple[int, ...], target: tuple[int, ...]) -> Array:
    return root.ravel().at[np.array(target)].set(new.ravel()[np.array(source)]).reshape(root.shape)


@dataclass
class _PendingWrite:
    """A write that has yet to reach its root, through views of one operand each."""

    writer: Node | None
    content: Temp
    # From the root outwards: each view, and what its operand held before the write.
    path: list[tuple[Value, Temp]]


class Contents:
    """The content of one body's values, as its nodes run in `scope`."""

    def __init__(self, scope: Scope, aliases: Aliases) -> None:
        self._scope, self._aliases = scope, aliases
        self._writes: Counter[Value] = Counter()
        # The last content of each view, and how often its roots had been written by then.
        self._views: dict[Value, tuple[Temp, list[int]]] = {}
        self._pending: dict[Value, _PendingWrite] = {}

    def read(self, value: Value) -> Temp:
        """Return what `value` holds now."""
        value = self._aliases.original(value)
        if not self._aliases.is_view(value):
            return self._read_root(value)
        for node in self._aliases.views_behind(value, self._is_current):
            operands = [self.read(operand) for operand in node.inputs]
            (content,) = self._scope.emit_all(node.op, operands, node.outputs, node.attrs)
            self._views[node.outputs[0]] = content, self._write_counts(node.outputs[0])
        return self._views[value][0]

    def define(self, value: Value, content: Temp) -> None:
        """Give a node's result its content. If it names other storage, that is overwritten."""
        if self._aliases.original(value) is value:
            self._scope.current[value] = content
        else:
            self.write(value, content)

    def write(self, value: Value, content: Temp) -> None:
        """Overwrite `value`, and with it everything that shares its elements."""
        value = self._aliases.original(value)
        if self._aliases.is_view(value) and self._write_lazily(value, content):
            return
        # Depth first, so that two operands with one root each start from the other's result.
        pending = [(value, content)]
        while pending:
            value, content = pending.pop()
            value = self._aliases.original(value)
            if self._aliases.is_view(value):
                pending.extend(self._operands_after(value, content))
            elif value.kind is not Kind.CONSTANT:
                self._pending.pop(value, None)
                self._writes[value] += 1
                self._scope.write(value, content)

    def flush(self) -> None:
        """Bring every root up to date in the scope."""
        for root in list(self._pending):
            self._read_root(root)

    def _write_lazily(self, view: Value, content: Temp) -> bool:
        """Note the write, unless a view on the way to the root has several operands."""
        root = self._aliases.roots(view)[0]
        earlier = self._pending[root].path if root in self._pending else []
        views, below = [], view
        while self._aliases.is_view(below) and not (earlier and below is earlier[-1][0]):
            assert below.producer is not None
            if len(below.producer.inputs) > 1 or root.kind is Kind.CONSTANT:
                return False
            views.append(below)
            below = self._aliases.original(below.producer.inputs[0])
        path = [] if below is root else earlier
        views.reverse()
        path += [(v, self.read(operand)) for operand, v in itertools.pairwise([below, *views])]
        self._pending[root] = _PendingWrite(self._scope.node, content, path)
        self._writes[root] += 1
        self._views[view] = content, self._write_counts(view)
        return True

    def _operands_after(self, view: Value, content: Temp) -> Iterable[tuple[Value, Temp]]:
        """Return what `view` is made of, with the contents that make it hold `content`."""
        node = view.producer
        assert node is not None
        if any(map(self._aliases.repeats, node.inputs)):
            # An operand that has an element twice would hold both its old and its new value, so
            # the write goes straight to the roots.
            return self._roots_after(view, content)
        operands = [self.read(operand) for operand in node.inputs]
        return zip(node.inputs, self._written_back(view, content, operands), strict=True)

    def _written_back(self, view: Value, content: Temp, operands: list[Temp]) -> tuple[Temp, ...]:
        node = view.producer
        assert node is not None
        attrs = {"view": node.op, "attrs": node.attrs}
        return self._scope.emit_all(write_back, [content, *operands], operands, attrs)

    def _roots_after(self, view: Value, content: Temp) -> Iterable[tuple[Value, Temp]]:
        elements = Elements(self._aliases)
        for root in self._aliases.roots(view):
            source, target = (tuple(indices.tolist()) for indices in elements.shared(view, root))
            if source:
                old = self._read_root(root)
                yield (
                    root,
                    self._scope.emit(_put, old, content, source=source, target=target, out=old),
                )

    def _read_root(self, root: Value) -> Temp:
        scope = self._scope
        if root.kind is Kind.CONSTANT and root not in scope.current:
            scope.current[root] = scope.emit(CONSTANT, value=root, out=root)
        if write := self._pending.pop(root, None):
            reader, scope.node, content = scope.node, write.writer, write.content
            for view, operand in reversed(write.path):
                (content,) = self._written_back(view, content, [operand])
            scope.write(root, content)
            scope.node = reader
        return scope.read(root, root)

    def _write_counts(self, view: Value) -> list[int]:
        return [self._writes[root] for root in self._aliases.roots(view)]

    def _is_current(self, view: Value) -> bool:
        return view in self._views and self._views[view][1] == self._write_counts(view)
