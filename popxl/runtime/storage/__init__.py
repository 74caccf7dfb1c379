"""Where each piece of state lies while a Session is attached: one module for each kind.

| Kind | For |
|---|---|
| `device` | A variable, or the counter of roundings: an array that runs donate and get back |
| `borrowed` | A variable that a CPU only reads: the host copy itself, where that is safe |
| `table` | A remote buffer in the device's memory |
| `pinned` | A remote buffer that a GPU keeps in the host's pinned memory |
"""

from collections.abc import Sequence

from popxl.core.ir import Buffer
from popxl.lowering.entry import Entry
from popxl.lowering.functionalise.scope import Register
from popxl.lowering.pipeline import Home, State
from popxl.lowering.target import HOST_MEMORY
from popxl.runtime.storage.base import Storage
from popxl.runtime.storage.borrowed import Borrowed
from popxl.runtime.storage.device import DeviceCounter, DeviceVariable
from popxl.runtime.storage.pinned import Pinned
from popxl.runtime.storage.table import Table

Storages = dict[Home, Storage]


def storages_for(entries: Sequence[Entry]) -> Storages:
    """Return an empty storage for each piece of state that any of `entries` uses.

    They agree on the layout of what they share, so any that uses a piece describes it.
    """
    written = {state.home for entry in entries for state in entry.lowered.written}
    return {
        state.home: _kind_for(state, entry, state.home in written)(state, entry)
        for entry in entries
        for state in (*entry.lowered.written, *entry.lowered.read)
    }


def _kind_for(state: State, entry: Entry, is_written: bool) -> type[Storage]:
    if isinstance(state.home, Register):
        return DeviceCounter
    if isinstance(state.home, Buffer):
        return Pinned if entry.target.buffer_memory == HOST_MEMORY else Table
    return Borrowed if entry.target.shares_host_memory and not is_written else DeviceVariable
