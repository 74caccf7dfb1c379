"""Copying a graph so that it writes nothing in place, which is how autodiff needs it.

    graph f(x, count by ref):            graph f(count, x):
      y = tanh(x)                          y = tanh(x)
      add_(y, x)                  ->       y1 = add(y, x)
      add_(count, 1)                       count1 = add(count, 1)
      return y                             return count1, y1

The inputs that it writes by reference come back as outputs. Both go behind what a loop carries, so
that it carries them too.
"""

from collections.abc import Sequence
from typing import TypeVar

from popxl.core import edit
from popxl.core.aliasing import Aliases
from popxl.core.builtins import CALL, CONDITIONAL, SCAN
from popxl.core.call_graph import callees_first
from popxl.core.checks.validation import validate_body
from popxl.core.ir import Body, Kind, Mode, Node, Value
from popxl.errors import PopartError
from popxl.transforms.autodiff._edits import Edits
from popxl.transforms.autodiff._flow import first_writer

T = TypeVar("T")


def moved_up(items: Sequence[T], positions: Sequence[int], start: int = 0) -> list[T]:
    """Return `items` with those at `positions` moved to `start`."""
    others = [item for i, item in enumerate(items) if i not in positions]
    return [*others[:start], *(items[i] for i in positions), *others[start:]]


class WriteRemover:
    """Makes such copies, each once."""

    def __init__(self, edits: Edits) -> None:
        self._edits = edits
        self._copies: dict[tuple[Body, int, tuple[int, ...], int], Body] = {}

    def pure(self, body: Body, outputs: int, by_ref: Sequence[int], start: int = 0) -> Body:
        """Return a copy with the first `outputs`, or `body` itself if there is nothing to remove.

        The inputs at `by_ref` move to `start`, and their last contents become outputs there.
        """
        if not by_ref and not any(map(first_writer, callees_first(body))):
            return body
        key = body, outputs, tuple(by_ref), start
        if key not in self._copies:
            copier = _Copier(self, body, self._edits.add_body(f"{body.name}_pure"))
            self._copies[key] = copier.run(outputs, by_ref, start)
        return self._copies[key]


class _Copier:
    def __init__(self, remover: WriteRemover, body: Body, copy: Body) -> None:
        self._remover, self._body, self._copy = remover, body, copy
        self._aliases = Aliases(body)
        self._contents: dict[Value, Value] = {}
        self._viewed: set[Value] = set()

    def run(self, outputs: int, by_ref: Sequence[int], start: int) -> Body:
        body, copy = self._body, self._copy
        validate_body(body, self._aliases)  # The copy would hide a write that does not fit.
        copy.differentiable_as_callee = body.differentiable_as_callee
        copy.is_recomputed = body.is_recomputed
        for value in moved_up(body.inputs, by_ref, start):
            self._contents[value] = copy.add_input(value.name, value)
        for node in body.nodes:
            (self._site if node.callees else self._op)(node)
        written = [body.inputs[i] for i in by_ref]
        returned = [*body.outputs[:start], *written, *body.outputs[start:outputs]]
        copy.outputs = list(map(self._read, returned))
        return copy

    def _op(self, node: Node) -> None:
        if node.op.updates is not None:
            raise _refusal(node, "updates an operand beside its result")
        if node.mode is Mode.VIEW:
            self._viewed.update(map(self._aliases.original, (*node.inputs, *node.outputs)))
        copy = edit.copy_node(self._copy, node, map(self._read, node.inputs))
        if node.mode is Mode.IN_PLACE:
            is_read = node.outputs[0].first_consumer or node.outputs[0] in self._body.outputs
            if not (is_read or self._aliases.is_writable(node.inputs[0])):
                raise _refusal(node, f"has no effect on the constant '{node.inputs[0].name}'")
            copy.mode = Mode.FRESH
            self._write(node, node.outputs[0], copy.outputs[0])
        else:
            self._contents.update(zip(node.outputs, copy.outputs, strict=True))

    def _site(self, site: Node) -> None:
        by_ref, attrs = sorted(site.by_ref), site.attrs
        start = 0 if site.op in (CALL, CONDITIONAL) else site.carried
        if by_ref and (site.op is CONDITIONAL or by_ref[0] < start):
            raise _refusal(site, "takes a tensor by reference into a branch, or carries one")
        if site.op is SCAN:
            attrs = attrs | {"carried": start + len(by_ref)}
        count = len(site.outputs)
        callees = tuple(self._remover.pure(each, count, by_ref, start) for each in site.callees)
        operands = tuple(map(self._read, moved_up(site.inputs, by_ref, start)))
        copy = self._copy.add_node(Node(site.op, operands, attrs, site.origin, callees=callees))
        edit.follow_callee(self._copy, copy, count + len(by_ref))
        results = list(copy.outputs)
        for i in by_ref:
            self._write(site, site.inputs[i], results.pop(start))
        self._contents.update(zip(site.outputs, results, strict=True))

    def _read(self, value: Value) -> Value:
        value = self._aliases.original(value)
        if value.kind is Kind.CONSTANT and value not in self._contents:
            assert value.data is not None
            self._contents[value] = self._copy.add_constant(value.name, value.data)
        return self._contents[value]

    def _write(self, node: Node, target: Value, content: Value) -> None:
        target = self._aliases.original(target)
        if target in self._viewed:
            raise _refusal(node, f"writes '{target.name}', which is a view or has one")
        self._contents[target] = content


def _refusal(node: Node, problem: str) -> PopartError:
    return PopartError(
        f"{node} {problem}, so the function around it cannot be differentiated. Use ops that "
        "return a new tensor, or move the write out of that function."
    )
