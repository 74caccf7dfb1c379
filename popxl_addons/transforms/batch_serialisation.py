"""Running a graph over the micro batches of a batch, with its data in streams and remote buffers.

A buffer is a table with one column for each step. A serialised graph is given a row, typically the
number of a layer, and does this:

    for step in range(steps):
        x = load(x_buffer, row * steps + step)
        y = graph(x, weights)
        store(x_buffer, (row + 1) * steps + step, y)
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

import popxl
from popxl import (
    DeviceToHostStream,
    Graph,
    HostToDeviceStream,
    RemoteBuffer,
    ReplicaGrouping,
    Tensor,
    ops,
)
from popxl.transforms.autodiff import ExpectedConnectionType
from popxl_addons import _core
from popxl_addons.graph import GraphWithNamedArgs
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.remote import create_remote_buffer
from popxl_addons.utils import suffix_graph_name

_RowOffset = int | Callable[[Tensor], Tensor] | None
_IoMode = Literal["compute", "io", "io_overlapped"]
RemoteBufferWithOffset = tuple[RemoteBuffer, _RowOffset]


@dataclass
class RemoteHandle:
    """Where a serialised graph finds or puts a tensor.

    Attributes:
        buffer: The table.
        row_offset: What is added to the row that the graph is given. None means row 0 always, and
            a function maps that row, an int32 tensor, to the one to use.
        shard_group: Replicas that have the same value, and each keep only a shard of it.
    """

    buffer: RemoteBuffer
    row_offset: _RowOffset = 0
    shard_group: ReplicaGrouping | None = None


_HandleLike = RemoteHandle | tuple[Any, ...]
_Source = HostToDeviceStream | RemoteHandle


@dataclass
class BatchSerialResult:
    """A serialised graph, and the handle that holds each stored tensor of the original."""

    graph: GraphWithNamedArgs
    stored_buffers: dict[Tensor, RemoteHandle]
    _passed_through: dict[Tensor, Tensor]

    def remap_tensors(self, ts: NamedTensors) -> NamedTensors:
        """Return `ts` with the inputs of the original graph replaced by those of `graph`."""
        return ts.map(lambda t: self._passed_through.get(t, t))


def batch_serial_buffer(
    t: Tensor, steps: int = 1, rows: int = 1, shard_group: ReplicaGrouping | None = None
) -> RemoteBuffer:
    """Return a table for tensors like `t`. It is sharded only if there is a `shard_group`."""
    shards = 1 if shard_group is None else shard_group.group_size
    return create_remote_buffer(t, steps * rows, shard_group, shards)


def batch_serialise(
    graph: GraphWithNamedArgs,
    steps: int,
    load_handles: Mapping[Tensor, HostToDeviceStream | _HandleLike],
    store_streams: Mapping[Tensor, DeviceToHostStream],
    store_buffers: Mapping[Tensor, _HandleLike],
    seed_input: Tensor | None = None,
    rows: int = 1,
    io_mode: _IoMode = "io",
) -> BatchSerialResult:
    """Return a graph that calls `graph` `steps` times, loading inputs and storing results.

    The new graph takes the row, then a seed if there is a `seed_input`, then the inputs that are
    not loaded. It has no outputs. Entries for tensors of other graphs are ignored.

    Args:
        graph: The graph for one step. It is not changed.
        steps: The number of steps.
        load_handles: The stream or handle that each of these inputs comes from. A handle may be
            given as a tuple.
        store_streams: The stream that each of these inputs or outputs is sent to.
        store_buffers: The handle that each of these is stored in. An input that came from a buffer
            is not stored again.
        seed_input: The input that gets a new seed at each step.
        rows: The number of rows that it will be called with. Buffers grow to fit.
        io_mode: How an IPU would overlap the transfers. All modes are the same here.
    """
    _check_settings(steps, rows, io_mode)
    inputs, visible = graph.graph.inputs, dict.fromkeys(graph.graph.inputs + graph.graph.outputs)
    sources = {t: _as_source(t, load_handles[t]) for t in inputs if t in load_handles}
    streams = {t: store_streams[t] for t in visible if t in store_streams}
    stored = {t: _as_handle(t, store_buffers[t]) for t in visible if t in store_buffers}
    already_held = {
        t: source
        for t, source in sources.items()
        if t in stored and isinstance(source, RemoteHandle) and t not in graph.graph.outputs
    }
    passed = [t for t in inputs if t not in sources and t != seed_input]
    if unnamed := [key for key, t in graph.args.to_dict().items() if t not in passed]:
        raise KeyError(
            f"The named inputs {unnamed} are loaded or are the seed, so the serialised graph "
            "cannot take them. Remove them from `graph.args`."
        )

    stores = {t: handle for t, handle in stored.items() if t not in already_held}
    step = _Step(graph.graph, steps, sources, streams, stores, seed_input, passed).build()
    for handle in (*sources.values(), *stores.values()):
        if isinstance(handle, RemoteHandle):
            handle.buffer.entries = max(handle.buffer.entries, steps * _rows_used(handle, rows))

    serialised = step.ir.create_empty_graph(suffix_graph_name(graph.graph.name, "batch_serial"))
    with _core.editing(serialised):
        row = popxl.graph_input((), popxl.int32, "batch/row")
        seeds = _seed_inputs(seed_input)
        outer = {t: _core.input_like(t, _core.is_by_ref(t)) for t in passed}
        ops.repeat(step, steps, 0, *seeds, row, *outer.values())
    wrapper = GraphWithNamedArgs(serialised, graph.args.remap(outer))
    return BatchSerialResult(wrapper, stored | already_held, outer)


def batch_serialise_fwd_and_grad(
    forward_graph: GraphWithNamedArgs,
    gradient_graph: GraphWithNamedArgs,
    named_inputs_for_grad_graph: NamedTensors,
    steps: int,
    load_handles: Mapping[Tensor, HostToDeviceStream | _HandleLike],
    store_streams: Mapping[Tensor, DeviceToHostStream],
    store_buffers: Mapping[Tensor, _HandleLike | ReplicaGrouping],
    seed_input: Tensor | None = None,
    rows: int = 1,
    io_mode: _IoMode = "io",
) -> tuple[BatchSerialResult, BatchSerialResult]:
    """Serialise a graph and its gradient graph, with the saved tensors going through buffers.

    The forward inputs in `named_inputs_for_grad_graph`, usually the weights, are not stored: they
    become named inputs of the gradient's loop. Other saved tensors use their handle in the dicts,
    or get a new buffer, sharded over the grouping that `store_buffers` may have for them.

    The dicts hold tensors of both graphs, and `load_handles` must have each provided gradient. The
    other arguments are those of `batch_serialise`. The gradient's loop takes no seed.
    """
    _check_settings(steps, rows, io_mode)
    info, named = gradient_graph.grad_graph_info, named_inputs_for_grad_graph.to_dict()
    saved: dict[Tensor, Tensor] = {}
    grad_loads: dict[Tensor, Any] = {}
    for t, connection in zip(gradient_graph.graph.inputs, info.expected_inputs, strict=False):
        if connection.connection_type is ExpectedConnectionType.Fwd:
            saved[t] = connection.fwd_tensor
        elif t in load_handles:
            grad_loads[t] = _as_source(t, load_handles[t])
        else:
            raise ValueError(
                f"The gradient of '{connection.fwd_tensor.name}' must come from a stream or a "
                f"buffer. Give `load_handles` an entry for {t}, of the gradient graph."
            )

    stores = {t: x for t, x in store_buffers.items() if not isinstance(x, ReplicaGrouping)}
    keys = {t: key for key, t in named.items()}
    weights: dict[str, Tensor] = {}
    reloaded: dict[Tensor, RemoteHandle] = {}
    for t, source in saved.items():
        if source in keys and keys[source] not in weights:
            weights[keys[source]] = t
        elif isinstance(load_handles.get(source), RemoteHandle | tuple):
            grad_loads[t] = reloaded[source] = _as_handle(source, load_handles[source])
        else:
            if source not in stores:
                group = store_buffers.get(source)
                assert isinstance(group, ReplicaGrouping | None)
                buffer = batch_serial_buffer(source, steps, rows, group)
                stores[source] = RemoteHandle(buffer, 0, group)
            grad_loads[t] = stores[source]

    forward = batch_serialise(
        forward_graph, steps, load_handles, store_streams, stores, seed_input, rows, io_mode
    )
    forward.stored_buffers = reloaded | forward.stored_buffers
    args = NamedTensors.from_dict(weights | gradient_graph.args.to_dict())
    gradient = GraphWithNamedArgs(gradient_graph.graph, args)
    backward = batch_serialise(
        gradient, steps, grad_loads, store_streams, stores, None, rows, io_mode
    )
    backward.graph.grad_graph_info = info
    return forward, backward


def _check_settings(steps: int, rows: int, io_mode: str) -> None:
    if steps < 1 or rows < 1:
        raise ValueError(f"`steps` is {steps} and `rows` is {rows}, but each must be at least 1.")
    if io_mode not in get_args(_IoMode):
        raise ValueError(f"`io_mode` is {io_mode!r}, but must be one of {get_args(_IoMode)}.")


def _as_source(t: Tensor, given: object) -> _Source:
    return given if isinstance(given, HostToDeviceStream) else _as_handle(t, given)


def _as_handle(t: Tensor, given: object) -> RemoteHandle:
    handle = RemoteHandle(*given) if isinstance(given, tuple) and len(given) in (2, 3) else given
    if not isinstance(handle, RemoteHandle) or not isinstance(handle.buffer, RemoteBuffer):
        raise TypeError(
            f"The handle of '{t.name}' is {given!r}. Use a RemoteHandle, a tuple of a buffer and a "
            "row offset, or for loading a HostToDeviceStream."
        )
    return handle


def _rows_used(handle: RemoteHandle, rows: int) -> int:
    if handle.row_offset is None:
        return 1
    return rows if callable(handle.row_offset) else rows + handle.row_offset


def _seed_inputs(seed_input: Tensor | None) -> list[Tensor]:
    return [] if seed_input is None else [popxl.graph_input((2,), popxl.uint32, "batch/seed")]


@dataclass
class _Step:
    """The body of the loop. It carries the step and the seed, and takes the row and `passed`."""

    graph: Graph
    steps: int
    sources: dict[Tensor, _Source]
    streams: dict[Tensor, DeviceToHostStream]
    stores: dict[Tensor, RemoteHandle]
    seed_input: Tensor | None
    passed: list[Tensor]

    def build(self) -> Graph:
        body = self.graph.ir.create_empty_graph(suffix_graph_name(self.graph.name, "step"))
        with _core.editing(body):
            self._step = popxl.graph_input((), popxl.int32, "batch/step")
            seeds = _seed_inputs(self.seed_input)
            self._row = popxl.graph_input((), popxl.int32, "batch/row")
            values = {t: _core.input_like(t, _core.is_by_ref(t)) for t in self.passed}
            popxl.graph_output(self._step + 1)
            if self.seed_input is not None:
                values[self.seed_input], next_seed = ops.split_random_seed(seeds[0])
                popxl.graph_output(next_seed)
            values |= {t: self._load(t, source) for t, source in self.sources.items()}
            results = ops.call(self.graph, inputs_dict=values)
            values.update(zip(self.graph.outputs, results, strict=True))
            for t, stream in self.streams.items():
                ops.host_store(stream, values[t])
            for t, handle in self.stores.items():
                self._store(values[t], handle)
        return body

    def _entry(self, handle: RemoteHandle) -> Tensor:
        offset = handle.row_offset
        if offset is None:
            return self._step
        # A function gets a copy, since it may work in place.
        row = offset(ops.identity(self._row)) if callable(offset) else self._row + offset
        return row * self.steps + self._step

    def _load(self, t: Tensor, source: _Source) -> Tensor:
        if isinstance(source, HostToDeviceStream):
            return ops.host_load(source, t.name)
        loaded = ops.remote_load(source.buffer, self._entry(source), t.name)
        if not _is_split(t, source):
            return loaded
        whole = ops.collectives.replicated_all_gather(loaded, group=source.shard_group)
        return whole if loaded.meta_shape else whole.reshape(t.shape)

    def _store(self, t: Tensor, handle: RemoteHandle) -> None:
        if _is_split(t, handle):
            t = ops.collectives.replica_sharded_slice(t, handle.shard_group)
        ops.remote_store(handle.buffer, self._entry(handle), t)


def _is_split(t: Tensor, handle: RemoteHandle) -> bool:
    """Whether the buffer holds a shard of `t`, rather than `t`."""
    return not t.meta_shape and handle.shard_group is not None and handle.shard_group.group_size > 1
