"""Ops that make booleans, and `where`, which uses them."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from popxl import dtypes
from popxl._build.emit import check_operands, emit
from popxl.core.gradient import STOP, Refuse, by_hand
from popxl.core.ipu_tags import on_any_ipu
from popxl.core.ir import Value
from popxl.core.op import Op, Spec, define_op
from popxl.ops._shared.literals import Operand, as_tensors, is_number
from popxl.ops._shared.numbers import as_number
from popxl.ops._shared.rules import broadcast, require_ordered, require_same_dtype
from popxl.ops.copies import identity
from popxl.ops.utils import cast_if_needed, check_tensor_ipu_and_tile_set
from popxl.tensor import Tensor

__all__ = [
    "equal",
    "greater",
    "greater_equal",
    "isfinite",
    "isinf",
    "isnan",
    "less",
    "less_equal",
    "logical_and",
    "logical_not",
    "logical_or",
    "not_equal",
    "where",
]

_NO_GRADIENT = Refuse("its result is boolean")


def _boolean(*operands: Value) -> Spec:
    return broadcast(dtypes.bool, *operands)


def _check_comparable(input: Value, other: Value) -> None:
    require_same_dtype(input, other)
    require_ordered(input)


def _emit_comparison(op: Op, lhs: Operand, rhs: Operand) -> Tensor:
    return emit(op, *as_tensors(_comparable(lhs, rhs), _comparable(rhs, lhs)))


def _comparable(t: Operand, number: Any) -> Operand:
    """Return `t`, as floats if it is of integers that would change `number`, such as 0.5 or -1."""
    if not (isinstance(t, Tensor) and is_number(number)):
        return t
    if t.dtype is dtypes.bool:
        low, high = 0, 1
    elif t.dtype.is_int:
        low, high = np.iinfo(t.dtype._native).min, np.iinfo(t.dtype._native).max
    else:
        return t
    number = as_number("number", number)
    is_held = low <= number <= high and number == int(number)
    return t if is_held else cast_if_needed(t, dtypes.float64)


@define_op(infer=_boolean, check=require_same_dtype, grad=_NO_GRADIENT)
def _equal(lhs: Array, rhs: Array) -> Array:
    return lhs == rhs


def equal(lhs: Operand, rhs: Operand) -> Tensor:
    """Return `lhs == rhs` for each element, with broadcasting. Either may be a number."""
    return _emit_comparison(_equal, lhs, rhs)


@define_op(infer=_boolean, check=require_same_dtype, grad=_NO_GRADIENT)
def _not_equal(lhs: Array, rhs: Array) -> Array:
    return lhs != rhs


def not_equal(lhs: Operand, rhs: Operand) -> Tensor:
    """Return `lhs != rhs` for each element, with broadcasting. Either may be a number."""
    return _emit_comparison(_not_equal, lhs, rhs)


@define_op(infer=_boolean, check=_check_comparable, grad=_NO_GRADIENT)
def _greater(input: Array, other: Array) -> Array:
    return input > other


def greater(input: Operand, other: Operand) -> Tensor:
    """Return `input > other` for each element, with broadcasting. Either may be a number."""
    return _emit_comparison(_greater, input, other)


@define_op(infer=_boolean, check=_check_comparable, grad=_NO_GRADIENT)
def _greater_equal(input: Array, other: Array) -> Array:
    return input >= other


def greater_equal(input: Operand, other: Operand) -> Tensor:
    """Return `input >= other` for each element, with broadcasting. Either may be a number."""
    return _emit_comparison(_greater_equal, input, other)


@define_op(infer=_boolean, check=_check_comparable, grad=_NO_GRADIENT)
def _less(input: Array, other: Array) -> Array:
    return input < other


def less(input: Operand, other: Operand) -> Tensor:
    """Return `input < other` for each element, with broadcasting. Either may be a number."""
    return _emit_comparison(_less, input, other)


@define_op(infer=_boolean, check=_check_comparable, grad=_NO_GRADIENT)
def _less_equal(input: Array, other: Array) -> Array:
    return input <= other


def less_equal(input: Operand, other: Operand) -> Tensor:
    """Return `input <= other` for each element, with broadcasting. Either may be a number."""
    return _emit_comparison(_less_equal, input, other)


def _check_before_casting(**operands: Tensor) -> None:
    """Compare the operands' IPUs first, since a cast would put its result on the current one."""
    check_operands(**operands)
    check_tensor_ipu_and_tile_set(**operands)


def _emit_logical(op: Op, **operands: Tensor) -> Tensor:
    _check_before_casting(**operands)
    return emit(op, *[cast_if_needed(t, dtypes.bool) for t in operands.values()])


@on_any_ipu()
@define_op(infer=_boolean, grad=_NO_GRADIENT)
def _logical_and(lhs: Array, rhs: Array) -> Array:
    return lhs & rhs


def logical_and(lhs: Tensor, rhs: Tensor) -> Tensor:
    """Return where both are non-zero, with NumPy broadcasting. It is never bitwise."""
    return _emit_logical(_logical_and, lhs=lhs, rhs=rhs)


@on_any_ipu()
@define_op(infer=_boolean, grad=_NO_GRADIENT)
def _logical_or(lhs: Array, rhs: Array) -> Array:
    return lhs | rhs


def logical_or(lhs: Tensor, rhs: Tensor) -> Tensor:
    """Return where either is non-zero, with NumPy broadcasting. It is never bitwise."""
    return _emit_logical(_logical_or, lhs=lhs, rhs=rhs)


@define_op(infer=_boolean, grad=_NO_GRADIENT)
def _logical_not(t: Array) -> Array:
    return ~t


def logical_not(t: Tensor) -> Tensor:
    """Return where `t` is zero. It is never bitwise."""
    return _emit_logical(_logical_not, t=t)


@define_op(infer=_boolean, grad=STOP)
def _isnan(t: Array) -> Array:
    return jnp.isnan(t)


def isnan(t: Tensor) -> Tensor:
    """Return where `t` is NaN."""
    return emit(_isnan, t)


@define_op(infer=_boolean, grad=STOP)
def _isinf(t: Array) -> Array:
    return jnp.isinf(t)


def isinf(t: Tensor) -> Tensor:
    """Return where `t` is an infinity of either sign."""
    return emit(_isinf, t)


def isfinite(t: Tensor) -> Tensor:
    """Return where `t` is neither NaN nor infinite."""
    return identity(logical_not(logical_or(isnan(t), isinf(t))))


def _selected(condition: Value, lhs: Value, rhs: Value) -> Spec:
    require_same_dtype(lhs, rhs)
    return broadcast(lhs.dtype, condition, lhs, rhs)


@on_any_ipu()
@define_op(
    infer=_selected,
    grad=(
        STOP,
        by_hand(lambda grad, condition, lhs, rhs: jnp.where(condition, grad, 0), 0),
        by_hand(lambda grad, condition, lhs, rhs: jnp.where(condition, 0, grad), 0),
    ),
)
def _where(condition: Array, lhs: Array, rhs: Array) -> Array:
    return jnp.where(condition, lhs, rhs)


def where(condition: Tensor, lhs: Operand, rhs: Operand) -> Tensor:
    """Return `lhs` where `condition` is non-zero and `rhs` elsewhere. All three broadcast.

    A number for `lhs` or `rhs` takes the dtype of the other. Two numbers give float32 if either is
    a float, and else int32 or bool.
    """
    lhs, rhs = as_tensors(lhs, rhs)
    _check_before_casting(condition=condition, lhs=lhs, rhs=rhs)
    return emit(_where, cast_if_needed(condition, dtypes.bool), lhs, rhs)
