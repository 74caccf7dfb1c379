"""A Session's hold on its device, and the state that is there for as long as it lasts."""

from collections.abc import Iterable

from jax.sharding import Mesh

from popxl._base.log import Logger
from popxl.core.ir import Weight
from popxl.runtime.devices.info import DeviceInfo, acquire, require_compatible
from popxl.runtime.distributed.same_variables import require_same_variables
from popxl.runtime.runner import ABSENT, LOST, SOUND, Runner
from popxl.runtime.signals import signals_held
from popxl.runtime.state.weights import Weights

_log = Logger("session")


class Attachment:
    """Attaches to the device, and moves the state to and from it. The caller holds the lock.

    Programs also attach and detach `device` directly, so it is asked each time.
    """

    def __init__(self, device: DeviceInfo, mesh: Mesh, weights: Weights, runner: Runner) -> None:
        self.device = self._compiled_for = device
        self._next_device: DeviceInfo | None = None
        self._mesh, self._weights, self._runner = mesh, weights, runner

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
        self._runner.release()
        self.device, self._next_device = device, None

    def has_state(self) -> bool:
        """Return whether the device is attached, having uploaded if that was done directly.

        Raises:
            PopartRuntimeError: If the state on the device is lost.
        """
        if not self.device.isAttached:
            return False
        if self._runner.condition is ABSENT:
            self.upload()
        elif self._runner.condition is not SOUND:
            self._runner.require_state()
        return True

    def require_state(self, action: str) -> None:
        """Raise unless the device has the state, which the method `action` needs."""
        if not self.has_state():
            raise not_attached(action)

    def host_is_stale(self) -> bool:
        """Whether the device has values that the host copies may not."""
        return self.has_state() and self._weights.host_is_stale

    def upload(self, only: Iterable[Weight] | None = None) -> None:
        """Overwrite the device copies of some variables, or of all, which mends any failure."""
        require_same_variables(self._weights.all if only is None else only)
        runner, before = self._runner, self._runner.settle()
        if before is LOST:
            runner.release()
        elif before is ABSENT:
            require_compatible(self.device, self._compiled_for)
            self.device._release_on_detach[runner] = Runner.release
            for weight in self._weights.all:
                _log.trace(f"Reusing TensorData for d2hWeightBuffer of tensor {weight.value.id}")
        with signals_held():
            runner.condition = LOST  # An upload frees each array before it replaces it.
            self._weights.upload(only)
            runner.condition = SOUND if only is None else before

    def download(self) -> None:
        """Overwrite every host copy. That accepts state that a fault has partly updated."""
        self._weights.require_writable()
        self.require_state("weights_to_host")
        with signals_held():
            self._weights.download()
            self._runner.condition = SOUND


def not_attached(action: str) -> ValueError:
    """Return the error for calling the method `action` outside a `with` block."""
    return ValueError(
        f"Must be attached to the device before calling `{action}`. Call it inside `with session:`."
    )
