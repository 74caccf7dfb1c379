"""Arithmetic that a GPU would otherwise do inexactly, or slowly."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array, lax

from popxl.lowering.equations import Equation, Operand, PrimitiveRule, plain
from popxl.ops._shared.float8 import pow2scaled
from popxl.ops.matmul import _matmul_pow2scaled
from popxl.ssa.ir import AnyOp

_APPROXIMATED = (jnp.float32, jnp.float16, jnp.bfloat16)


def correctly_rounded(equation: Equation, *operands: Operand) -> Array | None:
    """Take a quotient or a square root in float64, and round that.

    XLA's float32 instructions for these err by up to two units in the last place, so `floor(a / b)`
    can be one too low, and only a flag for the whole process changes that. With more than twice
    the digits, rounding twice gives the same as rounding once.
    """
    arrays = list(map(plain, operands))
    if arrays[0].dtype not in _APPROXIMATED:
        return None
    return equation.bind(*(x.astype(jnp.float64) for x in arrays)).astype(arrays[0].dtype)


def exact_reciprocal(equation: Equation, x: Operand) -> Array | None:
    """A negative power ends in a division."""
    return correctly_rounded(equation, x) if equation.params["y"] < 0 else None


def _float8_product(lhs: Array, rhs: Array, log2_scale: Array) -> Array:
    """Multiply in float16, which holds every value of both float8 types, and sum in float32.

    The scale comes last, because an operand times the scale could leave float16's range.
    """
    # Without the barrier, XLA hands the float8 operands to kernels that lack these formats.
    halves = lax.optimization_barrier((lhs.astype(jnp.float16), rhs.astype(jnp.float16)))
    product = jnp.matmul(*halves, preferred_element_type=jnp.float32)
    return pow2scaled(product, log2_scale).astype(jnp.float16)


RULES: dict[str, tuple[PrimitiveRule, ...]] = {
    "div": (correctly_rounded,),
    "sqrt": (correctly_rounded,),
    "integer_pow": (exact_reciprocal,),
}
REPLACEMENTS: dict[AnyOp, AnyOp] = {
    _matmul_pow2scaled: replace(_matmul_pow2scaled, compute=_float8_product)
}
