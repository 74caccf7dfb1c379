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

from popxl.lowering.barrier import BARRIER
from popxl.lowering.functionalise import tables
from popxl.lowering.kernel import Kernel
from popxl.lowering.replicas.axes import repeated, rows
from popxl.ssa.ir import Axes, Varying, union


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


def _for_each_row(
    update: Callable[..., Array],
    result: Array,
    axes: Axes,
    varying: Varying,
    operands: Sequence[Array],
) -> Array:
    """Fold `update(result, row, *its operands)` over the rows of `result`, which has `axes`."""
    stacks = [
        repeated(x, own, axes) if own else x for x, own in zip(operands, varying, strict=True)
    ]

    def body(row: Array, result: Array) -> Array:
        own = [x[row] if varies else x for x, varies in zip(stacks, varying, strict=True)]
        return update(result, row, *own)

    return lax.fori_loop(0, len(result), body, result)


def _load_entry(varying: Varying, table: Array, index: Array) -> Array:
    if not (axes := union(varying)):
        return fetch(table, index)

    def load(entries: Array, row: Array, *position: Array) -> Array:
        return lax.dynamic_update_index_in_dim(entries, fetch(table, *position), row, 0)

    entries = jnp.zeros((rows(axes), *table.shape[2 if varying[0] else 1 :]), table.dtype)
    if not varying[0]:
        return _for_each_row(load, entries, axes, varying[1:], [index])
    return _for_each_row(load, entries, axes, varying, [jnp.arange(len(table)), index])


def _store_entry(varying: Varying, table: Array, *operands: Array) -> Array:
    def write(
        table: Array, prefix: Sequence[Array], index: Array, row: Array, allowed: Any = None
    ) -> Array:
        if allowed is not None:
            row = jnp.where(allowed, row, fetch(table, *prefix, index))
        return send(table, row, *prefix, index)

    # From the start of the run, a buffer varies along all the axes of what is stored in it.
    if not varying[0]:
        return write(table, (), *operands)
    return _for_each_row(
        lambda table, r, *own: write(table, (r,), *own), table, varying[0], varying[1:], operands
    )


KERNELS = [
    # If a later store could start before the load has ended, XLA would copy the whole buffer.
    Kernel(tables.IN_ORDER, BARRIER.compute, is_required=True),
    Kernel(tables.load_entry, _load_entry, takes_the_fold=True, is_required=True),
    Kernel(tables.store_entry, _store_entry, takes_the_fold=True, is_required=True),
]
