"""Keeping arrays in the narrow types that they are stored in.

XLA has no code for most ops on bfloat16 and float8, even for those that only move elements. It
widens the whole operand, applies the op and narrows the whole result. So such ops are given the
bits as integers, and `lowering/bits.py` keeps a buffer in that form from one op to the next.

An array that was decoded from bits, or widened, remembers its source. A later op can read that.
"""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from popxl.lowering.equations import Annotated, Equation, Operand, PrimitiveRule, plain
from popxl.targets.cpu.layouts import is_image, squeezed_transposes, transposes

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
_LARGE = 4096


@dataclass(frozen=True, eq=False)
class Widened(Annotated):
    """An array that has the values of `source`, in a wider type."""

    source: Operand


@dataclass(frozen=True, eq=False)
class Decoded(Annotated):
    """An array of bfloat16 or float8 that has the bits of the unsigned integers `source`."""

    source: Operand


def narrowest(x: Operand) -> Operand:
    """Return what `x` was widened from, or else `x`."""
    return x.source if isinstance(x, Widened) else x


def _is_emulated(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 and dtype != jnp.float16


def as_bits(x: Operand) -> Array:
    """Return `x` as unsigned integers, if XLA would widen it to move its elements."""
    if isinstance(x, Decoded):
        return plain(x.source)
    x = plain(x)
    return lax.bitcast_convert_type(x, f"u{x.dtype.itemsize}") if _is_emulated(x.dtype) else x


def _decoded(bits: Operand, like: Operand) -> Decoded:
    return Decoded(lax.bitcast_convert_type(plain(bits), plain(like).dtype), bits)


def _is_large_and_emulated(x: Operand) -> bool:
    return _is_emulated(plain(x).dtype) and plain(x).size >= _LARGE


def widening_casts(equation: Equation, x: Operand) -> Operand | None:
    """The rule for `convert_element_type`."""
    if (plain(x).dtype, equation.params["new_dtype"]) not in _EXACT or is_image(x):
        return None
    return Widened(equation.bind(x), x)


def bitcasts(equation: Equation, x: Operand) -> Operand | None:
    """The rule for `bitcast_convert_type`."""
    old, new = plain(x).dtype, equation.params["new_dtype"]
    if isinstance(x, Decoded) and new == plain(x.source).dtype:
        return x.source
    if _is_emulated(new) and old == f"u{new.itemsize}" and plain(x).size >= _LARGE:
        return Decoded(equation.bind(x), x)
    return None


def _on_sources(rule: PrimitiveRule = Equation.bind) -> tuple[PrimitiveRule]:
    """Return the rules for a primitive that only picks or arranges the elements of its operand."""

    def moved(equation: Equation, x: Operand) -> Operand:
        if isinstance(x, Widened):
            return Widened(equation.bind(x), moved(equation, x.source))
        if isinstance(x, Decoded):
            return _decoded(moved(equation, x.source), x)
        result = rule(equation, x)
        return equation.bind(x) if result is None else result

    def rearranged_sources(equation: Equation, x: Operand) -> Operand | None:
        return moved(equation, x) if isinstance(x, Widened | Decoded) else None

    return (rearranged_sources,)


def barriers_on_bits(equation: Equation, x: Operand, *others: Operand) -> Operand | None:
    """The rule for `optimization_barrier`."""
    if others or not isinstance(x, Decoded):
        return None
    return _decoded(lax.optimization_barrier(as_bits(x)), x)


def reads_of_bits(equation: Equation, x: Operand, *indices: Operand) -> Operand | None:
    """The rule for `gather` and `dynamic_slice`."""
    if not _is_large_and_emulated(x):
        return None
    changed: dict[str, Any] = {}
    if "fill_value" in equation.params:
        fill = equation.params["fill_value"]
        fill = np.array(np.nan if fill is None else fill, plain(x).dtype)
        changed["fill_value"] = fill.view(f"u{fill.itemsize}").item()
    if not isinstance(x, Decoded):
        # Tied to the indices, the table does not look constant, so no loop copies its bits.
        x, indices = lax.optimization_barrier((plain(x), tuple(map(plain, indices))))
    return _decoded(equation.bind(as_bits(x), *indices, **changed), x)


def writes_of_bits(equation: Equation, x: Operand, *others: Operand) -> Operand | None:
    """The rule for `scatter` and `dynamic_update_slice`. The `others` are a patch and indices."""
    if not _is_large_and_emulated(x) or equation.params.get("update_jaxpr") is not None:
        return None
    return _decoded(equation.bind(*map(as_bits, (x, *others))), x)


RULES: dict[str, tuple[PrimitiveRule, ...]] = {
    "convert_element_type": (widening_casts,),
    "bitcast_convert_type": (bitcasts,),
    "transpose": _on_sources(transposes),
    "reshape": _on_sources(),
    "squeeze": _on_sources(squeezed_transposes),
    "slice": _on_sources(),
    "broadcast_in_dim": _on_sources(),
    "optimization_barrier": (barriers_on_bits,),
    "gather": (reads_of_bits,),
    "dynamic_slice": (reads_of_bits,),
    "scatter": (writes_of_bits,),
    "dynamic_update_slice": (writes_of_bits,),
}
