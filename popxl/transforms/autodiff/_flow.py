"""Which values a gradient can travel between."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from popxl.core.builtins import LOOPS
from popxl.core.gradient import Built, Chosen, Computed, Refuse, Stop
from popxl.core.ir import Body, Node, Value
from popxl.errors import PopartError
from popxl.transforms.autodiff._derivative import Derivative

Positions = frozenset[int]


def positions(values: Sequence[Value], among: Collection[Value]) -> Positions:
    """Return the positions in `values` of those that are `among` the given ones."""
    return frozenset(i for i, value in enumerate(values) if value in among)


def carried_closure(loop: Node, start: Positions, step: Callable[..., Positions]) -> Positions:
    """Return `start` and the carried positions that `step` leads to, in fewer steps than `loop`."""
    # Without a count there is no limit, but each step that matters adds a position.
    for _ in range(loop.attrs.get("count", len(loop.outputs) + 1) - 1):
        grown = start | {i for i in step(start) if i < loop.carried}
        if grown == start:
            break
        start = grown
    return start


def bound_arguments(site: Node, callee: int) -> tuple[Value, ...]:
    """Return what `site` passes to one of its callees, which must be one value for each input."""
    arguments, body = site.arguments(callee), site.callees[callee]
    if len(arguments) < len(body.inputs):
        raise PopartError(
            f"{site} gives nothing for input {body.inputs[len(arguments)]} of {body}. Add every "
            "input to a graph before calling it, and pass them all."
        )
    return arguments


def rule_for(node: Node, operand: int) -> Stop | Refuse | Computed | Built:
    """Return how a gradient reaches one operand of `node`."""
    rule = node.op.grad_rule(operand)
    while isinstance(rule, Chosen):
        rule = rule.choose(node, operand)
    return rule


def differentiable_results(node: Node) -> Sequence[Value]:
    """Return the results of an op, less the indices that it gives beside its first result."""
    if len(node.outputs) < 2:
        return node.outputs
    first = node.outputs[0]
    return [value for value in node.outputs if value.dtype is first.dtype or is_inexact(value)]


def is_inexact(value: Value) -> bool:
    """Whether JAX can differentiate with respect to `value`."""
    return value.dtype.is_floating_point or value.dtype.is_complex


def first_writer(body: Body) -> Node | None:
    """Return a node of `body` that overwrites something, if there is one."""
    return next((node for node in body.nodes if node.written), None)


class Flow:
    """Follows the paths that gradients take, through every kind of site.

    A path counts even if differentiating along it would raise, so that no error is missed.
    """

    def __init__(self, supplied: Mapping[Body, Derivative]) -> None:
        self._supplied = supplied
        self._crossings: dict[tuple[Body, Positions, bool], Positions] = {}

    def downstream(self, body: Body, sources: Iterable[Value]) -> set[Value]:
        """Return the values whose gradients would contribute to those of `sources`."""
        found = set(sources)
        for node in body.nodes:
            if found.isdisjoint(node.inputs):
                continue
            if node.callees:
                for callee in range(len(node.callees)):
                    start = positions(bound_arguments(node, callee), found)
                    ends = self._across_site(node, callee, start, backward=False)
                    found.update(node.outputs[i] for i in ends if i < len(node.outputs))
            elif any(
                value in found and not isinstance(rule_for(node, i), Stop)
                for i, value in enumerate(node.inputs)
            ):
                found.update(differentiable_results(node))
        return found

    def upstream(self, body: Body, sinks: Iterable[Value]) -> set[Value]:
        """Return the values that the gradients of `sinks` arrive at."""
        found = set(sinks)
        for node in reversed(body.nodes):
            if found.isdisjoint(node.outputs):
                continue
            if node.callees:
                start = positions(node.outputs, found)
                for callee in range(len(node.callees)):
                    arguments = bound_arguments(node, callee)
                    ends = self._across_site(node, callee, start, backward=True)
                    found.update(arguments[i] for i in ends)
            elif not found.isdisjoint(differentiable_results(node)):
                for i, value in enumerate(node.inputs):
                    if not isinstance(rule_for(node, i), Stop):
                        found.add(value)
        return found

    def across(self, body: Body, start: Positions, backward: bool) -> Positions:
        """Return the outputs that the inputs in `start` lead to or, `backward`, the reverse."""
        key = body, start, backward
        if key not in self._crossings:
            self._crossings[key] = self._cross(body, start, backward) if start else start
        return self._crossings[key]

    def around(self, loop: Node, start: Positions, backward: bool) -> Positions:
        """Return the positions where `start` arrives at the beginning of any iteration."""
        body = loop.callees[0]
        return carried_closure(loop, start, lambda now: self.across(body, now, backward))

    def _across_site(self, site: Node, callee: int, start: Positions, backward: bool) -> Positions:
        body = site.callees[callee]
        if site.op not in LOOPS:
            return self.across(body, start, backward)
        count = site.attrs.get("count")
        if count == 0:
            return frozenset(i for i in start if i < site.carried)
        ends = self.across(body, self.around(site, start, backward), backward)
        return ends if count else ends | start  # A `repeat_while` may not run at all.

    def _cross(self, body: Body, start: Positions, backward: bool) -> Positions:
        near, far = (body.outputs, body.inputs) if backward else (body.inputs, body.outputs)
        seeds = {near[i] for i in start}
        if body in self._supplied:
            provided, required = self._supplied[body].provided, self._supplied[body].required
            entries, exits = (provided, required) if backward else (required, provided)
            return positions(far, () if seeds.isdisjoint(entries) else set(exits))
        if not body.differentiable_as_callee or first_writer(body):
            # A write or a hand-written gradient can link any input to any output, so assume so.
            return frozenset(range(len(far)))
        return positions(far, (self.upstream if backward else self.downstream)(body, seeds))
