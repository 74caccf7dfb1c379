"""Keeping the NaN of an `exp`, which XLA loses before jax 0.12.

Its code converts the operand to an integer, and LLVM leaves that undefined for NaN. Wherever LLVM
can work out that one side of a choice is NaN, it therefore takes the other side's result.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from popxl.lowering.kernel import Kernel, with_primitive
from popxl.xla.primitives import names


def _keeping_nan(x: Array, *, primitive: Any, attrs: dict[str, Any]) -> Array:
    (result,) = primitive.bind(x, **attrs)
    return jnp.where(x != x, x, result)


def _may_lose_nan(x: Array, **_: Any) -> bool:
    return jax.__version_info__ < (0, 12) and x.dtype in (jnp.float16, jnp.bfloat16, jnp.float32)


KERNELS = [
    Kernel(name, _keeping_nan, _may_lose_nan, with_primitive, is_required=True)
    for name in names("cosh erfc exp exp2 expm1 logistic sinh")
]
