"""Fitting a program into the host's memory, or saying that it cannot fit."""

from collections.abc import Iterable, Mapping

from popxl._base import memory_limits
from popxl._base.amounts import with_prefix
from popxl.core.ir import Buffer, Value, Weight
from popxl.errors import OutOfMemoryError
from popxl.lowering.pipeline import Location
from popxl.runtime.storage.base import Storage
from popxl.runtime.storage.entries import Entries

# Below this much in all, the limits are not worth reading.
_SMALL_BYTES = 1 << 25
# The rest of what is free is left for downloads, the page cache and the user's own arrays.
_SHARE_FOR_ENTRIES = 0.5
_MOST_NAMED = 5


def plan_memory(
    storages: Mapping[Location, Storage],
    residents: Mapping[Location, Iterable[Weight]],
    run: Mapping[str, int],
) -> None:
    """Send the largest written entries to files until the rest fits, or raise if it never would.

    `run` has the host's memory that the hungriest run takes, by what it is for.
    """
    needs, untouched = dict(run), 0
    for location, storage in storages.items():
        weights = [*residents.get(location, ())]
        if size := storage.host_bytes(weights):
            if (
                size >= _SMALL_BYTES
                and isinstance(location, Value)
                and all(w.host_copy.is_all_zeros for w in weights)
            ):
                untouched += size
            else:
                needs[_name(location)] = size
    tables = sorted(
        (each for each in storages.values() if isinstance(each, Entries)),
        key=lambda each: each.room_bytes,
    )
    if (needed := sum(needs.values())) + untouched + sum(
        each.room_bytes for each in tables
    ) < _SMALL_BYTES:
        return
    for limit in memory_limits.limits():
        if (total := needed + untouched * limit.counts_untouched) > limit.total:
            largest = sorted(needs, key=needs.__getitem__, reverse=True)[:_MOST_NAMED]
            raise OutOfMemoryError(
                f"This program needs {with_prefix(total, 'B')} of memory, but "
                f"{limit.name} allows {with_prefix(limit.total, 'B')}. Use smaller batches or "
                "recomputation for temporaries, and memory-mapped files for variables. The "
                "largest buffers are:"
                + "".join(f"\n  {with_prefix(needs[name], 'B'):>8}  {name}" for name in largest)
            )
    left = (memory_limits.free_bytes() - needed) * _SHARE_FOR_ENTRIES
    for table in tables:
        left -= table.room_bytes
        table.in_a_file = left < 0


def _name(location: Location) -> str:
    if isinstance(location, Buffer):
        return f"remote buffer {location.id}"
    return f"variable '{location.name}'" if isinstance(location, Value) else "a counter"
