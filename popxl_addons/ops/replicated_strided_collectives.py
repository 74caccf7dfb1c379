"""Collectives over groups of any stride.

`op` is "add" or "mean". A `group` of None is all replicas.
"""

from typing import Literal

from popxl import ReplicaGrouping, Tensor, ops
from popxl.ops.collectives.collectives import CollectiveOps
from popxl_addons._mapped_graph import mapped_graph
from popxl_addons.graph import GraphWithNamedArgs
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.ops._all_reduce import (
    all_reduce_identical_grad_inputs,
    all_reduce_identical_inputs,
    emit_all_reduce,
    one_of,
)

__all__ = [
    "replicated_all_gather_strided",
    "replicated_all_reduce_strided",
    "replicated_all_reduce_strided_graph",
    "replicated_all_reduce_strided_identical_grad_inputs",
    "replicated_all_reduce_strided_identical_inputs",
    "replicated_reduce_scatter_strided",
]

_REDUCTIONS = ("add", "mean")


def replicated_all_reduce_strided(
    t: Tensor, op: CollectiveOps = "add", group: ReplicaGrouping | None = None
) -> Tensor:
    """Return the reduction of `t` over each `group`. The gradients are reduced in the same way."""
    return ops.collectives.replicated_all_reduce(t, one_of(op, *_REDUCTIONS), group)


def replicated_all_reduce_strided_identical_inputs(
    t: Tensor, op: CollectiveOps = "add", group: ReplicaGrouping | None = None
) -> Tensor:
    """Return a copy of this replica's `t`. Only the gradients are reduced over each `group`."""
    return emit_all_reduce(all_reduce_identical_inputs, t, one_of(op, *_REDUCTIONS), group)


def replicated_all_reduce_strided_identical_grad_inputs(
    t: Tensor, op: CollectiveOps = "add", group: ReplicaGrouping | None = None
) -> Tensor:
    """Return the reduction of `t` over each `group`. Each replica's gradient passes through."""
    return emit_all_reduce(all_reduce_identical_grad_inputs, t, one_of(op, *_REDUCTIONS), group)


def replicated_all_reduce_strided_graph(
    tensors: NamedTensors,
    op: CollectiveOps = "add",
    group: ReplicaGrouping | None = None,
    use_io_tiles: bool = False,
) -> tuple[GraphWithNamedArgs, list[str]]:
    """Return a graph that all-reduces tensors like `tensors`, and the sorted keys of its outputs.

    Its inputs are named arguments with the same keys. `use_io_tiles` has no effect.
    """
    return mapped_graph(
        "replica_reduce", tensors, lambda key, t: replicated_all_reduce_strided(t, op, group)
    )


def replicated_reduce_scatter_strided(
    t: Tensor,
    op: CollectiveOps = "add",
    group: ReplicaGrouping | None = None,
    configure_output_for_replicated_tensor_sharding: bool = False,
) -> Tensor:
    """Reduce `t` over each `group`, and give each member a flat piece, padded with zeros.

    If it is configured for sharding, the piece has `t`'s shape as its `meta_shape`.
    """
    return ops.collectives.replicated_reduce_scatter(
        t, one_of(op, *_REDUCTIONS), group, configure_output_for_replicated_tensor_sharding
    )


def replicated_all_gather_strided(
    t: Tensor, group: ReplicaGrouping | None = None, *, grad: Literal["slice", "sum"] | None = None
) -> Tensor:
    """Return the `t` of all members of each `group` in order: flat, or shaped as `t.meta_shape`.

    `grad` is that of `replicated_all_gather`.
    """
    return ops.collectives.replicated_all_gather(
        t, group=group, output_shape="meta_shape", grad=grad
    )
