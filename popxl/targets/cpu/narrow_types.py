"""Keeping arrays in the narrow types that they are stored in.

XLA has no code for most ops on bfloat16 and float8, even for those that only move elements. It
widens the whole operand, applies the op and narrows the whole result. So such ops are given the
bits as integers. And an array that was widened remembers its source, for a product to read instead.
"""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from popxl.lowering.equations import Annotated, Equation, Operand, plain
from popxl.targets.cpu.layouts import is_image, transposed

# The casts that lose nothing, and whose source a product can read.
_EXACT = {
    (np.dtype(narrow), np.dtype(wide))
    for narrow, wides in (
        (jnp.float16, [jnp.float32]),
        (jnp.bfloat16, [jnp.float32]),
        (jnp.int8, [jnp.int16, jnp.int32, jnp.int64]),
    )
    for wide in wides
}


@dataclass(frozen=True, eq=False)
class Widened(Annotated):
    """An array that has the values of `source`, in a wider type."""

    source: Operand


def narrowest(x: Operand) -> Operand:
    """Return what `x` was widened from, or else `x`."""
    return x.source if isinstance(x, Widened) else x


def as_bits(x: Array) -> Array:
    """Return `x` as unsigned integers, if XLA would widen it to move its elements."""
    is_emulated = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4
    is_emulated &= x.dtype != jnp.float16
    return lax.bitcast_convert_type(x, f"u{x.dtype.itemsize}") if is_emulated else x


def widening_casts(equation: Equation, x: Operand) -> Operand | None:
    """The rule for `convert_element_type`."""
    if (plain(x).dtype, equation.params["new_dtype"]) not in _EXACT or is_image(x):
        return None
    return Widened(equation.bind(x), x)


def widened_reshapes(equation: Equation, x: Operand) -> Operand | None:
    """The rule for `reshape`."""
    if not isinstance(x, Widened):
        return None
    return Widened(equation.bind(x), equation.bind(x.source))


def widened_transposes(equation: Equation, x: Operand) -> Operand | None:
    """The rule for `transpose`."""
    if not isinstance(x, Widened):
        return None
    return Widened(equation.bind(x), transposed(x.source, equation.params["permutation"]))


RULES = {
    "convert_element_type": (widening_casts,),
    "reshape": (widened_reshapes,),
    "transpose": (widened_transposes,),
}
