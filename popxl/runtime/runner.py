"""One run: the call to the executable, and the condition that it leaves the state in."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from popxl._base.jax_internals import refuse_forked_child
from popxl._base.log import Logger
from popxl.errors import PopartRuntimeError
from popxl.lowering.pipeline import Home
from popxl.runtime.entry_points import EntryPoint, EntryPoints
from popxl.runtime.signals import SignalGate
from popxl.runtime.state.device_state import DeviceState, copies_of

_NOTHING_RAN = "Nothing has run, and no state has changed."
_RESTORE = "The host copies are as last downloaded, and `Session.weights_from_host` restores them."
_PARTLY_RAN = (
    "The state on the device may be partly updated, so until a run succeeds it is downloaded only "
    f"by `Session.weights_to_host`, and not on leaving the `with` block. {_RESTORE}"
)
_ONLY_READ = "This run writes no variable or remote buffer, so none is partly updated."
_UNDONE = "The run has been undone, so `Session.watch` can repeat it and show any tensor."

_log = Logger("session")


class Condition(enum.Enum):
    """What can be said of the state on the device."""

    ABSENT = "It has not been uploaded."
    SOUND = "It is what the last upload or run made it."
    FAULTED = "A run had a fault, and what it writes has not been written since."
    UNKNOWN = "The last run has not been seen to end."
    LOST = "A run or an upload failed after it had taken the arrays."


# Looking a member up in an enum is slow enough to show in a small run.
ABSENT, SOUND, FAULTED, UNKNOWN, LOST = Condition


class Runner:
    """Runs entry points on one state. Whoever uploads the state sets `condition`."""

    def __init__(
        self, points: EntryPoints, state: DeviceState, note_run: Callable[[], None]
    ) -> None:
        self._points, self._state = points, state
        self._note_run, self._gate = note_run, SignalGate()
        self._last: EntryPoint | None = None
        self._unread: Sequence[Any] = ()
        # What a fault may have partly updated, and no run has written since.
        self._suspect: frozenset[Home] = frozenset()
        # With `enableFloatingPointChecks`, the state from before the run, until that has ended.
        self._backup: list[Any] | None = None
        self.condition = ABSENT

    def run(
        self, point: EntryPoint, inputs: list[Any], read: Callable[[Any], np.ndarray]
    ) -> list[np.ndarray]:
        """Return what `read` makes of the outputs and then the reports, once the run has ended."""
        refuse_forked_child()
        if point.may_fail_early:
            refuse_certain_failure(point)
        state, gate, workspace = self._state, self._gate, point.workspace
        if workspace:
            workspace.before_run()
        gate.shut()
        try:
            if point is not self._last:
                state.arrange_for(point.lowered)
                self._last = point
            if self._suspect and self.condition is SOUND:
                self._suspect = frozenset()
            self._backup = copies_of(state.written) if point.lowered.floats.is_checked else None
            self.condition = UNKNOWN
            self._note_run()
            state.written, self._unread = point.call(state.written, state.read, inputs)
            # Always wait: the inputs may be the user's memory, and XLA can hang on unawaited
            # collectives. Unlike reading, this way of waiting lets a second Ctrl-C through.
            if state.written and not (self._unread and state.written[0].is_ready()):
                state.written[0].block_until_ready()
            arrays = []
            for result in self._unread:
                arrays.append(read(result))
            if point.fault_record is None and not self._suspect and not self._backup:
                self._unread, self.condition = (), SOUND
            elif fault := self._conclude(point, arrays):
                raise fault
            if workspace:
                workspace.after_run()
        except jax.errors.JaxRuntimeError as error:
            self.require_state(f"The run failed ({error}), and the")
            raise PopartRuntimeError(f"The run failed: {error}") from error
        finally:
            gate.open()
        return arrays

    def _conclude(self, point: EntryPoint, results: Sequence[Any]) -> Exception | None:
        """Note that a run has ended, and return the error for its fault."""
        backup, self._backup = self._backup, None
        consequence = _PARTLY_RAN if point.writes else _ONLY_READ
        fault = point.fault_in(results, consequence if backup is None else _UNDONE)
        if not fault:
            self._suspect -= point.writes
        elif backup is None:
            self._suspect |= point.writes
        else:
            self._state.written = backup
        self._unread, self.condition = (), FAULTED if self._suspect else SOUND
        return fault

    def settle(self) -> Condition:
        """Wait for a run that was abandoned, if there is one, and return the condition."""
        if self.condition is UNKNOWN:
            assert self._last is not None
            if not _have_data(self._state.written):
                self._unread, self.condition = (), LOST
            elif fault := self._conclude(
                self._last, self._unread if _have_data(self._unread) else ()
            ):
                _log.warn(f"In the interrupted run, {fault}")
        return self.condition

    def release(self) -> None:
        """Free the state, and the memory that is kept between runs."""
        self._state.release()
        for point in self._points:
            point.release()
        self._backup = None
        self._unread, self.condition = (), ABSENT

    def require_state(self, opening: str = "After an earlier failure, the") -> None:
        """Raise if the state is lost."""
        if self.settle() is LOST:
            raise PopartRuntimeError(f"{opening} state on the device is lost. {_RESTORE}")


def refuse_certain_failure(point: EntryPoint) -> None:
    """Raise the error that the run could not avoid, while the state is still whole."""
    if point.lowered.certain_fault:
        bound, value = point.lowered.certain_fault
        raise bound.broken_by(value, _NOTHING_RAN)
    # XLA allocates only after it has consumed the state. No page is touched here.
    try:
        np.empty(point.host_bytes, np.uint8)
    except MemoryError:
        raise MemoryError(
            f"A run needs {point.host_bytes:,} bytes for temporaries and outputs, which cannot be "
            f"allocated. {_NOTHING_RAN}"
        ) from None


def _have_data(arrays: Sequence[Any]) -> bool:
    """Wait for `arrays`, and return whether none was donated or is the result of a failure."""
    if any(isinstance(array, jax.Array) and array.is_deleted() for array in arrays):
        return False
    try:
        jax.block_until_ready(arrays)
    except jax.errors.JaxRuntimeError:
        return False
    return True
