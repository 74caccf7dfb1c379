"""Running one executable from several processes, each with the streams of its own replicas."""

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from popxl.core.ir import Program
from popxl.lowering.computation import Computation, leading_axes
from popxl.lowering.functionalise.scope import Register
from popxl.lowering.replicas.collectives import groupings_of
from popxl.lowering.replicas.placement import AXIS, Placement
from popxl.replica_grouping import Assignment, members_of
from popxl.runtime.distributed import job
from popxl.runtime.distributed.links import JobError

# Instances make their Sessions in the same order, so these numbers name an Ir in all of them.
_numbers = itertools.count(1)
_programs = weakref.WeakKeyDictionary[Program, int]()


def for_local_replicas(
    compiled: Callable[..., Any], computation: Computation
) -> Callable[..., Any]:
    """Return `compiled` as a function whose streams cover this process's replicas alone.

    Reports cover the local replicas too, except the fault record, which every process sees whole.
    """
    return (
        compiled
        if computation.lowered.placement.instances == 1
        else _LocalCall(compiled, computation)
    )


class _LocalCall:
    def __init__(self, compiled: Callable[..., Any], computation: Computation) -> None:
        self._compiled, self._lowered = compiled, computation.lowered
        self._input_types = [computation.stream_type(stream) for stream in self._lowered.inputs]
        self._devices = computation.mesh.local_devices
        placement, transfers = self._lowered.placement, self._lowered.transfers
        self._replicas = placement.replicas // placement.instances
        self._leading = leading_axes(transfers, self._replicas)
        self._replica_axis = int(transfers > 1)
        self._mesh, root = computation.mesh, self._lowered.root
        is_late = computation.target.connects_late
        self._unconnected = _device_groupings(root.program, placement) if is_late else []
        if root.program not in _programs:
            _programs[root.program] = next(_numbers)
        self._purpose = f"run {root} of the job's Ir {_programs[root.program]} ({placement})"

    def __call__(self, written: Any, read: Any, inputs: Sequence[np.ndarray]) -> tuple[Any, Any]:
        lowered = self._lowered
        arguments = written, read, list(map(self._as_global, inputs, self._input_types))
        try:
            written, results = job.together(self._purpose, lambda: self._run(*arguments))
        except JobError as error:
            # As after any failure of XLA's, the caller must find out what is left of the state.
            raise jax.errors.JaxRuntimeError(str(error)) from None
        outputs = [
            self._own_part(y, self._replica_axis).reshape(self._leading + stream.shape)
            for y, stream in zip(results, lowered.outputs, strict=False)
        ]
        reports = [
            y.addressable_data(0) if key is Register.FAULT else self._own_part(y, 0)
            for y, key in zip(results[len(outputs) :], lowered.reports, strict=True)
        ]
        return written, outputs + reports

    def _run(self, *arguments: Any) -> tuple[Any, Any]:
        while self._unconnected:
            _connect(self._mesh, self._unconnected.pop())
        return jax.block_until_ready(self._compiled(*arguments))

    def _as_global(self, x: np.ndarray, typed: jax.ShapeDtypeStruct) -> Array:
        axis = self._replica_axis
        own = x.reshape(*typed.shape[:axis], self._replicas, *typed.shape[axis + 1 :])
        blocks = jax.device_put(np.split(own, len(self._devices), axis), self._devices)
        return jax.make_array_from_single_device_arrays(typed.shape, typed.sharding, blocks)

    def _own_part(self, y: Array, axis: int) -> np.ndarray:
        blocks = {shard.device: shard.data for shard in y.addressable_shards}
        return np.concatenate([blocks[device] for device in self._devices], axis)


def _device_groupings(program: Program, placement: Placement) -> list[Assignment]:
    """Return every way in which a collective of `program` could group the devices."""
    factors = filter(None, map(placement.factor, groupings_of(program)))
    return sorted({(0,) * placement.devices, *(across for across, _ in factors)})


@functools.cache
def _connect(mesh: Mesh, grouping: Assignment) -> None:
    """Have gloo connect each group now, while all instances are here.

    It does so at a group's first collective, and fails if a member comes 30 seconds late.
    """
    groups, split = [list(members) for members in members_of(grouping)], PartitionSpec(AXIS)
    add = functools.partial(lax.psum, axis_name=AXIS, axis_index_groups=groups)
    mapped = jax.shard_map(add, mesh=mesh, in_specs=split, out_specs=split, check_vma=False)
    zeros = jax.make_array_from_callback(
        (mesh.size,), NamedSharding(mesh, split), lambda index: np.zeros(1, np.int32)
    )
    jax.jit(mapped)(zeros).block_until_ready()
