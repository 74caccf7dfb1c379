"""The jitted function of a lowered program, and the layout of the arrays that cross into it.

| Array | Shape | Split over devices |
|---|---|---|
| varying state | `(devices * rows, *shape)`, with the rows of `replicas/axes.py` | axis 0 |
| shared state | `shape` on one device, else the devices' copies joined along axis 0 | axis 0 |
| a shared scalar or buffer | `shape` on one device, else `(devices, *shape)` | axis 0 |
| a stream | `(transfers, replicas, *shape)`, less either axis if it is 1 | the replicas |
| a report | `(replicas, *shape)` | axis 0 |

Every instance of a job must see a fault, so with several the fault record is whole on each device.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
from jax import Array, lax
from jax.core import ShapedArray
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding, make_single_device_sharding

from popxl import dtypes
from popxl.core.ir import Buffer, Value
from popxl.core.op import Shape
from popxl.lowering.addresses import table_for
from popxl.lowering.dumps import Dumps
from popxl.lowering.expand import expand
from popxl.lowering.functionalise.scope import Register
from popxl.lowering.pipeline import Lowered, State, optimise, refine
from popxl.lowering.replicas.axes import array_shape, by_stride, leading_shape, regrouped
from popxl.lowering.replicas.placement import AXIS
from popxl.lowering.storage_plan import BITS
from popxl.lowering.target import HOST_MEMORY, Target
from popxl.ssa.ir import Function, Temp
from popxl.xla.emit import emit
from popxl.xla.types import temp_for, temps_for

Arrays = list[Array]
_Refined = Callable[[Sequence[Temp]], Function]  # The program in primitives, for its parameters.


class Traces(NamedTuple):
    """A run, and the preparation whose results it takes after its `read` state.

    Attributes:
        sources: The positions in that state of what the preparation takes.
    """

    run: jax.stages.Traced
    preparation: jax.stages.Traced | None = None
    sources: Sequence[int] = ()


def leading_axes(transfers: int, replicas: int) -> Shape:
    """Return the axes that a host array has before its stream's own."""
    return tuple(size for size in (transfers, replicas) if size > 1)


def _entries_and_bytes(state: State) -> tuple[int, int]:
    temp = state.temp
    entries = temp.shape[0] if isinstance(state.location, Buffer) else 1
    return entries, _bytes(temp)


def _bytes(temp: Temp) -> int:
    return math.prod(array_shape(temp)) * temp.dtype._native.itemsize


class Computation:
    """A lowered program on a mesh, as `(written, read, inputs) -> (written, results)`."""

    def __init__(self, lowered: Lowered, mesh: Mesh, target: Target) -> None:
        self.lowered, self.mesh, self.target = lowered, mesh, target
        self._placement = lowered.placement
        self._stream_axes = PartitionSpec(*[None] * (lowered.transfers > 1), AXIS)
        self._whole_reports = {Register.FAULT} if self._placement.instances > 1 else set()
        self._uses_the_host = any(map(self._is_on_host, lowered.state))
        self.by_address = {
            location
            for location, temp in lowered.state
            if (isinstance(location, Buffer) or location in lowered.mapped)
            and target.takes_addresses(*_entries_and_bytes(State(location, temp)))
        }
        self.fixed = self._fixed_positions()

    def _fixed_positions(self) -> list[int] | None:
        """Return where those variables lie in the state, if the program may have a preparation."""
        state, limit = self.lowered.state, self.target.prepared_bytes
        found = [i for i, (location, _) in enumerate(state) if location in self.lowered.fixed]
        fits = limit and sum(_bytes(state[i].temp) for i in found) <= limit
        return found if fits and self._placement.devices == 1 else None

    def held_as(self, state: State) -> Temp:
        """Return what one replica's part of the array for some state is: itself, or a table."""
        is_a_table = state.location in self.by_address
        return (
            table_for(state.temp, isinstance(state.location, Buffer)) if is_a_table else state.temp
        )

    def block_axes(self, state: State) -> Shape:
        """Return the axes that one device's part of some state has before the state's own."""
        temp = self.held_as(state)
        if temp.varying:
            return leading_shape(temp.varying)
        # The devices' copies are joined along their own first axis where possible, because XLA
        # would copy a weight to add an axis. A scalar has none, and a buffer's counts its entries.
        needs_an_axis = not temp.shape or isinstance(state.location, Buffer)
        return (1,) if self._placement.devices > 1 and needs_an_axis else ()

    def state_type(self, state: State) -> jax.ShapeDtypeStruct:
        """Return the shape, dtype and sharding of the array that holds some state."""
        temp, sharding = self.held_as(state), self._sharding(PartitionSpec(AXIS))
        if self._is_on_host(state):
            sharding = sharding.with_memory_kind(HOST_MEMORY)
        is_patched = isinstance(state.location, Buffer) or state.location in self.lowered.patched
        dtype = self._stored(temp.dtype) if is_patched else temp.dtype
        shape = self.joined(self.block_axes(state) + temp.shape)
        return jax.ShapeDtypeStruct(shape, dtype._native, sharding=sharding)

    def _stored(self, dtype: dtypes.dtype) -> dtypes.dtype:
        """Return what an array that is patched is stored as."""
        return BITS.get(dtype, dtype) if self.target.patches_bits else dtype

    def _is_on_host(self, state: State) -> bool:
        return self.target.buffer_memory == HOST_MEMORY and isinstance(state.location, Buffer)

    def joined(self, block: Shape) -> Shape:
        """Return the shape of an array of which each device has a `block`."""
        return (self._placement.devices * block[0], *block[1:]) if block else ()

    def stream_type(self, stream: Value) -> jax.ShapeDtypeStruct:
        """Return the shape, dtype and sharding of the array that a stream's transfers come in."""
        shape = leading_axes(self.lowered.transfers, self._placement.replicas) + stream.shape
        dtype = self._stored(stream.dtype)._native
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self._sharding(self._stream_axes))

    def _sharding(self, axes: PartitionSpec) -> Sharding:
        if self._placement.devices > 1:
            return NamedSharding(self.mesh, axes)
        if (
            self._uses_the_host
        ):  # JAX traces the memory space of an argument only if it is on a mesh.
            return NamedSharding(self.mesh, PartitionSpec())
        return make_single_device_sharding(self.mesh.devices.flat[0])

    def trace(self, name: str) -> jax.stages.Traced:
        """Trace the program."""
        return self.trace_all(name).run

    def trace_all(self, name: str) -> Traces:
        """Trace the program, and its preparation if it has one."""
        with tracing_settings(self.target):
            written, read, inputs = self.argument_types()
            if self.fixed is None:
                return Traces(self.jitted(name).trace(written, read, inputs))
            # What the run takes is known only after all passes, so they cannot wait for the trace.
            optimised, run, preparation = self._split([*written, *read, *inputs])
            jitted = self._jitted(name, optimised, lambda types: run)
            if preparation is None:
                return Traces(jitted.trace(written, read, inputs))
            sources = [
                i - len(written) for i, x in enumerate(preparation.params) if preparation.users[x]
            ]
            early = self._jitted_preparation(name, preparation).trace(*(read[i] for i in sources))
            return Traces(jitted.trace(written, [*read, *early.out_info], inputs), early, sources)

    def _split(
        self, arguments: Sequence[jax.ShapeDtypeStruct]
    ) -> tuple[Function, Function, Function | None]:
        """Return the program in ops, and then in primitives as a run and perhaps a preparation."""
        optimised = optimise(self.lowered, self.target, dumps := Dumps(), self.by_address)
        pairs = zip(optimised.params, arguments, strict=True)
        types = [temp_for(ShapedArray(array_shape(temp), x.dtype)) for temp, x in pairs]
        expanded = self._expanded(optimised, types)
        run, preparation = refine(expanded, self.target, dumps, self.fixed)
        if preparation and sum(map(_bytes, preparation.results)) > self.target.prepared_bytes:
            run, preparation = refine(expanded, self.target, dumps)
        return optimised, run, preparation

    def _jitted_preparation(self, name: str, preparation: Function) -> Any:
        """It takes only the parameters that it reads."""
        params = [x for x in preparation.params if preparation.users[x]]

        def prepare(*arrays: Array) -> Arrays:
            arguments = (x.reshape(temp.shape) for x, temp in zip(arrays, params, strict=True))
            return emit(replace(preparation, params=params), *arguments)

        prepare.__name__ = f"{name}_prepare"
        return jax.jit(prepare, keep_unused=True, out_shardings=self._sharding(PartitionSpec()))

    def argument_types(self) -> tuple[list[jax.ShapeDtypeStruct], ...]:
        """Return the types of `written`, `read` and `inputs`."""
        return (
            [self.state_type(state) for state in self.lowered.written],
            [self.state_type(state) for state in self.lowered.read],
            [self.stream_type(stream) for stream in self.lowered.inputs],
        )

    def jitted(self, name: str) -> Any:
        """Return the function, which is to be traced under `tracing_settings`."""
        # The passes over ops evaluate constants, so they must run before tracing starts.
        optimised = optimise(self.lowered, self.target, dumps := Dumps(), self.by_address)

        def refined(types: Sequence[Temp]) -> Function:
            return refine(self._expanded(optimised, types), self.target, dumps)[0]

        return self._jitted(name, optimised, refined)

    def _expanded(self, optimised: Function, types: Sequence[Temp]) -> Function:
        lowered = self.lowered
        stored = [temp.dtype for temp in types[: len(lowered.written)]]
        stored += [self._stored(stream.dtype) for stream in lowered.outputs]
        return expand(optimised, types, stored, self.target, lowered.floats.saturates)

    def _jitted(self, name: str, optimised: Function, refined: _Refined) -> Any:
        lowered = self.lowered

        def run(written: Arrays, read: Arrays, inputs: Arrays) -> tuple[Arrays, Arrays]:
            own, prepared = read[: len(lowered.read)], read[len(lowered.read) :]
            return self._on_one_device(optimised, refined, [*written, *own], inputs, prepared)

        state = PartitionSpec(AXIS)
        results = [self._stream_axes] * len(lowered.outputs)
        results += [
            PartitionSpec() if key in self._whole_reports else state for key in lowered.reports
        ]
        function: Any = run
        if self._placement.devices > 1:
            function = jax.shard_map(
                run,
                mesh=self.mesh,
                in_specs=(state, state, self._stream_axes),
                out_specs=(state, results),
                check_vma=False,
            )
        function.__name__ = name
        result_shardings = [self._sharding(axes) for axes in results]
        for i, stream in enumerate(lowered.outputs):
            # jax 0.10.2 can leave an empty result whole on each device, even if told to split it.
            if 0 in stream.shape:
                result_shardings[i] = self._sharding(PartitionSpec())
        state_shardings = [self.state_type(state).sharding for state in lowered.written]
        out_shardings = (state_shardings, result_shardings)
        return jax.jit(function, donate_argnums=0, keep_unused=True, out_shardings=out_shardings)

    def _on_one_device(
        self,
        function: Function,
        refined: _Refined,
        state: Sequence[Array],
        inputs: Sequence[Array],
        prepared: Sequence[Array],
    ) -> tuple[Arrays, Arrays]:
        lowered, fold = self.lowered, self._placement.fold
        written = len(lowered.written)

        in_order = by_stride(self._placement.axes)

        def for_each_replica(x: Array, temp: Temp) -> Array:
            return regrouped(x, sorted(temp.varying), in_order).reshape(fold, *temp.shape)

        arguments = [
            x.reshape(array_shape(v)) for x, v in zip(state, function.params, strict=False)
        ]
        for x, temp in zip(inputs, function.params[len(state) :], strict=True):
            by_replica = x.reshape(lowered.transfers, fold, *temp.shape[1:]).swapaxes(0, 1)
            rows = by_replica.reshape(array_shape(temp))
            arguments.append(regrouped(rows, in_order, sorted(temp.varying)))

        # Formulas are traced here, where they can name the axis of the devices.
        results = emit(refined(temps_for(arguments)), *arguments, *prepared)

        new_state = [y.reshape(x.shape) for x, y in zip(state[:written], results, strict=False)]
        others = list(map(for_each_replica, results[written:], function.results[written:]))
        leading = leading_axes(lowered.transfers, 1)
        if self._placement.replicas > 1:
            leading += (fold,)
        for i, stream in enumerate(lowered.outputs):
            others[i] = others[i].swapaxes(0, 1).reshape(leading + stream.shape)
        for i, key in enumerate(lowered.reports, len(lowered.outputs)):
            if key in self._whole_reports:
                others[i] = lax.all_gather(others[i], AXIS, tiled=True)
        return new_state, others


@contextlib.contextmanager
def tracing_settings(target: Target) -> Iterator[None]:
    """Pin, for this thread, the JAX settings that would otherwise change what is computed."""
    with (
        jax.enable_x64(True),
        jax.disable_jit(False),
        jax.set_mesh(None),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.threefry_partitionable(True),
        jax.default_matmul_precision(target.matmul_precision),
    ):
        yield
