"""Reads and writes of a body's values, through views, as pure steps.

    v = slice_(x, 0, 2)        x1 = write_back(v1, x0)   where v1 = slice(x0) + 1
    v += 1               ->    y = x1 * 2
    y = x * 2

Only roots have content. A view is recomputed when it is read after one of its roots has changed.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from jax import Array

from popxl.core.aliasing import Aliases, Elements
from popxl.core.ir import Kind, Value
from popxl.core.op import Op
from popxl.lowering.scope import Scope
from popxl.lowering.ssa import CONSTANT, Var, primitive
from popxl.lowering.tables import FINISH_READ


@primitive
def _write_back(new: Array, *operands: Array, view: Op, attrs: dict[str, Any]) -> tuple[Array, ...]:
    assert view.write_back is not None
    return view.write_back(new, *operands, **attrs)


@primitive
def _put(root: Array, new: Array, *, source: tuple[int, ...], target: tuple[int, ...]) -> Array:
    return root.ravel().at[np.array(target)].set(new.ravel()[np.array(source)]).reshape(root.shape)


class Storage:
    """The content of one body's values, as its nodes run in `scope`."""

    def __init__(self, scope: Scope, aliases: Aliases) -> None:
        self._scope, self._aliases = scope, aliases
        # The last content of each view, and the contents of its roots at that time.
        self._views: dict[Value, tuple[Var, list[Var]]] = {}

    def read(self, value: Value) -> Var:
        """Return what `value` holds now."""
        value = self._aliases.original(value)
        if not self._aliases.is_view(value):
            return self._read_root(value)
        for node in self._aliases.views_behind(value, self._is_current):
            operands = [self.read(operand) for operand in node.inputs]
            (content,) = self._scope.emit_all(node.op, operands, node.outputs, node.attrs)
            self._views[node.outputs[0]] = content, self._roots_of(node.outputs[0])
        return self._views[value][0]

    def define(self, value: Value, content: Var) -> None:
        """Give a node's result its content. If it names other storage, that is overwritten."""
        if self._aliases.original(value) is value:
            self._scope.current[value] = content
        else:
            self.write(value, content)

    def write(self, value: Value, content: Var) -> None:
        """Overwrite `value`, and with it everything that shares its elements."""
        # Depth first, so that two operands with one root each start from the other's result.
        pending = [(value, content)]
        while pending:
            value, content = pending.pop()
            value = self._aliases.original(value)
            if self._aliases.is_view(value):
                pending.extend(self._operands_after(value, content))
            elif value.kind is not Kind.CONSTANT:
                self._scope.write(value, content)

    def _operands_after(self, view: Value, content: Var) -> Iterable[tuple[Value, Var]]:
        """Return what `view` is made of, with the contents that make it hold `content`."""
        node = view.producer
        assert node is not None
        if any(map(self._aliases.repeats, node.inputs)):
            # Such an operand would hold an element both old and new, so it is bypassed.
            return self._roots_after(view, content)
        operands = [self.read(operand) for operand in node.inputs]
        if view.nelms < sum(operand.nelms for operand in node.inputs):
            # XLA would fuse what computes `content` into an in-place update of a reshaped
            # operand, and then read elements that the update has already overwritten.
            content = self._scope.emit(FINISH_READ, content, out=content)
        attrs = {"view": node.op, "attrs": node.attrs}
        news = self._scope.emit_all(_write_back, [content, *operands], operands, attrs)
        return zip(node.inputs, news, strict=True)

    def _roots_after(self, view: Value, content: Var) -> Iterable[tuple[Value, Var]]:
        elements = Elements(self._aliases)
        for root in self._aliases.roots(view):
            source, target = (tuple(indices.tolist()) for indices in elements.shared(view, root))
            if source:
                old = self._read_root(root)
                yield (
                    root,
                    self._scope.emit(_put, old, content, source=source, target=target, out=old),
                )

    def _read_root(self, root: Value) -> Var:
        if root.kind is Kind.CONSTANT and root not in self._scope.current:
            self._scope.current[root] = self._scope.emit(CONSTANT, value=root, out=root)
        return self._scope.read(root, root)

    def _roots_of(self, view: Value) -> list[Var]:
        return [self._read_root(root) for root in self._aliases.roots(view)]

    def _is_current(self, view: Value) -> bool:
        return view in self._views and self._views[view][1] == self._roots_of(view)
