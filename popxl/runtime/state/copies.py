"""One variable in one Session: which of its two copies is current."""

import numpy as np

from popxl.core.ir import Slot, Weight
from popxl.runtime.storage.base import Storage
from popxl.runtime.storage.weight_layout import absorb, first_holders, for_all_replicas


class Copies:
    """The host copy, which the Sessions of an Ir share, and this Session's device copy.

    Attributes:
        storage: Where the device copy lies. A variable that no op uses has none.
        is_in_sync: Whether there has been no run since the last download.
        is_changed: Whether a run has written what the host does not have yet. If it is still so
            after a detach, that change was dropped.
    """

    def __init__(self, weight: Weight, storage: Storage | None) -> None:
        self.weight, self.storage = weight, storage
        self.name, self._host = weight.value.name, weight.host_copy
        program = weight.value.body.program
        self._replicas = program.replicas
        # An instance need fill only its own parts, so its host copy may lack those of the others.
        has_parts = any(weight.assignment or ()) or weight.pieces is not None
        self._is_spread = has_parts and program.replicas > program.local_replicas
        self._is_partial = False
        self.is_in_sync, self.is_changed, self._is_suspect = True, False, False
        self._version = self._host.version  # Of the host copy, when the two last agreed.
        # What each replica held then, if the variable's retrieval mode asks for that.
        self._rows: np.ndarray | None = None
        self._host.device_copies.add(self)

    @property
    def is_on_device(self) -> bool:
        """Whether the device copy exists."""
        return self.storage is not None and self.storage.array is not None

    @property
    def is_suspect(self) -> bool:
        """Whether the current value is one that a fault may have partly updated."""
        return self._is_suspect if self.is_on_device else self._host.suspect is not None

    @property
    def is_read_only(self) -> bool:
        """Whether the host copy is a file that cannot be written."""
        return self._host.is_read_only

    @property
    def _is_behind(self) -> bool:
        return self._version != self._host.version

    @property
    def _can_be_completed(self) -> bool:
        """Whether a download of unchanged parts would overwrite nothing that may be newer."""
        return not (self.is_changed or self._is_suspect or self._is_behind or self._host.is_file)

    def note_write(self, is_suspect: bool) -> None:
        """Note that a run has written the device copy."""
        self.is_changed, self._is_suspect = True, is_suspect

    def note_upload(self) -> None:
        """Note that the device copy has been set from the host copy."""
        self.is_changed, self._is_suspect = False, self._host.suspect is not None
        self._version, self._rows, self._is_partial = self._host.version, None, self._is_spread

    def accept(self) -> None:
        """Take a suspect value as good, so that the next download writes it."""
        if self._is_suspect:
            self.is_changed |= not self._is_behind
            self._is_suspect = False

    def download(self, is_leaving: bool = False, is_alone: bool = False) -> None:
        """Give the host what runs have changed, if it can take that.

        Args:
            is_leaving: Whether the device copy is about to go, so that a suspect one is set aside.
            is_alone: Whether the other instances of the job are out of reach.
        """
        if self.is_changed and self.is_on_device and (is_leaving or not self._is_suspect):
            if not self.is_read_only:
                self._transfer(is_alone)
            elif isinstance(self.weight.location, Slot) and not is_alone:
                # A store at an offset that a run computes counts as a write of every entry.
                self.is_changed = self.current().tobytes() != self._host.array.tobytes()
                self._is_suspect &= self.is_changed
        elif self._is_partial and self.is_on_device and not is_alone and self._can_be_completed:
            self._transfer(is_alone)
        self.is_in_sync = not self.is_changed

    def _transfer(self, is_alone: bool) -> None:
        assert self.storage is not None
        weight, among = self.weight, self.storage.own_replicas if is_alone else None
        if not (sources := first_holders(weight, self._replicas, among)):
            return
        content_of = (self.storage.own_contents if is_alone else self.storage.contents)(weight)
        if self._is_suspect:
            absorb(weight, data := self._host.spare(), content_of, sources)
            self._host.set_suspect(data)
        else:
            absorb(weight, self._host.for_writing(is_partial=is_alone), content_of, sources)
        self._rows = None
        if weight.all_replicas and not is_alone:
            self._rows = for_all_replicas(weight, self._host.latest, self._replicas, content_of)
        self.is_changed, self._is_partial, self._version = False, False, self._host.version

    def current(self, by_replica: bool = False, is_for_a_file: bool = True) -> np.ndarray:
        """Return the current value, and change nothing. It may be the host copy itself.

        A file must have every instance's parts, but one instance may read alone before a run.
        """
        content_of = None
        is_stale = self.is_changed or self._is_behind or (self._is_partial and is_for_a_file)
        if self.storage and self.is_on_device and is_stale:
            content_of = self.storage.contents(self.weight)
            data = np.empty(self._host.array.shape, self._host.array.dtype)
            absorb(self.weight, data, content_of, first_holders(self.weight, self._replicas))
        elif by_replica and self._rows is not None and not self._is_behind:
            return self._rows.copy()
        else:
            data = self._host.latest
        return (
            for_all_replicas(self.weight, data, self._replicas, content_of) if by_replica else data
        )

    def for_user(self, may_be_view: bool) -> np.ndarray:
        """Return the current value: the user's file, a view of the host copy, or a new array."""
        host = self._host
        by_replica = self.weight.all_replicas and not (host.is_file and self._replicas == 1)
        data = self.current(by_replica, is_for_a_file=False)
        if data is not host.latest or (data is host.array and host.is_file):
            return data
        return host.exposed() if data is host.array and may_be_view else data.copy()
