"""Replacing JAX primitives that XLA runs slowly on a CPU with equivalent ones that it runs fast.

The rewrites apply to each op's jaxpr, after differentiation and mapping, so they also reach
gradients and custom ops. A replacement takes the primitive's operands and parameters, and returns
None to keep the original.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.extend import core

from popxl.lowering.replicas.primitives import reduce_first_axis
from popxl.targets.cpu import convolutions, layouts, matmuls

_SHORT = 64


def _sum_short_leading_axis(x: Array, *, axes: Sequence[int], **params: Any) -> Array | None:
    if tuple(axes) != (0,) or not 1 < len(x) <= _SHORT or x.ndim == 1 or x.dtype != jnp.float32:
        return None
    return reduce_first_axis(x, kind="add")


_OTHER_FORMS: dict[str, Callable[..., Any]] = {
    "conv_general_dilated": convolutions.convolve,
    "dot_general": matmuls.dot_general,
    "reduce_sum": _sum_short_leading_axis,
}

# Primitives that only wrap a jaxpr, and the parameter that holds it. Nothing differentiates the
# result, so custom rules can go.
_WRAPPERS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


def evaluate_rewritten(closed: core.ClosedJaxpr, *arrays: Any) -> Sequence[Array]:
    """Evaluate `closed` with the replacements in place of their primitives."""
    jaxpr = closed.jaxpr
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arrays], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else known[atom]

    for equation in jaxpr.eqns:
        with equation.ctx.manager:
            results = _evaluate(equation, [read(atom) for atom in equation.invars])
        known.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _evaluate(equation: core.JaxprEqn, operands: Sequence[Any]) -> Sequence[Array]:
    primitive, params = equation.primitive, equation.params
    if primitive.name in _WRAPPERS:
        return evaluate_rewritten(params[_WRAPPERS[primitive.name]], *operands)
    results = None
    for replacements in (layouts.REPLACEMENTS, _OTHER_FORMS):
        if results is None and primitive.name in replacements:
            results = replacements[primitive.name](*map(jnp.asarray, operands), **params)
    if results is None:
        results = primitive.bind(*operands, **primitive.get_bind_params(params))
    return results if primitive.multiple_results else [results]
