"""Compiling for a GPU."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from popxl.lowering.functionalise.tables import reinterpreted
from popxl.lowering.kernel import Kernel
from popxl.lowering.replicas.exchanges import GATHER_ACROSS
from popxl.lowering.target import HOST_MEMORY, Target
from popxl.ssa.ir import FoldOp, Varying
from popxl.targets.attention.fusion import fuse_attention
from popxl.targets.gpu import arithmetic, attention, host_memory, options, prefetch
from popxl.targets.rows.lookups import compute_only_used_rows
from popxl.targets.sparse_gradients import add_sparse_gradients


def _gather_across(varying: Varying, x: Array, **attrs: Any) -> Array:
    """Float8 travels as bits, because NCCL has no type for the fnuz formats."""
    is_float8 = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize == 1
    sent = reinterpreted(x, jnp.uint8) if is_float8 else x
    return reinterpreted(GATHER_ACROSS.compute(varying, sent, **attrs), x.dtype)


GPU = Target(
    name="gpu",
    early=(add_sparse_gradients, compute_only_used_rows, prefetch.prefetch_entries),
    fuse=fuse_attention,
    kernels=(
        attention.KERNEL,
        *arithmetic.KERNELS,
        *host_memory.KERNELS,
        Kernel(GATHER_ACROSS, _gather_across, is_required=True),
    ),
    buffer_memory=HOST_MEMORY,
    pins_downloads=True,
    # By default float32 operands would be rounded to 10 bits of mantissa.
    matmul_precision="highest",
    is_fenced=True,
    xla_options=options.xla_options,
)


def with_tf32(target: Target) -> Target:
    """Return `target`, with float32 products that round their operands to 10 bits of mantissa."""
    return replace(target, name=f"{target.name}-tf32", matmul_precision="tensorfloat32")
