"""What is known about a run before it starts: how often streams are used, and what must fail."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence

from popxl.core.aliasing import Aliases
from popxl.core.builtins import HOST_LOAD, HOST_STORE, MAY_BE_SKIPPED, REMOTE_STORE, REPEAT_WHILE
from popxl.core.ir import Body, Buffer, Kind, Node, Program, Value
from popxl.lowering.functionalise.faults import Bound, cursor_bound, operand_bound
from popxl.lowering.functionalise.masks import masked_inputs
from popxl.lowering.functionalise.sources import Sources


class Survey:
    """Facts about the bodies that one root reaches, which come callees first.

    Attributes:
        root: The main graph or entry point that is run.
        inputs, outputs: The streams in use.
        fewest, most: The bounds on how often one run uses each stream. Where there is none,
            `most` is some number above the root's transfers.
        stored: The offsets at which ops write each remote buffer. None is one that a run computes.
        conditional: The bodies that may run inside a branch or a `repeat_while`.
        masked: The inputs of those bodies that an idle replica must not write.
    """

    def __init__(
        self, program: Program, bodies: Sequence[Body], aliases: Mapping[Body, Aliases]
    ) -> None:
        self._program, self.root = program, bodies[-1]
        self._bodies, self._aliases = bodies, aliases
        self._fewest: dict[Body, Counter[Value]] = {}
        self._most: dict[Body, Counter[Value]] = {}
        self._broken: dict[Body, tuple[Bound, int]] = {}
        self.inputs: dict[Value, None] = {}
        self.outputs: dict[Value, None] = {}
        self.stored: dict[Buffer, set[int | None]] = {}
        for body in bodies:
            self._visit(body)
        self.fewest, self.most = self._fewest[self.root], self._most[self.root]

        self.conditional: set[Body] = set()
        for body in reversed(bodies):
            for node in body.nodes if body.callees else ():
                if node.op in MAY_BE_SKIPPED or body in self.conditional:
                    self.conditional.update(node.callees)
        self.masked = masked_inputs(bodies, aliases) if program.replicas > 1 else set()

    @functools.cached_property
    def sources(self) -> Sources:
        """Where the data that no op makes goes."""
        return Sources(self._bodies, self._aliases)

    def _visit(self, body: Body) -> None:
        fewest, most = self._fewest[body], self._most[body] = Counter[Value](), Counter[Value]()
        for node in body.nodes:
            if node.op is HOST_LOAD or node.op is HOST_STORE:
                (self.inputs if node.op is HOST_LOAD else self.outputs)[node.attrs["stream"]] = None
            elif node.op is REMOTE_STORE:
                offsets = self.stored.setdefault(node.attrs["buffer"], set())
                offsets.add(constant_integer(node.inputs[1]))
            if node.callees or "stream" in node.attrs:
                at_least, at_most = self._uses(node)
                fewest.update(at_least)
                most.update(at_most)
            if body not in self._broken and (broken := self._certainly_broken(node)):
                self._broken[body] = broken

    def _uses(self, node: Node) -> tuple[Counter[Value], Counter[Value]]:
        if node.op is HOST_LOAD or node.op is HOST_STORE:
            return Counter([node.attrs["stream"]]), Counter([node.attrs["stream"]])
        if not node.callees:
            return Counter(), Counter()
        first, last, times = node.callees[0], node.callees[-1], node.attrs.get("count", 1)
        fewest, most = (
            self._fewest[first] & self._fewest[last],
            self._most[first] | self._most[last],
        )
        if node.op is REPEAT_WHILE:
            return Counter(), _times(most, self.root.transfers + 1)
        return _times(fewest, times), _times(most, times)

    def _certainly_broken(self, node: Node) -> tuple[Bound, int] | None:
        if node.callees:
            always_runs = node.op not in MAY_BE_SKIPPED and node.attrs.get("count", 1) > 0
            return self._broken.get(node.callees[0]) if always_runs else None
        if bounded := operand_bound(node, self._program):
            operand, bound = bounded
            value = constant_integer(operand)
            if value is not None and value not in bound.allowed:
                return bound, value
        return None

    def certain_fault(self) -> tuple[Bound, int] | None:
        """Return a bound that every run would break, and the value that would break it."""
        transfers = self.root.transfers
        for stream, uses in self.fewest.items():
            if uses > transfers:
                return cursor_bound(self._user(stream, transfers), self.root), transfers
        return self._broken.get(self.root)

    def _user(self, stream: Value, earlier_uses: int) -> Node:
        """Return the node that uses `stream` once `earlier_uses` have gone by."""
        nodes = iter(self.root.nodes)
        while True:
            node = next(nodes)
            uses = self._uses(node)[0][stream]
            if uses <= earlier_uses:
                earlier_uses -= uses
            elif not node.callees:
                return node
            else:
                earlier_uses %= self._fewest[node.callees[0]][stream]
                nodes = iter(node.callees[0].nodes)


def constant_integer(value: Value) -> int | None:
    """Return the number in a one-element constant, or None for any other kind of value."""
    return (
        int(value.data.item()) if value.kind is Kind.CONSTANT and value.data is not None else None
    )


def _times(uses: Counter[Value], times: int) -> Counter[Value]:
    return Counter({stream: count * times for stream, count in uses.items()})
