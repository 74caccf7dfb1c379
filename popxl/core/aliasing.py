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
        self._repeating: set[Value] = set()
        elements = Elements(self)
        for node in body.nodes:
            if node.mode is Mode.VIEW:
                self._add_view(node, elements)
            elif node.mode is Mode.IN_PLACE and self.is_writable(node.inputs[0]):
                self._originals[node.outputs[0]] = self.original(node.inputs[0])

    def _add_view(self, node: Node, elements: "Elements") -> None:
        view = node.outputs[0]
        reached = [root for operand in node.inputs for root in self.roots(operand)]
        roots = self._roots[view] = tuple(dict.fromkeys(reached))
        may_repeat = len(reached) > len(roots) or any(map(self.repeats, node.inputs))
        if may_repeat and len(np.unique(elements.of(view))) < view.nelms:
            self._repeating.add(view)
            self._unwritable.add(view)
        elif not all(map(self.is_writable, node.inputs)):
            constants = [root for root in roots if root.kind is Kind.CONSTANT]
            if len(constants) == len(roots) or any(
                elements.shared(view, constant)[0].size for constant in constants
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

    def repeats(self, value: Value) -> bool:
        """Whether `value` has some element twice."""
        return value in self._repeating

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


class Elements:
    """Gives each element of storage a number. It keeps large arrays, so drop it after use."""

    def __init__(self, aliases: Aliases) -> None:
        self._aliases = aliases
        self._numbers: dict[Value, np.ndarray] = {}
        self._firsts: dict[Value, int] = {}
        self._count = 0

    def of(self, value: Value) -> np.ndarray:
        """Return the numbers of `value`'s elements, in its shape."""
        aliases, numbers = self._aliases, self._numbers
        for root in aliases.roots(value):
            if root not in numbers:
                self._firsts[root] = first = self._count
                self._count += root.nelms
                numbers[root] = np.arange(first, self._count).reshape(root.shape)
        for node in aliases.views_behind(value, numbers.__contains__):
            operands = (numbers[aliases.original(operand)] for operand in node.inputs)
            numbers[node.outputs[0]] = np.asarray(node.op.compute(*operands, **node.attrs))
        return numbers[aliases.original(value)]

    def shared(self, value: Value, root: Value) -> tuple[np.ndarray, np.ndarray]:
        """Return the flat positions, in `value` and in one of its roots, of what they share."""
        in_root = self.of(value).ravel() - self._firsts[root]
        in_value = np.flatnonzero((in_root >= 0) & (in_root < root.nelms))
        return in_value, in_root[in_value]
