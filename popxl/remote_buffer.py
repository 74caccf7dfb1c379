"""Remote buffers: state that a program reads and writes one entry at a time."""

import math
import operator
from collections.abc import Iterable

from popxl import dtypes
from popxl._build.tensor_spec import as_shape, as_spec
from popxl.context import get_current_graph, get_ir
from popxl.core.ir import Buffer
from popxl.core.op import Shape
from popxl.replica_grouping import ReplicaGrouping
from popxl.tensor import Tensor


class RemoteBuffer:
    """On each replica, `entries` slots that each hold one tensor and last from run to run.

    Any graph of the Ir can use it, through `ops.remote_load` and `ops.remote_store`.
    """

    def __init__(
        self, tensor_shape: Iterable[int], tensor_dtype: dtypes.dtype, entries: int
    ) -> None:
        self._program = get_current_graph()._body.program
        shape, dtype, _ = as_spec(tensor_shape, tensor_dtype)
        self._buffer = Buffer(len(self._program.buffers) + 1, shape, dtype, _as_entries(entries))
        self._program.buffers.append(self._buffer)

    @property
    def remote_buffer_id(self) -> int:
        """A number that counts from 1 within the Ir."""
        return self._buffer.id

    @property
    def tensor_shape(self) -> Shape:
        """The shape of one entry."""
        return self._buffer.shape

    @property
    def tensor_dtype(self) -> dtypes.dtype:
        """The element type."""
        return self._buffer.dtype

    @property
    def entries(self) -> int:
        """The number of slots. It can be changed until a Session is made."""
        return self._buffer.entries

    @entries.setter
    def entries(self, entries: int) -> None:
        self._buffer.entries = _as_entries(entries)

    @property
    def meta_shape(self) -> Shape:
        """The shape of the whole, if the entries are shards; otherwise `()`."""
        return self._buffer.meta_shape

    @meta_shape.setter
    def meta_shape(self, shape: Iterable[int]) -> None:
        self._buffer.meta_shape = as_shape(shape)

    def set_remote_buffer_info(
        self, tensor_dtype: dtypes.dtype, tensor_shape: Iterable[int], entries: int
    ) -> None:
        """Replace the dtype, the shape and the number of entries, until a Session is made."""
        if self._program.has_session:
            raise RuntimeError(f"{self} cannot change once the Ir has a Session. Build a new Ir.")
        shape, dtype, _ = as_spec(tensor_shape, tensor_dtype)
        self.entries = entries
        self._buffer.shape, self._buffer.dtype = shape, dtype

    def validate_tensor_matches_buffer(self, t: Tensor, num_shards: int = 1) -> None:
        """Raise ValueError unless `t` has the type of an entry, or of the whole if sharded."""
        shape = self.tensor_shape if num_shards == 1 else self.meta_shape
        if t.shape != shape or t.dtype is not self.tensor_dtype:
            raise ValueError(
                f"Tensor {t.id} does not match buffer. It is {t.dtype.name} of shape {t.shape}, "
                f"but the buffer holds {self.tensor_dtype.name} of shape {shape}."
            )

    def __repr__(self) -> str:
        return (
            f"RemoteBuffer[id={self.remote_buffer_id} {self.tensor_dtype} {self.tensor_shape} "
            f"entries={self.entries}]"
        )


def _as_entries(entries: int) -> int:
    if entries < 1:
        raise ValueError(f"Entries must be a non-zero, positive integer, but got {entries}.")
    return operator.index(entries)


def remote_buffer(
    tensor_shape: Iterable[int], tensor_dtype: dtypes.dtype, entries: int = 1
) -> RemoteBuffer:
    """Add a remote buffer to the current Ir."""
    return RemoteBuffer(tensor_shape, tensor_dtype, entries)


def replica_sharded_buffer(
    shape: Iterable[int],
    dtype: dtypes.dtype,
    replica_grouping: ReplicaGrouping | None = None,
    shard_over: int | None = None,
    entries: int = 1,
) -> RemoteBuffer:
    """Add a remote buffer whose entries are flat shards of tensors.

    Args:
        shape: The shape on the host, so with a leading axis for the groups if there are several.
        dtype: The element type.
        replica_grouping: The replicas that share one tensor. By default, all.
        shard_over: The number of shards, which must divide the group size. By default, that size.
        entries: The number of slots.
    """
    grouping = replica_grouping or get_ir().replica_grouping()
    whole = as_shape(shape)[1 if grouping.num_groups > 1 else 0 :]
    members = grouping.const_rg.group_size
    shards = members if shard_over is None else operator.index(shard_over)
    if shards < 1 or members % shards:
        raise ValueError(f"`shard_over` is {shards}, but must divide the group size, {members}.")
    buffer = RemoteBuffer((-(-math.prod(whole) // shards),), dtype, entries)
    buffer._buffer.meta_shape, buffer._buffer.shards = whole, shards
    return buffer
