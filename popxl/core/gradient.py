"""The ways in which an op can declare how a gradient reaches one of its operands.

What a rule lists in `needs` (operands) and `results` is what autodiff saves from the forward
graph. Programs can observe that set, so it follows PopXL even where less would do.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Stop:
    """No gradient reaches the operand: it is an index, a seed or a condition, or is detached."""


@dataclass(frozen=True)
class Refuse:
    """A gradient that arrives at the op is an error."""

    reason: str = "it has no gradient"


@dataclass(frozen=True)
class Computed:
    """The gradient is one node, whose function is `jax.vjp` of the op's own, or `formula`.

    `formula(grad, *operands, *results, **attrs)` is given the gradient of the first result, every
    operand, and the saved results. An operand that is not saved has only a shape and a dtype. The
    value returned is summed back to the operand's shape and cast to its dtype.
    """

    needs: tuple[int, ...] | None  # None saves every operand.
    results: tuple[int, ...] = ()
    formula: Callable[..., Any] | None = None

    def __repr__(self) -> str:
        # The cache key includes this text, so it must not hold the function's address.
        how = getattr(self.formula, "__qualname__", "formula") if self.formula else "vjp"
        return f"{how}(needs={self.needs}, results={self.results})"


@dataclass(frozen=True)
class Built:
    """The gradient is made of other ops, which is how it can communicate or print.

    `build(add, node, operand, grads)` returns the gradient's `Value`. `grads` has one `Value` for
    each result of `node`, and `add(op, *values, **attrs)` appends a node and returns its results.
    """

    build: Callable[..., Any]


@dataclass(frozen=True)
class Chosen:
    """The rule depends on the node's types or attributes: it is `choose(node, operand)`."""

    choose: Callable[[Any, int], GradRule]


GradRule = Stop | Refuse | Computed | Built | Chosen

STOP = Stop()


def by_vjp(*needs: int, results: tuple[int, ...] = ()) -> Computed:
    """Differentiate the op's own function, with zeros for the operands that are not in `needs`."""
    return Computed(needs, results)


def by_hand(formula: Callable[..., Any], *needs: int, results: tuple[int, ...] = ()) -> Computed:
    """Use `formula`, as described under `Computed`."""
    return Computed(needs, results, formula)


def from_output(formula: Callable[..., Any]) -> Computed:
    """Use `formula(grad, out, **attrs)`, saving only the result."""
    return Computed((), (0,), lambda grad, *arrays, **attrs: formula(grad, arrays[-1], **attrs))
