"""Giving ±65504 for a float16 result that is too large, as an IPU does.

An infinity among the operands stays one, so it must be told from one that the op made. The op's
formula decides how, and the first three ways take no pass of their own over any tensor:

| Formula | A result stays infinite |
|---|---|
| Only products | Never |
| Arithmetic that cannot overflow float32 | If it is infinite before it is rounded |
| Other elementwise | Where an operand is |
| Any other | If it is before it is rounded, and an operand has an infinity anywhere |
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
from popxl.lowering.equations import Equation, Evaluator, Operand, Rules, plain
from popxl.lowering.fences import Fences
from popxl.lowering.formulas import Formula, primitive_names

_LARGEST = np.finfo(np.float16).max

_PRODUCTS = primitive_names("conv_general_dilated dot_general")
_ROUNDING = "convert_element_type"
_BASIC = primitive_names("add add_any mul sub")
# In float32, these stay finite for operands that float16 can hold.
_TAME = _PRODUCTS | primitive_names(
    "cumsum erf logistic reduce_sum reduce_window_sum scatter-add sqrt square"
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
    is_product = bool(names & _PRODUCTS) and names <= {*_PRODUCTS, _ROUNDING, "reduce_sum"}
    is_narrow = names == {_ROUNDING} or all(x.dtype == np.float16 for x in floats)
    is_tame = known is Overflow.IN_ROUNDING or (
        is_narrow and all(map(_is_tame, formula.arithmetic))
    )
    is_elementwise = all(formula.lines_up(floats, x) for x in closed.out_avals)

    def rounded() -> list[Array]:
        return list(map(plain, Evaluator({}, Fences(None), _RULES).evaluate(closed, operands)))

    if is_product or known is Overflow.IN_A_PRODUCT:
        results = [_limited(x) for x in core.jaxpr_as_fun(closed)(*operands)]
    elif is_tame:
        results = rounded()
    elif is_elementwise and not any(formula.spells_infinity):
        is_given = _any_of(map(jnp.isinf, floats))
        results = [_limited(x, is_given) for x in core.jaxpr_as_fun(closed)(*operands)]
    else:
        is_given = _any_of(jnp.isinf(x).any() for x in floats)
        pairs = zip(rounded(), formula.spells_infinity, strict=True)
        results = [x if is_spelled else _limited(x, is_given) for x, is_spelled in pairs]
    return jax.tree.unflatten(jax.tree.structure(types), results)


def _is_tame(equation: core.JaxprEqn) -> bool:
    name, result = equation.primitive.name, equation.outvars[0].aval
    by_a_number = name == "div" and isinstance(equation.invars[1], core.Literal)
    is_wide = getattr(result, "dtype", None) != np.float16
    return name in _RULES or (is_wide and (name in _TAME or by_a_number))


def _any_of(flags: Iterable[Any]) -> Any:
    return functools.reduce(operator.or_, flags, np.False_)


def _clamped(x: Array) -> Array:
    """A CPU has one instruction for each of these choices, but not for XLA's own `clamp`."""
    x = jnp.where(x > _LARGEST, _LARGEST, x)
    return jnp.where(x < -_LARGEST, -_LARGEST, x)


def _limited(x: Array, is_given: Any = None) -> Array:
    """Return `x` without the infinities that were not given."""
    if x.dtype != np.float16:
        return x
    wide = x.astype(np.float32)
    limited = _clamped(wide) if is_given is None else jnp.where(is_given, wide, _clamped(wide))
    return limited.astype(np.float16)


def _rounded(x: Array) -> Array:
    """Return `x` as float16. The second term is lost in rounding, unless `x` is infinite."""
    return (_clamped(x) + x * jnp.finfo(x.dtype).tiny).astype(np.float16)


def _roundings(equation: Equation, x: Operand) -> Array | None:
    x = plain(x)
    if equation.params["new_dtype"] != np.float16 or x.dtype.itemsize == 1:
        return None
    return _rounded(x if x.dtype == np.float64 else x.real.astype(np.float32))


def _basic_arithmetic(equation: Equation, *operands: Operand) -> Array | None:
    if plain(operands[0]).dtype != np.float16:
        return None
    return _rounded(equation.bind(*(plain(x).astype(np.float32) for x in operands)))


_RULES: Rules = {_ROUNDING: (_roundings,), **dict.fromkeys(_BASIC, (_basic_arithmetic,))}
