"""Elementwise arithmetic on two or more tensors."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from popxl import dtypes
from popxl._build.emit import check_operands, emit, emit_inplace
from popxl.core.gradient import STOP, Chosen, GradRule, by_hand, by_vjp
from popxl.core.ir import Node, Value
from popxl.core.op import Op, define_op
from popxl.lowering.replicas.linearity import linear_in
from popxl.ops._shared.factors import (
    Factor,
    carried_over,
    read_factors,
    require_scalars,
    split_factors,
    update_dtype,
)
from popxl.ops._shared.literals import Operand, as_tensors
from popxl.ops._shared.numbers import as_inexact, quotient
from popxl.ops._shared.precision import widened
from popxl.ops._shared.rounding import rounds_stochastically
from popxl.ops._shared.rules import (
    elementwise,
    require_combinable,
    require_no_float8,
    require_numbers,
    require_ordered,
    require_reals,
    same_as_input,
)
from popxl.tensor import Tensor, add_operand_constant
from popxl.utils import to_numpy

__all__ = [
    "add",
    "add_",
    "div",
    "floor_divide",
    "fmod",
    "maximum",
    "minimum",
    "mul",
    "pow",
    "scaled_add",
    "scaled_add_",
    "sub",
]

_PASS_ON = by_hand(lambda grad, lhs, rhs: grad)


def _saving_all(formula: Callable[..., Array]) -> Any:
    """Return the rule `formula(grad, lhs, rhs)`. PopXL saves the result too, needed or not."""
    return by_hand(lambda grad, lhs, rhs, out: formula(grad, lhs, rhs), 0, 1, results=(0,))


@linear_in((0, 1))
@define_op(infer=elementwise, check=require_no_float8, grad=_PASS_ON)
def _add(lhs: Array, rhs: Array) -> Array:
    return lhs + rhs


def add(lhs: Tensor, rhs: Tensor) -> Tensor:
    """Return `lhs + rhs`, with NumPy broadcasting."""
    return emit(_add, lhs, rhs)


def add_(lhs: Tensor, rhs: Tensor) -> Tensor:
    """Overwrite `lhs` with `lhs + rhs` and return an alias of it."""
    return emit_inplace(_add, lhs, rhs)


@define_op(
    infer=elementwise,
    check=require_numbers,
    grad=(_PASS_ON, _saving_all(lambda grad, lhs, rhs: -grad)),
)
def _sub(lhs: Array, rhs: Array) -> Array:
    return lhs - rhs


def sub(lhs: Tensor, rhs: Tensor) -> Tensor:
    """Return `lhs - rhs`, with NumPy broadcasting."""
    return emit(_sub, lhs, rhs)


@linear_in((0,), (1,))
@define_op(
    infer=elementwise,
    check=require_no_float8,
    grad=(
        _saving_all(lambda grad, lhs, rhs: widened(grad) * rhs),
        _saving_all(lambda grad, lhs, rhs: widened(grad) * lhs),
    ),
)
def _mul(lhs: Array, rhs: Array) -> Array:
    return lhs * rhs


def mul(lhs: Tensor, rhs: Tensor) -> Tensor:
    """Return `lhs * rhs`, with NumPy broadcasting."""
    return emit(_mul, lhs, rhs)


def _divisor_grad(grad: Array, lhs: Array, rhs: Array) -> Array:
    grad, lhs, rhs = map(as_inexact, (grad, lhs, rhs))
    return -(grad / rhs) * (lhs / rhs)


@linear_in((0,))
@define_op(
    infer=elementwise,
    check=require_numbers,
    grad=(
        _saving_all(lambda grad, lhs, rhs: as_inexact(grad) / as_inexact(rhs)),
        _saving_all(_divisor_grad),
    ),
)
def _div(lhs: Array, rhs: Array) -> Array:
    return quotient(lhs, rhs)


def div(lhs: Tensor, rhs: Tensor) -> Tensor:
    """Return `lhs / rhs`, with NumPy broadcasting. Integers truncate toward zero: -9 / 4 is -2."""
    return emit(_div, lhs, rhs)


_AUGMENTED = {"sub": _sub, "mul": _mul, "div": _div}


def _assign(name: str, lhs: Tensor, rhs: Tensor) -> None:
    """Overwrite `lhs` with the result of one of the ops behind `-=`, `*=` and `/=`."""
    emit_inplace(_AUGMENTED[name], lhs, rhs)


@define_op(infer=elementwise, check=require_reals, grad=(_PASS_ON, STOP))
def _fmod(lhs: Array, rhs: Array) -> Array:
    return jnp.fmod(lhs, rhs)


def fmod(lhs: Tensor, rhs: Tensor) -> Tensor:
    """Return the remainder of `lhs / rhs`, with the sign of `lhs`. `rhs` gets no gradient."""
    return emit(_fmod, lhs, rhs)


@define_op(
    infer=elementwise,
    check=require_reals,
    grad=by_hand(lambda grad, lhs, rhs: jnp.zeros_like(grad)),
)
def _floor_divide(lhs: Array, rhs: Array) -> Array:
    x, y = widened(lhs), widened(rhs)
    if x.dtype.kind in "iu":
        truncated = quotient(x, y)
        rest = x - truncated * y
    else:
        # `floor(x / y)` would be one too large where the quotient rounds up to a whole number.
        rest = jnp.fmod(x, y)
        truncated = jnp.where(y == 0, x / y, jnp.rint((x - rest) / y))
    is_above = (rest != 0) & (y != 0) & ((rest < 0) != (y < 0))
    return jnp.where(is_above, truncated - 1, truncated).astype(lhs.dtype)


def floor_divide(lhs: Tensor, rhs: Tensor) -> Tensor:
    """Return `lhs // rhs`, rounded down as in Python: -9 // 4 is -3. The gradient is 0.

    `div` and `fmod` truncate instead, so `%` is the remainder of `//` only for equal signs.
    """
    return emit(_floor_divide, lhs, rhs)


def _base_grad(grad: Array, t: Array, e: Array) -> Array:
    grad, t, e = map(as_inexact, (grad, t, e))
    return jnp.where(e == 0, 0, grad * e * t ** (e - 1))


@functools.cache
def _whole_power_rule(e: int) -> GradRule:
    def formula(grad: Array, t: Array, *unused: Array) -> Array:
        return as_inexact(grad) * e * as_inexact(t) ** (e - 1)

    formula.__qualname__ += f"[{e}]"  # Rules are told apart by their text.
    return by_hand(formula, 0, 1, results=(0,))


def _base_rule(node: Node, operand: int) -> GradRule:
    """A small constant exponent is written into the formula, where it becomes products."""
    e = node.inputs[1]
    number = e.data.item() if e.data is not None and e.nelms == 1 else 0
    return _whole_power_rule(int(number.real)) if number in (2, 3, 4) else _saving_all(_base_grad)


def _exponent_grad(grad: Array, t: Array, e: Array) -> Array:
    grad, t, e = map(as_inexact, (grad, t, e))
    return jnp.where((t == 0) & (e.real >= 0), 0, grad * t**e * jnp.log(t))


def _integer_power(t: Array, e: Array) -> Array:
    """Square and multiply. `jnp.power` reads only the low six bits of an exponent."""

    def step(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        product, square, bits = state
        return jnp.where(bits & 1, product * square, product), square * square, bits >> 1

    t, e = jnp.broadcast_arrays(t, e)
    return lax.fori_loop(0, 8 * e.dtype.itemsize, step, ((e >= 0).astype(t.dtype), t, e))[0]


@define_op(
    infer=elementwise,
    check=require_numbers,
    grad=(Chosen(_base_rule), _saving_all(_exponent_grad)),
)
def _pow(t: Array, e: Array) -> Array:
    return _integer_power(t, e) if jnp.issubdtype(t.dtype, jnp.integer) else t**e


def _exponent_dtype(e: Any, base: dtypes.dtype) -> dtypes.dtype:
    """Return `base` if it holds `e` up to a float's rounding, and else the dtype of `e`."""
    given = to_numpy(e, downcast=False)
    own = dtypes.dtype.as_dtype(given.dtype)
    if base._is_float8 or own._is_float8 or (own.is_complex and not base.is_complex):
        return own
    with np.errstate(all="ignore"):
        converted = given.astype(base._native)
    if base.is_floating_point or base.is_complex:
        return base if np.array_equal(np.isfinite(converted), np.isfinite(given)) else own
    return base if np.array_equal(converted, given) else own


def pow(t: Tensor, e: float | int | Tensor) -> Tensor:
    """Return `t ** e`, with NumPy broadcasting. For integers, any negative exponent gives 0.

    A number for `e` takes the dtype of `t`, which must be able to hold it.
    """
    if not isinstance(e, Tensor):
        check_operands(t=t)
        if e is None or isinstance(e, str):
            raise TypeError(f"`e` must be a Tensor or a number, but is {e!r}.")
        e = Tensor._of(add_operand_constant(e, _exponent_dtype(e, t.dtype)))
    return emit(_pow, t, e)


def _maximum(*ts: Array) -> Array:
    return functools.reduce(jnp.maximum, ts)


def _minimum(*ts: Array) -> Array:
    return functools.reduce(jnp.minimum, ts)


@functools.cache
def _extremum(compute: Callable[..., Array], count: int) -> Op:
    """Return the op for `count` operands. Each that equals the result gets the whole gradient."""
    name = compute.__name__.lstrip("_")
    if not count:
        raise ValueError(f"`{name}` needs at least one tensor.")

    def share(operand: int, grad: Array, *arrays: Array) -> Array:
        return jnp.where(arrays[operand] == arrays[-1], grad, 0)

    rules = tuple(by_hand(functools.partial(share, i), i, results=(0,)) for i in range(count))
    return Op(name, compute, elementwise, require_ordered, rules)


def maximum(*ts: Operand) -> Tensor:
    """Return the elementwise maximum, with NumPy broadcasting. Ties all get the whole gradient.

    A number among `ts` takes the dtype of the tensors.
    """
    return emit(_extremum(_maximum, len(ts)), *as_tensors(*ts))


def minimum(*ts: Operand) -> Tensor:
    """Return the elementwise minimum, with NumPy broadcasting. Ties all get the whole gradient.

    A number among `ts` takes the dtype of the tensors.
    """
    return emit(_extremum(_minimum, len(ts)), *as_tensors(*ts))


def _check_scaled_add(X: Value, Y: Value, *factors: Value, **attrs: Any) -> None:
    require_combinable(X, Y)
    require_scalars(*factors)


def _term_grad(term: int, grad: Array, X: Any, Y: Any, *factors: Array, **attrs: Factor) -> Array:
    dtype = update_dtype(grad, factors, attrs["a"], attrs["b"])
    return grad.astype(dtype) * read_factors(dtype, factors, attrs["a"], attrs["b"])[term]


def _saving_factors(term: int) -> Chosen:
    formula = functools.partial(_term_grad, term)
    return Chosen(lambda node, operand: by_hand(formula, *range(2, len(node.inputs))))


@rounds_stochastically
@define_op(
    infer=same_as_input,
    check=_check_scaled_add,
    grad=(_saving_factors(0), _saving_factors(1), by_vjp(0, 1)),
)
def _scaled_add(X: Array, Y: Array, *factors: Array, a: Factor, b: Factor) -> Array:
    dtype = update_dtype(X, factors, a, b)
    scale_x, scale_y = read_factors(dtype, factors, a, b)
    return (carried_over(scale_x, X.astype(dtype)) + scale_y * Y.astype(dtype)).astype(X.dtype)


def scaled_add(X: Tensor, Y: Tensor, a: float | Tensor = 1.0, b: float | Tensor = 1.0) -> Tensor:
    """Return `a*X + b*Y`, in the dtype of `X` and rounded once.

    `X` and `Y` have one shape, but may differ in dtype. `a` and `b` are numbers or one-element
    tensors. If `a` is 0, `X` is forgotten, even where it is NaN.
    """
    factors, attrs = split_factors(X, a=a, b=b)
    return emit(_scaled_add, X, Y, *factors, **attrs)


def scaled_add_(X: Tensor, Y: Tensor, a: float | Tensor = 1.0, b: float | Tensor = 1.0) -> Tensor:
    """Overwrite `X` with `scaled_add(X, Y, a, b)` and return an alias of it."""
    factors, attrs = split_factors(X, a=a, b=b)
    return emit_inplace(_scaled_add, X, Y, *factors, **attrs)
