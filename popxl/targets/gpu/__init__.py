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
from popxl.targets.gpu import (arithmetic, attention, formulas, host_memory, options, plain_attention, prefetch, scatters)
from popxl.targets.sparse_gradients import add_sparse_gradients
from popxl.xla.fences import simplify_numbers


def _gather_across(varying: Varying, x: Array, **attrs: Any) -> Array:
    """Float8 travels as bits, because NCCL has no type for the fnuz formats."""
    is_float8 = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize == 1
    sent = reinterpreted(x, jnp.uint8) if is_float8 else x
    return reinterpreted(GATHER_ACROSS.compute(varying, sent, **attrs), x.dtype)


GPU = Target(
    name="gpu",
    early=(add_sparse_gradients, prefetch.prefetch_entries),
    fuse=fuse_attention,
    amend=formulas.amend,
    # First, or a division by a power of two would be taken in float64.
    layouts=(simplify_numbers,),
    kernels=(
        attention.KERNEL,
        *plain_attention.KERNELS,
        *arithmetic.KERNELS,
        scatters.KERNEL,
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
