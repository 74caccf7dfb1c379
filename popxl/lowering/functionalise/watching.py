"""Sending a tensor to the host each time that it is computed, as a print would."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from popxl import dtypes
from popxl.core.op import Spec
from popxl.lowering.functionalise.scope import Scope
from popxl.lowering.replicas.collectives import Group
from popxl.lowering.replicas.placement import Placement
from popxl.ssa.ir import Temp, internal_op

# Is called with a replica's number and its tensor. Several devices call from their own threads.
Watcher = Callable[[int, np.ndarray], None]

_HEADER_BYTES = 4


@internal_op
def _message(replica: Array, x: Array) -> Array:
    return jnp.concatenate([part.ravel().view(jnp.uint8) for part in (replica, x)])


def _deliver(watcher: Watcher, x: Temp, message: np.ndarray) -> None:
    replica, content = (part.copy() for part in np.split(message, [_HEADER_BYTES]))
    watcher(replica.view(np.int32).item(), content.view(x.dtype.as_numpy()).reshape(x.shape))


def message_for(
    watcher: Watcher, scope: Scope, placement: Placement, x: Temp
) -> tuple[Callable[[np.ndarray], None], Temp]:
    """Return a function to show, and the bytes to show it, so that `watcher` is given `x`."""
    replica = Group.of(scope, placement, None).rank()
    spec = Spec((_HEADER_BYTES + x.nelms * x.dtype._native.itemsize,), dtypes.uint8)
    return functools.partial(_deliver, watcher, x), scope.emit(_message, replica, x, out=spec)
