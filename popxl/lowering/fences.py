"""Identities that XLA cannot see through, which keep it from changing what arithmetic gives.

The main one is `x - z`, where `z` is 0.0 but the compiler does not know it. Adding -0.0 would not
do: where XLA works out that `x` is 0.0, it drops `x` from a sum. The fence stops two things.

**Contraction.** XLA copies cheap ops into every kernel that needs their result. There LLVM may or
may not contract a product and a following sum into a fused multiply-add, which skips a rounding. So
two readers of one tensor can see different bits, and `x == max(x)` finds nothing. But `a * b - z`
is the rounded product whether it is contracted or not, and it is no slower than `a * b`.

**Regrouping.** The algebraic simplifier turns `(1 - p) + 1e-8` into `1 - p`, `a / b / c` into
`a / (b * c)`, and `x / 41` into `x * (1 / 41)`. It cannot be switched off, because it also removes
the copies of whole arrays that partitioning leaves. But each such pattern must see that an operand
is a constant, a broadcast divisor, or the result of a product, a quotient or a function. So those
are hidden.

Fences slow compiling and loading down, so two exact rewrites of the numbers in an op's formula save
some: a division by a power of two becomes a product, and a product with 1 is left out.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer

# The primitives whose results are hidden. XLA expands several into code that ends in a product.
_HIDDEN = frozenset(
    """cbrt cos cosh div erf erf_inv erfc exp exp2 expm1 integer_pow log log1p logistic mul pow
    reduce_prod rsqrt sin sinh sqrt square tan tanh""".split()  # noqa: SIM905
)
# XLA takes the results of these never to be negative, but integers wrap.
_HIDDEN_INTEGERS = frozenset({"abs", "integer_pow", "mul", "square"})
# A larger constant is hidden by a barrier, which takes no pass over it.
_SMALL_CONSTANT = 64


class Fences(NamedTuple):
    """The hidden constant of one trace. It is a pytree, so a jitted function can be passed it.

    Attributes:
        zero: A float32 0.0, or None to trace arithmetic as it is.
    """

    zero: Array | None

    @classmethod
    def make(cls) -> "Fences":
        """Make the constant. Do so outside all loops, since a barrier slows a small loop down."""
        return cls(lax.optimization_barrier(np.float32(0)))

    def apply(self, name: str, primitive: Callable[..., Any], operands: Sequence[Any]) -> Any:
        """Return `primitive(*operands)`, fenced as a primitive of that name needs."""
        if self.zero is None:
            return primitive(*operands)
        if name == "div" and (reciprocal := _exact_reciprocal(operands[1])) is not None:
            return self.apply("mul", lax.mul, [operands[0], reciprocal])
        if name == "div" and _is_inexact(operands[1]):
            operands = operands[0], self._divisor(*operands)
        elif name in ("add", "sub"):
            operands = [x if isinstance(x, Tracer) else self.hidden(x) for x in operands]
        result = primitive(*operands)
        if name == "mul" and (kept := _other_than_one(result.dtype, *operands)) is not None:
            return kept
        if name in _HIDDEN_INTEGERS and jnp.result_type(result).kind == "i":
            return lax.add(result, lax.convert_element_type(self.zero, jnp.result_type(result)))
        # A product with a converted mask would become a `select`, where infinity times 0 is 0.
        is_mask = name == "convert_element_type" and jnp.result_type(operands[0]) == np.bool_
        return self.hidden(result) if is_mask or name in _HIDDEN else result

    def constant(self, data: np.ndarray) -> Array:
        """Return a constant that XLA neither combines with others nor evaluates ops on."""
        if self.zero is None:
            return jnp.asarray(data)
        if data.size > _SMALL_CONSTANT:
            return lax.optimization_barrier(jnp.asarray(data))
        # A sum would flush subnormal numbers to zero, and a choice between equals is folded.
        other = (data == 0).astype(data.dtype)
        return lax.select(self.zero == 0, jnp.asarray(data), jnp.asarray(other))

    def hidden(self, x: Any) -> Any:
        """Return `x - z`, if `x` is of a type that needs it."""
        if self.zero is None or not _is_inexact(x):
            return x
        dtype = jnp.result_type(x)
        if dtype.itemsize == 1:  # The float8 types have no arithmetic.
            return x
        zero = lax.complex(self.zero, self.zero) if dtype.kind == "c" else self.zero
        return lax.sub(x, lax.convert_element_type(zero, dtype))

    def _divisor(self, dividend: Any, divisor: Any) -> Array:
        """Return `divisor`, picked by a condition that seems to differ along every axis.

        XLA would find the broadcast along any other axis. The condition is that a value of 0 or 1
        is finite. LLVM sees that it always holds, so it costs nothing.
        """
        assert self.zero is not None
        shape = jnp.broadcast_shapes(jnp.shape(dividend), jnp.shape(divisor))
        indices = [lax.broadcasted_iota(np.float32, shape, axis) for axis in range(len(shape))]
        position = functools.reduce(lax.add, indices) if indices else np.float32(0)
        bit = lax.convert_element_type(lax.le(self.zero, position), np.float32)
        divisor = jnp.broadcast_to(divisor, shape)
        return lax.select(lax.is_finite(bit), divisor, bit.astype(divisor.dtype))


def _float_literal(x: Any) -> float | None:
    """Return the value of `x` if it is a real number written in an op's formula."""
    if isinstance(x, Tracer) or np.ndim(x) or not jnp.issubdtype(jnp.result_type(x), jnp.floating):
        return None
    return float(x)


def _exact_reciprocal(divisor: Any) -> np.ndarray | None:
    """Return `1 / divisor` for a power of two, as the count in a mean often is."""
    value, dtype = _float_literal(divisor), jnp.result_type(divisor)
    if value is None or math.frexp(value)[0] != 0.5:
        return None
    return np.array(1 / value, dtype) if 1 <= value <= 1 / float(jnp.finfo(dtype).tiny) else None


def _other_than_one(dtype: np.dtype, *factors: Any) -> Array | None:
    """Return what is multiplied by the number 1. XLA would drop the product, but not its fence."""
    for one, other in factors, factors[::-1]:
        if _float_literal(one) == 1 and isinstance(other, Tracer) and other.dtype == dtype:
            return other
    return None


def _is_inexact(x: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(x), jnp.inexact)
