"""The four ways to make a variable: plain or remote, whole or sharded over replicas."""

import math
import operator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from popxl.core.host_copy import HostCopy
from popxl import dtypes
from popxl._base import pages
from popxl._base.log import Logger
from popxl.context import get_current_context
from popxl.core.ir import Buffer, Kind, Program, Slot, Weight
from popxl.core.op import Spec
from popxl.errors import PopartError
from popxl.remote_buffer import RemoteBuffer, replica_sharded_buffer
from popxl.replica_grouping import ReplicaGrouping, ranks_of
from popxl.tensor import Tensor, Variable
from popxl._build.conversion import to_numpy_exactly
from collections.abc import Iterable
from popxl._build.tensor_spec import as_shape

RetrievalMode = Literal["one_per_group", "all_replicas"]

_log = Logger("python")


def variable(
    data: Any = None,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    retrieval_mode: RetrievalMode | None = None,
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
    *,
    shape: Iterable[int] | None = None,
) -> Variable:
    """Add a tensor to the main graph that keeps its content from run to run.

    It can be made in an entry point too, and every entry point can use it.

    Args:
        data: The first value, with a leading axis for the groups if there are several. It is
            copied, unless it is a `np.memmap`: that becomes the host copy.
        dtype: The element type. By default it is inferred.
        name: The name, which is also its key in a checkpoint.
        downcast: Whether an inferred 64-bit type is narrowed to 32 bits.
        replica_grouping: Which replicas start with the same value. By default, all.
        retrieval_mode: Whether one replica of each group is read back (default), or all.
        log2_scale: For a float8 `dtype`, `data` is multiplied by `2**log2_scale` first.
        nan_on_overflow: For a float8 `dtype`, whether overflow gives NaN (default) or saturates.
        shape: In place of `data`, the shape that it would have. The variable is then zeros of
            `dtype` (by default float32), which take no memory until they are written.
    """
    host = _first_value(data, shape, dtype, downcast, log2_scale, nan_on_overflow)
    return _Draft(host, name, replica_grouping, retrieval_mode).add(is_declared=data is None)


def remote_variable(
    data: Any,
    remote_buffer: RemoteBuffer,
    offset: int = 0,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    retrieval_mode: RetrievalMode | None = "one_per_group",
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
    *,
    shape: Iterable[int] | None = None,
) -> Variable:
    """Add a variable that lives in entry `offset` of `remote_buffer`.

    The result is a handle for the Session only: the program reaches the data with
    `ops.remote_load` and `ops.remote_store`. The other arguments are those of `variable`. With a
    `shape`, pass None as `data`.
    """
    host = _first_value(data, shape, dtype, downcast, log2_scale, nan_on_overflow)
    draft = _Draft(host, name, replica_grouping, retrieval_mode)
    slot = draft.slot_in(remote_buffer, offset)
    elements, room = math.prod(draft.spec.shape), math.prod(slot.buffer.shape)
    sizes = f"{draft} has {elements} elements, but an entry of {remote_buffer} has {room}"
    if elements != room and not draft.is_repeated_for_replicas(slot.buffer.shape):
        raise ValueError(f"{sizes}. Give the buffer the variable's shape, {draft.spec.shape}.")
    if elements > room:
        _log.warn(f"{sizes}. Only the first of its equal rows is transferred.")
    return draft.add(slot)


def remote_replica_sharded_variable(
    data: Any,
    remote_buffer: RemoteBuffer,
    offset: int = 0,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    retrieval_mode: RetrievalMode | None = "one_per_group",
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Variable:
    """Add a remote variable of which each replica of a group holds one flat shard.

    Make the buffer with `replica_sharded_buffer`. The arguments are those of `remote_variable`.
    """
    host = _host_copy(data, dtype, downcast, log2_scale, nan_on_overflow)
    draft = _Draft(host, name, replica_grouping, retrieval_mode)
    draft.require_replicas()
    slot = draft.slot_in(remote_buffer, offset)
    if slot.buffer.meta_shape not in ((), draft.spec.shape):
        raise ValueError(
            f"{draft} has shape {draft.spec.shape}, but {remote_buffer} holds shards of shape "
            f"{slot.buffer.meta_shape}. Use a buffer of its own."
        )
    pieces = draft.pieces_in(slot.buffer)
    slot.buffer.meta_shape = draft.spec.shape
    return draft.add(slot, pieces)


def replica_sharded_variable(
    data: Any,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    shard_over: int | None = None,
    retrieval_mode: RetrievalMode | None = "one_per_group",
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> tuple[Variable, Tensor]:
    """Add a variable that is flattened and split over `shard_over` replicas of each group.

    The other arguments are those of `variable`.

    Returns:
        The handle for the Session, and this replica's shard for the program. The shard keeps its
        content from run to run, so in-place ops on it update the variable.
    """
    host = _host_copy(data, dtype, downcast, log2_scale, nan_on_overflow)
    draft = _Draft(host, name, replica_grouping, retrieval_mode)
    draft.require_replicas()
    layout = replica_sharded_buffer(
        host.shape, draft.spec.dtype, replica_grouping, shard_over
    )._buffer
    handle = draft.add(pieces=draft.pieces_in(layout))
    spec = Spec(layout.shape, layout.dtype, layout.meta_shape)
    shard = draft.program.main.add_value(f"{handle.name}_rts", spec, Kind.SHARD)
    handle._weight.location = shard
    return handle, Tensor._of(shard)


def _first_value(
    data: Any, shape: Iterable[int] | None, dtype: dtypes.dtype | None, *conversion: Any
) -> np.ndarray:
    if (data is None) == (shape is None):
        raise TypeError("A variable takes either `data`, or a `shape` for zeros.")
    if shape is None:
        return _host_copy(data, dtype, *conversion)
    dtype = dtypes.dtype.as_dtype(dtype or dtypes.float32)
    return pages.zeros(as_shape(shape), dtype.as_numpy(), is_writable=False)


def _host_copy(
    data: Any,
    dtype: dtypes.dtype | None,
    downcast: bool,
    log2_scale: int | None,
    nan_on_overflow: bool | None,
) -> np.ndarray:
    array = to_numpy_exactly(data, dtype, downcast, False, log2_scale, nan_on_overflow)
    return array if isinstance(data, np.memmap) else pages.copy_of(array)


@dataclass
class _Draft:
    """A variable that is checked in full before anything is added to the Ir."""

    host: np.ndarray
    name: str | None
    grouping: ReplicaGrouping | None
    retrieval_mode: str | None

    def __post_init__(self) -> None:
        context = get_current_context()
        body = context.graph._body
        self.program: Program = body.program
        self.full_name = context._scoped(self.name)
        if not body.is_root:
            raise ValueError(
                f"{self} cannot be made in {body}. Make it in the main graph, and pass it in "
                "through `popxl.graph_input`."
            )
        if self.retrieval_mode not in (None, "one_per_group", "all_replicas"):
            raise ValueError(
                f"`retrieval_mode` is {self.retrieval_mode!r}, but must be 'one_per_group' or "
                "'all_replicas'."
            )
        if not isinstance(self.grouping, ReplicaGrouping | None):
            raise TypeError(f"`replica_grouping` must be a ReplicaGrouping, not {self.grouping!r}.")
        shape = self.host.shape
        if self.grouping and self.grouping.num_groups > 1:
            if shape[:1] != (self.grouping.num_groups,):
                raise PopartError(
                    f"{self} has data of shape {shape}, but its first axis must have one row for "
                    f"each of the {self.grouping.num_groups} groups of {self.grouping}."
                )
            shape = shape[1:]
        self.spec = Spec(shape, dtypes.dtype.as_dtype(self.host.dtype))

    def __str__(self) -> str:
        return f"Variable '{self.full_name}'"

    def require_replicas(self) -> None:
        if self.program.replicas == 1:
            raise ValueError(
                f"{self} cannot be sharded, as the Ir has one replica. Set "
                "`ir.replication_factor` first, or use an unsharded variable."
            )

    def slot_in(self, buffer: RemoteBuffer, offset: int) -> Slot:
        if not isinstance(buffer, RemoteBuffer):
            raise TypeError(f"`remote_buffer` must be a RemoteBuffer, not {buffer!r}.")
        if buffer._program is not self.program:
            raise ValueError(f"{buffer} belongs to another Ir. Make a buffer in this one.")
        if buffer.tensor_dtype is not self.spec.dtype:
            raise ValueError(
                f"{self} is {self.spec.dtype}, which {buffer} does not hold. Pass the buffer's "
                "dtype as `dtype`."
            )
        if not 0 <= offset < buffer.entries:
            raise ValueError(
                f"{self} has offset {offset}, which is outside {buffer}. Raise its `entries` first."
            )
        return Slot(buffer._buffer, operator.index(offset))

    def is_repeated_for_replicas(self, shape: tuple[int, ...]) -> bool:
        """Whether the data is one row of `shape`, given once for each replica."""
        if self.spec.shape != (self.program.replicas, *shape):
            return False
        size = math.prod(shape) * self.host.itemsize
        rows = self.host.reshape(-1).view(np.uint8).reshape(-1, self.program.replicas, size)
        return bool((rows == rows[:, :1]).all())

    def pieces_in(self, buffer: Buffer) -> tuple[int, ...]:
        """Return the shard that each replica holds. A hand-made buffer gets the fewest that fit."""
        grouping = (self.grouping or self.program.handle.replica_grouping()).const_rg
        members, elements = grouping.group_size, math.prod(self.spec.shape)
        for shards in [buffer.shards] if buffer.shards else range(1, members + 1):
            if members % shards == 0 and shards * math.prod(buffer.shape) >= elements:
                return tuple(rank % shards for rank in ranks_of(grouping._assignment))
        raise ValueError(
            f"{self} has {elements} elements, which do not fit into shards of shape {buffer.shape} "
            f"over groups of {members}. Make the buffer with `popxl.replica_sharded_buffer`."
        )

    def add(self, slot: Slot | None = None, pieces: tuple[int, ...] | None = None, is_declared: bool = False) -> Variable:
        value = self.program.main.add_value(self.full_name, self.spec, Kind.VARIABLE)
        if isinstance(self.host, np.memmap) and self.grouping and not self.grouping.is_const:
            _log.warn(
                f"For variable '{value.name}' you have passed np.memmap data and a non-const "
                "replica grouping. On an IPU, the file would not be updated. Here it is."
            )
        assignment = self.grouping._assignment if self.grouping else None
        all_replicas = self.retrieval_mode == "all_replicas"
        self.program.weights[value] = Weight(
            value, HostCopy(self.host, is_declared), slot or value, assignment, all_replicas, pieces
        )
        return Tensor._of(value)
