"""Replicated tensor sharding: each member of a group holds one flat piece of a tensor."""

import math

import popxl
from popxl import ReplicaGrouping, Tensor, TensorSpec, ops
from popxl.ops.collectives.collectives import CollectiveOps
from popxl_addons import _core
from popxl_addons._mapped_graph import mapped_graph, tile_set
from popxl_addons.graph import GraphWithNamedArgs
from popxl_addons.named_replica_grouping import (
    NamedReplicaGrouping,
    _or_all_replicas,
    fill_none_group,
)
from popxl_addons.named_tensors import NamedTensors


def replica_sharded_spec(t: Tensor, shard_over: ReplicaGrouping | None) -> TensorSpec:
    """Return the spec of one shard of `t`, or `t`'s own if it cannot be split evenly."""
    ir = t.ir if isinstance(t, Tensor) else None
    members = (shard_over or (ir or popxl.gir()).replica_grouping()).group_size
    spec, size = _core.spec_of(t), math.prod(t.shape)
    if spec.meta_shape or members == 1 or size % members:
        return spec
    return TensorSpec((size // members,), spec.dtype, spec.shape)


def gather_replica_sharded_tensor(
    t: Tensor, use_io_tiles: bool = False, replica_group: ReplicaGrouping | None = None
) -> Tensor:
    """Return the whole of which `t` is a shard, or `t` if it is none.

    With `use_io_tiles`, `t` is on the IO tiles, and the result is a copy on the compute tiles.
    """
    if t.meta_shape:
        with tile_set(use_io_tiles):
            t = ops.collectives.replicated_all_gather(t, group=replica_group)
    return ops.io_tile_copy(t) if use_io_tiles else t


def reduce_replica_sharded_tensor(
    t: Tensor,
    op: CollectiveOps = "add",
    replica_group: ReplicaGrouping | None = None,
    shard_group: ReplicaGrouping | None = None,
) -> Tensor:
    """Reduce `t` over `replica_group`, and return this replica's shard of the result.

    It is sharded over `shard_group` (by default, the same group) as `replica_sharded_spec` says.
    """
    group = _or_all_replicas(replica_group)
    shard_group = fill_none_group(shard_group, group)
    is_split = replica_sharded_spec(t, shard_group) != t.spec
    if is_split and shard_group == group:
        return ops.collectives.replicated_reduce_scatter(t, op, group, True)
    t = ops.collectives.replicated_all_reduce(t, op, group)
    return ops.collectives.replica_sharded_slice(t, shard_group) if is_split else t


def all_gather_replica_sharded_graph(
    tensors: NamedTensors,
    use_io_tiles: bool = False,
    replica_groups: NamedReplicaGrouping | None = None,
) -> tuple[GraphWithNamedArgs, list[str]]:
    """Return a graph that gathers tensors like these, each in its group, and its outputs' keys."""
    groups = {
        key: _or_all_replicas(None if replica_groups is None else replica_groups[key]).const_rg
        for key in tensors.keys_flat()
    }

    def gather(key: str, t: Tensor) -> Tensor:
        return gather_replica_sharded_tensor(t, use_io_tiles, groups[key])

    return mapped_graph("all_gather", tensors, gather)


def reduce_replica_sharded_graph(
    tensors: NamedTensors,
    op: CollectiveOps = "add",
    use_io_tiles: bool = False,
    shard_groups: NamedReplicaGrouping | None = None,
    replica_group: ReplicaGrouping | None = None,
) -> tuple[GraphWithNamedArgs, list[str]]:
    """Return a graph that reduces and shards tensors like these, and its outputs' keys.

    A key that `shard_groups` lacks is sharded over `replica_group`. With `use_io_tiles` the
    results are on the IO tiles.
    """

    def reduce(key: str, t: Tensor) -> Tensor:
        shard_group = shard_groups[key] if shard_groups and key in shard_groups else None
        with tile_set(use_io_tiles):
            t = ops.io_tile_copy(t) if use_io_tiles else t
            return reduce_replica_sharded_tensor(t, op, replica_group, shard_group)

    return mapped_graph("replica_reduce", tensors, reduce)
