"""Factors: arguments that are a number, fixed when the graph is built, or a Tensor.

Each factor is an attribute. For a Tensor it holds `OPERAND`, and the Tensor is one more operand.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from popxl import dtypes
from popxl._build.emit import check_operands
from popxl._build.surprises import warn_if_comparison, warn_unless_held
from popxl.core.ir import Kind, Value
from popxl.errors import PopartError
from popxl.ops._shared.numbers import as_number, scalar
from popxl.ops._shared.rules import require_reals
from popxl.tensor import Tensor

OPERAND = "operand"

Factor = int | float | str


def split_factors(t: Tensor, /, **factors: Any) -> tuple[list[Tensor], dict[str, Any]]:
    """Return the operands and the attributes that stand for the `factors` of an op on `t`."""
    tensors = {name: f for name, f in factors.items() if isinstance(f, Tensor)}
    check_operands(**tensors)
    attrs = {
        name: OPERAND if name in tensors else as_number(name, f) for name, f in factors.items()
    }
    if isinstance(t, Tensor) and t.dtype in (dtypes.float16, dtypes.bfloat16, dtypes.float32):
        for name in [name for name in factors if name not in tensors]:
            warn_unless_held(attrs[name], dtypes.float32, f"`{name}` =")
            warn_if_comparison(factors[name])
    return list(tensors.values()), attrs


def read_factors(dtype: np.dtype, operands: Sequence[Array], *factors: Factor) -> list[Any]:
    """Undo `split_factors`: return each factor, in the same order, as an array of `dtype`.

    A number becomes a NumPy array, so that a term such as `1 - f` is not computed in every run.
    """
    remaining = iter(operands)

    def read(factor: Factor) -> Array | np.ndarray:
        if isinstance(factor, str):
            array = next(remaining).astype(dtype)
            return array.reshape(()) if array.size == 1 else array
        return scalar(factor, dtype)

    return [read(factor) for factor in factors]


def carried_over(factor: Array | np.ndarray, old: Array) -> Array:
    """Return `factor * old`, which is 0 for a factor of 0 even where `old` is not finite."""
    if jnp.issubdtype(old.dtype, jnp.inexact) and (isinstance(factor, Array) or factor == 0):
        # Finite elements stay, for the sake of the factor's gradient.
        old = jnp.where((factor == 0) & ~jnp.isfinite(old), 0, old)
    return factor * old


def update_dtype(t: Array, operands: Sequence[Array] = (), *factors: Factor) -> np.dtype:
    """Return the dtype to update `t` in. Integers stay exact unless a factor can be a fraction."""
    if jnp.issubdtype(t.dtype, jnp.inexact):
        return jnp.promote_types(t.dtype, jnp.float32)
    whole_numbers = all(f.is_integer() for f in factors if isinstance(f, float))
    whole_tensors = all(jnp.issubdtype(x.dtype, jnp.integer) for x in operands)
    return t.dtype if whole_numbers and whole_tensors else np.dtype(np.float64)


def require_counter(step: Value) -> None:
    """A count of steps must be able to grow."""
    if step.kind is not Kind.CONSTANT and step.dtype in (dtypes.float16, dtypes.bfloat16):
        last = 2 ** (jnp.finfo(step.dtype._native).nmant + 1)
        raise PopartError(
            f"{step} counts steps, but adding 1 in {step.dtype.name} stops at {last}. Make it "
            "float32 or an integer."
        )


def require_scalars(*factors: Value) -> None:
    """Each factor that is a Tensor must hold one real number."""
    require_reals(*factors)
    for value in factors:
        if value.nelms != 1:
            raise PopartError(f"{value} is a factor, so it must have exactly one element.")
