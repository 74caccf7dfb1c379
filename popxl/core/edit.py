"""Changing graphs that already have nodes or callers.

The IR keeps derived tables: each value's producer and first consumer, and each body's sites and
callees. Code that does more than append to a body goes through this module, which keeps them right.
`core/verify.py` reports a program that was edited in some other way.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from popxl.core.aliasing import Aliases
from popxl.core.builtins import CALL, CONDITIONAL, LOOPS, REPEAT, SCAN
from popxl.core.call_graph import callees_first
from popxl.core.ir import Body, Kind, Node, Origin, Value
from popxl.core.op import Op, Spec


def follow_callee(parent: Body, site: Node, count: int | None = None) -> None:
    """Give `site` a result for each output of its first callee, or the first `count`, if new."""

    def type_of(i: int, output: Value) -> Spec:
        is_stacked = site.op is SCAN and i >= site.carried
        return (
            Spec((site.attrs["count"], *output.shape), output.dtype) if is_stacked else output.spec
        )

    outputs, first = site.callees[0].outputs[:count], len(site.outputs)
    added = [
        parent.add_value(site.origin.scope + output.name, type_of(i, output), Kind.RESULT)
        for i, output in enumerate(outputs[first:], first)
    ]
    for value in added:
        value.producer, value.ipu_tag = site, site.origin.ipu_tag
    # In one step, since a differentiated graph has about as many outputs as it has ops.
    site.outputs += tuple(added)
    site.returned = tuple(tuple(callee.outputs[: len(outputs)]) for callee in site.callees)


def append_outputs(body: Body, values: Iterable[Value]) -> None:
    """Append outputs, which may be inputs or outputs already. Existing calls return them too."""
    body.outputs += values
    for parent, site in body.sites:
        if site.op is CALL:
            follow_callee(parent, site)


def remove_outputs(body: Body, positions: Collection[int]) -> None:
    """Remove some outputs of `body`, and the results that its calls have for them.

    Raises:
        ValueError: If a caller uses such a result, or a loop or a branch returns it. Nothing has
            changed then.
    """
    if beyond := [i for i in positions if not 0 <= i < len(body.outputs)]:
        raise ValueError(f"{body} has {len(body.outputs)} outputs, so none is at {beyond[0]}.")
    for parent, site in body.sites:
        results = {value for i, value in enumerate(site.outputs) if i in positions}
        if results and site.op is not CALL:
            raise ValueError(
                f"An output of {body} cannot be removed, because {site} depends on the positions "
                "of its outputs. Remove it before the graph is used in a loop or a branch."
            )
        if used := results and _used(parent, results):
            raise ValueError(
                f"An output of {body} cannot be removed, because {parent} uses it as {used[0]}, "
                f"a result of {site}. Remove it before the graph is called."
            )
    erase_outputs(body, positions)


def erase_outputs(body: Body, positions: Collection[int]) -> None:
    """Like `remove_outputs` without its checks, for undoing edits whose users go too."""
    for parent, site in body.sites:
        erase_results(parent, site, positions)
    body.outputs = [value for i, value in enumerate(body.outputs) if i not in positions]
    body.saved_outputs = body.saved_outputs.intersection(body.outputs)


def erase_results(parent: Body, site: Node, positions: Collection[int]) -> None:
    """Remove results of `site` that nothing uses. They are its last, or their outputs go too."""

    def kept(values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(value for i, value in enumerate(values) if i not in positions)

    for i, value in enumerate(site.outputs):
        if i in positions:
            del parent.values[value.name]
    site.outputs, site.returned = kept(site.outputs), tuple(map(kept, site.returned))


def _used(body: Body, values: set[Value]) -> list[Value]:
    read = (value for node in body.nodes for value in node.inputs)
    return [value for value in (*read, *body.outputs) if value in values]


def add_operand(site: Node, value: Value, by_ref: bool = False, callee: int = 0) -> None:
    """Bind `value`, of the site's own graph, to the next unbound input of one of its callees.

    In a loop the operand is not carried. A branch takes by reference only what its graph
    declared when the site was made.
    """
    bound, inputs = len(site.arguments(callee)), site.callees[callee].inputs
    if bound == len(inputs) or inputs[bound].spec[:2] != value.spec[:2]:
        raise ValueError(
            f"{value} cannot be passed to {site}: {site.callees[callee]} has no unbound input of "
            "that type. Add the input first."
        )
    if by_ref and site.op is CONDITIONAL:
        raise ValueError(f"{value} cannot be passed by reference to {site}, which is a branch.")
    _require_made_before(value, site)
    position = len(site.inputs)
    if site.op is CONDITIONAL and callee == 0:
        position = 1 + bound
        site.attrs = {**site.attrs, "then_inputs": bound + 1}
        site.by_ref = frozenset(i + (i >= position) for i in site.by_ref)
    site.inputs = (*site.inputs[:position], value, *site.inputs[position:])
    if by_ref:
        site.by_ref |= {position}
    # The site and the first consumer of a variable may be in different roots.
    in_order = [node for node in value.body.nodes if node in (site, value.first_consumer)]
    if value.first_consumer is None or in_order == [site, value.first_consumer]:
        value.first_consumer = site


def users_of(value: Value) -> list[Body]:
    """Return the graphs that can use `value`: its own, and for a variable every root."""
    bodies = dict.fromkeys([value.body, *value.body.program.roots.values()])
    return [body for body in bodies if body.can_use(value)]


def pass_down(value: Value, body: Body, by_ref: bool = False) -> Value:
    """Pass `value` along every chain of sites from a graph that can use it to `body`.

    Each graph on the way gains an input, unless all those sites already pass the value to one.

    Returns:
        What stands for `value` in `body`.

    Raises:
        ValueError: If a site comes before `value`, or has left an input of its callee unbound.
        RuntimeError: If `by_ref` is asked of a branch. After either error, nothing has changed.
    """
    on_the_way = {body}
    stands = dict.fromkeys(users_of(value), value)
    below = [each for each in callees_first(*stands) if each not in stands]
    for each in (*below, *stands):
        if not on_the_way.isdisjoint(each.callees):
            on_the_way.add(each)
    entrances = {
        callee: [
            _Entrance(parent, site, k)
            for parent, site in dict.fromkeys(callee.sites)
            for k in range(len(site.callees))
            if parent in on_the_way and site.callees[k] is callee
        ]
        for callee in reversed(below)
        if callee in on_the_way
    }
    for each_entrances in entrances.values():
        for entrance in each_entrances:
            entrance.check(value, by_ref)

    for callee, ways_in in entrances.items():
        common = set.intersection(*(way.positions_of(stands[way.parent]) for way in ways_in))
        position = min(common, default=len(callee.inputs))
        if not common:
            callee.add_input(value.name, value)
        stands[callee] = callee.inputs[position]
        for parent, site, k in ways_in:
            if not common:
                add_operand(site, stands[parent], callee=k)
            if by_ref:
                site.by_ref |= {position}
    return stands[body]


class _Entrance(NamedTuple):
    """One way into a graph: a site of `parent`, and which of that site's callees the graph is."""

    parent: Body
    site: Node
    callee: int

    def positions_of(self, value: Value) -> set[int]:
        """Return the callee's inputs that hold `value` every time it runs."""
        first = self.site.scanned.stop if self.site.op in LOOPS else 0
        arguments = self.site.arguments(self.callee)
        return {i for i in range(first, len(arguments)) if arguments[i] is value}

    def check(self, value: Value, by_ref: bool) -> None:
        site, callee = self.site, self.site.callees[self.callee]
        if by_ref and site.op is CONDITIONAL:
            raise RuntimeError(
                f"{value} cannot be passed by reference through {site}, which is a branch. Return "
                "the new value from the branch instead."
            )
        if unbound := callee.inputs[len(site.arguments(self.callee)) :]:
            raise ValueError(f"{site} must bind {unbound} before it can pass {value} too.")
        if value.body is self.parent:
            _require_made_before(value, site)


def _require_made_before(value: Value, site: Node) -> None:
    nodes = value.body.nodes
    if value.producer is not None and nodes.index(value.producer) >= nodes.index(site):
        raise ValueError(f"{value} is made after {site}, so it cannot be passed to it.")


def copy_node(
    body: Body,
    node: Node,
    inputs: Iterable[Value],
    op: Op | None = None,
    callees: tuple[Body, ...] | None = None,
) -> Node:
    """Append a copy of `node` to `body`, with other operands and perhaps another op or callees."""
    copy = Node(op or node.op, tuple(inputs), node.attrs, node.origin, node.mode)
    copy.callees, copy.by_ref = node.callees if callees is None else callees, node.by_ref
    copy.returned = tuple(tuple(callee.outputs[: len(node.outputs)]) for callee in copy.callees)
    body.add_node(copy)
    for value in node.outputs:
        body.add_result(copy, value.name, value)
    return copy


def erase_body(body: Body) -> None:
    """Take a graph out of its program. Any graph that runs it must be erased too."""
    del body.program.bodies[body.name]
    for callee in body.callees:
        callee.sites = [site for site in callee.sites if site[0] is not body]


def move_into_loop(body: Body, start: int, name: str, count: int, origin: Origin) -> Node:
    """Move the nodes of `body` from position `start` on into a new graph called `name`.

    One loop that runs them `count` times takes their position, also in `in_sequence`, and is
    returned. It is passed the storage that they use by reference, so their writes add up.

    Raises:
        ValueError: If a moved node makes an output of `body`. Nothing has changed then.
    """
    moved = body.nodes[start:]
    is_moved = set(moved)
    if stranded := [value for value in body.outputs if value.producer in is_moved]:
        raise ValueError(
            f"{stranded[0]} is an output of {body}, so the op that makes it cannot move into a "
            "loop. Write it to a variable or a stream instead."
        )
    loop_body = body.program.add_body(f"{name}_subgraph({next(body.program.subgraph_numbers)})")
    closure = _Closure(body, loop_body, is_moved)
    # The loop is passed storage, not the results of writes to it, so it needs those edges too.
    earlier = dict.fromkeys(
        before
        for node in moved
        for before in (*node.after, *(value.producer for value in node.inputs))
        if before is not None and before not in is_moved
    )
    del body.nodes[start:]
    for node in moved:
        _move_results(node, loop_body)
    for callee in body.callees:
        callee.sites = [(parent, site) for parent, site in callee.sites if site not in is_moved]
    body.callees = {callee: site for callee, site in body.callees.items() if site not in is_moved}
    for node in moved:
        node.inputs = tuple(map(closure.inside, node.inputs))
        node.after = [before for before in node.after if before in is_moved]
        loop_body.add_node(node)
    for node in body.nodes:
        if node.merged_into in is_moved:
            node.merged_into = None

    operands = tuple(closure.passed)
    loop = Node(REPEAT, operands, {"count": count}, origin, callees=(loop_body,), returned=((),))
    loop.by_ref, loop.after = frozenset(range(len(operands))), list(earlier)
    if body.sequence is not None:
        body.sequence.replace(is_moved, loop)
    return body.add_node(loop)


def _move_results(node: Node, destination: Body) -> None:
    for value in node.outputs:
        del value.body.values[value.name]
        value.body, destination.values[value.name] = destination, value


class _Closure:
    """Gives moved nodes, in their new body, the values that stayed behind.

    Only storage is passed, and views of it are made again inside. Two inputs that overlapped would
    not see each other's writes.
    """

    def __init__(self, outer: Body, inner: Body, moved: set[Node]) -> None:
        self._aliases, self._inner, self._moved = Aliases(outer), inner, moved
        self._copies: dict[Value, Value] = {}
        self.passed: list[Value] = []

    def inside(self, value: Value) -> Value:
        """Return what stands for `value` in the new body."""
        if value.body is self._inner:
            return value
        consumer = value.first_consumer
        if consumer is not None and consumer in self._moved:
            value.ipu_tag, value.first_consumer = value.ipu_tag or consumer.origin.ipu_tag, None
        value = self._aliases.original(value)
        for view in self._aliases.views_behind(value, self._copies.__contains__):
            copy = copy_node(self._inner, view, list(map(self.inside, view.inputs)))
            self._copies[view.outputs[0]] = copy.outputs[0]
        if value not in self._copies:
            if value.kind is Kind.CONSTANT:
                assert value.data is not None
                self._copies[value] = self._inner.add_constant(value.name, value.data)
            else:
                self._copies[value] = self._inner.add_input(value.name, value, by_ref=True)
                self.passed.append(value)
        return self._copies[value]
