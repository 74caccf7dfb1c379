"""The arrays that stay on the devices between runs, and their way to and from the host."""

import functools
import math
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, cast

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import Sharding, make_single_device_sharding

from popxl._base import heap, pages
from popxl.core.ir import Buffer, Slot, Value, Weight
from popxl.lowering.entry import Entry
from popxl.lowering.functionalise.scope import Register
from popxl.lowering.pipeline import Home, Lowered, State
from popxl.lowering.replicas.axes import holders, row_of
from popxl.lowering.target import HOST_MEMORY
from popxl.runtime.devices.downloads import pinned
from popxl.runtime.distributed import job
from popxl.runtime.state.weight_layout import content_for, stacked
from popxl.targets.gpu import host_memory

# A larger remote buffer is filled slot by slot, rather than from a second copy on the host.
_LARGEST_STAGED_BYTES = 1 << 26


class DeviceState:
    """One array for each piece of state. They exist only while a Session is attached.

    A variable that the program never uses has no array here, and lives in its host copy alone.

    Attributes:
        written, read: The first two arguments of the executable that they were last arranged for.
        borrowed: The host copies that the devices may be reading where they lie. A CPU does so
            with a large variable that no program writes. Nobody else may write those arrays.
    """

    def __init__(self, entries: Sequence[Entry]) -> None:
        mesh, self._placement = entries[0].mesh, entries[0].lowered.placement
        own = set(mesh.local_devices)
        self._own_devices = {i: d for i, d in enumerate(mesh.devices.flat) if d in own}
        # Entries agree on the layout of what they share, so any that uses an array describes it.
        self._states: dict[Home, State] = {}
        self._entries: dict[Home, Entry] = {}
        for entry in entries:
            for state in (*entry.lowered.written, *entry.lowered.read):
                self._states[state.home], self._entries[state.home] = state, entry
        self.written: list[Any] = []
        self.read: list[Any] = []
        self._idle: list[Any] = [None] * len(self._states)
        self._positions = {home: i for i, home in enumerate(self._states)}
        self._roundings = np.zeros((), np.uint64)
        self.borrowed: dict[Weight, np.ndarray] = {}
        written = {state.home for entry in entries for state in entry.lowered.written}
        is_cpu = mesh.devices.flat[0].platform == "cpu"
        self._may_borrow = self._states.keys() - written if is_cpu else set()

    def arrange_for(self, lowered: Lowered) -> None:
        """Make `written` and `read` the arguments of `lowered`. No data moves."""
        arrays = dict(zip(self._positions, self.written + self.read + self._idle, strict=True))
        homes = [state.home for state in (*lowered.written, *lowered.read)]
        used, written = [arrays.pop(home) for home in homes], len(lowered.written)
        self.written, self.read, self._idle = used[:written], used[written:], [*arrays.values()]
        self._positions = {home: i for i, home in enumerate([*homes, *arrays])}

    def release(self) -> None:
        """Free the arrays. The counter of roundings is kept, so that no bits are used twice."""
        if Register.ROUNDINGS in self._states:
            arrays, index = self._locate(self._states[Register.ROUNDINGS])
            if _holds_data(arrays[index]):
                self._roundings = np.array(arrays[index].addressable_data(0)).reshape(())
        self.borrowed = {}
        self.written, self.read, self._idle = (
            [None] * len(arrays) for arrays in (self.written, self.read, self._idle)
        )

    def __contains__(self, state: State) -> bool:
        return state.home in self._states

    def array(self, state: State) -> Array:
        """Return the array that holds `state` now."""
        arrays, index = self._locate(state)
        return arrays[index]

    def _locate(self, state: State) -> tuple[list[Any], int]:
        index = self._positions[state.home]
        for arrays in (self.written, self.read):
            if index < len(arrays):
                return arrays, index
            index -= len(arrays)
        return self._idle, index

    def upload(self, weights: Iterable[Weight], lent: Container[Weight] = ()) -> None:
        """Set `weights` from their host copies, which can be borrowed if they are in `lent`.

        Other contents stay, or start as zeros.
        """
        residents: dict[Home, list[Weight]] = {}
        for weight in weights:
            residents.setdefault(_home_of(weight), []).append(weight)
        with jax.enable_x64(True):
            for state in self._states.values():
                arrays, index = self._locate(state)
                if isinstance(state.home, Buffer):
                    self._fill_buffer(state, residents.get(state.home, ()))
                elif state.home is Register.ROUNDINGS:
                    if not _holds_data(arrays[index]):
                        arrays[index] = self._put(state, lambda replica: self._roundings)
                elif state.home in residents:
                    arrays[index] = None  # Freed first, so that there is never a third copy.
                    weight = residents[state.home][0]
                    self.borrowed.pop(weight, None)
                    if borrows := weight in lent and state.home in self._may_borrow:
                        self.borrowed[weight] = weight.host
                    content = functools.partial(content_for, weight)
                    arrays[index] = self._put(state, content, may_alias=borrows)

    def _fill_buffer(self, state: State, weights: Sequence[Weight]) -> None:
        arrays, index = self._locate(state)
        shape, dtype = state.temp.shape, state.temp.dtype._native
        slots = {weight.home.offset: weight for weight in weights if isinstance(weight.home, Slot)}
        if arrays[index] is None or arrays[index].is_deleted():
            staged, typed = {}, self._entries[state.home].state_type(state.temp)
            if math.prod(typed.shape) * dtype.itemsize <= _LARGEST_STAGED_BYTES:
                staged, slots = slots, {}

            def table(replica: int) -> np.ndarray:
                rows = np.zeros(shape, dtype)
                for offset, weight in staged.items():
                    rows[offset] = content_for(weight, replica).view(dtype)
                return rows

            arrays[index] = self._put(state, table, typed.sharding.memory_kind)
        for offset, weight in slots.items():
            self._fill_slot(state, offset, weight)

    def _fill_slot(self, state: State, offset: int, weight: Weight) -> None:
        arrays, index = self._locate(state)
        dtype, sharding = state.temp.dtype._native, arrays[index].sharding
        row = self._put(state, lambda replica: content_for(weight, replica).view(dtype)[None])
        write = _slot_writer(sharding, row.ndim - len(state.temp.shape))
        arrays[index] = write(arrays[index], row, np.uint32(offset)).block_until_ready()

    def _put(
        self,
        state: State,
        content: Callable[[int], Any],
        memory: str = "device",
        may_alias: bool = False,
    ) -> Array:
        """Return an array laid out like `state`'s, in which each replica has its `content`."""
        entry, placement = self._entries[state.home], self._placement
        has_axis, blocks = bool(entry.block_axes(state.temp)), []
        typed = entry.state_type(state.temp)
        for position, device in self._own_devices.items():
            first = position * placement.fold
            if state.temp.varying:
                block = stacked([content(first + i) for i in holders(state.temp.varying)])
            else:
                block = content(first)[None] if has_axis else content(first)
            blocks.append(_copy_to(device, memory, block.view(typed.dtype), may_alias))
            is_copied_variable = isinstance(state.home, Value) and not may_alias
            if is_copied_variable and device.platform == "cpu" and pages.is_large_and_zero(block):
                # A key/value cache, say, then takes memory only as it fills.
                heap.release_pages(blocks[-1].unsafe_buffer_pointer(), block.nbytes)
        sharding = typed.sharding.with_memory_kind(memory)
        shape = entry.joined(blocks[0].shape)
        return jax.make_array_from_single_device_arrays(shape, sharding, blocks)

    def contents(self, weight: Weight) -> Callable[[int], np.ndarray] | None:
        """Return a function from a replica to its part of `weight`, or None if no op uses it.

        The parts may be views of device memory. While one lives, a run copies instead of donating.
        With several instances, all must ask for the same parts in the same order.
        """
        if _home_of(weight) not in self._positions:
            return None
        state = self._states[_home_of(weight)]
        arrays, index = self._locate(state)
        blocks = {shard.device: shard.data for shard in arrays[index].addressable_shards}
        placement, shape = self._placement, state.temp.shape
        slot = (weight.home.offset,) if isinstance(weight.home, Slot) else ()

        def download(array: Array) -> np.ndarray:
            return np.asarray(
                pinned(array) if self._entries[state.home].target.pins_downloads else array
            )

        whole = functools.cache(lambda device: download(blocks[device]))

        def own_content(replica: int) -> np.ndarray | None:
            if (device := self._own_devices.get(replica // placement.fold)) is None:
                return None
            block = blocks[device]
            row = (row_of(state.temp.varying, replica),) if block.ndim > len(shape) else ()
            if block.sharding.memory_kind == HOST_MEMORY:
                with jax.enable_x64(True):  # NumPy would copy the whole remote buffer.
                    part = download(_fetch(block, *row, *slot))
            else:
                part = whole(device)[(*row, *slot, ...)]  # Without `...`, NumPy copies a scalar.
            return part.view(state.temp.dtype._native)

        if placement.instances == 1:
            return cast(Callable[[int], np.ndarray], own_content)
        job.exchange(f"download '{weight.value.name}'")
        dtype = state.temp.dtype._native
        return lambda replica: job.broadcast(own_content(replica), shape[len(slot) :], dtype)


def copies_of(arrays: Sequence[Array]) -> list[Array]:
    """Return copies that a run can consume, or that outlive a run which consumes `arrays`."""

    def copy(array: Array) -> Array:
        parts = [shard.data for shard in array.addressable_shards]
        blocks = [jax.device_put(part, part.sharding, may_alias=False) for part in parts]
        return jax.make_array_from_single_device_arrays(array.shape, array.sharding, blocks)

    with jax.enable_x64(True):
        return jax.block_until_ready([copy(array) for array in arrays])


def _home_of(weight: Weight) -> Home:
    return weight.home.buffer if isinstance(weight.home, Slot) else weight.home


def _holds_data(array: Array | None) -> bool:
    """Whether `array` exists, was not donated, and is not the result of a run that failed."""
    if array is None or array.is_deleted():
        return False
    try:
        array.block_until_ready()
    except jax.errors.JaxRuntimeError:
        return False
    return True


def _copy_to(device: Any, memory: str, data: np.ndarray, may_alias: bool) -> Array:
    target = make_single_device_sharding(device, memory_kind=memory)
    array = jax.device_put(data, target)
    is_adopted = device.platform == "cpu" and array.unsafe_buffer_pointer() == data.ctypes.data
    if is_adopted and not may_alias:
        # JAX adopts aligned host memory, and honours `may_alias` only for its own arrays.
        array = jax.device_put(array, target, may_alias=False)
    return array.block_until_ready()


_fetch = jax.jit(host_memory.fetch)


@functools.lru_cache(maxsize=16)
def _slot_writer(sharding: Sharding, axis: int) -> Callable[..., Array]:
    def write(table: Array, row: Array, offset: Array) -> Array:
        if sharding.memory_kind == HOST_MEMORY:
            row = jax.device_put(row, jax.memory.Space.Host)
        return lax.dynamic_update_slice_in_dim(
            table, row, offset, axis, allow_negative_indices=False
        )

    return jax.jit(write, donate_argnums=0, out_shardings=sharding)
