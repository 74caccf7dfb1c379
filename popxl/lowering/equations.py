"""Tracing an op's jaxpr one equation at a time, so that a target can replace JAX primitives.

This happens after differentiation and after mapping over the fold, so a rule also reaches gradients
and custom ops. A rule can attach what it knows to its result, by returning an `Annotated` array.
That travels from op to op like any other array, and a later rule can use it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.extend import core

from popxl._base import fallback

# Primitives that only wrap a jaxpr, and the parameter that holds it. Nothing differentiates the
# result, so custom derivatives can go.
_WRAPPERS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
_ALL_RULES = "JAX primitives"


@dataclass(frozen=True, eq=False)
class Annotated:
    """A traced array. Subclasses add what is known about it."""

    array: Array


Operand = Array | Annotated


def plain(operand: Operand) -> Array:
    """Return the array, without what is known about it."""
    return operand.array if isinstance(operand, Annotated) else jnp.asarray(operand)


class Equation:
    """One use of a primitive, as a rule sees it."""

    def __init__(self, equation: core.JaxprEqn) -> None:
        self._primitive = equation.primitive
        self.params: Mapping[str, Any] = equation.params

    def bind(self, *operands: Operand) -> Any:
        """Apply the primitive itself, with its parameters, to these operands."""
        arrays = [x.array if isinstance(x, Annotated) else x for x in operands]
        return self._primitive.bind(*arrays, **self._primitive.get_bind_params(self.params))


# `(equation, *operands)` to the primitive's one result, or to None if the rule does not apply.
PrimitiveRule = Callable[..., Operand | None]
Rules = Mapping[str, tuple[PrimitiveRule, ...]]


def evaluate(closed: core.ClosedJaxpr, operands: Sequence[Operand], rules: Rules) -> list[Operand]:
    """Trace `closed` with `rules` in place of their primitives, or as it is if that fails."""
    failure = None
    # A failure halfway through would leave a side effect in the trace, to be repeated below.
    if rules and not closed.effects and _ALL_RULES not in fallback.switched_off:
        try:
            return _by_equation(closed, operands, rules)
        except Exception as error:
            failure = error
    results = core.jaxpr_as_fun(closed)(*map(plain, operands))
    if failure is not None:  # Only now is it known that the op itself is not at fault.
        fallback.switch_off(_ALL_RULES, failure)
    return results


def _by_equation(closed: core.ClosedJaxpr, operands: Sequence[Any], rules: Rules) -> list[Operand]:
    jaxpr = closed.jaxpr
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *operands], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else known[atom]

    for equation in jaxpr.eqns:
        with equation.ctx.manager:
            results = _apply(equation, [read(atom) for atom in equation.invars], rules)
        known.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _apply(equation: core.JaxprEqn, operands: Sequence[Any], rules: Rules) -> Sequence[Operand]:
    primitive = equation.primitive
    if primitive.name in _WRAPPERS:
        return _by_equation(equation.params[_WRAPPERS[primitive.name]], operands, rules)
    for rule in rules.get(primitive.name, ()):
        result = fallback.attempt(rule.__name__, _checked, rule, equation, operands)
        if result is not None:
            return [result]
    results = Equation(equation).bind(*operands)
    return results if primitive.multiple_results else [results]


def _checked(rule: PrimitiveRule, equation: core.JaxprEqn, operands: Sequence[Any]) -> Any:
    result = rule(Equation(equation), *operands)
    if result is not None:
        wanted: Any = equation.outvars[0].aval
        found = plain(result)
        if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
            raise TypeError(f"It gave {found.dtype}{list(found.shape)} in place of {wanted}.")
    return result
