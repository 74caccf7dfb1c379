"""Finding the elements of a given rank in each row of a matrix, without sorting long rows.

Everything works on *keys*: unsigned integers in the order of the values. XLA's own ordering of
floats goes by bit pattern, which splits the NaNs by sign and puts -0.0 below 0.0.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_DIGIT_BITS = 11


def keys_of(x: Array) -> Array:
    """Return the key of each element. Both zeros share one, and every NaN has the highest."""
    unsigned = np.dtype(f"u{x.dtype.itemsize}")
    if x.dtype.kind in "bu":
        return x.astype(unsigned)
    bits, sign = x.view(unsigned), unsigned.type(1 << (8 * unsigned.itemsize - 1))
    if x.dtype.kind == "i":
        return bits ^ sign
    magnitude = bits & ~sign
    ordered = jnp.where(bits < sign, sign + magnitude, sign - magnitude)
    is_nan = magnitude > np.array(np.inf, x.dtype).view(unsigned)
    return jnp.where(is_nan, ~unsigned.type(0), ordered)


def highest(keys: Array, k: int) -> Array:
    """Return the positions of each row's `k` highest keys, highest first and then earliest first.

    They all lie in the `k` blocks with the highest maxima, so only those blocks are sorted.
    """
    rows, length = keys.shape
    if not k or length < max(16 * k, 256):
        return _by_sorting(keys, k)
    size = 32 if length > 4096 * k else 8
    covered = length - length % size
    blocks = keys[:, :covered].reshape(rows, covered // size, size)
    starts = jnp.sort(highest(blocks.max(2), k), stable=False) * size
    members = (starts[..., None] + np.arange(size, dtype=np.int32)).reshape(rows, k * size)
    leftover = np.tile(np.arange(covered, length, dtype=np.int32), (rows, 1))
    candidates = jnp.concatenate([members, leftover], 1)
    return at_positions(candidates, _by_sorting(at_positions(keys, candidates), k))


def at_positions(rows: Array, positions: Array) -> Array:
    """Return the elements of each row at that row's `positions`, which are in range."""
    return jnp.take_along_axis(rows, positions, 1, mode="promise_in_bounds")


def _by_sorting(keys: Array, k: int) -> Array:
    if k == 1:
        return lax.argmax(keys, 1, jnp.int32)[:, None]
    # On a CPU, XLA sorts one array of integers several times as fast as two arrays together.
    if keys.dtype.itemsize == 8:
        least = jnp.sort(keys, stable=False)[:, -k:][:, :1]
        chosen = _by_sorting((keys > least).astype(jnp.uint8) + (keys >= least), k)
        return lax.sort_key_val(~at_positions(keys, chosen), chosen)[1]
    packed = (~keys).astype(jnp.uint64) << 32 | lax.broadcasted_iota(jnp.uint64, keys.shape, 1)
    return jnp.sort(packed, stable=False)[:, :k].astype(jnp.int32)


def key_of_rank(keys: Array, rank: int) -> Array:
    """Return the key that each row would have at position `rank` if it were sorted."""
    if keys.shape[1] <= 2 << _DIGIT_BITS:
        return jnp.sort(keys, stable=False)[:, rank]
    return jax.vmap(_radix_select, (0, None))(keys, rank)


def _radix_select(keys: Array, rank: int | Array) -> Array:
    """Find the key one digit at a time, by counting the keys that begin with the digits so far."""
    wide, radix = keys.astype(jnp.promote_types(keys.dtype, jnp.uint32)), 1 << _DIGIT_BITS
    found = jnp.zeros((), wide.dtype)
    for shift in reversed(range(0, 8 * keys.dtype.itemsize, _DIGIT_BITS)):
        # A key that begins otherwise is far above `found`, or wraps. It goes to an extra bin.
        digits = jnp.minimum((wide - found) >> shift, radix).astype(jnp.int32)
        counts = jnp.zeros(radix + 1, jnp.uint32).at[digits].add(1, mode="promise_in_bounds")
        is_below = lax.cumsum(counts) <= rank
        rank -= counts.sum(dtype=jnp.uint32, where=is_below)
        found += is_below.sum(dtype=wide.dtype) << shift
    return found.astype(keys.dtype)
