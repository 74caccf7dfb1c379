"""The instances of one job: how they meet, and what their hosts tell each other."""

import atexit
import contextlib
import functools
import itertools
import json
import os
import sys
import threading
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from popxl._base import jax_internals
from popxl._base.instance import (
    BIND_ADDRESS,
    LOOPBACK,
    POPRUN_JOB,
    Instance,
    split_address,
    this_instance,
)
from popxl._base.log import Logger
from popxl.runtime.distributed import gpus
from popxl.runtime.stopwatch import shown_if_slow

_EXIT = "exit"
_HEARTBEAT_SECONDS = 20
_LARGEST_MESSAGE_BYTES = 1 << 24

_log = Logger("session")
_lock = threading.RLock()
_rounds = itertools.count()
_exited_ranks: set[int] = set()


def join() -> None:
    """Connect to the other instances, if there are any, and wait until all have done so.

    Making a Session does this too. On GPUs it must come before any other use of JAX.
    """
    if this_instance().instances > 1:
        cpu_devices()


def cpu_devices() -> list[Any]:
    """Return the CPU devices of all instances, having joined them."""
    jax_internals.refuse_forked_child()
    with _lock:
        return _joined()


@functools.cache
def _joined() -> list[Any]:
    if jax.distributed.is_initialized():
        return jax.devices("cpu")  # The script has set up `jax.distributed` itself.
    instance = this_instance()
    _log.info(f"Instance {instance.rank} of {instance.instances} is joining {instance.coordinator}")
    if instance.under_poprun:
        _check_mpi_world(instance)
    if numbers := gpus.own_gpus(instance):
        jax_internals.use_only_gpus(numbers)
    with _waiting_for(f"all {instance.instances} instances to join at {instance.coordinator}"):
        coordinator = _connect(instance)
    atexit.register(_leave, instance, coordinator, os.getpid())
    exchange(f"start a job of {instance.replicas} replicas")
    is_local = instance.under_poprun or _is_on_loopback(instance)
    with _waiting_for("the other instances to start their devices"):
        devices = jax_internals.job_cpu_devices(
            instance.local_replicas,
            hostname=LOOPBACK if is_local else None,
            interface=None if is_local else os.environ.get("GLOO_SOCKET_IFNAME"),
        )
        jax_internals.start_backends()  # GPUs find each other now, which takes all instances.
    return devices


def _waiting_for(what: str) -> contextlib.AbstractContextManager[None]:
    return shown_if_slow(f"Waiting for {what}", in_logs_too=True)


def _is_on_loopback(instance: Instance) -> bool:
    return instance.coordinator.startswith(("127.", "[::1]"))


def _check_mpi_world(instance: Instance) -> None:
    """Raise if the script uses an MPI that `poprun` could not connect to the other instances."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi and mpi.Is_initialized() and not mpi.Is_finalized() and mpi.COMM_WORLD.size == 1:
        raise RuntimeError(
            f"mpi4py sees only this process, and not all {instance.instances} instances, so its "
            "barriers do nothing. `poprun` needs an mpi4py for Open MPI, in the Python that runs "
            "`poprun` itself. With any other MPI, start the script with that MPI's launcher."
        )


def _connect(instance: Instance) -> Any:
    """Connect to the coordinator. Return it if this instance has had to start it."""
    credentials = jax_internals.tls_credentials(os.environ, jax.config.values)
    coordinator, heartbeat = None, _HEARTBEAT_SECONDS
    if instance.under_poprun:
        heartbeat = jax_internals.NO_TIMEOUT_SECONDS  # `poprun` watches the processes itself.
        if credentials and not any(name.startswith("JAX_MTLS_") for name in os.environ):
            raise RuntimeError(
                "The script turns on mutual TLS, but `poprun` has started the coordinator without "
                "it. Set the JAX_MTLS_* variables before starting `poprun`."
            )
    elif instance.rank == 0:
        coordinator = jax_internals.start_coordinator(
            _bind_address(instance), instance.instances, heartbeat, **credentials
        )
    jax_internals.connect(
        instance.coordinator, instance.instances, instance.rank, heartbeat, **credentials
    )
    return coordinator


def _bind_address(instance: Instance) -> str:
    if address := os.environ.get(BIND_ADDRESS):
        return "{}:{}".format(*split_address(BIND_ADDRESS, address))
    port = instance.coordinator.rpartition(":")[2]
    return instance.coordinator if _is_on_loopback(instance) else f"[::]:{port}"


def _leave(instance: Instance, coordinator: Any, pid: int) -> None:
    """Tell the others that this instance has exited. If it runs `coordinator`, wait for them."""
    if os.getpid() != pid:
        return  # A forked child inherits its parent's exit handlers.
    _post(next(_rounds), _EXIT, None)
    has_failed = hasattr(sys, "last_value")  # Python sets this for an uncaught exception.
    if coordinator is not None and not has_failed:
        with _waiting_for("the other instances to end"):
            # This call is a barrier that a disconnected instance does not hold up.
            jax_internals.coordinator_client().get_live_nodes(list(range(instance.instances)))


def exchange(purpose: str, value: Any = None) -> list[Any]:
    """Wait until every instance is about to do `purpose`, and return the `value` of each."""
    instance = this_instance()
    with _lock:
        number = next(_rounds)
        _post(number, purpose, value)
        messages = [_receive(number, rank, purpose) for rank in range(instance.instances)]
        # Every instance has reached this round, so all have read the messages of the last one.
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


def _receive(number: int, rank: int, own_purpose: str) -> tuple[str, Any]:
    """Wait for a message with no time limit, since its sender may be loading or compiling."""
    message = _poll(number, rank)
    if message is None:
        with _waiting_for(f"instance {rank} to {own_purpose}"):
            while message is None:
                message = _poll(number, rank)
    return message


def exit_marker(folder: str, rank: int) -> Path:
    """Return the file that `poprun` makes in the job's `folder` once an instance has ended."""
    return Path(folder, f"{rank}.exited")


def _poll(number: int, rank: int) -> tuple[str, Any] | None:
    """Return the message of `rank` if it comes within a second. Ctrl-C cannot cut that short."""
    if rank in _exited_ranks:
        return _EXIT, None
    # An instance that calls `os._exit` posts nothing, but `poprun` notes that it has ended.
    folder = os.environ.get(POPRUN_JOB)
    had_ended = folder is not None and exit_marker(folder, rank).exists()
    try:
        text = jax_internals.coordinator_client().blocking_key_value_get(
            f"popxl/{number}/{rank}", 1000
        )
    except jax.errors.JaxRuntimeError as error:
        if "DEADLINE_EXCEEDED" not in str(error):
            raise
        return (_EXIT, None) if had_ended else None
    purpose, value = json.loads(text)
    if purpose == _EXIT:
        _exited_ranks.add(rank)
    return purpose, value


def broadcast(data: np.ndarray | None, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return, in every instance, the array that exactly one of them passes.

    The others contribute zeros to a sum of the raw bits, which is exact for every dtype.
    """
    result = np.zeros(shape, dtype) if data is None else np.array(data, order="C")
    raw = result.reshape(-1).view(np.uint8)
    for start in range(0, len(raw), _LARGEST_MESSAGE_BYTES):
        part = raw[start : start + _LARGEST_MESSAGE_BYTES]
        # Every message size needs a compilation, so sizes are rounded up to powers of two.
        message = np.zeros(max(1 << 12, 1 << (len(part) - 1).bit_length()), np.uint8)
        message[: len(part)] = part
        part[:] = _sum_over_instances(message.view(np.uint32)).view(np.uint8)[: len(part)]
    return result


def _sum_over_instances(x: np.ndarray) -> np.ndarray:
    sharding, add = _all_reduce()
    blocks = [jax.device_put(x, device) for device in sharding.addressable_devices]
    whole = jax.make_array_from_single_device_arrays(
        (sharding.num_devices * len(x),), sharding, blocks
    )
    return np.asarray(add(whole).addressable_data(0))


@functools.cache
def _all_reduce() -> tuple[NamedSharding, Any]:
    one_of_each = {device.process_index: device for device in cpu_devices()}
    mesh, split = Mesh(np.array(list(one_of_each.values())), ("i",)), PartitionSpec("i")
    add = jax.shard_map(lambda x: lax.psum(x, "i"), mesh=mesh, in_specs=split, out_specs=split)
    return NamedSharding(mesh, split), jax.jit(add)
