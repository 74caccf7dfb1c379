"""Building a graph without the ambient context, so that no hook or `in_sequence` applies."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from popxl import dtypes
from popxl.core.edit import follow_callee
from popxl.core.ir import Body, Node, Origin, Value
from popxl.core.op import Op, Spec
from popxl.ops.arithmetic import _add
from popxl.ops.cast import _cast
from popxl.ops.init import _init
from popxl.transforms.autodiff._edits import Edits


class BodyBuilder:
    """A new body, which closes over values of other bodies: each that it uses becomes an input.

    That is how a gradient graph comes to save forward tensors, and how a loop or a branch inside
    it comes by what it reads. `captured` maps each such value to its input. New nodes get `origin`.
    """

    def __init__(self, edits: Edits, name: str, origin: Origin) -> None:
        self._edits = edits
        self.body = edits.add_body(name)
        self.origin = origin
        self.captured: dict[Value, Value] = {}

    def nested(self, suffix: str) -> BodyBuilder:
        """Start a body for a site of this one."""
        return BodyBuilder(self._edits, f"{self.body.name}_{suffix}", self.origin)

    def local(self, value: Value) -> Value:
        """Return `value` as a value of this body."""
        if value.body is self.body:
            return value
        if value not in self.captured:
            self.captured[value] = self.body.add_input(value.name, value)
        return self.captured[value]

    def add(
        self, op: Op, operands: Iterable[Value], name: str, /, **attrs: Any
    ) -> tuple[Value, ...]:
        """Append a node and return its results."""
        node = self.body.add_node(Node(op, tuple(map(self.local, operands)), attrs, self.origin))
        inferred = op.infer(*node.inputs, **attrs)
        for spec in inferred if isinstance(inferred, list) else [inferred]:
            self.body.add_result(node, name, spec)
        return node.outputs

    def add_site(
        self, op: Op, callees: tuple[Body, ...], operands: Iterable[Value], **attrs: Any
    ) -> tuple[Value, ...]:
        """Append a site that passes everything by value, and return its results."""
        site = Node(op, tuple(map(self.local, operands)), attrs, self.origin, callees=callees)
        follow_callee(self.body, self.body.add_node(site))
        return site.outputs

    def zeros(self, spec: Spec) -> Value:
        """Append a tensor of zeros."""
        return self.add(_init, (), "zeros", spec=spec)[0]

    def plus(self, a: Value, b: Value) -> Value:
        """Append a sum."""
        return self.add(_add, (a, b), b.name)[0]

    def cast(self, value: Value, dtype: dtypes.dtype) -> Value:
        """Append a cast, unless `value` has that type."""
        return (
            value if value.dtype is dtype else self.add(_cast, (value,), value.name, dtype=dtype)[0]
        )

    def accumulate(self, sums: dict[Value, Value], key: Value, term: Value) -> None:
        """Add `term` to `sums[key]` at once, so that terms do not pile up in memory."""
        sums[key] = self.plus(sums[key], term) if key in sums else term

    def finish(self, outputs: Sequence[Value]) -> Body:
        """Set the outputs and return the body."""
        self.body.outputs = [self.local(value) for value in outputs]
        return self.body
