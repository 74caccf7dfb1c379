"""A Session's hold on its device, and the state that is there for as long as it lasts."""

from collections.abc import Callable, Iterable, Mapping

from jax.sharding import Mesh

from popxl._base.jax_internals import is_forked_child
from popxl._base.log import Logger
from popxl.core.ir import Program, Weight
from popxl.errors import PopartRuntimeError
from popxl.runtime.devices.info import DeviceInfo, acquire, require_compatible
from popxl.runtime.distributed import job
from popxl.runtime.distributed.links import JobError
from popxl.runtime.distributed.same_variables import require_same_variables
from popxl.runtime.entry_points import EntryPoints
from popxl.runtime.runner import LOST, Runner
from popxl.runtime.state.weights import Weights
from popxl.runtime.state.writes import Fill
from popxl.runtime.storage import storages_for
from popxl.runtime.storage.budget import plan_memory
from popxl.runtime.turns import DeferredSignals, FairLock

_log = Logger("session")


class Attachment:
    """Attaches to the device, and moves the state to and from it.

    The caller holds `lock` and defers signals. A transfer defers them again, so that not even a
    second Ctrl-C cuts it short. Programs also attach and detach `device` directly, so it is asked
    each time. `keeps_changes` says whether the end of a `with` block downloads.
    """

    def __init__(
        self,
        program: Program,
        device: DeviceInfo,
        mesh: Mesh,
        points: EntryPoints,
        keeps_changes: Callable[[], bool],
    ) -> None:
        self.device = self._compiled_for = device
        self._next_device: DeviceInfo | None = None
        self._mesh, self._points = mesh, points
        self._is_in_a_job = program.replicas > program.local_replicas
        self.storages = storages_for([point.computation for point in points])
        self.weights = Weights(program, self.storages)
        plan_memory(
            self.storages, self.weights.residents(lambda copies: True), points.largest_run()
        )
        self.runner = Runner(points, self.storages, self.weights)
        self.lock, self._keeps_changes, self._is_uploaded = FairLock(), keeps_changes, False

    def attach(self, is_nested: bool) -> bool:
        """Attach for a `with` block, and return whether the device was attached already."""
        if self._next_device and not (is_nested and self.device.isAttached):
            self._move_to(self._next_device)
        if was_attached := self.device.isAttached:
            require_compatible(self.device, self._compiled_for)
        else:
            acquire(self.device, self._compiled_for, self._mesh)
        return was_attached

    def set_device(self, device: DeviceInfo) -> None:
        """Use `device` from the next outermost `with` block on."""
        if self.device.isAttached:
            self._next_device = device
        else:
            self._move_to(device)

    def _move_to(self, device: DeviceInfo) -> None:
        self.release()
        self.device._tenants.discard(self)
        self.device, self._next_device = device, None

    def leave(self, is_failing: bool) -> None:
        """End the `with` block that attached. Every Session on the device first keeps its work."""
        try:
            for tenant in list(self.device._tenants):
                tenant.keep(is_failing)
        finally:
            self.device.detach()

    def keep(self, is_failing: bool) -> None:
        """Download all that can be, before a detach, and report what cannot."""
        if not self._keeps_changes() or is_forked_child():
            return
        with self.lock:
            self.runner.settle()
            try:
                if self._is_in_a_job:
                    job.leave_together(is_failing)
                with DeferredSignals():
                    self.weights.download(is_leaving=True)
            except JobError:
                with DeferredSignals():
                    self.weights.download(is_leaving=True, is_alone=True)
                if self.weights.changed and not is_failing:
                    raise
            finally:
                self._warn_of_what_is_left()

    def _warn_of_what_is_left(self) -> None:
        if suspects := [copies.name for copies in self.weights.all.values() if copies.is_suspect]:
            _log.warn(
                f"A fault may have partly updated {suspects}. They can still be read, and saved "
                "to a new path, but replace no memory-mapped file or checkpoint."
            )
        if dropped := self.weights.changed:
            _log.warn(
                f"The changes to {dropped} are dropped. They are lost on the device, backed by a "
                "file that cannot be written, or held in part by an instance that is out of reach."
            )

    def release(self) -> None:
        """Free the state, and the memory that is kept between runs."""
        self.runner.forget()
        for storage in self.storages.values():
            storage.release()
        for point in self._points:
            point.release()
        self._is_uploaded = False

    def has_state(self) -> bool:
        """Return whether the device is attached, once no upload or run is outstanding."""
        if not self.device.isAttached:
            return False
        if not self._is_uploaded:
            self.upload()
        self.runner.settle()
        return True

    def require_state(self, action: str) -> None:
        """Raise unless the device has all of the state, which the method `action` needs."""
        if not self.has_state():
            raise not_attached(action)
        for storage in self.storages.values():
            if storage.array is None:
                raise _lost()

    def refresh(self, wanted: Iterable[Weight], downloads: bool = True) -> None:
        """Make `wanted` ready to be read, by a download if there has been a run since the last."""
        if not self.has_state():
            return
        weights = self.weights
        if any(weights[w].storage and not weights[w].is_on_device for w in wanted):
            raise _lost()
        if downloads and not all(copies.is_in_sync for copies in weights.all.values()):
            with DeferredSignals():
                weights.download()

    def upload(self, only: Iterable[Weight] | None = None) -> None:
        """Overwrite the device copies of some variables or of all, and those that are lost."""
        self.runner.settle()
        require_same_variables(self.weights.all if only is None else only)
        if not self._is_uploaded:
            require_compatible(self.device, self._compiled_for)
            self.device._tenants.add(self)
            for weight in self.weights.all:
                _log.trace(f"Reusing TensorData for d2hWeightBuffer of tensor {weight.value.id}")
        with DeferredSignals():
            self._is_uploaded = True
            self.weights.upload(only)

    def restore(self) -> None:
        """Upload all variables. Only an attach resumes from suspect values that were set aside."""
        if not self.device.isAttached:
            raise not_attached("weights_from_host")
        for weight in self.weights.all if self._is_uploaded else ():
            if weight.host_copy.suspect is not None:
                weight.host_copy.set_suspect(None)
        self.upload()

    def accept(self) -> None:
        """Download all changes, the suspect ones too."""
        self.require_state("weights_to_host")
        with DeferredSignals():
            for copies in self.weights.all.values():
                copies.accept()
            self.weights.download()
        if read_only := self.weights.changed:
            raise Exception(
                f"A run has written {read_only}, which cannot be copied to the host because they "
                'are backed by a read-only np.memmap. Open the files with mode "r+".'
            )

    def write(self, fills: dict[Weight, Fill]) -> None:
        """Overwrite both copies of some variables."""
        if is_attached := self.has_state():
            self.require_state("write_variables_data")
        with DeferredSignals():
            self.weights.overwrite(fills)
            if is_attached:
                self.upload(fills)

    def load(self, fills: Mapping[Weight, Fill | None]) -> None:
        """Like `write`, but start afresh from state that was lost or dropped.

        A fill is None if the host copy has the wanted value already.
        """
        self.runner.settle()
        weights = self.weights
        with DeferredSignals():
            weights.overwrite({weight: fill for weight, fill in fills.items() if fill})
            behind = [c for c in weights.all.values() if c.is_changed and not c.is_on_device]
            for copies in behind:
                copies.is_changed = False
            if self.device.isAttached:
                self.upload(fills)
            weights.flush()
        if names := [copies.name for copies in behind if copies.weight not in fills]:
            _log.warn(f"{names} are not in the checkpoint, so they are as last downloaded.")


def not_attached(action: str) -> ValueError:
    """Return the error for calling the method `action` outside a `with` block."""
    return ValueError(
        f"Must be attached to the device before calling `{action}`. Call it inside `with session:`."
    )


def _lost() -> PopartRuntimeError:
    return PopartRuntimeError(f"An earlier run or upload has failed. {LOST}")
