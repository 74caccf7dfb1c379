"""Appending the gradients of one op's operands, as its rules declare them."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from popxl.core.gradient import Built, Computed, Refuse
from popxl.core.ir import Node, Value
from popxl.core.op import Forward, Op
from popxl.errors import PopartError
from popxl.transforms.autodiff._builder import BodyBuilder
from popxl.transforms.autodiff._flow import differentiable_results, is_inexact, rule_for
from popxl.transforms.autodiff._gradient_ops import gradient


def check_not_refused(node: Node, arrived: set[Value]) -> None:
    """Raise if a gradient arrives at an op that has none."""
    for i in range(len(node.inputs)):
        rule = rule_for(node, i)
        if isinstance(rule, Refuse) and not arrived.isdisjoint(differentiable_results(node)):
            raise PopartError(
                f"A gradient arrives at '{node.outputs[0].id}', the result of {node}, but "
                f"{rule.reason}. To end the path there, `detach` the result or leave it out of "
                "`grads_provided`."
            )


def gradient_terms(
    builder: BodyBuilder, node: Node, grads: Mapping[Value, Value], active: Collection[Value]
) -> Iterator[tuple[Value, Value]]:
    """Yield each `active` operand that the results' `grads` reach, and what they add to it."""
    graded = {value for value in differentiable_results(node) if value in grads}
    parts = None
    for i, operand in enumerate(node.inputs):
        if not graded or operand not in active:
            continue
        rule = rule_for(node, i)
        if isinstance(rule, Built):
            parts = parts or _Parts(builder, node, grads)
            yield operand, rule.build(parts.add, node, i, parts.grads)
        elif isinstance(rule, Computed):
            given = {
                k: grads[value]
                for k, value in enumerate(node.outputs)
                if value in graded and (k == 0 or not rule.formula or is_inexact(value))
            }
            if given:
                yield operand, _computed(builder, node, i, rule, given)


def _computed(
    builder: BodyBuilder, node: Node, operand: int, rule: Computed, given: dict[int, Value]
) -> Value:
    if rule.formula and any(k > 0 for k in given):
        rule = Computed(needs=None)  # A formula takes only the gradient of the first result.
    needs = tuple(range(len(node.inputs))) if rule.needs is None else rule.needs
    saved = [node.inputs[i] for i in needs] + [node.outputs[k] for k in rule.results]
    types = tuple([value.spec for value in node.inputs])
    (term,) = builder.add(
        gradient,
        [*given.values(), *saved],
        _term_name(node.inputs[operand]),
        forward=Forward(node.op, tuple(node.attrs.items()), types),
        operand=operand,
        rule=Computed(needs, rule.results, rule.formula),
        given=tuple(given),
    )
    return term


class _Parts:
    """Adds the nodes that the `Built` rules of one op ask for, and equal ones only once."""

    def __init__(self, builder: BodyBuilder, node: Node, grads: Mapping[Value, Value]) -> None:
        self._builder, self._name = builder, _term_name(node.inputs[0])
        self._added: dict[tuple[Op, tuple[Value, ...], str], tuple[Value, ...]] = {}
        self.grads = [grads.get(value) or builder.zeros(value.spec) for value in node.outputs]

    def add(self, op: Op, /, *operands: Value, **attrs: Any) -> tuple[Value, ...]:
        key = op, operands, repr(attrs)
        if key not in self._added:
            self._added[key] = self._builder.add(op, operands, self._name, **attrs)
        return self._added[key]


def _term_name(value: Value) -> str:
    return f"GradientTerm___{value.name}"
