"""Tracing JAX's own loops and branches again, so that the arithmetic in their bodies is fenced.

They occur inside single ops, such as a custom op or one that works block by block.
"""

from collections.abc import Callable, Sequence
from typing import Any

from jax import Array, lax
from jax.extend import core

# From a closed jaxpr and its operands to its results.
Evaluate = Callable[[Any, Sequence[Array]], list[Array]]


def _scan(equation: core.JaxprEqn, evaluate: Evaluate, operands: list[Array]) -> list[Array]:
    params, body = equation.params, equation.params["jaxpr"]

    def unstacked(outside: Sequence[Any], inside: Sequence[Any]) -> int:
        return sum(var.aval.ndim == aval.ndim for var, aval in zip(outside, inside, strict=True))

    # The parameters that hold these counts differ between versions of JAX.
    carried = unstacked(equation.outvars, body.out_avals)
    stacks = unstacked(equation.invars, body.in_avals)
    fixed = stacks - carried

    def step(carry: list[Array], rows: list[Array]) -> tuple[list[Array], list[Array]]:
        results = evaluate(body, [*operands[:fixed], *carry, *rows])
        return results[:carried], results[carried:]

    options = {key: params[key] for key in ("length", "reverse", "unroll")}
    carry, stacked = lax.scan(step, operands[fixed:stacks], operands[stacks:], **options)
    return [*carry, *stacked]


def _while(equation: core.JaxprEqn, evaluate: Evaluate, operands: list[Array]) -> list[Array]:
    params = equation.params
    middle, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def goes_on(carry: list[Array]) -> Array:
        return evaluate(params["cond_jaxpr"], [*operands[:middle], *carry])[0]

    def step(carry: list[Array]) -> list[Array]:
        results = evaluate(params["body_jaxpr"], [*operands[middle:end], *carry])
        if not params["cond_jaxpr"].out_avals[0].shape:
            return results
        # Under `vmap` each row has its own condition, and keeps its values once that fails.
        rows = goes_on(carry)
        return [
            lax.select(lax.broadcast_in_dim(rows, new.shape, range(rows.ndim)), new, old)
            for new, old in zip(results, carry, strict=True)
        ]

    return lax.while_loop(lambda carry: goes_on(carry).any(), step, operands[end:])


def _cond(equation: core.JaxprEqn, evaluate: Evaluate, operands: list[Array]) -> Any:
    if "branches_platforms" in equation.params:
        return None  # Each branch can be lowered only for its own platform.
    index, *arrays = operands
    branches = [lambda body=body: evaluate(body, arrays) for body in equation.params["branches"]]
    return lax.switch(index, branches)


def _checkpoint(equation: core.JaxprEqn, evaluate: Evaluate, operands: list[Array]) -> list[Array]:
    params = equation.params
    if params["differentiated"] and params["prevent_cse"]:
        # Otherwise XLA would keep the forward results, and not compute them again.
        operands = lax.optimization_barrier(operands)
    return evaluate(core.ClosedJaxpr(params["jaxpr"], ()), operands)


# Each gives the primitive's results, or None if it must be traced as it is.
RETRACED = {"scan": _scan, "while": _while, "cond": _cond, "remat2": _checkpoint}
