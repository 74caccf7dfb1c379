"""The instances of one job: joining them, and what they then do together.

Every instance makes the same sequence of calls to `exchange` and `together`. Both raise `JobError`
if the calls differ, if an instance has ended, or if a link is lost.
"""

import atexit
import contextlib
import functools
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from popxl._base import jax_internals
from popxl._base.instance import (
    COORDINATOR,
    INTERFACE,
    Instance,
    join_seconds,
    link_seconds,
    this_instance,
)
from popxl._base.log import Logger
from popxl.runtime.distributed import gpus, meeting, network
from popxl.runtime.distributed.links import JobError, waiting_for
from popxl.runtime.distributed.store import Store
from popxl.runtime.distributed.worker import Worker

T = TypeVar("T")

_LARGEST_MESSAGE_BYTES = 1 << 24
# How long a failure may take to explain itself, and XLA to return once its connections are severed.
_SETTLING_SECONDS = 2

_log = Logger("session")
_lock = threading.RLock()


def join() -> None:
    """Connect to the other instances, if there are any, and wait until all have done so.

    Making a Session does this too. On GPUs it must come before any other use of JAX.
    """
    if this_instance().instances > 1:
        cpu_devices()


def cpu_devices() -> list[Any]:
    """Return the CPU devices of all instances, having joined them."""
    with _lock:
        return _job().cpu_devices


def exchange(purpose: str, value: Any = None) -> list[Any]:
    """Wait until every instance is about to do `purpose`, and return the `value` of each."""
    with _lock:
        return _job().exchange(purpose, value)


def together(purpose: str, call: Callable[[], T]) -> T:
    """Return what `call` does, which waits for other instances inside XLA, as a collective does.

    It starts only once every instance is about to do `purpose`, so a `JobError` for calls that
    differ, or for an instance that ended earlier, leaves its arguments untouched. It is made in
    another thread. If it raises, the job is over.
    """
    with _lock:
        return _job().together(purpose, call)


def leave_together(is_failing: bool) -> None:
    """Wait until every instance is leaving its Session, to download it.

    Ctrl-C or an exception may make one leave while the others are about to run. That raises in
    them, and they leave too. So this asks twice before it raises. One that `is_failing` waits only
    for a while, since the others may be waiting for it elsewhere, as in an MPI barrier.
    """
    with _lock:
        patience = link_seconds() if is_failing else math.inf
        try:
            _job().exchange("leave a Session", patience=patience)
        except JobError:
            _job().exchange("leave a Session", patience=patience)


def _job() -> "_Job":
    jax_internals.refuse_forked_child()
    if isinstance(job := _joined(), JobError):
        raise job
    return job


@functools.cache
def _joined() -> "_Job | JobError":
    """A failure is remembered, since the others will not come to a second meeting."""
    instance = this_instance()
    _log.info(f"Instance {instance.rank} of {instance.instances} is joining {instance.coordinator}")
    if instance.under_poprun:
        _check_mpi_world(instance)
    try:
        return _Job(instance)
    except JobError as error:
        return error


def _check_mpi_world(instance: Instance) -> None:
    """Raise if the script uses an MPI that `poprun` could not connect to the other instances."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi and mpi.Is_initialized() and not mpi.Is_finalized() and mpi.COMM_WORLD.size == 1:
        raise RuntimeError(
            f"mpi4py sees only this process, and not all {instance.instances} instances, so its "
            "barriers do nothing. `poprun` needs an mpi4py for Open MPI, in the Python that runs "
            "`poprun` itself. With any other MPI, start the script with that MPI's launcher."
        )


class _Job:
    """This process as one of the instances. The caller holds the lock."""

    def __init__(self, instance: Instance) -> None:
        self._instance, self._pid = instance, os.getpid()
        self._store: Store | None = None
        self._gloo_listeners: set[network.Address] = set()
        is_set_up = jax.distributed.is_initialized()  # The script has called `initialize` itself.
        tls = {} if is_set_up else jax_internals.tls_credentials(os.environ, jax.config.values)
        if not is_set_up and (numbers := gpus.own_gpus(instance)):
            jax_internals.use_only_gpus(numbers)

        self._links, ip, tunnels = _meet(instance, is_set_up)
        self._worker = Worker()
        self._links.wake_on(self._worker.bell)
        atexit.register(self._leave)
        # A child, such as a data loader, would keep the links open after this process has died.
        os.register_at_fork(after_in_child=self._links.close)

        with self._links.guarded(), contextlib.ExitStack() as on_failure:
            self.exchange(f"start a job of {instance.replicas} replicas{' with TLS' * bool(tls)}")
            if is_set_up:
                self.cpu_devices = self.together("start its devices", lambda: jax.devices("cpu"))
            else:
                on_failure.callback(jax_internals.forget_store)
                self._store = Store(instance, tunnels, tls)
                self.cpu_devices = self._start_devices(self._store, ip)
            on_failure.pop_all()

    def _start_devices(self, store: Store, ip: str) -> list[Any]:
        with waiting_for("the other instances to start their devices"):
            self.together("connect to the store", store.connect)
            others = network.listening_addresses()
            collectives = jax_internals.gloo_collectives(ip)
            for listeners in self.exchange("listen", [*network.listening_addresses() - others]):
                self._gloo_listeners.update(map(tuple, listeners))
            count = self._instance.local_replicas
            start = functools.partial(jax_internals.start_job_backends, count, collectives)
            return self.together("start its devices", start)

    def exchange(self, purpose: str, value: Any = None, patience: float = math.inf) -> list[Any]:
        own = self._instance.rank
        messages = self._links.exchange([purpose, value], purpose, patience) | {
            own: [purpose, value]
        }
        for rank, (theirs, _) in sorted(messages.items()):
            if theirs != purpose:
                raise JobError(
                    f"Instance {own} is about to {purpose}, but instance {rank} to {theirs}. All "
                    "instances must make the same calls, in the same order."
                )
        return [messages[rank][1] for rank in sorted(messages)]

    def together(self, purpose: str, call: Callable[[], T]) -> T:
        try:
            with self._links.guarded():
                self.exchange(purpose)
                result = self._watched(call)
                # Nobody leaves before all have finished, so during a call any exit is a failure.
                # One that comes now spoils no result, and is left for the next call to raise.
                with contextlib.suppress(JobError):
                    self._links.exchange(None, "finish")
                return result
        except BaseException:
            if not self._worker.becomes_idle(0):
                network.sever(self._gloo_listeners)
                self._worker.becomes_idle(_SETTLING_SECONDS)
            raise

    def _watched(self, call: Callable[[], T]) -> T:
        future = self._worker.start(call)
        while not future.done():
            self._links.listen(1)
            if self._store and self._store.is_lost:
                raise self._diagnosis(
                    f"instance {self._instance.rank} has lost its connection to the coordinator "
                    f"at {self._instance.coordinator}. Check the network that {COORDINATOR} is "
                    "on and, with TLS, the JAX_MTLS_* files."
                )
        if "Gloo" in str(error := future.exception()):
            raise self._diagnosis(
                f"a collective failed in instance {self._instance.rank}, although all instances "
                f"are running. Set {INTERFACE} to a network on which all ports are open. {error}"
            )
        return future.result()

    def _diagnosis(self, symptom: str) -> JobError:
        """Return the error for `symptom`, unless the links soon raise one that gives its cause."""
        deadline = time.monotonic() + _SETTLING_SECONDS
        while (left := deadline - time.monotonic()) > 0:
            self._links.listen(left)
        return self._links.fail(symptom)

    def _leave(self) -> None:
        if os.getpid() != self._pid:
            return  # A forked child inherits its parent's exit handlers.
        self._links.close()  # The others learn it now, even if a later handler waits for them.
        if self._store:
            jax_internals.forget_store()
        if not self._worker.becomes_idle(0):
            # JAX would wait for the call that is stuck, as one in NCCL is, and so never exit.
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):
                    stream.flush()
            os._exit(1)


def _meet(instance: Instance, port_is_taken: bool) -> meeting.Meeting:
    """If JAX's own coordinator has the job's port, it tells the others which one popxl's has."""
    if instance.rank:
        host, port = meeting.coordinator_address(instance)
        if port_is_taken:
            port = int(jax_internals.fetch("popxl/port", join_seconds()))
        return meeting.as_caller(instance, (host, port))
    door = meeting.front_door(instance, is_second=port_is_taken)
    if port_is_taken:
        jax_internals.publish("popxl/port", str(door.address[1]))
    return meeting.as_coordinator(instance, door)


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
    return together("download", lambda: np.asarray(add(whole).addressable_data(0)))


@functools.cache
def _all_reduce() -> tuple[NamedSharding, Any]:
    one_of_each = {device.process_index: device for device in cpu_devices()}
    mesh, split = Mesh(np.array(list(one_of_each.values())), ("i",)), PartitionSpec("i")
    add = jax.shard_map(lambda x: lax.psum(x, "i"), mesh=mesh, in_specs=split, out_specs=split)
    return NamedSharding(mesh, split), jax.jit(add)
