"""The instances of one job: how they meet, and what their hosts tell each other."""

import atexit
import contextlib
import functools
import itertools
import json
import os
import sys
import threading
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from popxl._instance import Instance, this_instance
from popxl._log import Logger
from popxl.runtime import jax_internals

LOOPBACK = "127.0.0.1"

# An instance may load data or compile for long. One that has ended is noticed at once.
_PATIENCE_MS = 7 * 24 * 3600 * 1000
_FAREWELL_MS = 300 * 1000
_LARGEST_MESSAGE_BYTES = 1 << 24

_log = Logger("session")
_lock = threading.RLock()
_rounds = itertools.count()


def join() -> None:
    """Connect to the other instances, if there are any, and wait until all have done so.

    Making a Session does this too. On GPUs it must come before any other use of JAX.
    """
    if this_instance().instances > 1:
        cpu_devices()


def cpu_devices() -> list[Any]:
    """Return the CPU devices of all instances, having joined them."""
    with _lock:
        return _joined()


@functools.cache
def _joined() -> list[Any]:
    if jax.distributed.is_initialized():
        return jax.devices("cpu")  # The script has made its own arrangements.
    instance = this_instance()
    host, port = _coordinator(instance)
    is_local = host == LOOPBACK
    _log.info(f"Instance {instance.rank} of {instance.instances} is joining {host}:{port}")
    if instance.rank == 0 and not instance.under_poprun:
        address = f"{host if is_local else '[::]'}:{port}"
        coordinator = jax_internals.start_coordinator(address, instance.instances)
        atexit.register(_outlive_the_others, instance, coordinator)
    jax_internals.connect(f"{host}:{port}", instance.instances, instance.rank)
    exchange(f"start a job of {instance.replicas} replicas")
    devices = jax_internals.job_cpu_devices(
        instance.local_replicas,
        hostname=LOOPBACK if is_local else None,
        interface=None if is_local else os.environ.get("GLOO_SOCKET_IFNAME"),
    )
    jax.devices()  # GPUs find each other when JAX starts, which takes all instances.
    return devices


def _coordinator(instance: Instance) -> tuple[str, str]:
    address = instance.coordinator
    if instance.cluster:
        address = jax_internals.detect_cluster(
            instance.cluster, address, instance.instances, instance.rank
        )
    assert address is not None
    host, _, port = address.rpartition(":")
    return LOOPBACK if host == "localhost" else host, port


def _outlive_the_others(instance: Instance, coordinator: Any) -> None:
    """Keep `coordinator` up for the instances that still work, which would abort without it."""
    client = jax_internals.coordinator_client()
    if client is None or hasattr(sys, "last_value"):  # An exception is ending this process.
        return
    with contextlib.suppress(RuntimeError):
        exchange("exit", patience_ms=_FAREWELL_MS)
    for rank in range(1, instance.instances):
        with contextlib.suppress(RuntimeError):
            # It never comes, so the barrier fails as soon as it has left.
            client.wait_at_barrier(f"popxl/outlive/{rank}", _FAREWELL_MS, [0, rank])


def exchange(purpose: str, value: Any = None, patience_ms: int = _PATIENCE_MS) -> list[Any]:
    """Wait until every instance is about to do `purpose`, and return the `value` of each."""
    client, rank = jax_internals.coordinator_client(), this_instance().rank
    rule = "All instances must make the same calls, in the same order."
    with _lock:
        number = next(_rounds)
        try:
            client.key_value_set(f"popxl/{number}/{rank}", json.dumps([rank, purpose, value]))
            client.wait_at_barrier("popxl", patience_ms)
            messages = client.key_value_dir_get(f"popxl/{number}/")
            client.key_value_delete(f"popxl/{number - 1}/{rank}")
        except jax.errors.JaxRuntimeError as error:
            raise RuntimeError(
                f"Instance {rank} is about to {purpose}, but another has ended. {rule}"
            ) from error
    ranks, purposes, values = zip(*sorted(json.loads(text) for _, text in messages), strict=True)
    for other, theirs in zip(ranks, purposes, strict=True):
        if theirs != purpose:
            raise RuntimeError(
                f"Instance {rank} is about to {purpose}, but instance {other} to {theirs}. {rule}"
            )
    return list(values)


def broadcast(data: np.ndarray | None, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return, in every instance, the array that exactly one of them passes."""
    result = np.zeros(shape, dtype) if data is None else np.array(data, order="C")
    raw = result.reshape(-1).view(np.uint8)
    for start in range(0, len(raw), _LARGEST_MESSAGE_BYTES):
        part = raw[start : start + _LARGEST_MESSAGE_BYTES]
        # Each size is compiled for, so there are few.
        message = np.zeros(max(1 << 12, 1 << (len(part) - 1).bit_length()), np.uint8)
        message[: len(part)] = part
        part[:] = _sum_over_instances(message.view(np.uint32)).view(np.uint8)[: len(part)]
    return result


def _sum_over_instances(x: np.ndarray) -> np.ndarray:
    sharding, add = _adder()
    return np.asarray(add(jax.make_array_from_process_local_data(sharding, x)).addressable_data(0))


@functools.cache
def _adder() -> tuple[NamedSharding, Any]:
    one_of_each = {device.process_index: device for device in cpu_devices()}
    mesh, split = Mesh(np.array(list(one_of_each.values())), ("i",)), PartitionSpec("i")
    add = jax.shard_map(lambda x: lax.psum(x, "i"), mesh=mesh, in_specs=split, out_specs=split)
    return NamedSharding(mesh, split), jax.jit(add)
