"""What changes on a GPU: remote buffers live in host memory, and float8 travels as bits.

XLA turns a slice of a host array that is then moved to the device into one small copy, and likewise
an update. Any other use of the array would move all of it, and so would the gather and the scatter
that `vmap` makes of those two. So the replicas of a fold take their turns in a loop.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from popxl.core.builtins import REMOTE_LOAD, REMOTE_STORE
from popxl.lowering.functionalise import tables
from popxl.lowering.replicas.primitives import GATHER_ACROSS, Flags
from popxl.lowering.tracing import all_steps
from popxl.ssa.ir import FoldOp, Function


def adapt_to_accelerator(main: Function) -> None:
    """Replace ops in `main`, which is already folded. Its remote buffers must be host arrays."""
    for step in all_steps(main):
        if step.node and step.node.op in (REMOTE_LOAD, REMOTE_STORE):
            step.op = _ON_HOST.get(step.op, step.op)
        elif step.op is GATHER_ACROSS and step.inputs[0].dtype._is_float8:
            step.op = _GATHER_BITS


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


def _in_turns(
    turn: Callable[..., Array], result: Array, varying: Flags, operands: Sequence[Array]
) -> Array:
    """Fold `turn(result, replica, *its operands)` over the replicas, one for each of `result`."""

    def body(replica: Array, result: Array) -> Array:
        own = [x[replica] if flag else x for x, flag in zip(operands, varying, strict=True)]
        return turn(result, replica, *own)

    return lax.fori_loop(0, len(result), body, result)


def _read_row(varying: Flags, table: Array, index: Array) -> Array:
    if not any(varying):
        return fetch(table, index)

    def turn(rows: Array, replica: Array, index: Array) -> Array:
        row = fetch(table, replica, index) if varying[0] else fetch(table, index)
        return lax.dynamic_update_index_in_dim(rows, row, replica, 0)

    fold = len(table if varying[0] else index)
    rows = jnp.zeros((fold, *table.shape[1 + varying[0] :]), table.dtype)
    return _in_turns(turn, rows, varying[1:], [index])


def _write_row(varying: Flags, table: Array, *operands: Array) -> Array:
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
    return _in_turns(lambda table, r, *own: write(table, (r,), *own), table, varying[1:], operands)


def _gather_bits(varying: Flags, x: Array, **attrs: Any) -> Array:
    """NCCL has no type for the fnuz formats."""
    bits = GATHER_ACROSS.compute(varying, tables.reinterpreted(x, jnp.uint8), **attrs)
    return tables.reinterpreted(bits, x.dtype)


def _if_any(varying: Flags) -> Flags:
    return (any(varying),)


_ON_HOST: dict[object, FoldOp] = {
    tables.read_row: FoldOp("read_host_row", _read_row, _if_any),
    tables.write_row: FoldOp("write_host_row", _write_row, _if_any),
}
_GATHER_BITS = FoldOp("gather_bits", _gather_bits, GATHER_ACROSS.varies)
