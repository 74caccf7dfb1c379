"""Following a softmax up to the product that makes its scores, and down to the one that uses it.

    q, k -> product -> links -> softmax -> links -> product with v -> result
    dq, dk <- gradients <- gradient of the softmax <- gradients <- gradient of the result

A *link* is an op that passes the scores on. The backward pass needs no patterns of its own: it must
hold the gradient of each link in turn, and a gradient step says which op it belongs to.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from popxl.core.op import Shape
from popxl.ops.activations import _softmax, _tanh
from popxl.ops.arithmetic import _add, _div, _mul, _sub
from popxl.ops.cast import _cast
from popxl.ops.comparison import _where
from popxl.ops.einsum import _einsum
from popxl.ops.matmul import _matmul
from popxl.ops.random import _dropout, _shaped_dropout
from popxl.ops.shape import _reshape, _transpose
from popxl.ssa.ir import AnyOp, Function, Step, Temp, Typed
from popxl.ssa.listing import step_name
from popxl.ssa.rewrite import NoMatch
from popxl.targets.attention.constants import Constants
from popxl.transforms.autodiff._gradient_ops import gradient

PRODUCTS = (_matmul, _einsum)
# The ops that can be links, and the operands at which they can take the scores.
_LINKS: dict[AnyOp, tuple[int, ...]] = {
    **dict.fromkeys((_reshape, _transpose, _cast, _tanh, _dropout, _shaped_dropout), (0,)),
    **dict.fromkeys((_sub, _div), (0,)),
    **dict.fromkeys((_add, _mul), (0, 1)),
    _where: (1, 2),
}
_LONGEST = 32


class Link(NamedTuple):
    """A use of an op, as its own step shows it or as one of its gradients does.

    Attributes:
        position: The operand that the scores come in at.
        operands: By position. A gradient knows only those that were saved for it.
    """

    op: AnyOp
    attrs: dict[str, Any]
    position: int
    types: Sequence[Typed]
    operands: dict[int, Temp]
    result: Typed

    @classmethod
    def of(cls, step: Step, position: int) -> "Link":
        """Describe a step of the forward pass."""
        operands = dict(enumerate(step.inputs))
        return cls(step.op, step.attrs, position, step.inputs, operands, step.outputs[0])

    @classmethod
    def behind(cls, step: Step) -> "Link":
        """Describe the step that a gradient step belongs to."""
        forward, saved = step.attrs["forward"], step.inputs[len(step.attrs["given"]) :]
        operands = dict(zip(step.attrs["rule"].needs, saved, strict=False))
        attrs, position = dict(forward.attrs), step.attrs["operand"]
        return cls(forward.op, attrs, position, forward.types, operands, step.inputs[0])


def forward_op(step: Step) -> AnyOp | None:
    """Return the op that `step` is a gradient of, if it is one."""
    return step.attrs["forward"].op if step.op is gradient else None


@dataclass
class Chain:
    """One attention, as the program wrote it.

    Attributes:
        before: The links up to the softmax, from the first product on.
        after: The links after it, of which the last is the second product.
        result: None if nothing reads it, as when it is recomputed only for its gradient.
        grad: The gradient of the result, if there is a backward pass.
        grads: The gradients that are read, by the first product's operand, or 2 for the value.
    """

    scores: Shape
    before: list[Link]
    after: list[Link] = field(default_factory=list)
    result: Temp | None = None
    grad: Temp | None = None
    grads: dict[int, Temp] = field(default_factory=dict)


def follow(function: Function, softmax: Step, constants: Constants) -> Chain:
    """Return the chain through `softmax`. Nothing else may read any of its scores."""
    return _Walk(function, softmax, constants).run()


class _Walk:
    def __init__(self, function: Function, softmax: Step, constants: Constants) -> None:
        self._function, self._softmax, self._constants = function, softmax, constants
        self._steps = {softmax}
        self._scores = [*softmax.outputs]  # All that fusing removes.

    def run(self) -> Chain:
        (scores,), (probabilities,) = self._softmax.inputs, self._softmax.outputs
        steps = self._up_to_a_product(scores, set())
        if steps is None:
            raise NoMatch("its operand is not a product that has only been scaled and masked")
        chain = Chain(scores.shape, [Link.of(*pair) for pair in steps])
        for step, _ in steps:
            self._take(step)

        weights = self._down_to_a_product(chain, probabilities)
        softmax_grads = [s for s in self._readers(probabilities) if forward_op(s) is _softmax]
        if softmax_grads:
            self._follow_gradient(chain, softmax_grads[0])
        if chain.after and chain.after[-1].op in PRODUCTS:
            self._find_value_gradient(chain, weights)

        for temp in self._scores:
            for user in self._function.users[temp]:
                if user is None:
                    raise NoMatch("its scores or probabilities leave their loop or branch")
                if user not in self._steps:
                    reader = f"`{step_name(user)}` ({user.node})"
                    raise NoMatch(f"its scores or probabilities are also read by {reader}")
        return chain

    def _take(self, step: Step) -> Temp:
        self._steps.add(step)
        self._scores.append(step.outputs[0])
        return step.outputs[0]

    def _readers(self, temp: Temp) -> Iterator[Step]:
        return filter(None, self._function.users[temp])

    def _up_to_a_product(self, temp: Temp, seen: set[Temp]) -> list[tuple[Step, int]] | None:
        step = self._function.producers.get(temp)
        if step is None or temp in seen or len(seen) > _LONGEST:
            return None
        seen.add(temp)
        if step.op in PRODUCTS:
            return [(step, 0)] if len(step.inputs) == 2 else None
        for position in _LINKS.get(step.op, ()):
            operand = step.inputs[position]
            if operand.nelms == temp.nelms and (steps := self._up_to_a_product(operand, seen)):
                return [*steps, (step, position)]
        return None

    def _down_to_a_product(self, chain: Chain, temp: Temp) -> Temp:
        """Add the links that the forward pass has after the softmax. Return the last scores."""
        for step in self._readers(temp):
            position = step.inputs.index(temp)
            if step.inputs.count(temp) > 1 or len(chain.after) > _LONGEST:
                break
            if step.op in PRODUCTS and len(step.inputs) == 2:
                chain.after.append(Link.of(step, position))
                chain.result = step.outputs[0]
                self._steps.add(step)
                break
            if position in _LINKS.get(step.op, ()) and step.outputs[0].nelms == temp.nelms:
                chain.after.append(Link.of(step, position))
                return self._down_to_a_product(chain, self._take(step))
        return temp

    def _follow_gradient(self, chain: Chain, softmax_grad: Step) -> None:
        links: list[Link] = []
        grad = softmax_grad.inputs[0]
        while not links or links[-1].op not in PRODUCTS:
            step = self._function.producers.get(grad)
            if step is None or forward_op(step) not in (*_LINKS, *PRODUCTS):
                raise NoMatch("the gradient of its probabilities does not come from one product")
            links.append(Link.behind(step))
            self._take(step)
            grad = step.inputs[0]
        # The forward pass may lack the last links, if only the gradient is wanted.
        if len(chain.after) > len(links) or not all(map(self._agree, chain.after, links)):
            raise NoMatch("its backward pass does not mirror its forward pass")
        chain.after += links[len(chain.after) :]
        chain.grad = grad

        # Where the mirror ends early, the last gradient has a reader that `run` reports.
        grad = self._take(softmax_grad)
        for link in reversed(chain.before[1:]):
            if not (step := self._gradient_of(link, grad)):
                return
            grad = self._take(step)
        for operand in (0, 1):
            if step := self._gradient_of(chain.before[0]._replace(position=operand), grad):
                chain.grads[operand] = step.outputs[0]
                self._steps.add(step)

    def _find_value_gradient(self, chain: Chain, weights: Temp) -> None:
        product = chain.after[-1]
        operands = {**product.operands, product.position: weights}
        wanted = product._replace(position=1 - product.position, operands=operands)
        for step in self._readers(weights):
            is_gradient = step.op is gradient and self._agree(wanted, Link.behind(step))
            if is_gradient and chain.grad in (None, step.inputs[0]) and step.inputs[1] is weights:
                chain.grad, chain.grads[2] = step.inputs[0], step.outputs[0]
                self._steps.add(step)
                return

    def _gradient_of(self, link: Link, grad: Temp) -> Step | None:
        for step in self._readers(grad):
            is_given = step.op is gradient and step.inputs[0] is grad
            if is_given and self._agree(link, Link.behind(step)):
                return step
        return None

    def _agree(self, first: Link, second: Link) -> bool:
        """Whether two links are the same, as far as each is known."""

        def static(link: Link) -> tuple[object, ...]:
            return link.op, link.attrs, link.position, [(t.shape, t.dtype) for t in link.types]

        both = first.operands.keys() & second.operands.keys()
        return static(first) == static(second) and all(
            self._constants.are_equal(first.operands[i], second.operands[i]) for i in both
        )
