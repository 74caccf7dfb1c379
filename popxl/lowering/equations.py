"""Tracing an op's jaxpr one equation at a time, so that a target can replace JAX primitives.

This happens after differentiation and after mapping over the fold, so a rule also reaches gradients
and custom ops. A rule can attach what it knows to its result, by returning an `Annotated` array.
That travels from op to op like any other array, and a later rule can use it.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from popxl._base import fallback
from popxl.lowering.fences import Fences

# Primitives that only wrap a jaxpr, and the parameter that holds it. Nothing differentiates the
# result, so custom derivatives can go.
WRAPPERS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
_ALL_RULES = "JAX primitives"


@dataclass(frozen=True, eq=False)
class Annotated:
    """A traced array. Subclasses add what is known about it."""

    array: Array


@dataclass(frozen=True, eq=False)
class Constant(Annotated):
    """One of the program's constants. XLA is not shown its `data`, but a rule may use it."""

    data: np.ndarray


Operand = Array | Annotated


def plain(operand: Operand) -> Array:
    """Return the array, without what is known about it."""
    return operand.array if isinstance(operand, Annotated) else jnp.asarray(operand)


class Equation:
    """One use of a primitive, as a rule sees it."""

    def __init__(self, equation: core.JaxprEqn, fences: Fences) -> None:
        self._primitive, self._fences = equation.primitive, fences
        self.params: Mapping[str, Any] = equation.params

    def bind(self, *operands: Operand, **changed: Any) -> Any:
        """Apply the primitive itself to these operands, with its parameters or `changed` ones."""
        primitive = self._primitive
        arrays = [x.array if isinstance(x, Annotated) else x for x in operands]
        if primitive.name == "pow" and isinstance(operands[1], Constant):
            arrays[1] = operands[1].data  # XLA turns a small whole power into products.
        bind = functools.partial(
            primitive.bind, **primitive.get_bind_params({**self.params, **changed})
        )
        return self._fences.apply(primitive.name, bind, arrays)


# `(equation, *operands)` to the primitive's one result, or to None if the rule does not apply.
PrimitiveRule = Callable[..., Operand | None]


class Evaluator(NamedTuple):
    """Traces jaxprs with `rules` in place of their primitives, and with their arithmetic fenced."""

    rules: Mapping[str, tuple[PrimitiveRule, ...]]
    fences: Fences

    def evaluate(self, closed: core.ClosedJaxpr, operands: Sequence[Operand]) -> Sequence[Operand]:
        """Return the results of `closed`. If JAX no longer allows this, it is traced as it is."""
        failure = None
        # A failure halfway through would leave a callback in the trace, to be repeated below.
        if not closed.effects and _ALL_RULES not in fallback.switched_off:
            try:
                return self._by_equation(closed, operands)
            except Exception as error:
                failure = error
        results = core.jaxpr_as_fun(closed)(*map(plain, operands))
        if failure is not None:  # Only now is it known that the op itself is not at fault.
            fallback.switch_off(_ALL_RULES, failure)
        return self.fences.materialised(results)

    def _by_equation(self, closed: core.ClosedJaxpr, operands: Sequence[Any]) -> list[Operand]:
        jaxpr = closed.jaxpr
        variables = [*jaxpr.constvars, *jaxpr.invars]
        known = dict(zip(variables, [*closed.consts, *operands], strict=True))

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, core.Literal) else known[atom]

        for equation in jaxpr.eqns:
            with equation.ctx.manager:
                results = self._apply(equation, [read(atom) for atom in equation.invars])
            known.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _apply(self, equation: core.JaxprEqn, operands: Sequence[Any]) -> Sequence[Operand]:
        primitive = equation.primitive
        if primitive.name in WRAPPERS:
            return self._by_equation(equation.params[WRAPPERS[primitive.name]], operands)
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
