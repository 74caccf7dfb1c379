"""Compiling for a CPU."""

from popxl.lowering.target import Target
from popxl.targets.attention.fusion import fuse_attention
from popxl.targets.cpu import (
    attention,
    bits,
    cached_attention,
    convolutions,
    halves,
    in_place,
    indexing,
    periodic,
    layouts,
    matmuls,
    offsets,
    options,
    pooling,
    reductions,
    storing,
    views,
)
from popxl.targets.rows.lookups import compute_only_used_rows
from popxl.targets.sparse_gradients import add_sparse_gradients

CPU = Target(
    name="cpu",
    early=(add_sparse_gradients, compute_only_used_rows),
    fuse=fuse_attention,
    late=(offsets.hide_offsets, in_place.order_partial_updates),
    layouts=(indexing.flatten_indexing, bits.hold_as_bits, views.sink_views, layouts.simplify_layouts),
    kernels=(
        attention.KERNEL,
        cached_attention.KERNEL,
        convolutions.KERNEL,
        in_place.KERNEL,
        pooling.KERNEL,
        *bits.KERNELS,
        *halves.KERNELS,
        *indexing.KERNELS,
        *matmuls.KERNELS,
        *periodic.KERNELS,
        *reductions.KERNELS,
    ),
    memory=(
        in_place.read_before_patching,
        storing.store_shared_results,
    ),
    is_fenced=True,
    patches_bits=True,
    shares_host_memory=True,
    connects_late=True,
    drops_labels=True,
    xla_options=options.xla_options,
)
