"""Tracing an op's jaxpr one equation at a time, so that a target can replace JAX primitives.

This happens after differentiation and after mapping over the fold, so a rule also reaches gradients
and custom ops. A rule can attach what it knows to its result, by returning an `Annotated` array.
That travels from op to op like any other array, and a later rule can use it.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.extend import core

from popxl._base import fallback
from popxl.lowering.control_flow import RETRACED
from popxl.lowering.fences import Fences

# Primitives that only wrap a jaxpr, and the parameter that holds it. Nothing differentiates the
# result, so custom derivatives can go.
WRAPPERS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


def nested_equations(equations: Iterable[core.JaxprEqn]) -> Iterator[core.JaxprEqn]:
    """Yield `equations`, and those of their functions, loops and branches."""
    for equation in equations:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from nested_equations(inner.eqns)


@dataclass(frozen=True, eq=False)
class Annotated:
    """A traced array. Subclasses add what is known about it."""

    array: Array


@dataclass(frozen=True, eq=False)
class Recomputable(Annotated):
    """An array that a rule may compute in another way, and so perhaps with other bits.

    A tensor has one value, so only an array's sole reader is told this.
    """


@dataclass(frozen=True, eq=False)
class Constant(Annotated):
    """One of the program's constants. XLA is not shown its `data`, but a rule may use it."""

    data: np.ndarray


Operand = Array | Annotated


def plain(operand: Operand) -> Array:
    """Return the array, without what is known about it."""
    if isinstance(operand, Annotated):
        return operand.array
    # A ref or a token is traced too, but is no array.
    return operand if isinstance(operand, Tracer | jax.Ref) else jnp.asarray(operand)


class Environment:
    """The operand for each name of a function or a jaxpr, given every use of those names."""

    def __init__(self, uses: Iterable[Any]) -> None:
        self._uses = Counter(uses)
        self._known: dict[Any, Operand] = {}

    def __getitem__(self, name: Any) -> Operand:
        return self._known[name]

    def define(self, names: Sequence[Any], operands: Sequence[Operand]) -> None:
        """Give each of `names` its operand."""
        for name, x in zip(names, operands, strict=True):
            is_shared = isinstance(x, Recomputable) and self._uses[name] > 1
            self._known[name] = plain(x) if is_shared else x


class Equation:
    """One use of a primitive, as a rule sees it."""

    def __init__(self, equation: core.JaxprEqn, fences: Fences) -> None:
        self._primitive, self._fences = equation.primitive, fences
        self.params: Mapping[str, Any] = equation.params

    def bind(self, *operands: Operand, **changed: Any) -> Any:
        """Apply the primitive itself to these operands, with its parameters or `changed` ones."""
        primitive = self._primitive
        arrays: list[Any] = [x.array if isinstance(x, Annotated) else x for x in operands]
        if primitive.name == "pow" and isinstance(operands[1], Constant):
            arrays[1] = operands[1].data  # XLA turns a small whole power into products.
        params = primitive.get_bind_params({**self.params, **changed})
        return self._fences.apply(
            primitive.name, functools.partial(primitive.bind, **params), arrays
        )


# `(equation, *operands)` to the primitive's one result, or to None if the rule does not apply.
PrimitiveRule = Callable[..., Operand | None]


Rules = Mapping[str, tuple[PrimitiveRule, ...]]


class Evaluator(NamedTuple):
    """Traces jaxprs with rules in place of their primitives, and with their arithmetic fenced.

    Attributes:
        rules: These are for speed, so one that fails is skipped. They stay out of an op's own
            loops, which their barriers would slow down.
        value_rules: These decide what a primitive gives, so they apply everywhere.
    """

    rules: Rules
    fences: Fences
    value_rules: Rules = MappingProxyType({})

    def evaluate(self, closed: core.ClosedJaxpr, operands: Sequence[Any]) -> list[Operand]:
        """Return the results of `closed`."""
        jaxpr = closed.jaxpr
        atoms = [*jaxpr.outvars, *(atom for equation in jaxpr.eqns for atom in equation.invars)]
        known = Environment(atom for atom in atoms if not isinstance(atom, core.Literal))
        known.define([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *operands])

        def read(atom: Any) -> Any:
            # A Python number would take another dtype in 64-bit mode than it was traced with.
            is_literal = isinstance(atom, core.Literal)
            return np.asarray(atom.val, atom.aval.dtype) if is_literal else known[atom]

        for equation in jaxpr.eqns:
            with equation.ctx.manager:
                results = self._apply(equation, [read(atom) for atom in equation.invars])
            known.define(equation.outvars, results)
        return [read(atom) for atom in jaxpr.outvars]

    def _body(self, closed: core.ClosedJaxpr, operands: Sequence[Operand]) -> list[Array]:
        return list(map(plain, self._replace(rules={}).evaluate(closed, operands)))

    def _apply(self, equation: core.JaxprEqn, operands: Sequence[Any]) -> Sequence[Operand]:
        primitive = equation.primitive
        if primitive.name in WRAPPERS:
            return self.evaluate(equation.params[WRAPPERS[primitive.name]], operands)
        if primitive.name in RETRACED and (self.value_rules or self.fences.zero is not None):
            results = RETRACED[primitive.name](equation, self._body, list(map(plain, operands)))
            if results is not None:
                return results
        for rule in self.value_rules.get(primitive.name, ()):
            if (result := self._checked(rule, equation, operands)) is not None:
                return [result]
        for rule in self.rules.get(primitive.name, ()):
            result = fallback.attempt(rule.__name__, self._checked, rule, equation, operands)
            if result is not None:
                return [result]
        results = Equation(equation, self.fences).bind(*operands)
        return results if primitive.multiple_results else [results]

    def _checked(self, rule: PrimitiveRule, equation: core.JaxprEqn, operands: Any) -> Any:
        result = rule(Equation(equation, self.fences), *operands)
        if result is not None:
            wanted: Any = equation.outvars[0].aval
            found = plain(result)
            if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
                raise TypeError(f"It gave {found.dtype}{list(found.shape)} in place of {wanted}.")
        return result
