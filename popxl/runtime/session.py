"""The public handle that compiles an Ir and runs it."""

import contextlib
import operator
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, Self

import numpy as np

from popxl._base.jax_internals import lower_unpinned
from popxl._base.log import Logger
from popxl._base.refusals import StandIn
from popxl.core.display import dot
from popxl.core.ipu_tags import ipus_needed
from popxl.core.op import Shape
from popxl.core.options import FloatMode
from popxl.ir import Ir
from popxl.lowering.entry import leading_axes, tracing_settings
from popxl.lowering.pipeline import lower_roots
from popxl.runtime.attachment import Attachment, not_attached
from popxl.runtime.compile.compiler import Executable
from popxl.runtime.debug.debugger import Debugger
from popxl.runtime.debug.profile import Profile
from popxl.runtime.devices.info import DeviceInfo, device_for
from popxl.runtime.devices.selection import select_devices
from popxl.runtime.distributed.job import leave_together
from popxl.runtime.distributed.same_program import require_same_program
from popxl.runtime.entry_points import EntryPoints
from popxl.runtime.report import Report, report_on
from popxl.runtime.runner import FAULTED, LOST, SOUND, Runner
from popxl.runtime.signals import signals_held
from popxl.runtime.state import checkpoint
from popxl.runtime.state.device_state import DeviceState
from popxl.runtime.state.weights import Weights
from popxl.streams import DeviceToHostStream, HostToDeviceStream
from popxl.tensor import Tensor, Variable

h2dStreamBufferMaps = Mapping[HostToDeviceStream, Any]
d2hStreamBufferMaps = Mapping[DeviceToHostStream, np.ndarray]

_log = Logger("session")


class Session:
    """A compiled Ir. `with session:` attaches to the device, where variables then stay.

    The constructor checks and compiles the main graph and each entry point, or loads them from the
    cache. Later changes to the Ir have no effect on the Session. Calls from several threads take
    turns. A method that takes `entry_point` is about the main graph if that is left out.

    Args:
        ir: The program.
        device_desc: `"cpu"` or `"ipu_model"` for the CPU, `"gpu"`, `"auto"` or `"ipu_hw"` for the
            GPUs if there are any and else the CPU, or a `popart.DeviceInfo`.
        weights_to_host_on_exit: Whether leaving the `with` block downloads the variables.
        placement: How replicas are laid over devices: `"auto"`, `"spread"` (a device each),
            `"folded"` (all on one), `"mixed"` (the fewest devices above one), or a number of
            devices. It never changes results, beyond rounding. The default is the environment
            variable `POPXL_PLACEMENT`, or `"auto"`.
        allow_tf32: Whether a GPU may round the operands of float32 matmuls and convolutions to 10
            bits of mantissa, which is several times as fast. It has no effect on a CPU.
        float16_overflow: What a float16 result that is too large becomes: ±65504 with
            `"saturate"`, or an infinity with `"inf"`. By default only `"ipu_hw"` saturates.
        check_nans: Whether a run raises at the first op that makes a NaN or an infinity, or reads
            a NaN from a variable or an input. The run is then undone.
    """

    # Programs subclass this and add attributes of any name, so ours have two underscores. Those
    # with one are what existing programs and `popxl_addons` reach for.

    def __init__(
        self,
        ir: Ir,
        device_desc: str | DeviceInfo = "cpu",
        weights_to_host_on_exit: bool = True,
        placement: str | int | None = None,
        *,
        allow_tf32: bool = False,
        float16_overflow: Literal["saturate", "inf"] | None = None,
        check_nans: bool = False,
    ) -> None:
        if not isinstance(ir, Ir):
            raise TypeError(f"A Session takes a `popxl.Ir`, not {type(ir).__name__}.")
        program = self.__program = ir._program
        self.weights_to_host_on_exit = weights_to_host_on_exit
        if not isinstance(device_desc, DeviceInfo):
            device_desc = device_for(device_desc, ipus_needed(program))
        self._was_attached_stack: list[bool] = []
        self.__lock = threading.RLock()

        is_an_ipu = device_desc._kind == "ipu_hw"
        floats = FloatMode.of(program.options, is_an_ipu, float16_overflow, check_nans)
        layout, mesh = select_devices(program, device_desc, placement)
        _log.info(f"Placement: {layout} ({mesh.devices.flat[0].device_kind})")
        lowered = lower_roots(program, layout, floats)
        require_same_program(program, lowered)
        dot.checkpoint(program, "Final")
        points = self.__entry_points = EntryPoints(program, lowered, mesh, allow_tf32)
        program.has_session = True

        state = DeviceState([point.entry for point in points])
        self.__weights = Weights(program, {home for p in points for home in p.writes}, state)
        self.__runner = Runner(points, state, self.__weights.note_run)
        self.__attachment = Attachment(device_desc, mesh, self.__weights, self.__runner)
        self.__debugger = Debugger(program, points, state)
        self.__leading = leading_axes(program.main.transfers, program.local_replicas)
        if self.__weights.read_only:
            _log.info(
                f"Weights will not be copied to the host on exit: {self.__weights.read_only} are "
                "backed by a read-only np.memmap."
            )
        if self._device.isAttached:
            self.__attachment.upload()

    @property
    def ir(self) -> Ir:
        """The Ir that was compiled."""
        return self.__program.handle

    @property
    def is_attached(self) -> bool:
        """Whether the Session holds its device, and so can run."""
        return self._device.isAttached

    def __enter__(self) -> Self:
        with self.__lock:
            was_attached = self.__attachment.attach(is_nested=bool(self._was_attached_stack))
            if not was_attached:
                try:
                    self.weights_from_host()
                except BaseException:
                    self._device.detach()
                    raise
            self._was_attached_stack.append(was_attached)
        return self

    def __exit__(
        self,
        exc_type: type[BaseException] | None,
        exc: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        with self.__lock:
            if self._was_attached_stack and self._was_attached_stack.pop():
                return
            try:
                wanted = exc_type is None and self.weights_to_host_on_exit
                if wanted and self.is_attached and not self.__weights.read_only:
                    if self.__runner.settle() in (FAULTED, LOST):
                        _log.warn("The last run failed, so no weights are copied to the host.")
                    else:
                        leave_together(self.__program)
                        self.weights_to_host()
            finally:
                self._device.detach()

    def run(
        self,
        inputs: h2dStreamBufferMaps | None = None,
        downcast_inputs: bool = True,
        *,
        entry_point: str | None = None,
    ) -> dict[DeviceToHostStream, np.ndarray]:
        """Execute the main graph or an entry point once, and return a new array for each output.

        An array's shape is `(num_host_transfers, replicas, *stream.shape)`, without either of the
        first two axes if it is 1. Ctrl-C takes effect once the run has ended.

        Args:
            inputs: The data for each input stream that the program loads.
            downcast_inputs: Whether 64-bit data is narrowed for a 32-bit stream.
            entry_point: A name that was given to `Ir.entry_point`.
        """
        point = self.__entry_points[entry_point]
        with self.__lock:
            # Detaching frees the state, so if the state is intact the device is still attached.
            if self.__runner.condition is not SOUND:
                self.__attachment.require_state("run")
            arrays = self.__runner.run(
                point, point.streams.arguments(inputs, downcast_inputs), point.read_output
            )
        return point.streams.results(arrays)

    def run_with_outputs(
        self,
        inputs: h2dStreamBufferMaps | None = None,
        outputs: d2hStreamBufferMaps | None = None,
        downcast_inputs: bool = True,
        *,
        entry_point: str | None = None,
    ) -> None:
        """Like `run`, but fill the arrays in `outputs`. Rows not stored keep their data."""
        point = self.__entry_points[entry_point]
        with self.__lock:
            self.__attachment.require_state("run_with_outputs")
            arguments = point.streams.arguments(inputs, downcast_inputs)
            targets = point.streams.targets(outputs)
            arrays = self.__runner.run(point, arguments, np.asarray)
        for i, rows in enumerate(point.rows_stored(arrays)):
            point.streams.fill(targets[i], arrays[i], rows)

    def expected_inputs(self, entry_point: str | None = None) -> set[HostToDeviceStream]:
        """Return the streams that `run` needs data for."""
        return {port.stream for port in self.__entry_points[entry_point].streams.inputs}

    def create_host_outputs(
        self, entry_point: str | None = None
    ) -> dict[DeviceToHostStream, np.ndarray]:
        """Return an uninitialised array for each output stream, to pass to `run_with_outputs`."""
        ports = self.__entry_points[entry_point].streams.outputs
        return {port.stream: np.empty(port.shape, port.host_dtype) for port in ports}

    def _full_input_shape(self, shape: Iterable[int]) -> Shape:
        """Return the shape of the host array for a stream of `shape`, in the main graph."""
        return (*self.__leading, *shape)

    def weights_from_host(self) -> None:
        """Overwrite every variable on the device with its host copy."""
        with self.__lock:
            if not self.is_attached:
                raise not_attached("weights_from_host")
            self.__attachment.upload()

    def weights_to_host(self) -> None:
        """Overwrite the host copy of every variable with what the device has."""
        with self.__lock:
            self.__attachment.download()

    def get_tensor_data(self, tensor: Tensor) -> np.ndarray:
        """Return the content of a Variable or Constant, downloading the variables if need be.

        For a variable this is usually a view of its host copy, which later downloads change.
        """
        return self.get_tensors_data([tensor])[tensor]

    def get_tensors_data(self, tensors: Iterable[Tensor]) -> dict[Tensor, np.ndarray]:
        """Like `get_tensor_data`, for several tensors and with at most one download."""
        weights = self.__weights
        tensors = weights.readable(tensors)
        with self.__lock:
            if any(isinstance(t, Variable) for t in tensors) and self.__attachment.host_is_stale():
                if self.__runner.condition is FAULTED:
                    return {t: weights.device_copy(t) for t in tensors}
                self.weights_to_host()
            return {t: weights.host_copy(t) for t in tensors}

    def write_variable_data(self, tensor: Variable, data: Any) -> None:
        """Overwrite a variable, on the device too if attached. Other variables are untouched.

        `data` is a number, or a NumPy array with exactly the variable's dtype and `shape_on_host`.
        """
        self.write_variables_data({tensor: data})

    def write_variables_data(self, tensors: Mapping[Variable, Any]) -> None:
        """Like `write_variable_data`, for several variables. If one is refused, none changes."""
        fills = self.__weights.fills(tensors)
        with self.__lock, signals_held():
            is_attached = self.__attachment.has_state()
            self.__weights.overwrite(fills)
            if is_attached:
                self.__attachment.upload(fills)

    def save_variables(
        self, path: str | os.PathLike[str], variables: Iterable[Variable | str] | None = None
    ) -> None:
        """Write `variables` (by default, all) by name to a safetensors file, replacing it whole.

        Like `get_tensors_data`, saving all downloads the variables if need be. With several
        instances, all must call it, and the first writes.
        """
        saved = checkpoint.chosen(self.__weights.all, variables)
        with self._saving(path, download=variables is None) as read:
            if self.__program.replicas > self.__program.local_replicas:
                checkpoint.save_from_all_instances(Path(path), saved, read)
            else:
                checkpoint.save(Path(path), saved, read)

    @contextlib.contextmanager
    def _saving(self, path: object, download: bool = True) -> Iterator[checkpoint.Read]:
        """Yield what reads a variable's latest value, for any format of checkpoint.

        Other threads wait meanwhile. `download` brings the host copies up to date, if they can be.
        """
        with self.__lock:
            read: checkpoint.Read = operator.attrgetter("host")
            if self.__attachment.host_is_stale():
                is_faulted = self.__runner.condition is FAULTED
                if is_faulted:
                    _log.warn(f"Saving variables to {path} that a fault may have partly updated.")
                if is_faulted or self.__weights.read_only or not download:
                    read = self.__weights.peek
                else:
                    self.weights_to_host()
            yield read

    def load_variables(
        self,
        path: str | os.PathLike[str],
        *,
        strict: bool = True,
        rename: checkpoint.Rename | None = None,
        convert: bool = False,
        split_axes: checkpoint.SplitAxes | None = None,
    ) -> checkpoint.Loaded:
        """Overwrite variables from a checkpoint, by name, and on the device too if attached.

        Args:
            path: A safetensors file, or the folder of a Hugging Face model, which may be sharded.
            strict: Whether a name that only one side has is an error.
            rename: A dict or a function, from a name in the checkpoint to that of its variable,
                or to None to skip it.
            convert: Whether one float type may be converted to another. Overflow is an error.
            split_axes: A dict or a function, from a variable's name to the axis of its `shape`
                along which replica groups split it. It then loads from any split, or from a whole.

        Returns:
            The lists of names `(missing, unused)`: variables not loaded, and tensors not read.

        Raises:
            ValueError: If the checkpoint is damaged or does not fit. No variable has changed.
        """
        weights = self.__weights
        opened = checkpoint.opened(Path(path), weights.all, strict, rename, convert, split_axes)
        with self.__lock, opened as (fills, loaded), signals_held():
            # The variables that are not loaded may be newer on the device than on the host.
            is_attached = self.__attachment.has_state() if loaded.missing else self.is_attached
            weights.overwrite({weight: fill for weight, fill in fills.items() if fill})
            if is_attached:
                self.__attachment.upload(fills if loaded.missing else None)
            weights.flush()
        return loaded

    def stablehlo(self, debug_info: bool = False, *, entry_point: str | None = None) -> str:
        """Return the program as XLA is given it. `debug_info` adds each op's name and scope."""
        entry = self.__entry_points[entry_point].entry
        with tracing_settings(entry.target):
            return lower_unpinned(entry.trace("popxl")).as_text(debug_info=debug_info)

    def report(self, entry_point: str | None = None) -> Report:
        """Return the placement, the compile time, and the arithmetic and memory of a run."""
        point = self.__entry_points[entry_point]
        return report_on(point.entry, point.executable)

    def watch(
        self,
        tensors: Iterable[Tensor | str] | Tensor | str,
        inputs: h2dStreamBufferMaps | None = None,
        *,
        entry_point: str | None = None,
    ) -> dict[Any, list[np.ndarray]]:
        """Return what tensors of any graph would hold in the next `run`. No state changes.

        `result[tensor][replica][i]` is the value of the `i`-th time that the tensor was computed.
        A tensor can be given by its `name` or `id` too. A new set of tensors is compiled first.
        """
        point = self.__entry_points[entry_point]
        with self.__lock:
            self.__attachment.require_state("watch")
            return self.__debugger.watch(point, tensors, inputs)

    def profile(
        self, inputs: h2dStreamBufferMaps | None = None, *, entry_point: str | None = None
    ) -> Profile:
        """Return the time and temporary memory of a run, by name scope and by source line.

        This runs twice, on copies of the state, so no state changes. The first call compiles.
        """
        point = self.__entry_points[entry_point]
        with self.__lock:
            self.__attachment.require_state("profile")
            return self.__debugger.profile(point, inputs)

    @property
    def _device(self) -> DeviceInfo:
        return self.__attachment.device

    @_device.setter
    def _device(self, device: DeviceInfo) -> None:
        self.__attachment.device = device

    def _set_device(self, device: DeviceInfo) -> None:
        """Use `device` from the next entry on."""
        self.__attachment.set_device(device)

    @property
    def __executable(self) -> Executable:
        """The main graph's executable, for scripts that measure what it allocates."""
        return self.__entry_points[None].executable

    @property
    def _pb_session(self) -> StandIn:
        return _PbSession()


class _PbSession(StandIn):
    _stands_for = "session._pb_session"

    def setEngineIsLoaded(self, loaded: bool) -> None:
        """Do nothing: an executable never has to be loaded again."""
