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
from popxl.lowering.computation import Computation
from popxl.lowering.functionalise.scope import Register
from popxl.lowering.pipeline import Location, State
from popxl.lowering.target import HOST_MEMORY
from popxl.runtime.storage.base import Storage
from popxl.runtime.storage.borrowed import Borrowed
from popxl.runtime.storage.device import DeviceCounter, DeviceVariable
from popxl.runtime.storage.pinned import Pinned
from popxl.runtime.storage.table import Table

Storages = dict[Location, Storage]


def storages_for(computations: Sequence[Computation]) -> Storages:
    """Return an empty storage for each piece of state that any of `computations` uses.

    They agree on the layout of what they share, so any that uses a piece describes it.
    """
    written = {
        state.location for computation in computations for state in computation.lowered.written
    }
    return {
        state.location: _kind_for(state, computation, state.location in written)(state, computation)
        for computation in computations
        for state in (*computation.lowered.written, *computation.lowered.read)
    }


def _kind_for(state: State, computation: Computation, is_written: bool) -> type[Storage]:
    if isinstance(state.location, Register):
        return DeviceCounter
    if isinstance(state.location, Buffer):
        return Pinned if computation.target.buffer_memory == HOST_MEMORY else Table
    return Borrowed if computation.target.shares_host_memory and not is_written else DeviceVariable
