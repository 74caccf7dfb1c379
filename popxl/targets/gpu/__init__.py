"""Compiling for a GPU."""

from dataclasses import replace

from popxl.lowering.target import HOST_MEMORY, Target
from popxl.targets.attention.fusion import fuse_attention
from popxl.targets.gpu import (
    arithmetic,
    attention,
    collectives,
    formulas,
    host_memory,
    options,
    plain_attention,
    prefetch,
    products,
    scatters,
)
from popxl.targets.rows.lookups import compute_only_used_rows
from popxl.targets.sparse_gradients import add_sparse_gradients
from popxl.xla.fences import simplify_numbers

GPU = Target(
    name="gpu",
    early=(add_sparse_gradients, compute_only_used_rows, prefetch.prefetch_entries),
    fuse=fuse_attention,
    amend=formulas.amend,
    # Without the first, a division by a power of two would be taken in float64.
    layouts=(simplify_numbers, collectives.narrow_sums_of_two),
    kernels=(
        attention.KERNEL,
        *plain_attention.KERNELS,
        *arithmetic.KERNELS,
        products.KERNEL,
        scatters.KERNEL,
        *host_memory.KERNELS,
        collectives.KERNEL,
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
