"""Checking and converting the arrays that a run takes from the host and gives back."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from popxl import dtypes
from popxl._host_data import as_array
from popxl._log import Logger
from popxl.core.ir import Program, Value
from popxl.core.op import Shape
from popxl.errors import PopartError, PopartRuntimeError
from popxl.lowering.entry import Entry, leading_axes
from popxl.streams import Stream
from popxl.utils import downcast_np_dtypes

_log = Logger("session")


class Port(NamedTuple):
    """A stream, the shape of its host array, and its dtypes on the host and in the executable."""

    stream: Any
    shape: Shape
    host_dtype: np.dtype
    wire_dtype: np.dtype


class HostStreams:
    """The streams of one program, in the executable's order."""

    def __init__(self, program: Program, entry: Entry) -> None:
        self.transfers, self.replicas = entry.lowered.transfers, program.local_replicas
        self.leading = leading_axes(self.transfers, self.replicas)

        def port(stream: Value) -> Port:
            dtypes = stream.dtype.as_numpy(), entry.stream_type(stream).dtype
            return Port(program.streams[stream], self.leading + stream.shape, *dtypes)

        self.inputs = [port(stream) for stream in entry.lowered.inputs]
        self.outputs = [port(stream) for stream in entry.lowered.outputs]

    def arguments(self, inputs: Mapping[Any, Any], downcast: bool) -> list[np.ndarray]:
        """Return the user's `inputs` as the executable takes them."""
        if len(inputs) != len(self.inputs):
            _check_keys(inputs, self.inputs, "inputs")
        arrays = []
        for port in self.inputs:
            stream, shape, _, dtype = port
            x = inputs.get(stream)
            if (
                not (
                    type(x) is np.ndarray
                    and x.shape == shape
                    and x.dtype == dtype
                    and x.flags.carray
                )
                or dtype is not port.host_dtype
            ):
                if x is None:
                    _check_keys(inputs, self.inputs, "inputs")
                x = self._converted(x, port, downcast)
            arrays.append(x)
        return arrays

    def targets(self, outputs: Mapping[Any, Any]) -> list[np.ndarray]:
        """Return views of the user's `outputs`, each in the shape of its port."""
        _check_keys(outputs, self.outputs, "outputs")
        views = []
        for port in self.outputs:
            array, what = outputs[port.stream], f"The output array for '{port.stream.tensor_id}'"
            if not isinstance(array, np.ndarray):
                raise TypeError(f"{what} must be a NumPy array, but is a {type(array).__name__}.")
            self._check_shape(array, port)
            way_out = "Make it with `Session.create_host_outputs`."
            if not (array.flags.c_contiguous and array.flags.writeable):
                raise PopartError(f"{what} must be C-contiguous and writable. {way_out}")
            if array.dtype not in (port.host_dtype, *_raw_dtypes(port)):
                raise PopartRuntimeError(
                    f"{what} is {array.dtype}, not {port.stream.dtype.name}. {way_out}"
                )
            views.append(self._trimmed(array, port).view(port.wire_dtype))
        return views

    def _converted(self, x: Any, port: Port, downcast: bool) -> np.ndarray:
        try:
            array = as_array(x)
        except ValueError as error:
            raise ValueError(
                f"The input for '{port.stream.tensor_id}' is no array: {error}"
            ) from None
        self._check_shape(array, port)
        array, wanted = self._trimmed(array, port), port.host_dtype
        if downcast and downcast_np_dtypes.get(array.dtype, object) == wanted:
            array = array.astype(wanted)
        elif array.dtype == np.int64 and wanted == np.int32:
            _warn_of_truncation()
            array = array.astype(wanted)
        elif array.dtype not in (wanted, *_raw_dtypes(port)):
            raise PopartRuntimeError(
                f"The input for '{port.stream.tensor_id}' is {array.dtype}, but the stream is "
                f"{port.stream.dtype.name}. Convert it with `popxl.utils.to_numpy(data, dtype)`."
            )
        return np.require(array, requirements="CA").view(port.wire_dtype)

    def _check_shape(self, array: np.ndarray, port: Port) -> None:
        leading, own = array.shape[: len(self.leading)], array.shape[len(self.leading) :]
        is_short = len(leading) < len(self.leading)
        if self.transfers > 1 and (not leading or leading[0] < self.transfers):
            problem = f"axis 0 must be at least num_host_transfers, {self.transfers}"
        elif self.replicas > 1 and (is_short or leading[-1] != self.replicas):
            problem = (
                f"axis {len(self.leading) - 1} must be the replication_factor, {self.replicas}"
            )
        elif own != port.stream.shape and not math.prod(own) == 1 == math.prod(port.stream.shape):
            problem = f"one transfer must have the stream's shape, {port.stream.shape}"
        else:
            return
        raise ValueError(
            f"The array for stream '{port.stream.tensor_id}' has shape {array.shape}, but "
            f"{problem}. Pass an array of shape {port.shape}."
        )

    def _trimmed(self, array: np.ndarray, port: Port) -> np.ndarray:
        return (array[: self.transfers] if self.transfers > 1 else array).reshape(port.shape)

    def fill(self, target: np.ndarray, result: np.ndarray, rows: int | np.ndarray) -> None:
        """Copy the rows that a run stored. `rows` is their number, overall or by replica."""
        shape = (self.transfers, self.replicas, *target.shape[len(self.leading) :])
        stored = np.arange(self.transfers)[:, None] < rows
        where = stored.reshape(*stored.shape, *[1] * (len(shape) - 2))
        np.copyto(
            target.reshape(shape), result.reshape(shape), where=True if stored.all() else where
        )


def _raw_dtypes(port: Port) -> tuple[np.dtype, ...]:
    return (dtypes.uint8.as_numpy(),) if port.stream.dtype._is_float8 else ()


def _check_keys(given: Mapping[Any, Any], ports: Sequence[Port], what: str) -> None:
    expected = {port.stream: None for port in ports}
    problems = [
        f"{label}: {[s.tensor_id if isinstance(s, Stream) else s for s in streams]}."
        for label, streams in (
            ("Missing", [stream for stream in expected if given.get(stream) is None]),
            ("Unexpected", [key for key in given if key not in expected]),
        )
        if streams
    ]
    if problems:
        raise ValueError(
            f"The {what} must be keyed by exactly the streams that the program uses. "
            + " ".join(problems)
        )


@functools.cache
def _warn_of_truncation() -> None:
    _log.warn("Truncating int64 input for an int32 stream. This is reported only once.")
