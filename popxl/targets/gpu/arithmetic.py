"""Arithmetic that a GPU would otherwise do inexactly, or slowly."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from popxl.lowering.kernel import Kernel, with_primitive
from popxl.ops._shared.float8 import pow2scaled
from popxl.ops.matmul import _matmul_pow2scaled
from popxl.ssa.ir import Step, Temp
from popxl.ssa.rewrite import Rewriter
from popxl.xla.primitives import CONVERT, INEXACT, REDUCE_MAX

_APPROXIMATED = (jnp.float32, jnp.float16, jnp.bfloat16)


def _is_approximated(x: Array, *others: Array, primitive: Any, attrs: dict[str, Any]) -> bool:
    """Of the powers, only a negative one ends in a division."""
    return x.dtype in _APPROXIMATED and attrs.get("y", -1) < 0


def _correctly_rounded(*arrays: Array, primitive: Any, attrs: dict[str, Any]) -> Array:
    """Take a quotient or a square root in float64, and round that.

    XLA's float32 instructions for these err by up to two units in the last place, so `floor(a / b)`
    can be one too low, and only a flag for the whole process changes that. With more than twice
    the digits, rounding twice gives the same as rounding once.
    """
    (result,) = primitive.bind(*(x.astype(jnp.float64) for x in arrays), **attrs)
    return result.astype(arrays[0].dtype)


def _is_float8_cast(x: Array, *, new_dtype: Any, **attrs: Any) -> bool:
    types = x.dtype, jnp.dtype(new_dtype)
    return any(jnp.issubdtype(each, jnp.floating) and each.itemsize == 1 for each in types)


def _float8_cast(x: Array, *, new_dtype: Any, **attrs: Any) -> Array:
    """XLA would drop a cast to float8 and back, or hand float8 to kernels that lack its formats."""
    return lax.optimization_barrier(x.astype(new_dtype))


def _before_widening(rewriter: Rewriter, step: Step) -> tuple[Sequence[Temp], dict[str, Any]]:
    cast = rewriter.made_by(step.inputs[0], CONVERT)
    return (cast or step).inputs, {
        "axes": step.attrs["axes"],
        "dtype": step.outputs[0].dtype._native,
    }


def _is_widened(x: Array, *, axes: Sequence[int], dtype: Any) -> bool:
    return x.dtype in (jnp.float16, jnp.bfloat16) and dtype == jnp.float32


def _narrow_maximum(x: Array, *, axes: Sequence[int], dtype: Any) -> Array:
    """XLA stores the float32 copy of a softmax's operand if the maximum reads that too."""
    return lax.reduce_max(x, axes).astype(dtype)


def _float8_product(lhs: Array, rhs: Array, log2_scale: Array) -> Array:
    """Multiply in float16, which holds every value of both float8 types, and sum in float32.

    The scale comes last, because an operand times the scale could leave float16's range.
    """
    halves = lhs.astype(jnp.float16), rhs.astype(jnp.float16)
    product = jnp.matmul(*halves, preferred_element_type=jnp.float32)
    return pow2scaled(product, log2_scale).astype(jnp.float16)


KERNELS = [
    *(
        Kernel(name, _correctly_rounded, _is_approximated, with_primitive, is_required=True)
        for name in INEXACT
    ),
    Kernel(CONVERT, _float8_cast, _is_float8_cast, is_required=True),
    Kernel(REDUCE_MAX, _narrow_maximum, _is_widened, _before_widening),
    Kernel(_matmul_pow2scaled, _float8_product),
]
