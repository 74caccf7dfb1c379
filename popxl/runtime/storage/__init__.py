"""Where each piece of state lies while a Session is attached: one module for each kind.

| Kind | For |
|---|---|
| `device` | A variable, or the counter of roundings: an array that runs donate and get back |
| `borrowed` | A variable that a CPU only reads: the host copy itself, where that is safe |
| `entries` | On a CPU, a large remote buffer or a large variable in a file: a table of addresses |
| `table` | Any other remote buffer in the device's memory |
| `pinned` | A remote buffer that a GPU keeps in the host's pinned memory |
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from popxl.core.ir import Buffer
from popxl.lowering.computation import Computation
from popxl.lowering.functionalise.scope import Register
from popxl.lowering.pipeline import Location, State
from popxl.lowering.target import HOST_MEMORY
from popxl.runtime.storage.base import Storage
from popxl.runtime.storage.borrowed import Borrowed, StopFlag
from popxl.runtime.storage.device import DeviceCounter, DeviceVariable
from popxl.runtime.storage.entries import Entries
from popxl.runtime.storage.pinned import Pinned
from popxl.runtime.storage.table import Table

Storages = dict[Location, Storage]


def storages_for(computations: Sequence[Computation]) -> Storages:
    """Return an empty storage for each piece of state that any of `computations` uses.

    They agree on the layout of what they share, so any that uses a piece describes it.
    """
    written: dict[Location, set[int | None]] = defaultdict(set)
    for lowered in (computation.lowered for computation in computations):
        for location, _ in lowered.written:
            written[location].update(
                lowered.stored[location] if isinstance(location, Buffer) else [0]
            )
    users = {state.location: (state, each) for each in computations for state in each.lowered.state}
    return {location: _storage(*user, written[location]) for location, user in users.items()}


def _storage(state: State, computation: Computation, written: set[int | None]) -> Storage:
    if state.location in computation.by_address:
        return Entries(state, computation, written)
    return _kind_for(state, computation, bool(written))(state, computation)


def _kind_for(state: State, computation: Computation, is_written: bool) -> Any:
    if isinstance(state.location, Register):
        return StopFlag if state.location is Register.STOP else DeviceCounter
    if isinstance(state.location, Buffer):
        return Pinned if computation.target.buffer_memory == HOST_MEMORY else Table
    return Borrowed if computation.target.shares_host_memory and not is_written else DeviceVariable
