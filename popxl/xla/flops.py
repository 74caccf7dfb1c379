"""Counting a traced program's arithmetic. XLA's own count takes a loop's body only once."""

import math
from typing import Any

import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import partial_eval

from popxl.xla.control_flow import SCAN, SWITCH
from popxl.xla.jaxprs import opened
from popxl.xla.primitives import CONVOLUTION, DOT, PRODUCTS, names

# Each of these counts once for every element of its largest array.
_ELEMENTWISE = names(
    """abs acos add add_any asin atan atan2 ceil cos cosh cumprod cumsum div erf erf_inv erfc exp
    exp2 expm1 floor integer_pow log log1p logistic max min mul neg pow reduce_max reduce_min
    reduce_prod reduce_sum rem round rsqrt sign sin sinh sqrt square sub tan tanh"""
)
(_SCATTER_ADD,) = names("scatter-add")


def count_flops(closed: Any) -> int:
    """Return the floating-point operations of one device. A branch counts as its dearer side."""
    # A gradient's trace holds a forward computation that nothing uses.
    live, _ = partial_eval.dce_jaxpr(opened(closed), True)
    return _of_jaxpr(live)


def _of_jaxpr(jaxpr: core.Jaxpr) -> int:
    return sum(map(_of_equation, jaxpr.eqns))


def _of_equation(equation: Any) -> int:
    name, params = equation.primitive.name, equation.params
    if inner := list(map(_of_jaxpr, core.jaxprs_in_params(params))):
        if name == SCAN:
            return params["length"] * sum(inner)
        if name == _SCATTER_ADD:
            return sum(inner) * math.prod(equation.invars[2].aval.shape)
        return max(inner) if name == SWITCH else sum(inner)
    if name not in _ELEMENTWISE and name not in PRODUCTS:
        return 0
    result, shapes = equation.outvars[0].aval, [var.aval.shape for var in equation.invars]
    if not jnp.issubdtype(result.dtype, jnp.inexact):
        return 0
    if name == DOT:
        (contracted, _), _ = params["dimension_numbers"]
        return 2 * result.size * math.prod(shapes[0][axis] for axis in contracted)
    if name == CONVOLUTION:
        _, *summed = params["dimension_numbers"].rhs_spec
        terms = result.size * math.prod(shapes[1][axis] for axis in summed)
        return 2 * terms // math.prod(params["lhs_dilation"])
    return max(result.size, *map(math.prod, shapes))
