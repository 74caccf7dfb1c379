"""The op behind the add-ons' weights in four bits, which a target may join with a product.

A group of consecutive values shares a scale and a bias, and each value is `code * scale + bias`.
Four codes fill a uint16, the first in its highest bits.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from popxl import dtypes
from popxl.core.gradient import STOP, by_vjp
from popxl.core.ir import Value
from popxl.core.op import Spec, define_op
from popxl.errors import PopartError
from popxl.ops._shared.precision import widened
from popxl.ops._shared.rules import require_floats, require_same_dtype

SHIFTS = np.array([12, 8, 4, 0], np.uint16)
LARGEST_CODE = 15


def decoded(packed: Any, scale: Any, bias: Any) -> Any:
    """Return the values with their groups joined, for arrays of NumPy or of JAX."""
    *leading, groups, words = packed.shape
    codes = (packed[..., None] >> SHIFTS) & LARGEST_CODE
    scale, bias = (factor.reshape(*leading, groups, 1, 1) for factor in (scale, bias))
    values = codes.astype(scale.dtype) * scale + bias
    return values.reshape(*leading, groups * words * len(SHIFTS))


def _infer(t: Value, group_scale: Value, group_bias: Value, *, transposed: bool) -> Spec:
    if t.rank != 3:
        raise NotImplementedError(
            f"Only a matrix can be decompressed, so {t} must have the axes (rows, groups, words)."
        )
    if t.dtype is not dtypes.uint16:
        raise PopartError(f"{t} must be uint16, as `group_quantize_compress_numpy` returns it.")
    rows, groups, words = t.shape
    for factor in (group_scale, group_bias):
        if factor.shape not in ((rows, groups), (rows, groups, 1)):
            error = PopartError if factor.shape[:-1] == (rows, groups) else ValueError
            raise error(f"{factor} must have one element for each group of {t}: {rows, groups, 1}.")
    require_floats(group_scale)
    require_same_dtype(group_scale, group_bias)
    shape = rows, groups * words * len(SHIFTS)
    return Spec(shape[::-1] if transposed else shape, group_scale.dtype)


@define_op(infer=_infer, grad=(STOP, by_vjp(0), by_vjp()))
def _group_quantize_decompress(
    t: Array, group_scale: Array, group_bias: Array, *, transposed: bool
) -> Array:
    values = decoded(t, widened(group_scale), widened(group_bias)).astype(group_scale.dtype)
    return jnp.transpose(values) if transposed else values
