"""Reductions over a short first axis, for which XLA's own code is up to 100 times slower."""

import functools
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from popxl.lowering.equations import Equation, Operand, plain
from popxl.lowering.replicas import primitives, sum_hoisting
from popxl.ssa.ir import AnyOp

_SHORT = 64
_COMBINE = {"add": jnp.add, "mul": jnp.multiply, "min": jnp.minimum, "max": jnp.maximum}


def _by_halves(x: Array, *, kind: str) -> Array:
    """Combine the two halves of the first axis until one row is left. XLA fuses all of that."""
    while len(x) > 1:
        half = len(x) // 2
        combined = _COMBINE[kind](x[:half], x[half : 2 * half])
        x = jnp.concatenate([combined, x[-1:]]) if len(x) % 2 else combined
    return x[0]


def short_sums(equation: Equation, operand: Operand) -> Array | None:
    """The rule for `reduce_sum`."""
    x = plain(operand)
    is_short = tuple(equation.params["axes"]) == (0,) and 1 < len(x) <= _SHORT
    return _by_halves(x, kind="add") if is_short and x.ndim > 1 and x.dtype == jnp.float32 else None


def _reducing_by_halves(op: Any) -> AnyOp:
    return replace(op, compute=functools.partial(op.compute, reduce=_by_halves))


REPLACEMENTS: dict[AnyOp, AnyOp] = {
    op: _reducing_by_halves(op)
    for op in (primitives.REDUCE_STACK, primitives.REDUCE_IN_FOLD, sum_hoisting.SUM_OF_RESULTS)
}
