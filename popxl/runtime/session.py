"""The public handle that compiles an Ir and runs it."""

import contextlib
import os
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, Self

import numpy as np

from popxl._base.amounts import counted, with_prefix
from popxl._base.jax_internals import lower_unpinned
from popxl._base.log import Logger
from popxl._base.refusals import StandIn
from popxl.core.display import dot
from popxl.core.ipu_tags import ipus_needed
from popxl.core.ir import Weight
from popxl.core.op import Shape
from popxl.core.options import FloatMode
from popxl.ir import Ir
from popxl.lowering.computation import leading_axes, tracing_settings
from popxl.lowering.pipeline import lower_roots
from popxl.runtime.attachment import Attachment
from popxl.runtime.debug.debugger import Debugger
from popxl.runtime.debug.profile import Profile
from popxl.runtime.devices.info import DeviceInfo, device_for
from popxl.runtime.devices.selection import select_devices
from popxl.runtime.distributed.same_program import require_same_program
from popxl.runtime.entry_points import EntryPoints
from popxl.runtime.report import Report, report_on
from popxl.runtime.state import checkpoint
from popxl.runtime.state.save_rules import vet_save
from popxl.runtime.state.writes import fill_from, fills_for, require_own, tensor_for
from popxl.runtime.turns import DeferredSignals
from popxl.streams import DeviceToHostStream, HostToDeviceStream
from popxl.tensor import Constant, Tensor, Variable

# A key is a stream or its name.
h2dStreamBufferMaps = Mapping[Any, Any]
d2hStreamBufferMaps = Mapping[Any, np.ndarray]

_log = Logger("session")


class Session:
    """A compiled Ir. `with session:` attaches to the device, where variables then stay.

    The constructor checks and compiles the main graph and each entry point, or loads them from the
    cache. A lazy entry point is only checked. Later changes to the Ir have no effect on the
    Session. Calls from several threads take turns. A method that takes `entry_point` is about the
    main graph if that is left out. A stream or a variable can be given by its name.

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

        is_an_ipu = device_desc._kind == "ipu_hw"
        floats = FloatMode.of(program.options, is_an_ipu, float16_overflow, check_nans)
        layout, mesh = select_devices(program, device_desc, placement)
        _log.info(f"Placement: {layout} ({mesh.devices.flat[0].device_kind})")
        lowered = lower_roots(program, layout, floats)
        require_same_program(program, lowered)
        dot.checkpoint(program, "Final")
        points = self.__entry_points = EntryPoints(program, lowered, mesh, allow_tf32)
        program.has_session = True

        this = weakref.proxy(self)  # A cycle would keep the state of an unused Session alive.
        attachment = self.__attachment = Attachment(
            program, device_desc, mesh, points, lambda: this.weights_to_host_on_exit
        )
        self.__weights, self.__lock = attachment.weights, attachment.lock
        self.__debugger = Debugger(program, points, attachment.storages)
        self.__leading = leading_axes(program.main.transfers, program.local_replicas)
        if read_only := [each.name for each in self.__weights.all.values() if each.is_read_only]:
            _log.info(
                f"Weights will not be copied to the host on exit: {read_only} are backed by a "
                "read-only np.memmap."
            )
        if self._device.isAttached:
            attachment.upload()

    @property
    def ir(self) -> Ir:
        """The Ir that was compiled."""
        return self.__program.handle

    @property
    def is_attached(self) -> bool:
        """Whether the Session holds its device, and so can run."""
        return self._device.isAttached

    def __repr__(self) -> str:
        if "_Session__attachment" not in vars(self):
            return super().__repr__()
        computation = next(iter(self.__entry_points)).computation
        size = with_prefix(sum(weight.host.nbytes for weight in self.__weights.all), "B")
        facts = [
            "attached" if self.is_attached else "detached",
            f"{computation.lowered.placement} ({computation.mesh.devices.flat[0].device_kind})",
            f"{counted(len(self.__weights.all), 'variable')} of {size}",
        ]
        if names := self.__entry_points.describe():
            facts.append(f"entry points {', '.join(names)}")
        return f"<{type(self).__name__} of {self.__program}: {'; '.join(facts)}>"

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
        with self._turn():
            if not (self._was_attached_stack and self._was_attached_stack.pop()):
                self.__attachment.leave(is_failing=exc_type is not None)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Keep other threads and signal handlers waiting until the block ends."""
        with DeferredSignals(), self.__lock:
            yield

    def run(
        self,
        inputs: h2dStreamBufferMaps | None = None,
        downcast_inputs: bool = True,
        *,
        entry_point: str | None = None,
    ) -> dict[Any, np.ndarray]:
        """Execute the main graph or an entry point once, and return a new array for each output.

        An array's shape is `(num_host_transfers, replicas, *stream.shape)`, without either of the
        first two axes if it is 1. A signal, such as Ctrl-C, takes effect once the run has ended,
        but Ctrl-C stops a `repeat_while` that goes on for another second.
        The result is keyed by stream, and can be looked up by name too.

        Args:
            inputs: The data for each input stream that the program loads.
            downcast_inputs: Whether 64-bit data is narrowed for a 32-bit stream.
            entry_point: A name that was given to `Ir.entry_point`.
        """
        return self._run(inputs, downcast_inputs, entry_point)

    def _run(
        self,
        inputs: h2dStreamBufferMaps | None,
        downcast_inputs: bool,
        entry_point: str | None,
        on_success: Callable[[], None] | None = None,
    ) -> dict[DeviceToHostStream, np.ndarray]:
        """Like `run`. Nobody sees the new state before `on_success` has been called."""
        point, attachment = self.__entry_points.compiled(entry_point), self.__attachment
        with DeferredSignals(), self.__lock:
            attachment.require_state("run")
            arguments = point.streams.arguments(inputs, downcast_inputs)
            arrays = attachment.runner.run(point, arguments, point.read_output, on_success)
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
        point = self.__entry_points.compiled(entry_point)
        with self._turn():
            self.__attachment.require_state("run_with_outputs")
            arguments = point.streams.arguments(inputs, downcast_inputs)
            targets = point.streams.targets(outputs)
            arrays = self.__attachment.runner.run(point, arguments, np.asarray)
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
        with self._turn():
            self.__attachment.restore()

    def weights_to_host(self) -> None:
        """Download the variables that runs have changed, even those that a fault made suspect."""
        with self._turn():
            self.__attachment.accept()

    def get_tensor_data(self, tensor: Tensor | str) -> np.ndarray:
        """Return the content of a Variable or Constant, downloading the variables if need be.

        For a variable this is usually a view of its host copy, which later downloads change.
        """
        return self.get_tensors_data([tensor])[tensor]

    def get_tensors_data(self, tensors: Iterable[Tensor | str]) -> dict[Any, np.ndarray]:
        """Like `get_tensor_data`, for several tensors and with at most one download."""
        keys = [tensors] if isinstance(tensors, str) else list(tensors)
        found = [tensor_for(self.__program, key) for key in keys]
        for t in found:
            if not isinstance(t, Variable | Constant):
                raise TypeError(
                    f"{t!r} is not of type Constant or Variable. Send other tensors to the host "
                    "with `ops.host_store`."
                )
            require_own(self.__program, t)
        with self._turn():
            if wanted := [t._weight for t in found if isinstance(t, Variable)]:
                self.__attachment.refresh(wanted)
            return {
                key: self.__weights[t._weight].for_user(may_be_view=t.replica_grouping.is_const)
                if isinstance(t, Variable)
                else np.array(t._value.data)
                for key, t in zip(keys, found, strict=True)
            }

    def write_variable_data(self, tensor: Variable | str, data: Any) -> None:
        """Overwrite a variable, on the device too if attached. Other variables are untouched.

        `data` has the variable's `shape_on_host`, and is converted to its dtype as by
        `popxl.variable`. Only float8 data must be encoded already, since its scale is not kept.
        """
        self.write_variables_data({tensor: data})

    def write_variables_data(self, tensors: Mapping[Any, Any]) -> None:
        """Like `write_variable_data`, for several variables. If one is refused, none changes."""
        with self._turn():
            self.__attachment.write(fills_for(self.__program, tensors))

    def _load(self, tensors: Mapping[Variable, Any]) -> None:
        """Write what a checkpoint of another format holds. That recovers from lost state.

        Data that is known to fit may be a function that reads it.
        """
        fills = {t._weight: fill_from(read) for t, read in tensors.items() if callable(read)}
        arrays = {t: data for t, data in tensors.items() if not callable(data)}
        with self._turn():
            self.__attachment.load(fills | fills_for(self.__program, arrays, converts=False))

    def save_variables(
        self, path: str | os.PathLike[str], variables: Iterable[Variable | str] | None = None
    ) -> None:
        """Write `variables` (by default, all) by name to a safetensors file, replacing it whole.

        Like `get_tensors_data`, saving all downloads the variables if need be. With several
        instances, all must call it, and the first writes.

        Raises:
            RuntimeError: If a detach has dropped changes, or if values that a fault made suspect
                would replace a file.
        """
        saved, target = checkpoint.chosen(self.__weights.all, variables), Path(path).expanduser()
        with self._saving(saved, path, target.exists, downloads=variables is None) as (read, _):
            if self.__program.replicas > self.__program.local_replicas:
                checkpoint.save_from_all_instances(target, saved, read)
            else:
                checkpoint.save(target, saved, read)

    @contextlib.contextmanager
    def _saving(
        self,
        saved: Collection[Weight],
        path: object,
        is_taken: Callable[[], bool],
        downloads: bool = True,
    ) -> Iterator[tuple[checkpoint.Read, bool]]:
        """Yield what reads each of `saved`, and whether any is suspect, for any format.

        `is_taken` says whether `path` holds a checkpoint already.
        """
        with self._turn():
            self.__attachment.refresh(saved, downloads)
            is_suspect = vet_save(self.__weights, saved, path, is_taken)
            yield lambda weight: self.__weights[weight].current(), is_suspect

    def load_variables(
        self,
        path: str | os.PathLike[str],
        *,
        strict: bool = True,
        rename: checkpoint.Rename | None = None,
        convert: bool = False,
        split_axes: checkpoint.SplitAxes | None = None,
        mmap: bool = False,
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
            mmap: Whether the file's own pages become the storage of each large variable that it
                holds as it is. No checksum is verified then. The file is never written, and must
                not be changed while it is in use.

        Returns:
            The lists of names `(missing, unused)`: variables not loaded, and tensors not read.

        Raises:
            ValueError: If the checkpoint is damaged or does not fit. No variable has changed.
        """
        opened = checkpoint.opened(
            Path(path), self.__weights.all, strict, rename, convert, split_axes, mmap
        )
        with opened as (fills, loaded), self._turn():
            self.__attachment.load(fills)
        return loaded

    def stablehlo(self, debug_info: bool = False, *, entry_point: str | None = None) -> str:
        """Return the program as XLA is given it. `debug_info` adds each op's name and scope."""
        computation = self.__entry_points[entry_point].computation
        with tracing_settings(computation.target):
            return lower_unpinned(computation.trace("popxl")).as_text(debug_info=debug_info)

    def report(self, entry_point: str | None = None) -> Report:
        """Return the placement, the compile time, and the arithmetic and memory of a run."""
        point = self.__entry_points.compiled(entry_point)
        return report_on(point.computation, point.executable)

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
    def _pb_session(self) -> StandIn:
        return _PbSession()


class _PbSession(StandIn):
    _stands_for = "session._pb_session"

    def setEngineIsLoaded(self, loaded: bool) -> None:
        """Do nothing: an executable never has to be loaded again."""
