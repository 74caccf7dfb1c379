"""Cutting an attention's scores into tiles, and its operands into the blocks that go with them.

A tile is `(heads, keys, queries)`, since XLA reduces over the last axis several times slower. With
one head it has no axis for the heads, and XLA can then overwrite a product in place.

A *block* is the tokens of an operand that one tile needs, as `(heads, tokens, depth)`. An operand
is held `flat`, or as its `transposed_blocks` one after another. Either is `(*batch, elements)`,
since XLA would otherwise transpose all of it to suit a product.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from popxl.core.op import Shape
from popxl.targets.cpu.tuning import TUNING

HEADS, QUERIES, KEYS = -3, -2, -1
# The keys of a tile are a multiple of this, provided that there are at least this many.
VECTOR = 16

_Window = tuple[list[Any], list[int]]  # Starts and sizes.
_slice = functools.partial(lax.dynamic_slice, allow_negative_indices=False)
_update = functools.partial(lax.dynamic_update_slice, allow_negative_indices=False)


class Tiling:
    """Cuts scores into equal tiles. The last along an axis overlaps the one before, if need be."""

    def __init__(self, shape: Shape) -> None:
        *batch, queries, keys = self.shape = shape
        rows = _even_part(queries, TUNING.tile_side)
        whole_vectors = keys - keys % VECTOR
        # Few queries take more keys first, since one large product is faster than a batch of them.
        columns = _even_part(
            keys, min(TUNING.tile_side * (TUNING.tile_side // rows), whole_vectors or keys)
        )
        most = max(TUNING.tile_scores // (rows * columns), 1)
        heads = max(n for n in range(1, most + 1) if batch[-1] % n == 0)
        self.sizes = (*[1] * (len(batch) - 1), heads, rows, columns)
        self.counts = [-(-size // part) for size, part in zip(shape, self.sizes, strict=True)]

    def strips(self, axis: int) -> int:
        """Return the number of *strips*. Each is the tiles that differ only along `axis`."""
        return math.prod(self.counts) // self.counts[axis]

    def first_tile(self, strip: Array, axis: int, sides: Sequence[Array]) -> "Tile":
        """Return the tile with which a strip along `axis` starts."""
        counts = list(self.counts)
        counts[axis] = 1
        return Tile(self, [jnp.int32(n) for n in jnp.unravel_index(strip, counts)], sides)

    def transposed_blocks(self, x: Array, axis: int) -> Array:
        """Cut up `x`, which is `(*batch, tokens, depth)` with its tokens along `axis`."""
        *batch, tokens, depth = x.shape
        count, size = self.counts[axis], self.sizes[axis]
        if tokens % size:
            x = jnp.concatenate([x[..., : (count - 1) * size, :], x[..., -size:, :]], -2)
        return x.reshape(*batch, count, size, depth).mT.reshape(*batch, -1)

    def joined(self, blocks: Array, axis: int) -> Array:
        """Undo `transposed_blocks`. Where two blocks overlap, the earlier one counts."""
        batch, count, size = blocks.shape[:-1], self.counts[axis], self.sizes[axis]
        x = blocks.reshape(*batch, count, -1, size).mT.reshape(*batch, count * size, -1)
        rest = self.shape[axis] % size
        return jnp.concatenate([x[..., :-size, :], x[..., -rest:, :]], -2) if rest else x


def flat(x: Array) -> Array:
    """Merge the tokens of an operand with its depth."""
    return x.reshape(*x.shape[:-2], -1)


def _even_part(size: int, most: int) -> int:
    """Return the length of the fewest equal blocks that cover `size`, in whole vectors."""
    parts = -(-size // most)
    return min(-(-size // (VECTOR * parts)) * VECTOR, size)


@dataclass(frozen=True)
class Tile:
    """One tile. `numbers` count the tiles before it along each axis of the scores."""

    tiling: Tiling
    numbers: Sequence[Array]
    sides: Sequence[Array]

    def at(self, axis: int, number: Array) -> "Tile":
        """Return the tile that has another number along `axis`."""
        numbers = list(self.numbers)
        numbers[axis] = number
        return Tile(self.tiling, numbers, self.sides)

    def shape(self, *last: int) -> Shape:
        """Return the shape of an array with `last` for each of the tile's heads."""
        heads = self.tiling.sizes[HEADS]
        return (heads, *last) if heads > 1 else last

    def start(self, axis: int) -> Array:
        """Return where the tile starts along an axis of the scores."""
        size = self.tiling.sizes[axis]
        return jnp.minimum(self.numbers[axis] * size, self.tiling.shape[axis] - size)

    def side(self, position: int) -> Array:
        """Return the elements of a side that go with these scores."""
        side = self.sides[position]
        if side.ndim < len(self.numbers):  # It is a seed.
            return side
        part = _slice(side, *self._window(side.shape))
        return part.reshape(part.shape[-len(self.shape(1, 1)) :]).mT

    def indices(self, axis: int) -> Array:
        """Return where each score lies along an axis of `(*batch, queries, keys)`."""
        axis -= len(self.numbers) if axis >= 0 else 0
        size = self.tiling.sizes[axis]
        if size == 1:
            return self.start(axis)
        shape = {HEADS: (size, 1, 1), KEYS: (size, 1), QUERIES: (1, size)}[axis]
        return self.start(axis) + lax.iota(np.int32, size).reshape(shape)

    def without_overlap(self, x: Array, *axes: int) -> Array:
        """Return `x` with zeros for the scores that an earlier tile along `axes` has covered."""
        for axis in axes:
            size = self.tiling.sizes[axis]
            if self.tiling.shape[axis] % size:
                x = jnp.where(self.indices(axis) >= self.numbers[axis] * size, x, 0)
        return x

    def of_its_heads(self, x: Array) -> Array:
        """Return `(heads, n)` from `(*batch, n)`."""
        starts, sizes = self._window(x.shape[:-1])
        return _slice(x, [*starts, np.int32(0)], [*sizes, x.shape[-1]]).reshape(-1, x.shape[-1])

    def block(self, x: Array, axis: int, *, transposed: bool = False) -> Array:
        """Return this tile's block of an operand whose tokens lie along `axis`."""
        heads, size = self.tiling.sizes[HEADS], self.tiling.sizes[axis]
        part = _slice(x, *self._window_of_block(x, axis, transposed))
        part = jnp.broadcast_to(part.reshape(-1, part.shape[-1]), (heads, part.shape[-1]))
        return part.reshape(self.shape(-1, size) if transposed else self.shape(size, -1))

    def with_block(self, x: Array, axis: int, block: Array) -> Array:
        """Return the flat `x` with `block` in place of this tile's."""
        starts, sizes = self._window_of_block(x, axis, transposed=False)
        return _update(x, block.reshape(sizes), starts)

    def plus_block(self, x: Array, axis: int, block: Array, *, transposed: bool = False) -> Array:
        """Return `x` with `block` added to this tile's. Heads that share one all add to it."""
        starts, sizes = self._window_of_block(x, axis, transposed)
        added = functools.reduce(jnp.add, block.reshape(-1, *sizes))
        # With nothing else to compute, XLA reads, adds and writes in one pass.
        starts, added = lax.optimization_barrier((starts, added))
        return _update(x, _slice(x, starts, sizes) + added, starts)

    def _window(self, shape: Shape) -> _Window:
        """Return this tile's part of an array that broadcasts against the first axes."""
        starts = [self.start(a) if size > 1 else np.int32(0) for a, size in enumerate(shape)]
        return starts, [self.tiling.sizes[a] if size > 1 else 1 for a, size in enumerate(shape)]

    def _window_of_block(self, x: Array, axis: int, transposed: bool) -> _Window:
        tiling, (starts, sizes) = self.tiling, self._window(x.shape[:-1])
        size = tiling.sizes[axis]
        if transposed:
            start, tokens = self.numbers[axis] * size, tiling.counts[axis] * size
        else:
            start, tokens = self.start(axis), tiling.shape[axis]
        depth = x.shape[-1] // tokens
        return [*starts, start * depth], [*sizes, size * depth]
