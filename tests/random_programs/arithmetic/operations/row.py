"""What the table holds for each op, and the arithmetic that its formulas share."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from tests.random_programs.arithmetic import bounds as b
from tests.random_programs.arithmetic.bounds import ZERO, roughly


class Operation(NamedTuple):
    """One row of the table.

    Attributes:
        build: From tensors and attributes to a tensor.
        bounds: From the operands' bounds and the attributes to the result, not yet rounded.
        gradients: From `(grad, result, *operands, **attrs)` to a term for each operand, or None.
        integers: The op on int64 arrays, if `bounds` does not serve for integers.
        is_arithmetic: It may take and give more precision than its dtype has.
        is_a_sum: `bounds` and `gradients` also take the `dtype` that it is summed in.
    """

    build: Callable
    bounds: Callable
    gradients: Callable | None = None
    integers: Callable | None = None
    is_arithmetic: bool = False
    is_a_sum: bool = False


def arithmetic(*fields):
    return Operation(*fields, is_arithmetic=True)


def summation(*fields):
    return Operation(*fields, is_arithmetic=True, is_a_sum=True)


def product(*factors):
    return functools.reduce(lambda x, y: roughly(b.mul(x, y)), factors)


def quotient(x, y, dtype="float32"):
    return roughly(b.div(x, y), dtype=dtype)


def only(condition, grad):
    return b.where(condition, grad, ZERO)


def scaled(factor, x):
    """A factor of 1 or -1 adds no error, so a difference that is spelled with one is sharp."""
    return b.pick(factor.is_known & (abs(factor.low) == 1), b.mul(factor, x), product(factor, x))
