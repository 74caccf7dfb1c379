"""What a Session can run: the main graph and the entry points, each compiled on its own."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from popxl._base.heap import return_free_memory
from popxl._base.jax_internals import hoisted_constants, refuse_forked_child
from popxl.core.ir import Program
from popxl.lowering.computation import Computation
from popxl.lowering.functionalise.faults import first_fault
from popxl.lowering.functionalise.scope import Cursor, Register
from popxl.lowering.pipeline import Lowered
from popxl.runtime.compile.compiler import Executable, obtain_executables, order_for
from popxl.runtime.devices.downloads import output_reader, with_pinned_outputs
from popxl.runtime.devices.workspace import Workspace, workspace_for
from popxl.runtime.distributed.processes import for_local_replicas
from popxl.runtime.prepared import Prepared
from popxl.runtime.streams import HostStreams
from popxl.targets import target_for

# A run first checks that its memory can be allocated. Below this size, the check would cost more
# than a percent of the run.
_SMALLEST_CHECKED_BYTES = 1 << 25
# Compiling and loading leave freed memory, which large arrays cannot reuse. Giving it back is worth
# its time after long work, or before large variables.
_LONG_SECONDS, _LARGE_VARIABLE_BYTES = 1, 1 << 26


class EntryPoint:
    """One root, with all that a `Runner` needs to run it once it has adopted its executable.

    Attributes:
        call: `(written, read, inputs) -> (written, results)`, for this process's replicas.
        read_output: Makes the user's array of one of those results.
        host_bytes: What a run allocates in the host's memory.
        may_fail_early: Whether a failure could be foreseen before the state is touched.
        fault_record: The position of the fault record among the results, if there is one.
    """

    def __init__(self, program: Program, computation: Computation) -> None:
        self.computation, self.lowered = computation, computation.lowered
        lowered = self.lowered
        self.streams = HostStreams(program, computation)
        self.read_output = output_reader(computation)
        self.workspace: Workspace | None = None
        self._prepared: Prepared | None = None

        reports = {key: len(lowered.outputs) + i for i, key in enumerate(lowered.reports)}
        self.fault_record = reports.get(Register.FAULT)
        self._rows_and_cursors = [(n, reports.get(Cursor(s))) for s, n in lowered.rows.items()]

    def adopt(self, executable: Executable) -> None:
        """Become ready to run, with the executable of `computation`."""
        self.executable = executable
        computation, lowered, mesh = self.computation, self.lowered, self.computation.mesh

        call = with_pinned_outputs(self.executable.compiled, computation)
        if executable.preparation:
            call = self._prepared = Prepared(executable.preparation, call)
        call = for_local_replicas(call, computation)
        # JAX takes 64-bit host arrays only in 64-bit mode, which is slow to enter.
        types = [stream.dtype._native for stream in lowered.inputs]
        types += (constant.dtype for constant in hoisted_constants(executable.compiled))
        is_wide = any(dtype.itemsize >= 8 for dtype in types)
        self.call = _in_64_bit_mode(call) if is_wide else call

        cpus = len(mesh.local_devices) if computation.target.shares_host_memory else 0
        self.host_bytes = cpus * sum(self.executable.working_bytes())
        is_large = self.host_bytes >= _SMALLEST_CHECKED_BYTES
        self.may_fail_early = is_large or bool(lowered.certain_fault)
        # A workspace serves the calling thread, and several devices run in other threads.
        inputs = map(computation.stream_type, computation.lowered.inputs)
        input_bytes = sum(x.size * x.dtype.itemsize for x in inputs)
        self.workspace = workspace_for(self.host_bytes, input_bytes) if mesh.size == 1 else None

    def release(self) -> None:
        """Give back the memory that is kept from one run to the next."""
        if self.workspace:
            self.workspace.release()
        if self._prepared:
            self._prepared.release()

    def fault_in(self, results: Sequence[Any], consequence: str) -> Exception | None:
        """Return the error for the fault that the run which gave `results` recorded."""
        if self.fault_record is None or not results:
            return None
        records, lowered = results[self.fault_record].tolist(), self.lowered
        return first_fault(records, lowered.fault_sites, consequence, lowered.floats.is_checked)

    def rows_stored(self, arrays: list[np.ndarray]) -> list[int | np.ndarray]:
        """Return, for each output of the run that gave `arrays`, how many rows it filled."""
        return [
            rows if cursor is None else arrays[cursor] for rows, cursor in self._rows_and_cursors
        ]


class EntryPoints:
    """The roots of a program by name, which is None for the main graph. They share their state."""

    def __init__(
        self, program: Program, roots: Mapping[str | None, Lowered], mesh: Mesh, allow_tf32: bool
    ) -> None:
        target = target_for(mesh.devices.flat[0].platform, allow_tf32)
        self._by_name = {
            name: EntryPoint(program, Computation(lowered, mesh, target))
            for name, lowered in roots.items()
        }
        self._orders = {point: order_for(program, point.computation) for point in self}
        self._compiling = threading.RLock()  # A signal handler may run an entry point too.
        self._variable_bytes = sum(weight.host.nbytes for weight in program.weights.values())
        self._compile([point for point in self if not point.lowered.root.is_lazy])
        for point in self:
            point.streams.others = [other.streams for other in self if other is not point]

    def compiled(self, name: str | None) -> EntryPoint:
        """Return an entry point that is ready to run. A lazy one is compiled the first time."""
        point = self[name]
        if point in self._orders:
            refuse_forked_child()
            with self._compiling:
                self._compile([point] if point in self._orders else [])
        return point

    def _compile(self, points: Sequence[EntryPoint]) -> None:
        executables = obtain_executables([self._orders[point] for point in points])
        for point, executable in zip(points, executables, strict=True):
            point.adopt(executable)
            self._orders.pop(point, None)
        seconds = sum(executable.seconds for executable in executables)
        if seconds > _LONG_SECONDS or self._variable_bytes >= _LARGE_VARIABLE_BYTES:
            return_free_memory()

    def largest_run(self) -> dict[str, int]:
        """Return the host's memory that the hungriest compiled one takes, and that all keep."""
        ready = [point for point in self if point not in self._orders]
        point = max(ready, key=lambda point: point.host_bytes, default=None)
        sizes = (
            {f"temporaries and outputs of {point.lowered.root}": point.host_bytes} if point else {}
        )
        prepared = sum(each.executable.prepared_bytes for each in ready)
        return sizes | ({"prepared weights": prepared} if prepared else {})

    def describe(self) -> list[str]:
        """Return the names of the entry points, and which of them are not compiled yet."""
        return [
            repr(name) + " (not compiled yet)" * (point in self._orders)
            for name, point in self._by_name.items()
            if name is not None
        ]

    def __iter__(self) -> Iterator[EntryPoint]:
        return iter(self._by_name.values())

    def __getitem__(self, name: str | None) -> EntryPoint:
        try:
            return self._by_name[name]
        except (KeyError, TypeError):
            raise self._unknown(name) from None

    def _unknown(self, name: object) -> Exception:
        names = [each for each in self._by_name if each is not None]
        choices = [f"pass one of {names} as `entry_point`"] if names else []
        if None in self._by_name:
            choices.append("leave `entry_point` out for the main graph")
        way_out = ", or ".join(choices)
        if name is None:
            return ValueError(f"The main graph has no ops, so {way_out}.")
        if not isinstance(name, str):
            return TypeError(f"An entry point is given by its name, not as {name!r}: {way_out}.")
        return ValueError(
            f"The Ir had no entry point {name!r} when this Session was made: {way_out}."
        )


def _in_64_bit_mode(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        with jax.enable_x64(True):
            return function(*arguments)

    return call
