"""The arrays that stay on the devices between runs, and their way to and from the host."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from popxl.core.ir import Buffer, Slot, Weight
from popxl.lowering.entry import Entry, state_rows
from popxl.lowering.pipeline import Home, State
from popxl.runtime.weight_layout import content_for

# A larger remote buffer is filled slot by slot, rather than from a second copy on the host.
_LARGEST_STAGED_BYTES = 1 << 26


class DeviceState:
    """The first two arguments of the executable. They exist only while a Session is attached.

    A variable that the program never uses has no array here, and lives in its host copy alone.
    """

    def __init__(self, entry: Entry) -> None:
        self._entry, lowered = entry, entry.lowered
        self._devices = list(entry.mesh.devices.flat)
        self._states = [*lowered.written, *lowered.read]
        self._positions = {state.home: i for i, state in enumerate(self._states)}
        self.written: list[Any] = []
        self.read: list[Any] = []
        self.release()

    def release(self) -> None:
        """Free the arrays."""
        self.written = [None] * len(self._entry.lowered.written)
        self.read = [None] * len(self._entry.lowered.read)

    def _locate(self, state: State) -> tuple[list[Any], int]:
        position, written = self._positions[state.home], len(self.written)
        return (self.written, position) if position < written else (self.read, position - written)

    def upload(self, weights: Iterable[Weight]) -> None:
        """Set `weights` from their host copies. Other contents stay, or start as zeros."""
        residents: dict[Home, list[Weight]] = {}
        for weight in weights:
            residents.setdefault(_home_of(weight), []).append(weight)
        with jax.enable_x64(True):
            for state in self._states:
                arrays, index = self._locate(state)
                if isinstance(state.home, Buffer):
                    self._fill_buffer(state, residents.get(state.home, ()))
                elif state.home in residents:
                    arrays[index] = None  # Freed first, so that there is never a third copy.
                    content = functools.partial(content_for, residents[state.home][0])
                    arrays[index] = self._put(state, content)

    def _fill_buffer(self, state: State, weights: Sequence[Weight]) -> None:
        arrays, index = self._locate(state)
        shape, dtype = state.var.shape, state.var.dtype._native
        slots = {weight.home.offset: weight for weight in weights if isinstance(weight.home, Slot)}
        if arrays[index] is None or arrays[index].is_deleted():
            staged = {}
            if (
                math.prod(self._entry.state_type(state.var).shape) * dtype.itemsize
                <= _LARGEST_STAGED_BYTES
            ):
                staged, slots = slots, {}

            def table(replica: int) -> np.ndarray:
                rows = np.zeros(shape, dtype)
                for offset, weight in staged.items():
                    rows[offset] = content_for(weight, replica).view(dtype)
                return rows

            arrays[index] = self._put(state, table)
        for offset, weight in slots.items():
            row = self._put(state, lambda r, w=weight: content_for(w, r).view(dtype)[None])
            axis = row.ndim - len(shape)
            arrays[index] = _with_row(
                arrays[index], row, np.uint32(offset), axis
            ).block_until_ready()

    def _put(self, state: State, content: Callable[..., np.ndarray]) -> Array:
        """Return an array laid out like `state`'s, in which each replica has its `content`."""
        placement = self._entry.lowered.placement
        rows, blocks = state_rows(state.var, placement), []
        for position, device in enumerate(self._devices):
            first = position * placement.fold
            if state.var.varying:
                block = np.stack([content(first + i) for i in range(placement.fold)])
            else:
                block = content(first)[None] if rows > 1 else content(first)
            blocks.append(_copy_to(device, block))
        if len(blocks) == 1:
            return blocks[0]
        sharding = self._entry.state_type(state.var).sharding
        return jax.make_array_from_single_device_arrays(
            (rows, *blocks[0].shape[1:]), sharding, blocks
        )

    def contents(self, weight: Weight) -> Callable[[int], np.ndarray] | None:
        """Return a function from a replica to its part of `weight`, or None if no op uses it.

        The parts may be views of device memory. While one lives, a run copies instead of donating.
        """
        if _home_of(weight) not in self._positions:
            return None
        state = self._states[self._positions[_home_of(weight)]]
        arrays, index = self._locate(state)
        blocks = {shard.device: shard.data for shard in arrays[index].addressable_shards}
        fold = self._entry.lowered.placement.fold

        def content_of(replica: int) -> np.ndarray:
            block = np.asarray(blocks[self._devices[replica // fold]])
            rows = block.reshape(fold if state.var.varying else 1, *state.var.shape)
            own = rows[replica % len(rows), ...]
            return own[weight.home.offset, ...] if isinstance(weight.home, Slot) else own

        return content_of


def _home_of(weight: Weight) -> Home:
    return weight.home.buffer if isinstance(weight.home, Slot) else weight.home


def _copy_to(device: Any, data: np.ndarray) -> Array:
    array = jax.device_put(data, device)
    if device.platform == "cpu" and array.unsafe_buffer_pointer() == data.ctypes.data:
        # JAX adopts aligned host memory, and honours `may_alias` only for its own arrays.
        array = jax.device_put(array, device, may_alias=False)
    return array.block_until_ready()


@functools.partial(jax.jit, donate_argnums=0, static_argnums=3)
def _with_row(table: Array, row: Array, offset: Array, axis: int) -> Array:
    return lax.dynamic_update_slice_in_dim(table, row, offset, axis)
