"""Remote buffers for trees of variables, and moving whole trees in and out of them."""

import numbers
from collections.abc import Mapping

import popxl
from popxl import RemoteBuffer, ReplicaGrouping, Tensor, TensorSpec, ops
from popxl_addons import _core
from popxl_addons._mapped_graph import tile_set
from popxl_addons.dot_tree import DotTree
from popxl_addons.graph import GraphWithNamedArgs
from popxl_addons.named_replica_grouping import _or_all_replicas
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.variable_factory import NamedVariableFactories, _shard_count, _shard_shape

_ShardCounts = bool | int | Mapping[str, int]


class NamedRemoteBuffers(DotTree[RemoteBuffer]):
    """A tree of remote buffers."""


def create_remote_buffer(
    spec: TensorSpec | Tensor,
    entries: int = 1,
    replica_group: ReplicaGrouping | None = None,
    shard_over: int | None = None,
) -> RemoteBuffer:
    """Return a buffer for tensors like `spec`, each split into `shard_over` flat shards.

    By default it is sharded over all of `replica_group`, and that is all replicas. A `spec` that
    is a shard already is taken as it is.
    """
    shards = 1 if spec.meta_shape else _shard_count(replica_group, shard_over)
    if shards <= 1:
        buffer = RemoteBuffer(spec.shape, spec.dtype, entries)
        buffer.meta_shape = spec.meta_shape or ()
        return buffer
    _shard_shape(tuple(spec.shape), shards)  # The core would pad an uneven split.
    group = _or_all_replicas(replica_group)
    host_shape = (group.num_groups, *spec.shape) if group.num_groups > 1 else spec.shape
    return popxl.replica_sharded_buffer(host_shape, spec.dtype, group, shards, entries)


def named_buffers(tensors: NamedTensors, entries: int = 1) -> NamedRemoteBuffers:
    """Return a buffer for each tensor, with its shape, dtype and meta shape."""
    leaves = tensors.to_dict().items()
    return NamedRemoteBuffers.from_dict(
        {key: create_remote_buffer(t, entries, shard_over=1) for key, t in leaves}
    )


def named_variable_buffers(
    factories: NamedVariableFactories, entries: int = 1, shard_over_dict: _ShardCounts = True
) -> NamedRemoteBuffers:
    """Return a buffer for each factory, to hold `entries` of its variables.

    Args:
        factories: The factories.
        entries: The number of entries of each buffer.
        shard_over_dict: The number of shards: True for each factory's group size, False for 1, an
            int, or a mapping from dotted keys. A key that it lacks gets the group size.
    """
    if not isinstance(shard_over_dict, numbers.Integral | Mapping):
        raise ValueError(
            f"`shard_over_dict` must be a bool, an int or a mapping, not {shard_over_dict!r}."
        )
    buffers = {}
    for key, factory in factories.to_dict().items():
        group = factory.replica_grouping
        shards = _shards_of(key, group.group_size, shard_over_dict)
        try:
            buffers[key] = create_remote_buffer(_core.spec_of(factory), entries, group, shards)
        except ValueError as error:
            raise ValueError(f"There can be no buffer for '{key}'. {error}") from None
    return NamedRemoteBuffers.from_dict(buffers)


def _shards_of(key: str, members: int, counts: _ShardCounts) -> int:
    if isinstance(counts, Mapping):
        return counts.get(key, members)
    if isinstance(counts, bool):
        return members if counts else 1
    if not 1 <= counts <= members:
        raise ValueError(
            f"`shard_over_dict` is {counts}, but must be between 1 and {members}, the group size "
            f"of '{key}'."
        )
    return counts


def load_remote(
    buffers: NamedRemoteBuffers, entry: int | Tensor = 0, use_io_tiles: bool = False
) -> NamedTensors:
    """Return a copy of `entry` of each buffer."""
    keys, homes = buffers.unpack()
    with tile_set(use_io_tiles):
        loaded = [ops.remote_load(b, entry, key) for key, b in zip(keys, homes, strict=True)]
    return NamedTensors.pack(keys, loaded)


def store_remote(
    buffers: NamedRemoteBuffers,
    tensors: NamedTensors,
    entry: int | Tensor = 0,
    use_io_tiles: bool = False,
) -> None:
    """Store each tensor in `entry` of the buffer with its key, if there is one."""
    with tile_set(use_io_tiles):
        for key, buffer in zip(*buffers.unpack(), strict=True):
            if key in tensors:
                ops.remote_store(buffer, entry, tensors[key])


def load_remote_graph(
    buffers: NamedRemoteBuffers, entries: int = 1, use_io_tiles: bool = False
) -> tuple[GraphWithNamedArgs, list[str]]:
    """Return a graph from an entry's number to that entry of each buffer, and its outputs' keys.

    Each buffer grows to at least `entries`.
    """
    _reserve(buffers, entries)
    with _core.editing(popxl.gir().create_empty_graph("load_remote")) as graph:
        keys, loaded = load_remote(buffers, _entry_input(), use_io_tiles).unpack()
        for t in loaded:
            popxl.graph_output(t)
    return GraphWithNamedArgs(graph), list(keys)


def store_remote_graph(
    buffers: NamedRemoteBuffers, entries: int = 1, use_io_tiles: bool = False
) -> GraphWithNamedArgs:
    """Return a graph that takes an entry's number, and stores its named inputs in that entry.

    Each buffer grows to at least `entries`.
    """
    _reserve(buffers, entries)
    keys, homes = buffers.unpack()
    with _core.editing(popxl.gir().create_empty_graph("store_remote")) as graph:
        entry = _entry_input()
        inputs = (
            popxl.graph_input(b.tensor_shape, b.tensor_dtype, key, meta_shape=b.meta_shape)
            for key, b in zip(keys, homes, strict=True)
        )
        args = NamedTensors.pack(keys, inputs)
        store_remote(buffers, args, entry, use_io_tiles)
    return GraphWithNamedArgs(graph, args)


def _entry_input() -> Tensor:
    """The name is no key's, so each other input can be called by its key."""
    return popxl.graph_input((), popxl.int32, "remote/entry")


def _reserve(buffers: NamedRemoteBuffers, entries: int) -> None:
    for buffer in buffers.values_flat():
        buffer.entries = max(buffer.entries, entries)
