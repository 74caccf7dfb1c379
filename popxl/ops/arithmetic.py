"""Elementwise arithmetic on two or more tensors."""

from jax import Array

from popxl.core.gradient import by_hand
from popxl.core.op import define_op
from popxl.ops._emit import emit, emit_inplace
from popxl.ops._rules import elementwise, require_no_float8
from popxl.tensor import Tensor

__all__ = ["add", "add_", "mul"]


@define_op(
    infer=elementwise,
    check=require_no_float8,
    grad=by_hand(lambda grad, lhs, rhs: grad),
    linear=((0, 1),),
)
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
    check=require_no_float8,
    grad=(
        by_hand(lambda grad, lhs, rhs, out: grad * rhs, 0, 1, results=(0,)),
        by_hand(lambda grad, lhs, rhs, out: grad * lhs, 0, 1, results=(0,)),
    ),
    linear=((0,), (1,)),
)
def _mul(lhs: Array, rhs: Array) -> Array:
    return lhs * rhs


def mul(lhs: Tensor, rhs: Tensor) -> Tensor:
    """Return `lhs * rhs`, with NumPy broadcasting."""
    return emit(_mul, lhs, rhs)
