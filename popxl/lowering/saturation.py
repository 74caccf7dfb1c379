"""Giving ±65504 for a float16 result that is too large, as an IPU does.

An infinity among the operands stays one, so it must be told from one that the op made. The op's
formula decides how, and the first three ways take no pass of their own over any tensor:

| Formula | A result stays infinite |
|---|---|
| Only products | Never |
| Elementwise | Where an operand is |
| Sums in float32, rounded at the end | If it was before it was rounded |
| Any other | If that holds, and an operand has an infinity anywhere |
"""

import enum
import functools
import operator
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from popxl.core.op import Op, OpTable, ops_in
from popxl.lowering.equations import Equation, Evaluator, Operand, plain
from popxl.lowering.fences import Fences
from popxl.lowering.formulas import Formula, primitive_names

_LARGEST = float(np.finfo(np.float16).max)
_MAGNITUDE, _INFINITY = np.uint16(0x7FFF), np.float16(np.inf).view(np.uint16)

_PRODUCTS = primitive_names("conv_general_dilated dot_general")
_ROUNDING = "convert_element_type"
# In float32, these stay finite for operands that float16 can hold.
_TAME = _PRODUCTS | primitive_names(
    "add add_any cumsum erf logistic mul reduce_sum reduce_window_sum scatter-add sqrt square sub"
)


class Overflow(enum.Enum):
    """What is known about an op and its gradients, beyond what their formulas show."""

    NEVER_SATURATES = enum.auto()
    IN_A_PRODUCT = enum.auto()  # It ends in a product, which may saturate any infinity.
    IN_ROUNDING = enum.auto()  # For finite operands, it is finite until it is rounded.


_OVERFLOWS = OpTable[Overflow]("overflows")
overflows = _OVERFLOWS.declare


def saturating(op: Op, declared_as: Op | None = None) -> Op:
    """Return `op` with float16 results that saturate. It may stand in for `declared_as`."""

    def compute(*operands: Array, **attrs: Any) -> Any:
        known = next(filter(None, map(_OVERFLOWS.get, (declared_as or op, *ops_in(attrs)))), None)
        return _saturated(functools.partial(op.compute, **attrs), operands, known)

    return replace(op, compute=compute)


def _saturated(
    compute: Callable[..., Any], operands: tuple[Array, ...], known: Overflow | None
) -> Any:
    if known is Overflow.NEVER_SATURATES:
        return compute(*operands)
    closed, types = jax.make_jaxpr(compute, return_shape=True)(*operands)
    formula = Formula(closed)
    names, floats = {e.primitive.name for e in formula.arithmetic}, formula.floats_read(operands)
    is_elementwise = all(formula.lines_up(floats, x) for x in closed.out_avals)
    is_product = bool(names & _PRODUCTS) and names <= {*_PRODUCTS, _ROUNDING, "reduce_sum"}

    if not names:
        results = core.jaxpr_as_fun(closed)(*operands)
    elif is_product or known is Overflow.IN_A_PRODUCT:
        results = [_limited(x, np.False_) for x in core.jaxpr_as_fun(closed)(*operands)]
    elif is_elementwise and not any(formula.spells_infinity):
        is_given = _any_of(map(_is_infinite, floats))
        results = [_limited(x, is_given) for x in core.jaxpr_as_fun(closed)(*operands)]
    else:
        evaluator = Evaluator({}, Fences(None), {_ROUNDING: (_saturating_roundings,)})
        results = list(map(plain, evaluator.evaluate(closed, operands)))
        if known is not Overflow.IN_ROUNDING and not all(map(_is_tame, formula.arithmetic)):
            is_given = _any_of(_is_infinite(x).any() for x in floats)
            pairs = zip(results, formula.spells_infinity, strict=True)
            results = [x if is_spelled else _limited(x, is_given) for x, is_spelled in pairs]
    return jax.tree.unflatten(jax.tree.structure(types), results)


def _is_tame(equation: core.JaxprEqn) -> bool:
    name, result = equation.primitive.name, equation.outvars[0].aval
    by_a_number = name == "div" and isinstance(equation.invars[1], core.Literal)
    is_wide = getattr(result, "dtype", None) != np.float16
    return name == _ROUNDING or (is_wide and (name in _TAME or by_a_number))


def _any_of(flags: Iterable[Any]) -> Any:
    return functools.reduce(operator.or_, flags, np.False_)


def _is_infinite(x: Array) -> Array:
    if x.dtype == np.float16:  # As bits, a CPU need not convert it.
        return (x.view(np.uint16) & _MAGNITUDE) == _INFINITY
    return jnp.isinf(x)


def _limited(x: Array, is_given: Any) -> Array:
    """Return `x` without the infinities that were not given. The largest number precedes them."""
    if x.dtype != np.float16:
        return x
    return (x.view(np.uint16) - (_is_infinite(x) & ~is_given).astype(np.uint16)).view(np.float16)


def _saturating_roundings(equation: Equation, x: Operand) -> Array | None:
    x = plain(x)
    if equation.params["new_dtype"] != np.float16 or x.dtype.itemsize == 1:
        return None
    return _limited(equation.bind(x), _is_infinite(x))
