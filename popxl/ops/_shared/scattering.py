"""What `scatter` and `scatter_reduce` share: one index for each element, along one axis."""

from collections.abc import Collection

import jax.numpy as jnp
from jax import Array, lax

from popxl.core.ir import Value
from popxl.core.op import Shape
from popxl.errors import PopartError
from popxl.ops._shared.indices import Selection, signed
from popxl.ops._shared.rules import listed, resized


def require_no_larger(indices: Value, data: Value) -> None:
    """Each index needs an element of `data`."""
    sizes = zip(indices.shape, data.shape, strict=False)
    if indices.rank > data.rank or any(wanted > size for wanted, size in sizes):
        raise PopartError(f"the indices {indices} must be no larger than {data} along any axis.")


def require_room(block: Value, t: Value, axis: int) -> None:
    """Along every axis but `axis`, an element of `block` keeps its coordinate in `t`."""
    if block.rank != t.rank:
        raise PopartError(f"{listed(block, t)} must have the same number of axes.")
    if any(block.shape[a] > t.shape[a] for a in range(t.rank) if a != axis % t.rank):
        raise PopartError(f"{block} may be larger than {t} only along axis {axis}.")


class Destinations:
    """Where the elements of `data` go: each to its own position, with its index along `axis`.

    `indices` has the rank of `data`. It has length 1 along the `shared` axes, where one index
    serves every element. Along the others it may be shorter than `data`, whose rest is unused.
    """

    def __init__(self, data: Shape, indices: Array, axis: int, shared: Collection[int] = ()):
        self._data, self._indices = data, signed(indices)
        self._axis, self._shared = axis % len(data), shared
        self._block = tuple(data[a] if a in shared else n for a, n in enumerate(indices.shape))
        self.selection = self._select(self._block, self._indices)

    def used(self, data: Array) -> Array:
        """Return the part of `data` that has indices."""
        return data[tuple(map(slice, self._block))]

    def read(self, t: Array) -> Array:
        """Return the element of `t` at the destination of each element of the data, or else 0."""
        unused = [(0, size - used) for size, used in zip(self._data, self._block, strict=True)]
        return jnp.pad(self.selection.read(t), unused)

    def overwrite(self, t: Array, data: Array) -> Array:
        """Return `t` with `data` written to it. Of elements that collide, the last one wins."""
        # XLA leaves the winner to the backend, so the losers are sent out of range first.
        shape = self._indices.shape
        slots = self._select(shape, self._indices)
        turn = lax.broadcasted_iota(self._indices.dtype, shape, self._axis)
        no_turns = jnp.full_like(turn, -1, shape=resized(shape, self._axis, t.shape[self._axis]))
        is_last = slots.read(slots.write(no_turns, turn, lax.scatter_max)) == turn
        winners = self._select(self._block, jnp.where(is_last, self._indices, -1))
        return winners.write(t, self.used(data))

    def _select(self, block: Shape, indices: Array) -> Selection:
        positions = {
            axis: lax.broadcasted_iota(indices.dtype, indices.shape, axis)
            for axis in range(indices.ndim)
            if axis not in self._shared
        }
        return Selection(block, positions | {self._axis: indices})
