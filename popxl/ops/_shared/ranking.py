"""Finding the elements of a given rank in each row of a matrix, without sorting long rows.

Everything works on *keys*: unsigned integers in the order of the values. XLA's own ordering of
floats goes by bit pattern, which splits the NaNs by sign and puts -0.0 below 0.0.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_LONGEST_SORTED = 128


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


def falling_keys_of(x: Array) -> Array:
    """Return keys in the opposite order."""
    return ~keys_of(x)


def highest(x: Array, k: int, key: Callable[[Array], Array] = keys_of) -> Array:
    """Return the positions of each row's `k` highest keys, highest and then earliest first."""
    positions = _among_the_highest(x, k, key)
    if k == 1 or x.dtype.itemsize < 8:
        return positions
    return lax.sort_key_val(~key(at_positions(x, positions)), positions)[1]


def _among_the_highest(x: Array, k: int, key: Callable[[Array], Array]) -> Array:
    """Return the positions of the `k` highest keys, in the order that `_by_sorting` gives.

    They all lie in the `k` blocks with the highest maxima, so only those blocks are sorted. Their
    keys are computed anew, or XLA would store those of the whole row.
    """
    rows, length = x.shape
    if not k or length < max(8 * k, 64 if k > 1 else 256):
        return _by_sorting(key(x), k)
    # Small blocks leave fewer candidates to sort, and large ones fewer maxima.
    size = 32 if length > 4096 * k else 4 if k > 1 else 8
    covered = length - length % size
    maxima = key(x[:, :covered]).reshape(rows, covered // size, size).max(2)
    starts = jnp.sort(_among_the_highest(maxima, k, keys_of), stable=False) * size
    members = (starts[..., None] + np.arange(size, dtype=np.int32)).reshape(rows, k * size)
    leftover = np.tile(np.arange(covered, length, dtype=np.int32), (rows, 1))
    candidates = jnp.concatenate([members, leftover], 1)
    return at_positions(candidates, _by_sorting(key(at_positions(x, candidates)), k))


def at_positions(rows: Array, positions: Array) -> Array:
    """Return the elements of each row at that row's `positions`, which are in range."""
    return jnp.take_along_axis(rows, positions, 1, mode="promise_in_bounds")


def _by_sorting(keys: Array, k: int) -> Array:
    """Return where the `k` highest keys are, in order. Of 64-bit keys, only equals are in order."""
    if k == 1:
        return lax.argmax(keys, 1, jnp.int32)[:, None]
    # On a CPU, XLA sorts one array of integers several times as fast as two arrays together.
    if keys.dtype.itemsize == 8:
        least = jnp.sort(keys, stable=False)[:, -k:][:, :1]
        return _first_positions(keys > least, keys == least, k)
    packed = (~keys).astype(jnp.uint64) << 32 | lax.broadcasted_iota(jnp.uint64, keys.shape, 1)
    return jnp.sort(packed, stable=False)[:, :k].astype(jnp.int32)


def _first_positions(above: Array, ties: Array, k: int) -> Array:
    """Return `k` positions for each row: all that are `above`, and then the first of the `ties`."""
    among_above, among_ties = (jnp.cumsum(x, 1, jnp.int32) - 1 for x in (above, ties))
    after = among_above[:, -1:] + 1 + among_ties
    slots = jnp.where(above, among_above, jnp.where(ties, after, k))
    positions = lax.broadcasted_iota(jnp.int32, slots.shape, 1)
    empty = jnp.zeros((len(slots), k), jnp.int32)
    return jnp.put_along_axis(empty, slots, positions, 1, inplace=False, mode="drop")


def key_of_rank(keys: Array, rank: int) -> Array:
    """Return the key that each row would have at position `rank` if it were sorted."""
    if keys.shape[1] <= _LONGEST_SORTED:
        return jnp.sort(keys, stable=False)[:, rank]
    places = 4 * keys.dtype.itemsize

    def add_digit(place: Array, found: Array) -> Array:
        """Find the next two bits, by counting the keys that lie below each value of them."""
        shift = (2 * (places - 1 - place)).astype(keys.dtype)
        bounds = [found + (keys.dtype.type(digit) << shift) for digit in (1, 2, 3)]
        below = [(keys < bound[:, None]).astype(jnp.uint32) for bound in bounds]
        # As one reduction, the three counts take a single pass over the keys.
        counts = lax.reduce(below, [np.uint32(0)] * 3, lambda a, b: [*map(jnp.add, a, b)], [1])
        return found + (sum((count <= rank).astype(keys.dtype) for count in counts) << shift)

    return lax.fori_loop(0, places, add_digit, jnp.zeros(len(keys), keys.dtype))
