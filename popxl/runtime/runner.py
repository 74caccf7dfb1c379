"""One run: the call to the executable, and the condition that it leaves the state in."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from popxl._base.jax_internals import refuse_forked_child
from popxl._base.log import Logger
from popxl.errors import PopartRuntimeError
from popxl.lowering.functionalise.faults import Bound
from popxl.lowering.functionalise.scope import Cursor, Register
from popxl.lowering.pipeline import Lowered
from popxl.runtime.devices.workspace import workspace_for
from popxl.runtime.signals import SignalGate
from popxl.runtime.state.device_state import DeviceState

_NOTHING_RAN = "Nothing has run, and no state has changed."
_RESTORE = "The host copies are as last downloaded, and `Session.weights_from_host` restores them."
_PARTLY_RAN = (
    "The state on the device may be partly updated, so until a run succeeds it is downloaded only "
    f"by `Session.weights_to_host`, and not on leaving the `with` block. {_RESTORE}"
)
# A run first checks that its memory can be allocated. Below this size, the check would cost more
# than a percent of the run.
_SMALLEST_CHECKED_BYTES = 1 << 25

_log = Logger("session")


class Condition(enum.Enum):
    """What can be said of the state on the device."""

    ABSENT = "It has not been uploaded."
    SOUND = "It is what the last upload or run made it."
    FAULTED = "The last run had a fault."
    UNKNOWN = "The last run has not been seen to end."
    LOST = "A run or an upload failed after it had taken the arrays."


# Looking a member up in an enum is slow enough to show in a small run.
ABSENT, SOUND, FAULTED, UNKNOWN, LOST = Condition


class Runner:
    """Runs one executable on one state. Whoever uploads the state sets `condition`."""

    def __init__(
        self,
        lowered: Lowered,
        compiled: Callable[..., Any],
        state: DeviceState,
        note_run: Callable[[], None],
        host_bytes: int,
    ) -> None:
        self._lowered, self._state = lowered, state
        # JAX takes 64-bit host arrays only in 64-bit mode, which is slow to enter.
        is_wide = any(stream.dtype._native.itemsize >= 8 for stream in lowered.inputs)
        self._compiled = _in_64_bit_mode(compiled) if is_wide else compiled
        self._note_run, self._gate, self._host_bytes = note_run, SignalGate(), host_bytes
        self._may_fail_early = bool(lowered.certain_fault) or host_bytes >= _SMALLEST_CHECKED_BYTES
        reports = {key: len(lowered.outputs) + i for i, key in enumerate(lowered.reports)}
        self._fault_record = reports.get(Register.FAULT)
        self._rows_and_cursors = [(n, reports.get(Cursor(s))) for s, n in lowered.rows.items()]
        # A workspace serves the calling thread, and several devices run in other threads.
        self._workspace = workspace_for(host_bytes) if lowered.placement.devices == 1 else None
        self._unread: Sequence[Any] = ()
        self.condition = ABSENT

    def run(self, inputs: list[Any], read: Callable[[Any], np.ndarray]) -> list[np.ndarray]:
        """Return what `read` makes of the outputs and then the reports, once the run has ended."""
        refuse_forked_child()
        if self._may_fail_early:
            self._refuse_certain_failure()
        if self._workspace:
            self._workspace.before_run()
        state, gate = self._state, self._gate
        gate.shut()
        try:
            self.condition = UNKNOWN
            self._note_run()
            state.written, self._unread = self._compiled(state.written, state.read, inputs)
            # Always wait: the inputs may be the user's memory, and XLA can hang on unawaited
            # collectives. Unlike reading, this way of waiting lets a second Ctrl-C through.
            if state.written and not (self._unread and state.written[0].is_ready()):
                state.written[0].block_until_ready()
            arrays = []
            for result in self._unread:
                arrays.append(read(result))
            if self._fault_record is None:
                self._unread, self.condition = (), SOUND
            elif fault := self._conclude(arrays):
                raise fault[0].broken_by(fault[1], _PARTLY_RAN)
            if self._workspace:
                self._workspace.after_run()
        except jax.errors.JaxRuntimeError as error:
            self.require_state(f"The run failed ({error}), and the")
            raise PopartRuntimeError(f"The run failed: {error}") from error
        finally:
            gate.open()
        return arrays

    def _refuse_certain_failure(self) -> None:
        """Raise the error that the run could not avoid, while the state is still whole."""
        if self._lowered.certain_fault:
            bound, value = self._lowered.certain_fault
            raise bound.broken_by(value, _NOTHING_RAN)
        # XLA allocates only after it has consumed the state. No page is touched here.
        try:
            np.empty(self._host_bytes, np.uint8)
        except MemoryError:
            raise MemoryError(
                f"A run needs {self._host_bytes:,} bytes for temporaries and outputs, which "
                f"cannot be allocated. {_NOTHING_RAN}"
            ) from None

    def _conclude(self, results: Sequence[Any]) -> tuple[Bound, int] | None:
        """Note that a run has ended, and return the bound that it broke and the value."""
        self._unread, self.condition = (), SOUND
        if self._fault_record is not None and results:
            for number, value in results[self._fault_record].tolist():
                if number:
                    self.condition = FAULTED
                    return self._lowered.bounds[number - 1], value
        return None

    def settle(self) -> Condition:
        """Wait for a run that was abandoned, if there is one, and return the condition."""
        if self.condition is UNKNOWN:
            if not _have_data(self._state.written):
                self._unread, self.condition = (), LOST
            elif fault := self._conclude(self._unread if _have_data(self._unread) else ()):
                _log.warn(f"In the interrupted run, {fault[0].broken_by(fault[1], _PARTLY_RAN)}")
        return self.condition

    def release(self) -> None:
        """Free the state."""
        self._state.release()
        if self._workspace:
            self._workspace.release()
        self._unread, self.condition = (), ABSENT

    def require_state(self, opening: str = "After an earlier failure, the") -> None:
        """Raise if the state is lost."""
        if self.settle() is LOST:
            raise PopartRuntimeError(f"{opening} state on the device is lost. {_RESTORE}")

    def rows_stored(self, arrays: list[np.ndarray]) -> list[int | np.ndarray]:
        """Return, for each output of the run that gave `arrays`, how many rows it filled."""
        return [
            rows if cursor is None else arrays[cursor] for rows, cursor in self._rows_and_cursors
        ]


def _in_64_bit_mode(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        with jax.enable_x64(True):
            return function(*arguments)

    return call


def _have_data(arrays: Sequence[Any]) -> bool:
    """Wait for `arrays`, and return whether none was donated or is the result of a failure."""
    if any(isinstance(array, jax.Array) and array.is_deleted() for array in arrays):
        return False
    try:
        jax.block_until_ready(arrays)
    except jax.errors.JaxRuntimeError:
        return False
    return True
