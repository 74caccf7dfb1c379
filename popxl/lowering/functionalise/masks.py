"""Keeping by-reference tensors as they are for a replica that only idles through a graph.

Replicas that disagree on a branch, or on whether a loop goes on, all run its graph. Choosing
between the old and the new content at the end would copy a whole cache to add one token. So each
write is masked where it happens, at the cost of what it writes:

    v += x                        ->   v = where(active, v + x, v)
    dynamic_update_(t, i, patch)  ->   dynamic_update_(t, where(active, i, -1), patch)
"""

from collections.abc import Callable, Mapping, Sequence

import jax.numpy as jnp
from jax import Array

from popxl import dtypes
from popxl.core.aliasing import Aliases
from popxl.core.builtins import MAY_BE_SKIPPED
from popxl.core.ir import Body, Value
from popxl.core.op import Op, OpTable, Spec
from popxl.ssa.ir import Builder, Temp, internal_op

_INDICES = OpTable[int]()


def drops_negative_indices(operand: int) -> Callable[[Op], Op]:
    """Declare that an op leaves its first operand as it is, if all of this operand is -1."""
    return _INDICES.declare(operand)


def masked_inputs(bodies: Sequence[Body], aliases: Mapping[Body, Aliases]) -> set[Value]:
    """Return the inputs whose writes reach the parent of a branch or of a `repeat_while`."""
    masked: set[Value] = set()
    for body in reversed(bodies):
        for site in body.nodes if body.callees else ():
            for k, callee in enumerate(site.callees):
                for i in site.references(k):
                    roots = aliases[body].roots(site.arguments(k)[i])
                    if site.op in MAY_BE_SKIPPED or not masked.isdisjoint(roots):
                        masked.add(callee.inputs[i])
    return masked


@internal_op
def select(condition: Array, if_true: Array, if_false: Array) -> Array:
    """Return one of two arrays, by one bool."""
    return jnp.where(condition.reshape(()), if_true, if_false)


@internal_op
def _mask_indices(active: Array, indices: Array, *, dtype: dtypes.dtype) -> Array:
    return jnp.where(active, indices.astype(dtype._native), -1)


def with_masked_indices(
    builder: Builder, op: Op, operands: Sequence[Temp], active: Temp
) -> tuple[Temp, ...] | None:
    """Return operands for which `op` writes only if `active`, or None if there are none."""
    position = _INDICES.get(op)
    if position is None or not operands[position].nelms:
        return None
    indices = operands[position]
    dtype = dtypes.int32 if indices.dtype is dtypes.int32 else dtypes.int64
    masked = builder.emit(
        _mask_indices, active, indices, dtype=dtype, out=Spec(indices.shape, dtype)
    )
    return *operands[:position], masked, *operands[position + 1 :]
