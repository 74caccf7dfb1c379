"""Rehearsals: runs of another build of an entry point, on a copy of the state that it writes."""

import contextlib
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from popxl._base.jax_internals import refuse_forked_child
from popxl._base.log import Logger
from popxl.core.call_graph import callees_first
from popxl.core.ir import Body, Program, Value
from popxl.errors import PopartRuntimeError
from popxl.lowering.computation import Computation
from popxl.lowering.pipeline import Lowered, lower, share_state
from popxl.runtime.compile.compiler import compile_as
from popxl.runtime.debug import timeline
from popxl.runtime.debug.attribution import Numbering
from popxl.runtime.debug.hlo import instructions_of
from popxl.runtime.debug.profile import Profile
from popxl.runtime.debug.readings import Readings, Wanted, find_values
from popxl.runtime.distributed import job
from popxl.runtime.entry_points import EntryPoint, EntryPoints
from popxl.runtime.interrupts import stoppable
from popxl.runtime.runner import refuse_certain_failure
from popxl.runtime.state.weights import Weights
from popxl.runtime.stopwatch import shown_if_slow
from popxl.runtime.storage import Storages, storages_for
from popxl.runtime.storage.base import abandon
from popxl.ssa.prune import prune

Inputs = Mapping[Any, Any] | None

_log = Logger("session")


class Debugger:
    """Watches and profiles the entry points of one Session. It compiles nothing until asked."""

    def __init__(self, program: Program, points: EntryPoints, state: Storages) -> None:
        self._program, self._points, self._state = program, points, state
        self._outlines = {point: _outline(point.lowered.root) for point in points}
        self._watching: dict[EntryPoint, tuple[dict[Value, Readings], _Rehearsal]] = {}
        self._profiling: dict[EntryPoint, tuple[Numbering, _Rehearsal]] = {}

    def watch(
        self, point: EntryPoint, tensors: Wanted, inputs: Inputs
    ) -> dict[Any, list[np.ndarray]]:
        """See `Session.watch`."""
        values = find_values(tensors, callees_first(point.lowered.root))
        arguments = point.streams.arguments(inputs, downcast=True)
        # Only the latest build is kept, and it serves any subset of its tensors.
        if point not in self._watching or set(values.values()) - set(self._watching[point][0]):
            readings = {value: Readings(value) for value in values.values()}
            self._watching[point] = readings, self._rehearsal(point, self._watched(point, readings))
        readings, rehearsal = self._watching[point]
        try:
            with rehearsal.state_from(self._state) as state:
                rehearsal.run(*state, arguments)
            replicas = _local_replicas(point.computation)
            return {key: list(map(readings[v].of, replicas)) for key, v in values.items()}
        finally:
            rehearsal.point.release()
            for each in readings.values():
                each.clear()

    def _watched(self, point: EntryPoint, readings: dict[Value, Readings]) -> Lowered:
        root = point.lowered.root
        if _outline(root) != self._outlines[point]:
            raise RuntimeError(
                f"`watch` compiles {root} again, but it, a graph that it runs or a session option "
                "has changed since this Session was made. Make a new Session."
            )
        old = point.lowered
        lowered = lower(root, old.placement, old.floats, old.compared, readings)
        return share_state([*(each.lowered for each in self._points), lowered])[-1]

    def profile(self, point: EntryPoint, inputs: Inputs) -> Profile:
        """See `Session.profile`."""
        arguments = point.streams.arguments(inputs, downcast=True)
        if point not in self._profiling:
            numbering = Numbering(prune(point.lowered.function))
            numbered = replace(point.lowered, function=numbering.function)
            self._profiling[point] = numbering, self._rehearsal(point, numbered)
        numbering, rehearsal = self._profiling[point]
        # The first run of an executable sets its kernels up, which no later run pays for.
        with rehearsal.state_from(self._state) as state:
            rehearsal.run(*state, arguments, is_quiet=True)
        with rehearsal.state_from(self._state) as state:
            events, seconds = timeline.record(
                lambda: rehearsal.run(*state, arguments), f"jit_{rehearsal.name}"
            )
        rehearsal.point.release()
        instructions = instructions_of(rehearsal.point.executable.compiled)
        return Profile(
            instructions, numbering, events, seconds, len(point.computation.mesh.local_devices)
        )

    def _rehearsal(self, point: EntryPoint, lowered: Lowered) -> "_Rehearsal":
        # It runs on the same arrays.
        old = point.lowered
        lowered = replace(lowered, patched=old.patched, mapped=old.mapped, fixed=old.fixed)
        return _Rehearsal(
            self._program, Computation(lowered, point.computation.mesh, point.computation.target)
        )


class _Rehearsal:
    """One build. Its name is new, so that no cache answers with a build of other name scopes."""

    def __init__(self, program: Program, computation: Computation) -> None:
        self._program, self.name = program, f"popxl_{uuid.uuid4().hex}"
        with shown_if_slow("Compiling"):
            self.point = EntryPoint(program, computation)
            self.point.adopt(compile_as(self.name, computation))

    @contextlib.contextmanager
    def state_from(self, state: Storages) -> Iterator[tuple[list[Any], list[Any]]]:
        """Yield the arguments `written` and `read`. A run consumes the former."""
        computation, lowered = self.point.computation, self.point.lowered
        # A variable that only a watcher reads has no array yet.
        unused = replace(
            lowered, written=[], read=[each for each in lowered.read if each.location not in state]
        )
        own = storages_for([Computation(unused, computation.mesh, computation.target)])
        Weights(self._program, own).upload()
        written, read = (
            [(state | own)[each.location] for each in part]
            for part in (lowered.written, lowered.read)
        )
        try:
            with stoppable(read)():
                yield [each.for_a_trial() for each in written], [each.array for each in read]
        except KeyboardInterrupt:
            abandon(written + read)
            raise
        finally:
            for each in written:
                each.end_trials()

    def run(
        self, written: list[Any], read: list[Any], inputs: list[Any], is_quiet: bool = False
    ) -> None:
        """Run to the end. A fault only warns, since it may be what is being looked into."""
        point = self.point
        refuse_forked_child()
        if point.may_fail_early:
            refuse_certain_failure(point)
        if point.lowered.placement.instances > 1:
            job.exchange("watch or profile a run")
        try:
            _, results = jax.block_until_ready(point.call(written, read, inputs))
        except jax.errors.JaxRuntimeError as error:
            raise PopartRuntimeError(f"The run failed: {error}") from error
        if not is_quiet and (fault := point.fault_in(results, "`run` would raise this.")):
            _log.warn(str(fault))


def _local_replicas(computation: Computation) -> list[int]:
    own, fold = set(computation.mesh.local_devices), computation.lowered.placement.fold
    devices = [i for i, device in enumerate(computation.mesh.devices.flat) if device in own]
    return [device * fold + i for device in devices for i in range(fold)]


def _outline(root: Body) -> list[object]:
    """Return something that compares unequal once an edit has changed what `root` computes."""
    options = root.program.options
    outline: list[object] = [
        root.is_replaced,
        root.transfers,
        options.enableStochasticRounding,
        options.groupNormStridedChannelGrouping,
    ]
    for body in callees_first(root):
        outline += [tuple(body.inputs), tuple(body.outputs), *body.nodes]
        outline += [node.inputs for node in body.nodes]
    return outline
