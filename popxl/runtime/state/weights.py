"""All the variables of one Session, and their transfers."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Any

import jax

from popxl._base.log import Logger
from popxl._base.mappings import Mapping
from popxl.core.ir import Program, Slot, Weight
from popxl.lowering.pipeline import Location, Lowered
from popxl.runtime.state.copies import Copies
from popxl.runtime.state.writes import Fill
from popxl.runtime.storage import Storages

_log = Logger("devicex")


class Weights:
    """Each decision is that of a variable's `Copies`. The caller knows whether it is attached.

    Attributes:
        mappings: The files that runs read where they lie.
    """

    def __init__(self, program: Program, storages: Storages) -> None:
        self._storages = storages
        self.mappings: Collection[Mapping] = ()
        self.all = {w: Copies(w, storages.get(location_of(w))) for w in program.weights.values()}

    def __getitem__(self, weight: Weight) -> Copies:
        # A variable that was made after the Session has no device copy.
        return self.all.get(weight) or Copies(weight, None)

    def written_by(self, lowered: Lowered) -> list[Copies]:
        """Return the variables that a run of `lowered` may write."""
        locations = {state.location for state in lowered.written}

        def is_written(weight: Weight) -> bool:
            if not isinstance(weight.location, Slot):
                return weight.location in locations
            offsets = lowered.stored.get(weight.location.buffer, ())
            return None in offsets or weight.location.offset in offsets

        return [copies for weight, copies in self.all.items() if is_written(weight)]

    @property
    def changed(self) -> list[str]:
        """The names of the variables with a change that the host does not have."""
        return [copies.name for copies in self.all.values() if copies.is_changed]

    def upload(self, only: Iterable[Weight] | None = None) -> None:
        """Overwrite the device copies of some variables or of all, and any that are missing."""
        _log.debug("Writing weights from host, and waiting for the devices.")
        chosen = set(self.all if only is None else only)
        residents = self.residents(
            lambda copies: copies.weight in chosen or not copies.is_on_device
        )
        for mapping in filter(None, (weight.host_copy.mapping for weight in chosen)):
            mapping.require_whole()
        with jax.enable_x64(True):
            for location, storage in self._storages.items():
                storage.upload(residents[location])
                for weight in residents[location]:
                    self.all[weight].note_upload()
        hosts = (weight.host_copy for weight in self.all)
        self.mappings = {host.mapping for host in hosts if host.mapping and host.borrowers}

    def residents(self, is_wanted: Callable[[Copies], bool]) -> dict[Location, list[Weight]]:
        """Return some of the variables that have a device copy, by where that is."""
        residents = defaultdict(list)
        for weight, copies in self.all.items():
            if copies.storage and is_wanted(copies):
                residents[location_of(weight)].append(weight)
        return residents

    def download(self, is_leaving: bool = False, is_alone: bool = False) -> None:
        """Give the host what it can take of the changes, and flush the files. See `Copies`."""
        errors: list[Exception] = []
        for copies in self.all.values():
            try:
                copies.download(is_leaving, is_alone)
            except BaseException as error:
                error.add_note(
                    f"The host copy of '{copies.name}' may be partly overwritten. While still "
                    "attached, call `Session.weights_to_host` to complete the download."
                )
                if not isinstance(error, OSError | MemoryError):
                    raise
                errors.append(error)  # One variable's file is no reason to lose the others.
        self.flush()
        if errors:
            raise errors[0]
        _log.debug("Writing weights to host complete.")

    def overwrite(self, fills: dict[Weight, Fill]) -> None:
        """Overwrite some host copies."""
        names = []
        try:
            for weight, fill in fills.items():
                names.append(weight.value.name)
                own: Any = self[weight].storage
                if own and weight.host_copy.is_file:  # An upload follows, so it needs no copy.
                    weight.host_copy.borrowers.discard(own)
                fill(weight.host_copy)
        except BaseException as error:
            error.add_note(
                f"The host copies of {names} are overwritten, perhaps in part, and the others are "
                "not. Repeat the call to complete them."
            )
            raise

    def flush(self) -> None:
        """Write the host copies that are files through to the disk."""
        for weight in self.all:
            weight.host_copy.flush()


def location_of(weight: Weight) -> Location:
    """Return the piece of state that holds `weight`."""
    return weight.location.buffer if isinstance(weight.location, Slot) else weight.location
