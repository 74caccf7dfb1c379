"""Running one executable from several processes, each with the streams of its own replicas."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from popxl.lowering.entry import Entry, leading_axes
from popxl.lowering.functionalise.scope import Register
from popxl.runtime.distributed import job


def for_local_replicas(compiled: Callable[..., Any], entry: Entry) -> Callable[..., Any]:
    """Return `compiled` as a function whose streams cover this process's replicas alone.

    Reports cover the local replicas too, except the fault record, which every process sees whole.
    """
    return compiled if entry.lowered.placement.instances == 1 else _LocalCall(compiled, entry)


class _LocalCall:
    def __init__(self, compiled: Callable[..., Any], entry: Entry) -> None:
        self._compiled, self._lowered = compiled, entry.lowered
        self._input_types = [entry.stream_type(stream) for stream in self._lowered.inputs]
        self._devices = entry.mesh.local_devices
        placement, transfers = self._lowered.placement, self._lowered.transfers
        self._replicas = placement.replicas // placement.instances
        self._leading = leading_axes(transfers, self._replicas)
        self._replica_axis = int(transfers > 1)
        self._has_run = False

    def __call__(self, written: Any, read: Any, inputs: Sequence[np.ndarray]) -> tuple[Any, Any]:
        try:
            return self._call(written, read, inputs)
        except (ValueError, jax.errors.JaxRuntimeError) as error:
            # The type depends on whether JAX happened to run the program in the background.
            if "Gloo" not in str(error):
                raise
            raise jax.errors.JaxRuntimeError(f"another instance has ended: {error}") from None

    def _call(self, written: Any, read: Any, inputs: Sequence[np.ndarray]) -> tuple[Any, Any]:
        lowered = self._lowered
        if not self._has_run:
            # Gloo connects a group at its first collective, and gives latecomers only seconds.
            what = lowered.root if lowered.root.name else "a program"
            job.exchange(f"run {what} ({lowered.placement}) for the first time")
            self._has_run = True
        arguments = list(map(self._as_global, inputs, self._input_types))
        written, results = self._compiled(written, read, arguments)
        outputs = [
            self._own_part(y, self._replica_axis).reshape(self._leading + stream.shape)
            for y, stream in zip(results, lowered.outputs, strict=False)
        ]
        reports = [
            y.addressable_data(0) if key is Register.FAULT else self._own_part(y, 0)
            for y, key in zip(results[len(outputs) :], lowered.reports, strict=True)
        ]
        return written, outputs + reports

    def _as_global(self, x: np.ndarray, typed: jax.ShapeDtypeStruct) -> Array:
        axis = self._replica_axis
        own = x.reshape(*typed.shape[:axis], self._replicas, *typed.shape[axis + 1 :])
        blocks = jax.device_put(np.split(own, len(self._devices), axis), self._devices)
        return jax.make_array_from_single_device_arrays(typed.shape, typed.sharding, blocks)

    def _own_part(self, y: Array, axis: int) -> np.ndarray:
        blocks = {shard.device: shard.data for shard in y.addressable_shards}
        return np.concatenate([blocks[device] for device in self._devices], axis)
