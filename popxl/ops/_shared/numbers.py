"""The plain numbers among an op's arguments: reading them in, and giving them a dtype."""

import math
import operator
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from popxl.ops._shared.precision import widened


def as_number(name: str, value: Any) -> int | float:
    """Return a real number of any library as a Python one. An integer keeps all its digits."""
    if hasattr(value, "item") and math.prod(value.shape) == 1:
        value = value.item()
    if isinstance(value, int):
        return int(value)
    if hasattr(value, "shape") or not hasattr(value, "__float__"):
        raise TypeError(f"`{name}` must be a real number, but is {value!r}.")
    return float(value)


def as_int(name: str, value: Any) -> int:
    """Return an integer of any library as a Python one."""
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"`{name}` takes only integers, but got {value!r}.") from None


def as_items(value: Any) -> tuple[Any, ...]:
    """Return the items of an argument that is a sequence, or that stands for a sequence of one."""
    is_sequence = isinstance(value, Iterable) and getattr(value, "ndim", None) != 0
    return tuple(value) if is_sequence else (value,)


def as_ints(name: str, value: Any) -> tuple[int, ...]:
    """Return an integer, or a sequence of them, as a tuple."""
    return tuple([as_int(name, item) for item in as_items(value)])


def scalar(number: int | float, dtype: np.dtype) -> np.ndarray:
    """Return `number` converted to `dtype`. An integer type truncates it, and wraps."""
    if dtype.kind in "iu":
        return np.array(int(number) % 2**64, np.uint64).astype(dtype)
    with np.errstate(over="ignore"):
        return np.array(float(number)).astype(dtype)


def as_inexact(x: Array) -> Array:
    """Return `x` in a type in which fractions can be computed without loss."""
    return widened(x) if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(jnp.float64)


def quotient(lhs: Array, rhs: Array) -> Array:
    """Return `lhs / rhs`. Integers truncate toward zero, and a divisor of 0 sets all the bits."""
    lhs, rhs = jnp.broadcast_arrays(lhs, rhs)
    if lhs.dtype.kind not in "iu":
        return lax.div(lhs, rhs)
    # XLA gives the same, but ends the process if it folds a division by a constant 0.
    return jnp.where(rhs == 0, ~jnp.zeros_like(lhs), lax.div(lhs, jnp.where(rhs == 0, 1, rhs)))
