"""Compiling for a GPU."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from popxl.lowering.functionalise.tables import reinterpreted
from popxl.lowering.replicas.primitives import GATHER_ACROSS
from popxl.lowering.target import HOST_MEMORY, Target
from popxl.ssa.ir import FoldOp, Varying
from popxl.targets.gpu import host_memory

_XLA_OPTIONS = {
    # These passes move all-reduces past sums and out of loops.
    "xla_disable_hlo_passes": (
        "all-reduce-reassociate,reduce-scatter-reassociate,while-loop-all-reduce-code-motion"
    ),
    # Otherwise a cast to a narrower type and back is dropped.
    "xla_allow_excess_precision": False,
    # Sharded autotuning waits for every instance to compile, but some may have hit the cache.
    "xla_gpu_shard_autotuning": False,
}


def _gather_across(varying: Varying, x: Array, **attrs: Any) -> Array:
    """Float8 travels as bits, because NCCL has no type for the fnuz formats."""
    is_float8 = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize == 1
    sent = reinterpreted(x, jnp.uint8) if is_float8 else x
    return reinterpreted(GATHER_ACROSS.compute(varying, sent, **attrs), x.dtype)


GPU = Target(
    name="gpu",
    replacements={
        **host_memory.REPLACEMENTS,
        GATHER_ACROSS: FoldOp("gather_bits", _gather_across, GATHER_ACROSS.varies),
    },
    buffer_memory=HOST_MEMORY,
    # By default float32 operands would be rounded to 10 bits of mantissa.
    matmul_precision="highest",
    is_fenced=True,
    xla_options=lambda jaxpr: _XLA_OPTIONS,
)
