"""The in-place ambiguity check: every write must be ordered against other uses of its elements.

Creation order is always a valid schedule, so nothing here needs the check. It is kept because a
program that fails it would compute something else on an IPU.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from popxl.core.aliasing import Aliases, Elements
from popxl.core.ir import Body, Mode, Node, Value
from popxl.errors import PopartError


class _Access(NamedTuple):
    node: Node
    value: Value
    writes: bool


_Pair = tuple[_Access, _Access]


def check_ambiguity(body: Body, aliases: Aliases) -> None:
    """Raise PopartError if a writer and another user of the same elements are unordered."""
    accesses = _accesses_to_written_roots(body, aliases)
    if not accesses:
        return
    order = _Order(body.nodes)
    for root, uses in accesses.items():
        # Usually the uses are ordered anyway, so which elements they share need not be found.
        if all(order.leads_to(a.node, b.node) for a, b in _neighbours(uses)):
            continue
        has_views = any(aliases.is_view(use.value) for use in uses)
        for a, b in _neighbours_by_element(root, uses, aliases) if has_views else _neighbours(uses):
            if not order.leads_to(a.node, b.node):
                raise PopartError(_describe(a, b, body))


def _accesses_to_written_roots(body: Body, aliases: Aliases) -> dict[Value, list[_Access]]:
    writers = {
        node
        for node in body.nodes
        if node.mode is Mode.IN_PLACE and aliases.is_writable(node.inputs[0])
    }
    written = {root for node in writers for root in aliases.roots(node.inputs[0]) if root.nelms}
    accesses = defaultdict(list)
    for node in body.nodes if written else ():
        if node.mode is Mode.VIEW:
            continue
        seen = node.inputs[:1] if node.op.is_var_update else node.inputs
        for position, value in reversed(list(enumerate(seen))):
            for root in aliases.roots(value):
                if root in written:
                    accesses[root].append(_Access(node, value, position == 0 and node in writers))
    return {root: uses for root, uses in accesses.items() if len(uses) > 1}


def _neighbours(uses: Sequence[_Access]) -> Iterator[_Pair]:
    """Pair each use with the writes before and after it. If those are ordered, all pairs are."""
    write: list[_Access] = []
    reads: list[_Access] = []
    for use in uses:
        for earlier in write + reads if use.writes else write:
            yield earlier, use
        if use.writes:
            write, reads = [use], []
        else:
            reads.append(use)


def _neighbours_by_element(
    root: Value, uses: Sequence[_Access], aliases: Aliases
) -> Iterator[_Pair]:
    """Like `_neighbours`, where only a write to one of the same elements counts."""
    numbering = Elements(aliases)
    for sweep in (range(len(uses)), reversed(range(len(uses)))):
        nearest_write = np.full(root.nelms, -1)
        for index in sweep:
            _, elements = numbering.shared(uses[index].value, root)
            for other in np.unique(nearest_write[elements]):
                if other >= 0:
                    yield uses[min(index, other)], uses[max(index, other)]
            if uses[index].writes:
                nearest_write[elements] = index


class _Order:
    """Answers whether data edges and `in_sequence` put one node before another.

    Each node hangs in a tree under its deepest predecessor. Most paths follow that tree, where
    ancestry is a comparison of intervals, so a search rarely takes more than a few steps.
    """

    def __init__(self, nodes: Sequence[Node]) -> None:
        positions = {node: position for position, node in enumerate(nodes)}
        self._vertices = {node: positions[node.merged_into or node] for node in nodes}
        self._successors: list[list[int]] = [[] for _ in nodes]
        parents, depths = [-1] * len(nodes), [0] * len(nodes)
        for node in nodes:
            vertex = self._vertices[node]
            for before in (*(value.producer for value in node.inputs), *node.after):
                if before is not None and (source := self._vertices[before]) < vertex:
                    self._successors[source].append(vertex)
                    if depths[source] >= depths[vertex]:
                        parents[vertex], depths[vertex] = source, depths[source] + 1

        # The extra, last entry is the parent of the vertices that have none.
        self._sizes = [1] * (len(nodes) + 1)
        for vertex in reversed(range(len(nodes))):
            self._sizes[parents[vertex]] += self._sizes[vertex]
        self._starts, free = [0] * len(nodes), [0] * (len(nodes) + 1)
        for vertex, parent in enumerate(parents):
            self._starts[vertex], free[vertex] = free[parent], free[parent] + 1
            free[parent] += self._sizes[vertex]

    def leads_to(self, earlier: Node, later: Node) -> bool:
        goal = self._vertices[later]
        frontier = [self._vertices[earlier]]
        seen = set(frontier)
        while frontier:
            vertex = heapq.heappop(frontier)
            if 0 <= self._starts[goal] - self._starts[vertex] < self._sizes[vertex]:
                return True
            for successor in self._successors[vertex]:
                if successor == goal:
                    return True
                if successor < goal and successor not in seen:
                    seen.add(successor)
                    heapq.heappush(frontier, successor)
        return False


def _describe(a: _Access, b: _Access, body: Body) -> str:
    first, second = (
        f"{use.node} {'writes' if use.writes else 'reads'} '{use.value.name}'" for use in (a, b)
    )
    return (
        f"Inplacing ambiguity detected. In {body}, {first} and {second}. They share elements, "
        "and nothing says which runs first. Build both inside `with popxl.in_sequence():`, or "
        "pass the result of one to the other."
    )
