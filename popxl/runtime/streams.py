"""Checking and converting the arrays that a run takes from the host and gives back."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from popxl import dtypes
from popxl._base.host_data import as_array
from popxl._base.log import Logger
from popxl._build.conversion import require_held
from popxl.core.ir import Program, Value
from popxl.core.op import Shape
from popxl.errors import PopartError, PopartRuntimeError
from popxl.lowering.computation import Computation, leading_axes
from popxl.streams import Stream
from popxl.utils import downcast_np_dtypes

_log = Logger("session")


class Port(NamedTuple):
    """A stream, the shape of its host array, and its dtypes on the host and in the executable."""

    stream: Any
    shape: Shape
    host_dtype: np.dtype
    wire_dtype: np.dtype


class Outputs(dict[Any, np.ndarray]):
    """The arrays of a run, keyed by stream. A stream's name finds its array too."""

    __slots__ = ()

    def __missing__(self, key: Any) -> np.ndarray:
        if stream := _stream_named(key, self):
            return self[stream]
        raise KeyError(f"{key!r} is not an output of this run, which has {_names(self)}.")

    def __contains__(self, key: object) -> bool:
        return super().__contains__(_stream_named(key, self) or key)

    def get(self, key: Any, default: Any = None) -> Any:
        """Like `dict.get`."""
        return super().get(_stream_named(key, self) or key, default)


def _stream_named(name: object, streams: Iterable[Any]) -> Stream | None:
    """Return the stream whose `tensor_id` is `name`, or else the only one that was so named."""
    if not isinstance(name, str):
        return None
    streams = [stream for stream in streams if isinstance(stream, Stream)]
    found = [stream for stream in streams if stream.tensor_id == name]
    found = found or [stream for stream in streams if stream._value.name == name]
    return found[0] if len(found) == 1 else None


def _names(streams: Iterable[Any]) -> list[str]:
    return [getattr(stream, "tensor_id", stream) for stream in streams]


class HostStreams:
    """The streams of one root, in the executable's order.

    Attributes:
        others: Those of the Session's other roots, for saying where a stray stream belongs.
    """

    def __init__(self, program: Program, computation: Computation) -> None:
        self._root = computation.lowered.root
        self.others: Sequence[HostStreams] = ()
        self.transfers, self.replicas = computation.lowered.transfers, program.local_replicas
        self._instances, self._has_warned_of_rows = computation.lowered.placement.instances, False
        self.leading = leading_axes(self.transfers, self.replicas)

        def port(stream: Value) -> Port:
            dtypes = stream.dtype.as_numpy(), computation.stream_type(stream).dtype
            return Port(program.streams[stream], self.leading + stream.shape, *dtypes)

        self.inputs = [port(stream) for stream in computation.lowered.inputs]
        self.outputs = [port(stream) for stream in computation.lowered.outputs]
        self._results = [
            (i, stream, None if host_dtype is wire_dtype else host_dtype)
            for i, (stream, _, host_dtype, wire_dtype) in enumerate(self.outputs)
        ]

    def arguments(self, inputs: Mapping[Any, Any] | None, downcast: bool) -> list[np.ndarray]:
        """Return the user's `inputs` as the executable takes them."""
        return [
            x if _fits(x, port) else self._converted(x, port, downcast)
            for x, port in self._paired(inputs, self.inputs, "inputs")
        ]

    def results(self, arrays: Sequence[np.ndarray]) -> Outputs:
        """Return the executable's outputs by stream."""
        results = Outputs()
        for i, stream, host_dtype in self._results:
            results[stream] = arrays[i] if host_dtype is None else arrays[i].view(host_dtype)
        return results

    def targets(self, outputs: Mapping[Any, Any] | None) -> list[np.ndarray]:
        """Return views of the user's `outputs`, each in the shape of its port."""
        return [
            y if _fits(y, port) else self._target(y, port)
            for y, port in self._paired(outputs, self.outputs, "outputs")
        ]

    def _paired(self, given: Any, ports: Sequence[Port], what: str) -> list[tuple[Any, Port]]:
        """Return the user's data for each port, having checked that there is no more or less."""
        if given is None:
            given = {}
        elif not isinstance(given, Mapping):
            raise TypeError(
                f"The {what} must be a dict from stream to array, not a {type(given).__name__}."
            )
        pairs = [(x, port) for port in ports if (x := given.get(port.stream)) is not None]
        if len(pairs) == len(ports) == len(given):
            return pairs
        expected = {port.stream: None for port in ports}
        by_stream = {_stream_named(key, expected) or key: x for key, x in given.items()}
        if len(by_stream) < len(given):
            raise ValueError(
                f"The {what} name a stream twice: {list(given)}. Give each by its name or as the "
                "stream, not both."
            )
        if by_stream.keys() != given.keys():
            return self._paired(by_stream, ports, what)
        problems = [
            f"{label}: [{', '.join(self._describe_key(key, ports) for key in streams)}]."
            for label, streams in (
                ("Missing", [stream for stream in expected if given.get(stream) is None]),
                ("Unexpected", [key for key in given if key not in expected]),
            )
            if streams
        ]
        user = self._root if self.others or self._root.name else "the program"
        raise ValueError(
            f"The {what} must be keyed by exactly the streams that {user} uses. "
            + " ".join(problems)
        )

    def _describe_key(self, key: Any, ports: Sequence[Port]) -> str:
        """Name `key` so that it cannot be mistaken for the stream that was meant."""
        if isinstance(key, str):
            return f"{key!r} (not one of {_names(port.stream for port in ports)})"
        if not isinstance(key, Stream):
            return f"{key!r} (a {type(key).__name__}, not a stream)"
        if all(port.stream is not key for port in ports):
            for other in self.others:
                if any(port.stream is key for port in (*other.inputs, *other.outputs)):
                    return f"{key.tensor_id!r} (of {other._root})"
        is_namesake = any(
            p.stream is not key and p.stream.tensor_id == key.tensor_id for p in ports
        )
        is_ours = key._value.body.program is self._root.program
        owner = "another definition of the entry point" if is_ours else "another Ir"
        return repr(key.tensor_id) + f" (of {owner})" * is_namesake

    def _target(self, array: Any, port: Port) -> np.ndarray:
        what = f"The output array for '{port.stream.tensor_id}'"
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
        return self._trimmed(np.asarray(array), port).view(port.wire_dtype)

    def _converted(self, x: Any, port: Port, downcast: bool) -> np.ndarray:
        try:
            array = as_array(x)
        except (TypeError, ValueError) as error:
            kind = ValueError if isinstance(error, ValueError) else TypeError
            raise kind(f"The input for '{port.stream.tensor_id}' is no array: {error}") from None
        self._check_shape(array, port)
        self._check_rows(array, port)
        array, wanted = self._trimmed(array, port), port.host_dtype
        is_narrowed = downcast_np_dtypes.get(array.dtype, object) == wanted
        if is_narrowed and (downcast or wanted == np.int32):
            require_held(array, wanted, f"The input for '{port.stream.tensor_id}'")
            if not downcast:
                _warn_of_truncation()
            array = array.astype(wanted)
        elif array.dtype not in (wanted, *_raw_dtypes(port)):
            raise PopartRuntimeError(
                f"The input for '{port.stream.tensor_id}' is {array.dtype}, but the stream is "
                f"{port.stream.dtype.name}. Convert it with `popxl.utils.to_numpy(data, dtype)`."
            )
        return np.require(array, requirements=["C", "A"]).view(port.wire_dtype)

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

    def _check_rows(self, array: np.ndarray, port: Port) -> None:
        if self.transfers == 1 or len(array) == self.transfers:
            return
        problem = (
            f"The input for '{port.stream.tensor_id}' has {len(array)} rows, but a run takes only "
            f"num_host_transfers, {self.transfers}."
        )
        # Training scripts give each instance the rows of all.
        if self._instances == 1 or len(array) % self.transfers:
            raise ValueError(f"{problem} Pass an array of shape {port.shape}.")
        if not self._has_warned_of_rows:
            self._has_warned_of_rows = True
            _log.warn(f"{problem} The others are ignored. This is reported only once.")

    def _trimmed(self, array: np.ndarray, port: Port) -> np.ndarray:
        return (array[: self.transfers] if self.transfers > 1 else array).reshape(port.shape)

    def fill(self, target: np.ndarray, result: np.ndarray, rows: int | np.ndarray) -> None:
        """Copy the rows that a run stored. `rows` is their number, overall or by replica."""
        if isinstance(rows, int) and rows >= self.transfers:
            target[...] = result
            return
        shape = (self.transfers, self.replicas, *target.shape[len(self.leading) :])
        stored = np.arange(self.transfers)[:, None] < rows
        where = stored.reshape(*stored.shape, *[1] * (len(shape) - 2))
        np.copyto(target.reshape(shape), result.reshape(shape), where=where)


def _fits(x: Any, port: Port) -> bool:
    """Whether `x` can cross to or from the executable as it is."""
    _, shape, host_dtype, wire_dtype = port
    return (
        type(x) is np.ndarray
        and x.dtype is host_dtype is wire_dtype
        and x.shape == shape
        and x.flags.carray
    )


def _raw_dtypes(port: Port) -> tuple[np.dtype, ...]:
    return (dtypes.uint8.as_numpy(),) if port.stream.dtype._is_float8 else ()


@functools.cache
def _warn_of_truncation() -> None:
    _log.warn("Truncating int64 input for an int32 stream. This is reported only once.")
