"""Products with a matrix of float16, bfloat16 or int8, which never widen the whole matrix.

XLA would make a float32 copy of the matrix first, which for a few rows costs several times the
product. In a loop it would keep such a copy of every weight. int8 it multiplies without vectors.

| Rows | Matrix stored as `(k, n)` | Matrix stored as `(n, k)` |
|---|---|---|
| one | sums over groups of 16 along `k`, then their sum | one fused sum along `k` |
| a few | a loop that widens a tile at a time, in the cache | the same, or XLA's library |
| many | XLA's library, which has bfloat16 and int8 but no float16 | the same |

Both operands have the same leading axes, the *stack*. Sums are in float32 or int32. An operand of
uint16 stands for the bfloat16 with those bits. The fused sum also serves some float32 products.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from popxl.targets.cpu.narrow_types import as_bits

# With more rows than this, the arithmetic costs far more than widening the matrix.
_MOST_ROWS = 64
# With more rows than this, it pays for the library to repack a matrix that is stored as `(k, n)`.
_MOST_ROWS_UNPACKED = 16
_TILE_ELEMENTS, _SHORTEST_TILE = 1 << 17, 16
_GROUP_SIZES = range(16, 7, -1)


def is_bound_by_memory(rows: int, elements: int) -> bool:
    """Whether reading a matrix of that many elements is much of the cost of a product."""
    return rows <= (_MOST_ROWS if elements > _TILE_ELEMENTS else _MOST_ROWS_UNPACKED)


def is_in_library(rows: Array, matrix: Array) -> bool:
    """Whether XLA's library multiplies the types of these operands."""
    return rows.dtype == matrix.dtype and matrix.dtype in (jnp.bfloat16, jnp.int8)


def product(rows: Array, matrix: Array, is_transposed: bool) -> Array:
    """Return `rows @ matrix`, or `rows @ matrix.mT`, in float32 or int32."""
    count, depth = rows.shape[-2:]
    is_integer = matrix.dtype == jnp.int8
    fewest = 2 if is_integer else 3 if is_transposed else _MOST_ROWS_UNPACKED + 1
    if count >= fewest and is_in_library(rows, matrix):
        return _by_library(rows, matrix, is_transposed)
    # Tied to the rows, the matrix does not look constant, so a loop's widening is not hoisted.
    rows, matrix = lax.optimization_barrier((_widened(rows), matrix))
    if is_transposed:
        return _by_fused_sums(rows, matrix) if count <= 2 else _by_tiles_of_columns(rows, matrix)
    group = next((size for size in _GROUP_SIZES if depth % size == 0), None)
    if count == 1 and group:
        return _by_groups(rows, matrix, group)
    return _by_tiles_of_depth(rows, matrix)


def _wide_type(x: Array) -> type:
    return np.int32 if x.dtype.kind == "i" else np.float32


def _widened(x: Array) -> Array:
    return (x.view(jnp.bfloat16) if x.dtype == jnp.uint16 else x).astype(_wide_type(x))


def _by_library(rows: Array, matrix: Array, is_transposed: bool) -> Array:
    """XLA decides early that the library will take a product, and so does not widen it.

    If it then merges a transpose into the product or drops an axis, the library may refuse, and the
    run fails. So the product has one stack axis at most, and barriers on all sides.
    """
    stack = rows.shape[:-2]
    merged = [size for size in [math.prod(stack)] if size > 1]
    lhs, rhs = lax.optimization_barrier([x.reshape(*merged, *x.shape[-2:]) for x in (rows, matrix)])
    first, leading = len(merged), range(len(merged))
    axes = ([first + 1], [first + is_transposed]), (leading, leading)
    result = lax.dot_general(lhs, rhs, axes, preferred_element_type=_wide_type(matrix))
    return lax.optimization_barrier(result).reshape(*stack, *result.shape[-2:])


def _by_fused_sums(rows: Array, matrix: Array) -> Array:
    terms = rows[..., None, :, :] * _widened(matrix)[..., None, :]
    # XLA splits a long sum into stages, and stores all of its terms first. It leaves a reduction
    # with two results in one piece, and still vectorises it if only one of them does any work.
    zero = np.zeros((), terms.dtype)
    sums, zeros = lax.reduce(
        (terms, jnp.zeros_like(terms)),
        (zero, zero),
        lambda a, b: (a[0] + b[0], a[1]),
        [terms.ndim - 1],
    )
    return (sums + zeros).mT


def _by_groups(row: Array, matrix: Array, size: int) -> Array:
    """XLA unrolls a short sum, and then vectorises along the columns."""
    *stack, depth, columns = matrix.shape
    groups = *stack, depth // size, size
    terms = row.reshape(*groups, 1) * _widened(matrix.reshape(*groups, columns))
    sums = lax.optimization_barrier(terms.sum(-2, row.dtype))
    return jnp.ones((*stack, 1, depth // size), row.dtype) @ sums


def _tile_length(rows: Array, matrix: Array) -> int:
    """Return how many of the matrix's stored rows are widened at once."""
    in_cache = _TILE_ELEMENTS * matrix.shape[-2] // matrix.size
    length = max(in_cache, 4 * rows.shape[-2], _SHORTEST_TILE)
    return min(length - length % _SHORTEST_TILE, matrix.shape[-2])


def _tile(matrix: Array, start: Array | int, length: int) -> Array:
    # The barrier keeps the bits of the whole matrix from being copied before the loop.
    matrix, start = lax.optimization_barrier((matrix, start))
    bits = lax.dynamic_slice_in_dim(
        as_bits(matrix), start, length, matrix.ndim - 2, allow_negative_indices=False
    )
    return _widened(bits)


def _by_tiles_of_depth(rows: Array, matrix: Array) -> Array:
    def part(start: Array | int, length: int) -> Array:
        return lax.dynamic_slice_in_dim(rows, start, length, -1) @ _tile(matrix, start, length)

    length = _tile_length(rows, matrix)
    tiles, rest = divmod(matrix.shape[-2], length)
    zeros = jnp.zeros((*rows.shape[:-1], matrix.shape[-1]), rows.dtype)
    total = lax.fori_loop(0, tiles, lambda i, total: total + part(i * length, length), zeros)
    return total + part(tiles * length, rest) if rest else total


def _by_tiles_of_columns(rows: Array, matrix: Array) -> Array:
    length, columns = _tile_length(rows, matrix), matrix.shape[-2]
    vectors = lax.optimization_barrier(rows.mT)

    def fill(i: Array, result: Array) -> Array:
        start = jnp.minimum(i * length, columns - length)  # The last two tiles may overlap.
        part = _tile(matrix, start, length) @ vectors
        return lax.dynamic_update_slice_in_dim(result, part, start, -2)

    zeros = jnp.zeros((*matrix.shape[:-1], rows.shape[-2]), rows.dtype)
    return lax.fori_loop(0, math.ceil(columns / length), fill, zeros).mT
