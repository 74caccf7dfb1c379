"""State that a CPU is given the addresses of, as `lowering/addresses.py` describes.

An entry that no run writes is the host copy or the mapped file itself, where that can be lent. One
that runs may write has *room* of its own: in memory, or in a scratch file if its variable is a file
or if memory is short. A trial writes to a second such room, so the first stays as it is.
"""

import math
from collections.abc import Collection, Sequence

import jax
import numpy as np
from jax import Array

from popxl._base import mappings, memory_limits, pages
from popxl.core.host_copy import HostCopy
from popxl.core.ir import Buffer, Slot, Weight
from popxl.lowering.addresses import CONTENT, ROOM
from popxl.lowering.computation import Computation
from popxl.lowering.pipeline import State
from popxl.lowering.replicas.axes import holders, row_of
from popxl.runtime.storage.base import Storage
from popxl.runtime.storage.weight_layout import ContentOf, content_for

_ALIGNMENT = 64


class Entries(Storage):
    """The array holds only addresses, so all that they point to is kept here.

    Attributes:
        in_a_file: Whether the rooms are scratch files.
    """

    def __init__(
        self, state: State, computation: Computation, written: Collection[int | None]
    ) -> None:
        is_a_buffer = isinstance(state.location, Buffer)
        super().__init__(state, computation)
        self._shape, self._dtype = state.temp.shape[is_a_buffer:], state.temp.dtype._native
        self._bytes, self._entries = (
            math.prod(self._shape) * self._dtype.itemsize,
            self._temp.shape[0],
        )
        self._written = np.arange(self._entries)
        if None not in written:
            self._written = self._written[np.isin(self._written, np.array([*written]))]
        fold = self._placement.fold
        self._holders = [
            device * fold + i for device in self._own_devices for i in holders(self._temp.varying)
        ]
        self.in_a_file = False
        self._rooms: list[np.ndarray] = []
        self._zeros = pages.zeros((self._bytes,), np.uint8, is_writable=False)
        self._read_only: dict[int, list[np.ndarray]] = {}
        self._lenders: dict[int, HostCopy] = {}

    @property
    def room_bytes(self) -> int:
        """What the entries that runs may write take."""
        return math.prod(self._room_shape)

    @property
    def _room_shape(self) -> tuple[int, ...]:
        return len(self._holders), len(self._written), self._bytes + -self._bytes % _ALIGNMENT

    def upload(self, weights: Sequence[Weight]) -> None:
        """See `Storage.upload`."""
        if self.array is not None and not weights:
            return
        for weight in weights:
            if (mapping := weight.host_copy.mapping) and _offset(weight) in self._written:
                mapping.require_room(
                    weight.host, is_written=False
                )  # In memory, even a read needs it.
        if is_fresh := self.array is None:
            self.release()
            self.in_a_file |= any(weight.host_copy.mapping for weight in weights)
            self._add_a_room()
            records = np.full(
                (len(self._holders), self._entries, 2), self._zeros.ctypes.data, np.int64
            )
            records[:, self._written] = self._addresses(self._rooms[0])[..., None]
        else:
            records = self._records()
        self.array = None  # Until the end, some addresses are stale.
        for weight in weights:
            offset, parts = (
                _offset(weight),
                [content_for(weight, replica) for replica in self._holders],
            )
            if offset not in self._written:
                records[:, offset] = [
                    [part.ctypes.data] for part in self._keep(offset, weight.host_copy, parts)
                ]
            elif not (is_fresh and weight.host_copy.is_all_zeros):
                for row, part in enumerate(parts):
                    room = self._room_at(records[row, offset, CONTENT])
                    pages.prepare_to_fill(room)
                    room[...] = np.ravel(part).view(np.uint8)
        self.array = self._table(records)

    def _keep(self, offset: int, host: HostCopy, parts: list[np.ndarray]) -> list[np.ndarray]:
        self._give_back(offset)
        if host.can_be_lent:
            host.borrowers.add(self)
            self._lenders[offset], parts = host, [np.ascontiguousarray(part) for part in parts]
        else:
            copies = {
                part.ctypes.data: pages.copy_of(part)
                for part in {p.ctypes.data: p for p in parts}.values()
            }
            parts = [copies[part.ctypes.data] for part in parts]
        self._read_only[offset] = parts
        return parts

    def move(self, host: HostCopy, copy: np.ndarray) -> None:
        """See `Borrower.move`."""
        records = self._records()
        for offset in [offset for offset, lender in self._lenders.items() if lender is host]:
            parts = [pages.rebased(part, host.array, copy) for part in self._read_only[offset]]
            self._read_only[offset] = parts
            records[:, offset] = [[part.ctypes.data] for part in parts]
        self.array = self._table(records)

    def _give_back(self, offset: int) -> None:
        self._read_only.pop(offset, None)
        if offset in self._lenders:
            self._lenders.pop(offset).borrowers.discard(self)

    def release(self) -> None:
        """See `Storage.release`."""
        super().release()
        self._rooms = []
        for offset in [*self._read_only]:
            self._give_back(offset)

    def host_bytes(self, weights: Sequence[Weight]) -> int:
        """See `Storage.host_bytes`. Rooms do not count, since they can be files."""
        return 0

    def memory(self) -> object:
        """See `Storage.memory`."""
        return self._zeros, *self._rooms, *self._read_only.values()

    def for_a_trial(self) -> Array:
        """See `Storage.for_a_trial`."""
        if len(self._rooms) == 1:
            self._add_a_room()
        records, (first, second) = self._records(), map(self._addresses, self._rooms)
        records[:, self._written, ROOM] = np.where(
            records[:, self._written, CONTENT] == first, second, first
        )
        return self._table(records)

    def end_trials(self) -> None:
        """See `Storage.end_trials`."""
        if (
            len(self._rooms) > 1
            and not np.isin(self._addresses(self._rooms[1]), self._records()).any()
        ):
            del self._rooms[1]

    def own_contents(self, weight: Weight) -> ContentOf:
        """See `Storage.own_contents`."""
        offset, records, fold = _offset(weight), self._records(), self._placement.fold
        rows = len(self._holders) // len(self._own_devices)

        def content(replica: int) -> np.ndarray:
            row = [*self._own_devices].index(replica // fold) * rows + row_of(
                self._temp.varying, replica
            )
            kept = self._read_only.get(offset)
            data = kept[row] if kept else self._room_at(records[row, offset, CONTENT])
            return np.ravel(data).view(self._dtype).reshape(self._shape)

        return content

    def _add_a_room(self) -> None:
        in_a_file = self.room_bytes and (
            self.in_a_file or self.room_bytes > memory_limits.free_bytes()
        )
        self._rooms.append(
            (mappings.scratch if in_a_file else pages.zeros)(self._room_shape, np.uint8)
        )

    def _addresses(self, room: np.ndarray) -> np.ndarray:
        rows, entries, size = room.shape
        return room.ctypes.data + size * np.arange(rows * entries).reshape(rows, entries)

    def _room_at(self, address: int) -> np.ndarray:
        (room,) = (each for each in self._rooms if 0 <= address - each.ctypes.data < each.nbytes)
        return room.reshape(-1)[address - room.ctypes.data :][: self._bytes]

    def _records(self) -> np.ndarray:
        blocks = {shard.device: shard.data for shard in self.array.addressable_shards}
        return np.stack([blocks[device] for device in self._own_devices.values()]).reshape(
            -1, self._entries, 2
        )

    def _table(self, records: np.ndarray) -> Array:
        with jax.enable_x64(True):
            return self._put(dict(zip(self._holders, records, strict=True)).__getitem__)


def _offset(weight: Weight) -> int:
    return weight.location.offset if isinstance(weight.location, Slot) else 0
