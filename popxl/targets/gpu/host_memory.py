"""Loading and storing the entries of remote buffers that live in the host's memory.

XLA turns a slice of a host array that is then moved to the device into one small copy, and likewise
an update. Any other use of the array would move all of it, and so would the gather and the scatter
that `vmap` makes of those two. So a loop goes through the replicas of a fold one by one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from popxl.lowering.functionalise import tables
from popxl.ssa.ir import AnyOp, Flags, FoldOp


def _starts(table: Array, position: Sequence[Any]) -> list[Array]:
    padded = (*position, *[0] * (table.ndim - len(position)))
    return [jnp.asarray(start).reshape(()).astype(jnp.uint32) for start in padded]


def fetch(table: Array, *position: Any) -> Array:
    """Return `table[position]` on the device."""
    shape = table.shape[len(position) :]
    row = lax.dynamic_slice(table, _starts(table, position), (1,) * len(position) + shape)
    return jax.device_put(row, jax.memory.Space.Device).reshape(shape)


def send(table: Array, row: Array, *position: Any) -> Array:
    """Return the host array `table` with `row` at `position`."""
    row = jax.device_put(row.reshape((1,) * len(position) + row.shape), jax.memory.Space.Host)
    return lax.dynamic_update_slice(table, row, _starts(table, position))


def _for_each_replica(
    update: Callable[..., Array], result: Array, varying: Flags, operands: Sequence[Array]
) -> Array:
    """Fold `update(result, replica, *its operands)` over the replicas, one for each of `result`."""

    def body(replica: Array, result: Array) -> Array:
        own = [x[replica] if flag else x for x, flag in zip(operands, varying, strict=True)]
        return update(result, replica, *own)

    return lax.fori_loop(0, len(result), body, result)


def _load_entry(varying: Flags, table: Array, index: Array) -> Array:
    if not any(varying):
        return fetch(table, index)

    def load(rows: Array, replica: Array, index: Array) -> Array:
        row = fetch(table, replica, index) if varying[0] else fetch(table, index)
        return lax.dynamic_update_index_in_dim(rows, row, replica, 0)

    fold = len(table if varying[0] else index)
    rows = jnp.zeros((fold, *table.shape[1 + varying[0] :]), table.dtype)
    return _for_each_replica(load, rows, varying[1:], [index])


def _store_entry(varying: Flags, table: Array, *operands: Array) -> Array:
    def write(
        table: Array, prefix: Sequence[Array], index: Array, row: Array, allowed: Any = None
    ) -> Array:
        row = tables.reinterpreted(row, table.dtype)
        if allowed is not None:
            row = jnp.where(allowed, row, fetch(table, *prefix, index))
        return send(table, row, *prefix, index)

    # A buffer that anything varying is stored in is itself varying, from the start of the run.
    if not varying[0]:
        return write(table, (), *operands)
    return _for_each_replica(
        lambda table, r, *own: write(table, (r,), *own), table, varying[1:], operands
    )


def _if_any(varying: Flags) -> Flags:
    return (any(varying),)


REPLACEMENTS: dict[AnyOp, AnyOp] = {
    tables.load_entry: FoldOp("load_host_entry", _load_entry, _if_any),
    tables.store_entry: FoldOp("store_host_entry", _store_entry, _if_any),
}
