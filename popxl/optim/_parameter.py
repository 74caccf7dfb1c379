"""One variable as an optimizer sees it: which part each replica updates, and where its state is."""

from dataclasses import dataclass

import numpy as np

from popxl import dtypes, ops
from popxl._build import variables
from popxl.context import get_current_context
from popxl.ops import collectives, var_updates
from popxl.ops.utils import cast_if_needed
from popxl.remote_buffer import RemoteBuffer, remote_buffer, replica_sharded_buffer
from popxl.tensor import Tensor, Variable


@dataclass(frozen=True)
class State:
    """A variable of an optimizer, and the tensor or the remote buffer that a replica has of it."""

    variable: Variable
    place: Tensor | RemoteBuffer

    def load(self) -> Tensor:
        """Return the tensor to update in place."""
        return self.place if isinstance(self.place, Tensor) else ops.remote_load(self.place, 0)

    def store(self, loaded: Tensor) -> None:
        """Keep what has been written to the result of `load`."""
        if isinstance(self.place, RemoteBuffer):
            ops.remote_store(self.place, 0, loaded)


class Parameter:
    """A variable that is trained. A replica works on its *part*: all of it, or a flat shard.

    Attributes:
        dtype: What the update is computed in, and the state is stored in.
        parts: The number of different parts that the replicas have.
    """

    def __init__(self, variable: Variable, is_sharded: bool, is_remote: bool) -> None:
        self.variable, self._is_remote = variable, is_remote
        self.dtype = dtypes.float64 if variable.dtype is dtypes.float64 else dtypes.float32
        self.state: dict[str, State] = {}
        grouping = variable.replica_grouping
        # None goes on meaning all replicas if their number is set later.
        self._group = grouping if variable._weight.assignment else None
        shards = grouping.const_rg.group_size if is_sharded and variable.shape else 1
        self._shard_group = grouping.const_rg if shards > 1 else None
        self.parts = grouping.num_groups * shards

    def add_state(self, key: str, data: np.ndarray | None = None) -> None:
        """Add a variable like this one, which starts as `data` or as zeros."""
        shape, dtype, group = self.variable.shape_on_host, self.dtype, self._group
        data = np.zeros(shape, dtype.as_numpy()) if data is None else data
        # An open name scope is added again.
        name = f"{self.variable.name.removeprefix(get_current_context()._prefix)}.{key}"
        place: Tensor | RemoteBuffer
        if self._shard_group and self._is_remote:
            place = replica_sharded_buffer(shape, dtype, group)
            add = variables.remote_replica_sharded_variable
            handle = add(data, place, 0, dtype, name, replica_grouping=group)
        elif self._is_remote:
            place = remote_buffer(self.variable.shape, dtype)
            handle = variables.remote_variable(data, place, 0, dtype, name, replica_grouping=group)
        elif self._shard_group:
            add_sharded = variables.replica_sharded_variable
            handle, place = add_sharded(data, dtype, name, replica_grouping=group)
        else:
            handle = place = variables.variable(data, dtype, name, replica_grouping=group)
        self.state[key] = State(handle, place)

    def averaged(self, grad: Tensor) -> Tensor:
        """Return this replica's part of the mean of `grad` over those that share the variable."""
        grad = cast_if_needed(grad, self.dtype)
        if self._shard_group and self.variable.replica_grouping.is_const:
            return collectives.replicated_reduce_scatter(grad, "mean", self._group, True)
        return self._part(collectives.replicated_all_reduce(grad, "mean", self._group))

    def weight(self, state: dict[str, Tensor]) -> Tensor:
        """Return this replica's part of the variable, in full precision."""
        stored = self._part(self.variable)
        widened = cast_if_needed(stored, self.dtype)
        if (master := state.get("master")) is None:
            return widened
        # A variable that was loaded or written since the last step wins over its master.
        is_current = ops.equal(ops.cast(master, stored.dtype), stored)
        return var_updates.copy_var_update_(master, ops.where(is_current, master, widened))

    def move(self, state: dict[str, Tensor], direction: Tensor, rate: float | Tensor) -> None:
        """Subtract `rate * direction`, given this replica's part of that."""
        if (master := state.get("master")) is None:
            ops.scaled_add_(self.variable, self._whole(direction), b=-rate)
        else:
            rounded = ops.cast(ops.scaled_add_(master, direction, b=-rate), self.variable.dtype)
            var_updates.copy_var_update_(self.variable, self._whole(rounded))

    def _part(self, whole: Tensor) -> Tensor:
        group = self._shard_group
        return collectives.replica_sharded_slice(whole, group) if group else whole

    def _whole(self, part: Tensor) -> Tensor:
        group = self._shard_group
        return collectives.replicated_all_gather(part, group=group) if group else part
