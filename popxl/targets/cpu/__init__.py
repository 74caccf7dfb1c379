"""Compiling for a CPU."""

from popxl.lowering.target import Target
from popxl.targets.attention.fusion import fuse_attention
from popxl.targets.cpu import (
    attention,
    bits,
    convolutions,
    exponentials,
    halves,
    in_place,
    indexing,
    layouts,
    matmuls,
    native_convolutions,
    native_correlations,
    offsets,
    options,
    packed,
    periodic,
    pooling,
    products,
    reductions,
    short_axes,
    slow_paths,
    storing,
    views,
)
from popxl.targets.cpu.entries import copies
from popxl.targets.cpu.entries.in_place import read_in_place
from popxl.targets.cpu.entries.ordering import store_after_reading
from popxl.targets.cpu.native import library
from popxl.targets.cpu.tuning import TUNING
from popxl.targets.rows.lookups import compute_only_used_rows
from popxl.targets.sparse_gradients import add_sparse_gradients


def _takes_addresses(entries: int, size: int) -> bool:
    is_large = size >= max(TUNING.addressed_bytes, entries * TUNING.addressed_entry_bytes)
    return is_large and library.is_available()


CPU = Target(
    name="cpu",
    early=(add_sparse_gradients, compute_only_used_rows, packed.join_decompression),
    fuse=fuse_attention,
    late=(offsets.hide_offsets, in_place.order_partial_updates),
    layouts=(
        read_in_place,
        indexing.flatten_indexing,
        slow_paths.expose_pads,
        bits.hold_as_bits,
        views.sink_views,
        layouts.simplify_layouts,
    ),
    kernels=(
        *attention.KERNELS,
        *native_convolutions.KERNELS,
        *products.KERNELS,
        *native_correlations.KERNELS,
        convolutions.KERNEL,
        in_place.KERNEL,
        pooling.KERNEL,
        *copies.KERNELS,
        *bits.KERNELS,
        *exponentials.KERNELS,
        *halves.KERNELS,
        *indexing.KERNELS,
        *packed.KERNELS,
        *matmuls.KERNELS,
        *periodic.KERNELS,
        *reductions.KERNELS,
        slow_paths.KERNEL,
    ),
    memory=(
        in_place.read_before_patching,
        short_axes.flatten_short_axes,
        storing.store_shared_results,
        slow_paths.avoid_slow_paths,
        store_after_reading,
    ),
    is_fenced=True,
    patches_bits=True,
    prepared_bytes=TUNING.prepared_bytes,
    takes_addresses=_takes_addresses,
    shares_host_memory=True,
    connects_late=True,
    drops_labels=True,
    xla_options=options.xla_options,
    code_in=library.code_in,
    link=library.link,
)
