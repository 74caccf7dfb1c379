"""The instances of one job: how they meet, and what their hosts tell each other."""

import atexit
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

from popxl._base import jax_internals
from popxl._base.instance import Instance, this_instance
from popxl._base.log import Logger

LOOPBACK = "127.0.0.1"

_EXIT = "exit"
_LARGEST_MESSAGE_BYTES = 1 << 24

_log = Logger("session")
_lock = threading.RLock()
_rounds = itertools.count()
_gone: set[int] = set()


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
    coordinator = None
    if instance.rank == 0 and not instance.under_poprun:
        address = f"{host if is_local else '[::]'}:{port}"
        coordinator = jax_internals.start_coordinator(address, instance.instances)
    jax_internals.connect(f"{host}:{port}", instance.instances, instance.rank)
    atexit.register(_leave, instance, coordinator)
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


def _leave(instance: Instance, coordinator: Any) -> None:
    """Say that this instance is gone. If it runs `coordinator`, keep that up for the others."""
    _post(next(_rounds), _EXIT, None)
    has_failed = hasattr(sys, "last_value")
    if coordinator is not None and not has_failed:
        # This waits for each instance to call it too, or to disconnect.
        jax_internals.coordinator_client().get_live_nodes(list(range(instance.instances)))


def exchange(purpose: str, value: Any = None) -> list[Any]:
    """Wait until every instance is about to do `purpose`, and return the `value` of each."""
    instance = this_instance()
    with _lock:
        number = next(_rounds)
        _post(number, purpose, value)
        messages = [_message(number, rank) for rank in range(instance.instances)]
        # All have read the previous round, or they would not be in this one.
        jax_internals.coordinator_client().key_value_delete(f"popxl/{number - 1}/{instance.rank}")
    for rank, (theirs, _) in enumerate(messages):
        if theirs != purpose:
            raise RuntimeError(
                f"Instance {instance.rank} is about to {purpose}, but instance {rank} to {theirs}. "
                "All instances must make the same calls, in the same order."
            )
    return [value for _, value in messages]


def _post(number: int, purpose: str, value: Any) -> None:
    key = f"popxl/{number}/{this_instance().rank}"
    jax_internals.coordinator_client().key_value_set(key, json.dumps([purpose, value]))


def _message(number: int, rank: int) -> tuple[str, Any]:
    """Wait for as long as it takes: an instance may be loading data, or compiling."""
    client = jax_internals.coordinator_client()
    while rank not in _gone:
        try:
            # Briefly each time, because Ctrl-C does not get through.
            purpose, value = json.loads(
                client.blocking_key_value_get(f"popxl/{number}/{rank}", 1000)
            )
        except jax.errors.JaxRuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                raise
            continue
        if purpose != _EXIT:
            return purpose, value
        _gone.add(rank)
    return _EXIT, None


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
    blocks = [jax.device_put(x, device) for device in sharding.addressable_devices]
    whole = jax.make_array_from_single_device_arrays(
        (sharding.num_devices * len(x),), sharding, blocks
    )
    return np.asarray(add(whole).addressable_data(0))


@functools.cache
def _adder() -> tuple[NamedSharding, Any]:
    one_of_each = {device.process_index: device for device in cpu_devices()}
    mesh, split = Mesh(np.array(list(one_of_each.values())), ("i",)), PartitionSpec("i")
    add = jax.shard_map(lambda x: lax.psum(x, "i"), mesh=mesh, in_specs=split, out_specs=split)
    return NamedSharding(mesh, split), jax.jit(add)
