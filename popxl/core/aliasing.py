"""Which values of a body share storage. The ambiguity check and functionalisation both ask."""

from collections.abc import Callable

import numpy as np

from popxl.core.ir import Body, Kind, Mode, Node, Value


class Aliases:
    """Every value is a root, which owns storage, a view of other values, or another name for one.

        x = variable(...)    # a root
        v = slice_(x, 0, 2)  # a view, whose roots are (x,)
        w = add_(v, y)       # another name for v

    An in-place node whose target cannot be written works out of place, so its result is a root.
    """

    def __init__(self, body: Body) -> None:
        self._originals: dict[Value, Value] = {}
        self._roots: dict[Value, tuple[Value, ...]] = {}
        self._unwritable: set[Value] = set()
        self._first_elements: dict[Value, int] = {}
        self._elements_numbered = 0
        for node in body.nodes:
            if node.mode is Mode.VIEW:
                self._add_view(node)
            elif node.mode is Mode.IN_PLACE and self.is_writable(node.inputs[0]):
                self._originals[node.outputs[0]] = self.original(node.inputs[0])

    def _add_view(self, node: Node) -> None:
        view = node.outputs[0]
        roots = [root for operand in node.inputs for root in self.roots(operand)]
        self._roots[view] = tuple(dict.fromkeys(roots))
        if len(roots) > len(self._roots[view]) or not all(map(self.is_writable, node.inputs)):
            elements = self.elements(view).ravel()
            constants = (root for root in self._roots[view] if root.kind is Kind.CONSTANT)
            if len(np.unique(elements)) < len(elements) or any(
                np.isin(self.elements(constant), elements).any() for constant in constants
            ):
                self._unwritable.add(view)

    def original(self, value: Value) -> Value:
        """Return the root or view that `value` names."""
        return self._originals.get(value, value)

    def is_view(self, value: Value) -> bool:
        """Whether `value` names a view."""
        return self.original(value) in self._roots

    def roots(self, value: Value) -> tuple[Value, ...]:
        """Return the values that own `value`'s elements."""
        value = self.original(value)
        return self._roots.get(value) or (value,)

    def is_writable(self, value: Value) -> bool:
        """Whether `value` has no element of a constant, and no element twice."""
        return value.kind is not Kind.CONSTANT and value not in self._unwritable

    def views_behind(self, value: Value, is_known: Callable[[Value], bool]) -> list[Node]:
        """Return the view nodes that, in order, make `value` from roots and known views."""
        order: dict[Value, Node] = {}
        pending = [(self.original(value), False)]
        while pending:
            view, operands_done = pending.pop()
            if view in order or view not in self._roots or is_known(view):
                continue
            assert view.producer is not None
            if operands_done:
                order[view] = view.producer
            else:
                pending.append((view, True))
                pending.extend((self.original(operand), False) for operand in view.producer.inputs)
        return list(order.values())

    def elements(self, value: Value) -> np.ndarray:
        """Return, in `value`'s shape, a number for each element that is unique to its storage."""
        numbers = {}
        for root in self.roots(value):
            if root not in self._first_elements:
                self._first_elements[root] = self._elements_numbered
                self._elements_numbered += root.nelms
            first = self._first_elements[root]
            numbers[root] = np.arange(first, first + root.nelms).reshape(root.shape)
        for node in self.views_behind(value, numbers.__contains__):
            operands = (numbers[self.original(operand)] for operand in node.inputs)
            numbers[node.outputs[0]] = np.asarray(node.op.compute(*operands, **node.attrs))
        return numbers[self.original(value)]
