"""Streams and remote buffers as tables of rows, which are read and written in place."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array, lax

from popxl import dtypes
from popxl.core.op import Shape, Spec
from popxl.ssa.ir import FoldOp, internal_op


def table_spec(rows: int, shape: Shape, dtype: dtypes.dtype) -> Spec:
    """Return the type of the array that holds `rows` tensors."""
    return Spec((int(rows), *shape), dtype)


def _start(index: Array) -> Array:
    return index.reshape(()).astype(jnp.uint32)


def clamped(index: Array, rows: int) -> Array:
    """Return the row that a read or a write at `index` really reaches."""
    return jnp.minimum(_start(index), rows - 1)


@internal_op
def read_row(table: Array, index: Array) -> Array:
    """Return a row. An index that is out of range gives the last."""
    return lax.dynamic_index_in_dim(table, _start(index), keepdims=False)


@internal_op
def write_row(table: Array, index: Array, row: Array, allowed: Array | None = None) -> Array:
    """Return `table` with one row replaced, or unchanged where `allowed` is false."""
    if allowed is not None:
        row = jnp.where(allowed, row, read_row.compute(table, index))
    return lax.dynamic_update_index_in_dim(table, row, _start(index), 0)


# The same for remote buffers, which a target may keep in another kind of memory.
load_entry, store_entry = (
    replace(read_row, name="load_entry"),
    replace(write_row, name="store_entry"),
)
# Returns a buffer and an entry that was loaded from it, so that later stores depend on the load.
IN_ORDER = FoldOp("in_order", lambda varying, *arrays: arrays, lambda varying: varying)


@internal_op
def advance(cursor: Array, allowed: Array) -> Array:
    """Return the cursor, one further where `allowed`."""
    return cursor + allowed.astype(cursor.dtype)
