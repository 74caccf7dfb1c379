"""Products with a matrix of float16, bfloat16 or int8, which never widen the whole matrix.

XLA would make a float32 copy of the matrix first, which for a few rows costs several times the
product. In a loop it would keep such a copy of every weight. int8 it multiplies without vectors.

| Rows | Matrix stored as `(k, n)` | Matrix stored as `(n, k)` |
|---|---|---|
| up to 8 | sums over groups of 16 along `k`, then their sum | fused sums, or XLA's library |
| up to 64 | a loop that widens a tile at a time, or XLA's library | the same |
| more | XLA's library, which has bfloat16 and int8 but no float16 | the same |

Both operands have the same leading axes, the *stack*. Sums are in float32 or int32. An operand of
uint16 stands for the bfloat16 with those bits. The fused sum also serves some float32 products.
"""

import itertools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from popxl.targets.cpu.bits import as_bits
from popxl.targets.cpu.storing import stored
from popxl.targets.cpu.tuning import TUNING

_GROUP = 16


def is_bound_by_memory(rows: int, elements: int) -> bool:
    """Whether reading a matrix of that many elements is much of the cost of a product."""
    return rows <= (TUNING.several_rows if elements > TUNING.smallest_tile else TUNING.few_rows)


def is_in_library(rows: np.dtype, matrix: np.dtype) -> bool:
    """Whether XLA's library multiplies operands of these types."""
    return rows == matrix and matrix in (jnp.bfloat16, jnp.int8)


def product(rows: Array, matrix: Array, is_transposed: bool) -> Array:
    """Return `rows @ matrix`, or `rows @ matrix.mT`, in float32 or int32."""
    count = rows.shape[-2]
    is_integer = matrix.dtype == jnp.int8
    fewest = 2 if is_integer else 3 if is_transposed else TUNING.few_rows + 1
    if count >= fewest and is_in_library(rows.dtype, matrix.dtype):
        return _by_library(rows, matrix, is_transposed)
    # Tied to the rows, the matrix does not look constant, so a loop's widening is not hoisted.
    rows, matrix = lax.optimization_barrier((_widened(rows), matrix))
    if not is_transposed:
        return _by_tiles_of_depth(rows, matrix)
    if count == 1:
        return _fused_sums(rows, matrix)
    if count <= TUNING.rows_in_registers:
        return _by_groups_of_columns(rows, matrix)
    return _by_tiles_of_columns(rows, matrix)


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
    lhs, rhs = (stored(x.reshape(*merged, *x.shape[-2:])) for x in (rows, matrix))
    first, leading = len(merged), range(len(merged))
    axes = ([first + 1], [first + is_transposed]), (leading, leading)
    result = lax.dot_general(lhs, rhs, axes, preferred_element_type=_wide_type(matrix))
    return lax.optimization_barrier(result).reshape(*stack, *result.shape[-2:])


def _fused_sums(rows: Array, matrix: Array) -> Array:
    terms = rows[..., None, :] * _widened(matrix)[..., None, :, :]
    # XLA splits a long sum into stages, and stores all of its terms first. It leaves a reduction
    # with two results in one piece, and still vectorises it if only one of them does any work.
    zero = np.zeros((), terms.dtype)
    sums, zeros = lax.reduce(
        (terms, jnp.zeros_like(terms)),
        (zero, zero),
        lambda a, b: (a[0] + b[0], a[1]),
        [terms.ndim - 1],
    )
    return sums + zeros


def _by_groups_of_columns(rows: Array, matrix: Array) -> Array:
    """Take each row through a group in turn, since XLA's sum is slow inside a loop over rows."""
    *stack, columns, depth = matrix.shape
    whole, rest = jnp.split(matrix, [columns - columns % _GROUP], -2)
    groups = whole.reshape(*stack, columns // _GROUP, _GROUP, depth)
    sums = lax.optimization_barrier(_fused_sums(rows[..., None, :, :], groups))
    sums = sums.swapaxes(-2, -3).reshape(*rows.shape[:-1], whole.shape[-2])
    return jnp.concatenate([sums, _fused_sums(rows, rest)], -1)


def _by_groups_of_depth(rows: Array, matrix: Array) -> Array:
    """XLA unrolls a short sum, and then vectorises along the columns."""
    (*stack, count, depth), columns = rows.shape, matrix.shape[-1]
    groups = depth // _GROUP
    factors = rows.reshape(*stack, count, groups, _GROUP).swapaxes(-2, -3)
    if count > 1:  # Otherwise XLA would transpose the rows inside the sum.
        factors = lax.optimization_barrier(factors)
    terms = factors[..., None] * matrix.reshape(*stack, groups, 1, _GROUP, columns)
    sums = lax.optimization_barrier(terms.sum(-2, rows.dtype)).reshape(*stack, groups, -1)
    return (jnp.ones((*stack, 1, groups), rows.dtype) @ sums).reshape(*stack, count, columns)


def _tile_length(rows: Array, matrix: Array, expansion: float = 1) -> int:
    """Return how many of the matrix's rows to take at once.

    `expansion` is the size of what is stored for a tile, relative to the tile.
    """
    elements = min(max(matrix.size // 8, TUNING.smallest_tile), TUNING.largest_tile) / expansion
    length = max(int(elements * matrix.shape[-2] / matrix.size), 4 * rows.shape[-2], _GROUP)
    return min(length - length % _GROUP, matrix.shape[-2])


def _tile(matrix: Array, start: Array | int, length: int) -> Array:
    # The barrier keeps the bits of the whole matrix from being copied before the loop.
    matrix, start = lax.optimization_barrier((matrix, start))
    bits = lax.dynamic_slice_in_dim(
        as_bits(matrix), start, length, matrix.ndim - 2, allow_negative_indices=False
    )
    return _widened(bits)


def _by_tiles_of_depth(rows: Array, matrix: Array) -> Array:
    count, depth = rows.shape[-2:]
    in_groups = count <= TUNING.rows_in_registers

    def part(start: Array | int, length: int) -> Array:
        multiply = _by_groups_of_depth if in_groups and length >= _GROUP else jnp.matmul
        factors = lax.dynamic_slice_in_dim(rows, start, length, -1)
        return multiply(factors, _tile(matrix, start, length))

    length = _tile_length(rows, matrix, count / _GROUP if in_groups else 1)
    tiles = depth // length if length < depth else 0
    total = jnp.zeros((*rows.shape[:-1], matrix.shape[-1]), rows.dtype)
    if tiles:
        total = lax.fori_loop(0, tiles, lambda i, total: total + part(i * length, length), total)
    # What is left is some whole groups, and then less than a group.
    ends = {tiles * length, depth - depth % _GROUP if in_groups else depth, depth}
    return sum((part(a, b - a) for a, b in itertools.pairwise(sorted(ends))), total)


def _by_tiles_of_columns(rows: Array, matrix: Array) -> Array:
    length, columns = _tile_length(rows, matrix), matrix.shape[-2]
    vectors = lax.optimization_barrier(rows.mT)

    def fill(i: Array, result: Array) -> Array:
        start = jnp.minimum(i * length, columns - length)  # The last two tiles may overlap.
        part = _tile(matrix, start, length) @ vectors
        return lax.dynamic_update_slice_in_dim(result, part, start, -2)

    zeros = jnp.zeros((*matrix.shape[:-1], rows.shape[-2]), rows.dtype)
    return lax.fori_loop(0, math.ceil(columns / length), fill, zeros).mT
