"""Reading and writing at run-time indices. A negative index is out of range: it never wraps."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from popxl.core.op import Shape

_DROP = lax.GatherScatterMode.FILL_OR_DROP


def signed(indices: Array, size: int = 0) -> Array:
    """Return `indices` in a signed type that also holds `size`.

    An unsigned index that does not fit turns negative, so it stays out of range.
    """
    wide = indices.dtype.itemsize == 8 or size >= 2**31
    return indices.astype(jnp.int64 if wide else jnp.int32)


def bounded(indices: Array, size: int) -> Array:
    """Return `indices` with `size` in place of each one that is out of range.

    JAX would wrap a negative one, and cut a large one down to 32 bits.
    """
    indices = signed(indices, size)
    return jnp.where((indices < 0) | (indices > size), size, indices)


def one_hot_mask(indices: Array, size: int, axis: int = -1) -> Array:
    """Return a mask with a new `axis` of length `size`, set at each index that is in range."""
    indices = jnp.expand_dims(signed(indices, size), axis)
    shape = list(indices.shape)
    shape[axis] = size
    return indices == lax.broadcasted_iota(indices.dtype, shape, axis % indices.ndim)


class Selection:
    """For each element of a block, the element of a tensor of the same rank that it stands for.

    `positions` maps some axes to the coordinates along them, as arrays of the block's rank that
    broadcast together. Along the other axes, block and tensor line up and are moved in whole runs.
    """

    def __init__(self, block: Shape, positions: Mapping[int, Array]) -> None:
        self._block = block
        self._indexed = tuple(sorted(positions))
        self._whole = tuple(axis for axis in range(len(block)) if axis not in positions)
        self._columns = [positions[axis].squeeze(self._whole) for axis in self._indexed]

    def read(self, t: Array) -> Array:
        """Return the block, with zeros where a coordinate is out of range."""
        if not t.size:
            return jnp.zeros(self._block, t.dtype)
        axes = lax.GatherDimensionNumbers(self._whole, self._indexed, self._indexed)
        run = [1 if axis in self._indexed else size for axis, size in enumerate(self._block)]
        return lax.gather(t, self._within(t), axes, run, mode=_DROP, fill_value=0)

    def write(
        self, t: Array, block: Any, scatter: Callable[..., Array] = lax.scatter, **hints: bool
    ) -> Array:
        """Return `t` with `block` scattered into it, except where a coordinate is out of range."""
        if not t.size:
            return t
        axes = lax.ScatterDimensionNumbers(self._whole, self._indexed, self._indexed)
        block = jnp.broadcast_to(jnp.asarray(block, t.dtype), self._block)
        return scatter(t, self._within(t), block, axes, mode=_DROP, **hints)

    def _within(self, t: Array) -> Array:
        columns = [bounded(column, max(t.shape)) for column in self._columns]
        return jnp.stack(jnp.broadcast_arrays(*columns), -1) if columns else jnp.zeros(0, jnp.int32)
