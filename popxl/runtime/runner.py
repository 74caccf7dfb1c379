"""One run: the call to the executable, and the faults that it reports."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from popxl.lowering.pipeline import Lowered
from popxl.lowering.scope import Cursor, Register
from popxl.runtime.device_state import DeviceState

_NOTHING_RAN = "Nothing has run, and no state has changed."
_PARTLY_RAN = (
    "The state on the device may be partly updated. The host copies are as last downloaded, and "
    "`Session.weights_from_host` restores them."
)


class Runner:
    """Runs one executable on one state."""

    def __init__(self, lowered: Lowered, compiled: Callable[..., Any], state: DeviceState) -> None:
        self._lowered, self._compiled, self._state = lowered, compiled, state
        self._reports = {key: len(lowered.outputs) + i for i, key in enumerate(lowered.reports)}
        self._fault = self._reports.get(Register.FAULT)
        # Outside 64-bit mode JAX refuses such host arrays, but entering it takes time.
        self._has_wide_inputs = any(s.dtype._native.itemsize >= 8 for s in lowered.inputs)

    def refuse_certain_fault(self) -> None:
        """Raise the fault that the run could not avoid, if there is one."""
        if self._lowered.certain_fault:
            bound, value = self._lowered.certain_fault
            raise bound.broken_by(value, _NOTHING_RAN)

    def run(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        """Return new arrays with the outputs and then the reports, once the run has ended."""
        state = self._state
        if self._has_wide_inputs:
            with jax.enable_x64(True):
                state.written, results = self._compiled(state.written, state.read, inputs)
        else:
            state.written, results = self._compiled(state.written, state.read, inputs)
        # Always wait: the inputs may be the user's memory, and unawaited collectives can hang XLA.
        if not results and state.written:
            state.written[0].block_until_ready()
        arrays = list(map(np.array, results))
        if self._fault is not None:
            for number, value in arrays[self._fault].tolist():
                if number:
                    raise self._lowered.bounds[number - 1].broken_by(value, _PARTLY_RAN)
        return arrays

    def rows_stored(self, arrays: list[np.ndarray]) -> list[int | np.ndarray]:
        """Return, for each output of the run that gave `arrays`, how many rows it filled."""
        return [
            arrays[self._reports[Cursor(stream)]] if Cursor(stream) in self._reports else rows
            for stream, rows in self._lowered.rows.items()
        ]
