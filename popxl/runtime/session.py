"""The public handle that compiles an Ir and runs it."""

import threading
from collections.abc import Iterable, Mapping
from types import TracebackType
from typing import Any, Self

import numpy as np

from popxl._log import Logger
from popxl._unsupported import StandIn
from popxl.core.dot import checkpoint
from popxl.core.ir import Program
from popxl.core.op import Shape
from popxl.ir import Ir
from popxl.lowering.entry import Entry
from popxl.lowering.pipeline import lower
from popxl.runtime.compiler import obtain_executable
from popxl.runtime.device_state import DeviceState
from popxl.runtime.devices import DeviceInfo, acquire, device_for
from popxl.runtime.host_streams import HostStreams
from popxl.runtime.placing import place
from popxl.runtime.processes import for_local_replicas
from popxl.runtime.runner import Runner
from popxl.runtime.weights import Weights
from popxl.streams import DeviceToHostStream, HostToDeviceStream
from popxl.tensor import Tensor, Variable

h2dStreamBufferMaps = Mapping[HostToDeviceStream, Any]
d2hStreamBufferMaps = Mapping[DeviceToHostStream, np.ndarray]

_log = Logger("session")


class Session:
    """A compiled Ir. `with session:` attaches to the device, where variables then stay.

    The constructor checks and compiles the Ir, or loads it from the cache. Later changes to the
    Ir have no effect on the Session.

    Args:
        ir: The program.
        device_desc: `"cpu"` or `"ipu_model"` for the CPU, `"gpu"`, `"ipu_hw"` for the GPUs if
            there are any and else the CPU, or a `popart.DeviceInfo`.
        weights_to_host_on_exit: Whether leaving the `with` block downloads the variables.
        placement: How replicas are laid over devices: `"auto"`, `"spread"` (a device each),
            `"folded"` (all on one), `"mixed"` (the fewest devices above one), or a number of
            devices. It never changes results, beyond rounding. The default is the environment
            variable `POPXL_PLACEMENT`, or `"auto"`.
    """

    def __init__(
        self,
        ir: Ir,
        device_desc: str | DeviceInfo = "cpu",
        weights_to_host_on_exit: bool = True,
        placement: str | int | None = None,
    ) -> None:
        if not isinstance(ir, Ir):
            raise TypeError(f"A Session takes a `popxl.Ir`, not {type(ir).__name__}.")
        program = self._program = ir._program
        self.weights_to_host_on_exit = weights_to_host_on_exit
        if not isinstance(device_desc, DeviceInfo):
            device_desc = device_for(device_desc, _ipus_needed(program))
        self._device = self._compiled_for = device_desc

        layout, mesh = place(program, self._device, placement)
        self._entry = Entry(lower(program, layout), mesh)
        checkpoint(program, "Final")
        _log.info(f"Placement: {layout} ({mesh.devices.flat[0].device_kind})")
        self._executable = obtain_executable(program, self._entry)
        program.has_session = True

        self._state = DeviceState(self._entry)
        call = for_local_replicas(self._executable.compiled, self._entry)
        self._runner = Runner(self._entry.lowered, call, self._state)
        self._streams = HostStreams(program, self._entry)
        self._weights = Weights(program, self._state)
        self._was_attached_stack: list[bool] = []
        self._lock = threading.RLock()
        if self._weights.read_only:
            _log.info(
                f"Weights will not be copied to the host on exit: {self._weights.read_only} are "
                "backed by a read-only np.memmap."
            )
        if self.is_attached:
            self.weights_from_host()

    @property
    def ir(self) -> Ir:
        """The Ir that was compiled."""
        return self._program.handle

    @property
    def is_attached(self) -> bool:
        """Whether the Session holds its device, and so can run."""
        return self._device.isAttached

    def __enter__(self) -> Self:
        with self._lock:
            was_attached = self.is_attached
            if not was_attached:
                self._attach()
            self._was_attached_stack.append(was_attached)
        return self

    def _attach(self) -> None:
        acquire(self._device, self._compiled_for, self._entry.mesh)
        try:
            for weight in self._weights.all:
                _log.trace(f"Reusing TensorData for d2hWeightBuffer of tensor {weight.value.id}")
            self._state.release()
            self.weights_from_host()
        except BaseException:
            self._detach()
            raise

    def __exit__(
        self,
        exc_type: type[BaseException] | None,
        exc: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        with self._lock:
            if self._was_attached_stack.pop():
                return
            try:
                wanted = exc_type is None and self.weights_to_host_on_exit
                if wanted and self.is_attached and not self._weights.read_only:
                    self.weights_to_host()
            finally:
                self._detach()

    def _detach(self) -> None:
        self._state.release()
        self._device.detach()

    def _require_attached(self, action: str) -> None:
        if not self._device.isAttached:
            raise ValueError(
                f"Must be attached to the device before calling `{action}`. Call it inside "
                "`with session:`."
            )

    def run(
        self, inputs: h2dStreamBufferMaps | None = None, downcast_inputs: bool = True
    ) -> dict[DeviceToHostStream, np.ndarray]:
        """Execute the main graph once, and return a new array for each output stream.

        An array's shape is `(num_host_transfers, replicas, *stream.shape)`, without either of the
        first two axes if it is 1.

        Args:
            inputs: The data for each input stream that the program loads.
            downcast_inputs: Whether 64-bit data is narrowed for a 32-bit stream.
        """
        with self._lock:
            self._require_attached("run")
            arrays = self._execute(self._streams.arguments(inputs or {}, downcast_inputs))
        return {
            stream: array if host_dtype is wire_dtype else array.view(host_dtype)
            for (stream, _, host_dtype, wire_dtype), array in zip(
                self._streams.outputs, arrays, strict=False
            )
        }

    def run_with_outputs(
        self,
        inputs: h2dStreamBufferMaps | None = None,
        outputs: d2hStreamBufferMaps | None = None,
        downcast_inputs: bool = True,
    ) -> None:
        """Like `run`, but fill the arrays in `outputs`. Rows not stored keep their data."""
        with self._lock:
            self._require_attached("run_with_outputs")
            arguments = self._streams.arguments(inputs or {}, downcast_inputs)
            targets = self._streams.targets(outputs or {})
            arrays = self._execute(arguments)
        for target, array, rows in zip(
            targets, arrays, self._runner.rows_stored(arrays), strict=False
        ):
            self._streams.fill(target, array, rows)

    def _execute(self, arguments: list[np.ndarray]) -> list[np.ndarray]:
        self._runner.refuse_certain_fault()
        self._program.host_is_current = False
        return self._runner.run(arguments)

    def expected_inputs(self) -> set[HostToDeviceStream]:
        """Return the streams that `run` needs data for."""
        return {port.stream for port in self._streams.inputs}

    def create_host_outputs(self) -> dict[DeviceToHostStream, np.ndarray]:
        """Return an uninitialised array for each output stream, to pass to `run_with_outputs`."""
        return {
            port.stream: np.empty(port.shape, port.host_dtype) for port in self._streams.outputs
        }

    def _full_input_shape(self, shape: Iterable[int]) -> Shape:
        """Return the shape of the host array for a stream of `shape`. Existing programs call it."""
        return (*self._streams.leading, *shape)

    def weights_from_host(self) -> None:
        """Overwrite every variable on the device with its host copy."""
        with self._lock:
            self._require_attached("weights_from_host")
            self._weights.upload(self._weights.all)

    def weights_to_host(self) -> None:
        """Overwrite the host copy of every variable with what the device has."""
        with self._lock:
            self._weights.require_writable()
            self._require_attached("weights_to_host")
            self._weights.download()

    def get_tensor_data(self, tensor: Tensor) -> np.ndarray:
        """Return the content of a Variable or Constant, downloading the variables if need be.

        For a variable this is usually a view of its host copy, which later downloads change.
        """
        return self.get_tensors_data([tensor])[tensor]

    def get_tensors_data(self, tensors: Iterable[Tensor]) -> dict[Tensor, np.ndarray]:
        """Like `get_tensor_data`, for several tensors and with at most one download."""
        tensors = self._weights.readable(tensors)
        with self._lock:
            is_stale = self.is_attached and not self._program.host_is_current
            if is_stale and any(isinstance(t, Variable) for t in tensors):
                self.weights_to_host()
            return {t: self._weights.host_copy(t) for t in tensors}

    def write_variable_data(self, tensor: Variable, data: Any) -> None:
        """Overwrite a variable, on the device too if attached. Other variables are untouched.

        `data` is a number, or a NumPy array with exactly the variable's dtype and `shape_on_host`.
        """
        self.write_variables_data({tensor: data})

    def write_variables_data(self, tensors: Mapping[Variable, Any]) -> None:
        """Like `write_variable_data`, for several variables. If one is refused, none changes."""
        with self._lock:
            written = self._weights.write(tensors)
            if self.is_attached:
                self._weights.upload(written)

    def _set_device(self, device: DeviceInfo) -> None:
        """Use `device` from the next entry on. Existing programs call it."""
        self._device = device

    @property
    def _pb_session(self) -> StandIn:
        return _PbSession()


class _PbSession(StandIn):
    _stands_for = "session._pb_session"

    def setEngineIsLoaded(self, loaded: bool) -> None:
        """Do nothing: an executable never has to be loaded again."""


def _ipus_needed(program: Program) -> int:
    """Return the number of IPUs that PopXL would acquire: a power of two."""
    nodes = (node for body in program.bodies.values() for node in body.nodes)
    places = (value.place for node in nodes for value in node.outputs) if program.has_places else ()
    highest = max((place.ipu or 0 for place in places if place), default=0)
    return 1 << ((highest + 1) * program.local_replicas - 1).bit_length()
