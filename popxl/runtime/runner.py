"""One run: the call to the executable, and what its end means for the state."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from popxl._base.jax_internals import refuse_forked_child
from popxl._base.log import Logger
from popxl.errors import OutOfMemoryError, PopartRuntimeError
from popxl.runtime.entry_points import EntryPoint, EntryPoints
from popxl.runtime.interrupts import stoppable
from popxl.runtime.state.copies import Copies
from popxl.runtime.state.weights import Weights
from popxl.runtime.storage import Storages
from popxl.runtime.storage.base import Storage, abandon, holds_data

LOST = (
    "What it writes is lost. Load a checkpoint, or go back to the last download with "
    "`Session.weights_from_host`."
)
_NOTHING_RAN = "Nothing has run, and no state has changed."
_NOTHING_LOST = "No state has changed."
_PARTLY_RAN = (
    "What the run writes may be partly updated. It stays suspect until a run writes it again, "
    "`Session.weights_to_host` accepts it, or `Session.weights_from_host` goes back to the last "
    "download."
)
_ONLY_READ = "This run writes no variable or remote buffer, so none is partly updated."
_UNDONE = "The run has been undone, so `Session.watch` can repeat it and show any tensor."

_log = Logger("session")


class _Footprint(NamedTuple):
    """The state that an entry point takes, and the variables that it may change."""

    written: list[Storage]
    read: list[Storage]
    changed: list[Copies]
    stoppable: Callable[[], contextlib.AbstractContextManager[object]]


@dataclass(slots=True)
class _Run:
    """A run that has not been seen to end.

    Attributes:
        backup: With `check_nans`, the written state from before it.
        results: The outputs and then the reports, once the executable has returned.
    """

    point: EntryPoint
    on_success: Callable[[], None] | None
    backup: list[Any] | None
    results: Sequence[Any] | None = None


class Runner:
    """Runs entry points on one state, which the caller has uploaded."""

    def __init__(self, points: EntryPoints, storages: Storages, weights: Weights) -> None:
        self._weights, self._variables = weights, list(weights.all.values())
        self._footprints = {
            point: _Footprint(
                [storages[state.location] for state in point.lowered.written],
                [storages[state.location] for state in point.lowered.read],
                weights.written_by(point.lowered),
                stoppable([storages[state.location] for state in point.lowered.read]),
            )
            for point in points
        }
        self._run: _Run | None = None

    def run(
        self,
        point: EntryPoint,
        inputs: list[Any],
        read: Callable[[Any], np.ndarray],
        on_success: Callable[[], None] | None = None,
    ) -> list[np.ndarray]:
        """Return what `read` makes of the outputs and then the reports, once the run has ended.

        `on_success` is called when the run is seen to end well, even if that is in `settle`.
        """
        refuse_forked_child()
        if point.may_fail_early:
            refuse_certain_failure(point)
        written, only_read, _, stopping = self._footprints[point]
        for mapping in self._weights.mappings:
            mapping.require_whole()
        arrays, backup = [storage.array for storage in written], None
        if point.lowered.floats.is_checked:
            arrays, backup = [storage.for_a_trial() for storage in written], arrays
        if point.workspace:
            inputs = point.workspace.before_run(inputs)
        for copies in self._variables:
            copies.is_in_sync = False
        run = self._run = _Run(point, on_success, backup)
        try:
            with stopping():
                arrays, results = point.call(
                    arrays, [storage.array for storage in only_read], inputs
                )
                for storage, array in zip(written, arrays, strict=True):
                    storage.array = array
                run.results = results
                # Always wait: the inputs may be the user's memory, and XLA can hang on unawaited
                # collectives. Unlike reading, this way of waiting lets a second Ctrl-C through.
                if arrays and not (results and arrays[0].is_ready()):
                    arrays[0].block_until_ready()
                run.results = outputs = list(map(read, results))
        # JAX's error type depends on whether it has called the executable before.
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            kind = OutOfMemoryError if "RESOURCE_EXHAUSTED" in str(error) else PopartRuntimeError
            consequence = LOST if self._abort(run) else _NOTHING_LOST
            raise kind(f"The run failed ({error}). {consequence}") from error
        if fault := self._conclude(run):
            raise fault
        if point.workspace:
            point.workspace.after_run()
        return outputs

    def settle(self) -> None:
        """Wait for the run that a second Ctrl-C has abandoned, if there is one."""
        if (run := self._run) is None:
            return
        arrays = [storage.array for storage in self._footprints[run.point].written]
        if run.results is None:
            self._outlive(run)
        if run.results is None or not all(map(holds_data, (*arrays, *run.results))):
            self._abort(run)
        elif fault := self._conclude(run):
            _log.warn(f"In the interrupted run, {fault}")

    def forget(self) -> None:
        """Stop following an abandoned run, because its state is about to be freed."""
        if self._run:
            self._outlive(self._run)
            for copies in self._footprints[self._run.point].changed:
                copies.note_write(is_suspect=True)
        self._run = None

    def _outlive(self, run: _Run) -> None:
        written, only_read, *_ = self._footprints[run.point]
        arrays = [storage.array for storage in written]
        if run.results is None or not all(map(_has_ended, (*arrays, *run.results))):
            abandon(written + only_read)

    def _conclude(self, run: _Run) -> Exception | None:
        """Note that a run has ended, and return the error for its fault."""
        written, _, changed, _ = self._footprints[run.point]
        consequence = _UNDONE if run.backup is not None else _PARTLY_RAN if written else _ONLY_READ
        fault = run.point.fault_in(run.results or (), consequence)
        if fault and run.backup is not None:
            self._undo(run)
        else:
            is_suspect = fault is not None
            for copies in changed:
                copies.note_write(is_suspect)
        self._run = None
        if run.on_success and not fault:
            run.on_success()
        return fault

    def _abort(self, run: _Run) -> bool:
        """Note that a run has failed, and return whether it has taken any state with it."""
        written = self._footprints[run.point].written
        if run.backup is not None:
            self._undo(run)
        elif run.results is not None or not all(holds_data(each.array) for each in written):
            for storage in written:
                storage.release()
        self._run = None
        return any(storage.array is None for storage in written)

    def _undo(self, run: _Run) -> None:
        written = self._footprints[run.point].written
        for storage, array in zip(written, run.backup or (), strict=True):
            storage.array = array


def _has_ended(result: Any) -> bool:
    return not isinstance(result, jax.Array) or result.is_deleted() or result.is_ready()  # type: ignore[attr-defined]


def refuse_certain_failure(point: EntryPoint) -> None:
    """Raise the error that the run could not avoid, while the state is still whole."""
    if point.lowered.certain_fault:
        bound, value = point.lowered.certain_fault
        raise bound.broken_by(value, _NOTHING_RAN)
    # XLA allocates only after it has consumed the state. No page is touched here.
    try:
        np.empty(point.host_bytes, np.uint8)
    except MemoryError:
        raise OutOfMemoryError(
            f"A run needs {point.host_bytes:,} bytes for temporaries and outputs, which cannot be "
            f"allocated. {_NOTHING_RAN}"
        ) from None
