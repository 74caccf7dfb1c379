"""Half-precision products in which one operand is a single row, as all are in decoding.

XLA writes one as `sum(row * matrix)`. That rounds each term to half precision, where it may even
overflow, and often stores them all. With its pass turned off, some products fail to compile.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from popxl.lowering.kernel import Kernel, with_primitive
from popxl.xla.primitives import DOT

# Such a matrix gets a second row, of zeros. With a smaller one, the terms are made in float32.
_LARGE_MATRIX = 2**16


def _free_sizes(operands: tuple[Array, Array], attrs: dict[str, Any]) -> list[int]:
    """Return the number of rows and of columns."""
    return [
        math.prod(size for axis, size in enumerate(x.shape) if axis not in (*summed, *batch))
        for x, summed, batch in zip(operands, *attrs["dimension_numbers"], strict=True)
    ]


def _has_one_row(lhs: Array, rhs: Array, *, primitive: Any, attrs: dict[str, Any]) -> bool:
    dtype = attrs["preferred_element_type"] or jnp.promote_types(lhs.dtype, rhs.dtype)
    return dtype in (jnp.float16, jnp.bfloat16) and 1 in _free_sizes((lhs, rhs), attrs)


def _with_exact_terms(lhs: Array, rhs: Array, *, primitive: Any, attrs: dict[str, Any]) -> Array:
    dtype = attrs["preferred_element_type"] or lhs.dtype
    rows, columns = _free_sizes((lhs, rhs), attrs)
    if rows == columns or max(lhs.size, rhs.size) < _LARGE_MATRIX:
        wide = attrs | {"preferred_element_type": np.dtype(np.float32)}
        return primitive.bind(lhs, rhs, **wide)[0].astype(dtype)

    def padded(x: Array) -> Array:
        return jnp.pad(x[..., None], [(0, 0)] * x.ndim + [(0, 1)])

    if columns == 1:
        return primitive.bind(lhs, padded(rhs), **attrs)[0][..., 0]
    (summed, _), _ = attrs["dimension_numbers"]
    (result,) = primitive.bind(padded(lhs), rhs, **attrs)
    return lax.index_in_dim(result, 0, lhs.ndim - len(summed), keepdims=False)


KERNEL = Kernel(DOT, _with_exact_terms, _has_one_row, with_primitive, is_required=True)
