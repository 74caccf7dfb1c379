"""What all kinds of storage share: an array that is laid out over devices and replicas."""

import abc
import ctypes
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import make_single_device_sharding

from popxl.core.ir import Slot, Weight
from popxl.lowering.computation import Computation
from popxl.lowering.pipeline import State
from popxl.lowering.replicas.axes import holders, row_of
from popxl.lowering.target import HOST_MEMORY
from popxl.runtime.devices.downloads import pinned
from popxl.runtime.distributed import job
from popxl.runtime.storage.weight_layout import ContentOf, stacked


class Storage(abc.ABC):
    """The owner of one piece of state on the devices.

    Attributes:
        array: What executables take. It is None while detached, and once a failure has lost it.
    """

    def __init__(self, state: State, computation: Computation) -> None:
        self._temp, self._computation = computation.held_as(state), computation
        self._state = state
        self._placement, self._type = computation.lowered.placement, computation.state_type(state)
        self.array: Any = None

    @abc.abstractmethod
    def upload(self, weights: Sequence[Weight]) -> None:
        """Set `weights`, which live here, from their host copies. Call it in 64-bit mode.

        Other content stays. If there is no array, it starts afresh.
        """

    def release(self) -> None:
        """Free the array."""
        self.array = None

    def host_bytes(self, weights: Sequence[Weight]) -> int:
        """Return how much of the host's memory an upload of `weights` would take."""
        is_on_host = (
            self._computation.target.shares_host_memory
            or self._type.sharding.memory_kind == HOST_MEMORY
        )
        share = len(self._own_devices) / self._placement.devices
        return int(is_on_host * share * math.prod(self._type.shape) * self._type.dtype.itemsize)

    def memory(self) -> object:
        """Return what a run uses without XLA's knowledge, and so must outlive the run."""
        return None

    def for_a_trial(self) -> Array:
        """Return an array that a run can consume and write, and leave this one as it is."""
        parts = [shard.data for shard in self.array.addressable_shards]
        with jax.enable_x64(True):
            blocks = [jax.device_put(part, part.sharding, may_alias=False) for part in parts]
            copy = jax.make_array_from_single_device_arrays(
                self.array.shape, self.array.sharding, blocks
            )
        return copy.block_until_ready()

    def end_trials(self) -> None:  # noqa: B027
        """Free what those needed."""

    def contents(self, weight: Weight) -> ContentOf:
        """Return a function from a replica to its part of `weight`.

        The parts may be views of device memory. While one lives, a run copies instead of donating.
        With several instances, all must ask for the same parts in the same order.
        """
        own = self.own_contents(weight)
        if self._placement.instances == 1:
            return own
        job.exchange(f"download '{weight.value.name}'")
        shape, dtype = (
            self._state.temp.shape[isinstance(weight.location, Slot) :],
            self._state.temp.dtype,
        )

        def content(replica: int) -> np.ndarray:
            data = own(replica) if replica in self.own_replicas else None
            return job.broadcast(data, shape, dtype._native)

        return content

    def own_contents(self, weight: Weight) -> ContentOf:
        """Like `contents`, but for `own_replicas` only, and so without the other instances."""
        blocks = {shard.device: shard.data for shard in self.array.addressable_shards}
        slot = (weight.location.offset,) if isinstance(weight.location, Slot) else ()
        reader = functools.cache(lambda device: self._reader(blocks[device]))

        def content(replica: int) -> np.ndarray:
            device = self._own_devices[replica // self._placement.fold]
            has_rows = blocks[device].ndim > len(self._temp.shape)
            row = (row_of(self._temp.varying, replica),) if has_rows else ()
            return reader(device)(*row, *slot).view(self._temp.dtype._native)

        return content

    @functools.cached_property
    def own_replicas(self) -> list[int]:
        """The replicas that this process holds."""
        fold = self._placement.fold
        return [position * fold + i for position in self._own_devices for i in range(fold)]

    @functools.cached_property
    def _own_devices(self) -> dict[int, Any]:
        mesh = self._computation.mesh
        own = set(mesh.local_devices)
        return {i: device for i, device in enumerate(mesh.devices.flat) if device in own}

    def _reader(self, block: Array) -> Callable[..., np.ndarray]:
        """Return a function from leading indices to that part of one device's `block`."""
        whole = self._downloaded(block)
        return lambda *index: whole[(*index, ...)]  # Without `...`, NumPy copies a scalar.

    def _downloaded(self, array: Array) -> np.ndarray:
        return np.asarray(pinned(array) if self._computation.target.pins_downloads else array)

    def _put(self, content: ContentOf, memory: str = "device") -> Array:
        """Return an array laid out like this one, in which each replica has its `content`."""
        varying, blocks = self._temp.varying, []
        for position, device in self._own_devices.items():
            first = position * self._placement.fold
            if varying:
                block = stacked([content(first + i) for i in holders(varying)])
            else:
                block = (
                    content(first)[None]
                    if self._computation.block_axes(self._state)
                    else content(first)
                )
            target = make_single_device_sharding(device, memory_kind=memory)
            blocks.append(self._block(block.view(self._type.dtype), target))
        sharding = self._type.sharding.with_memory_kind(memory)
        shape = self._computation.joined(blocks[0].shape)
        return jax.make_array_from_single_device_arrays(shape, sharding, blocks)

    def _block(self, data: np.ndarray, target: Any) -> Array:
        """Return a copy of `data` on one device."""
        array = jax.device_put(data, target)
        if (
            self._computation.target.shares_host_memory
            and array.unsafe_buffer_pointer() == data.ctypes.data
        ):
            # JAX adopts aligned host memory, and honours `may_alias` only for its own arrays.
            array = jax.device_put(array, target, may_alias=False)
        return array.block_until_ready()


def abandon(storages: Iterable[Storage]) -> None:
    """Never free what they lent to a run that may still be going on, even when the process ends."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object([storage.memory() for storage in storages]))


def holds_data(array: Array | np.ndarray | None) -> bool:
    """Wait for `array`. Return whether it exists, was not donated, and is no failed result."""
    if array is None or (isinstance(array, Array) and array.is_deleted()):
        return False
    try:
        jax.block_until_ready(array)
    except jax.errors.JaxRuntimeError:
        return False
    return True
