"""The runtime's uses of what is not public JAX API."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.backend import register_backend_factory

_HEARTBEAT_SECONDS = 20
_JOIN_SECONDS = 600


@contextlib.contextmanager
def _needed(ability: str, way_out: str) -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        raise RuntimeError(
            f"jax {jax.__version__} offers no way to {ability}. {way_out}"
        ) from error


_for_several_processes = functools.partial(
    _needed, "run several instances as popxl does", "Install jax 0.10.2 or 0.12.1, which do."
)


def direct_call(compiled: Any) -> Callable[..., Any]:
    """Return what `compiled(...)` forwards to. Forwarding is a tenth of a small run."""
    try:
        return compiled._executable.create_cpp_call(compiled._params) or compiled
    except (AttributeError, TypeError):
        return compiled


def lower_unpinned(traced: jax.stages.Traced) -> jax.stages.Lowered:
    """Return `traced.lower()`, without leaving the program and its executable in JAX's caches.

    With `keep_unused`, jax 0.12 stores a jaxpr in a weak cache under itself, so it is never freed.
    """
    lowered = traced.lower()
    with contextlib.suppress(ImportError, AttributeError):
        from jax._src.interpreters.pxla import _dce_jaxpr

        _dce_jaxpr.cache_clear()
    return lowered


def cpu_devices(count: int) -> list[Any]:
    """Return `count` CPU devices of this process, whatever flags it started with."""
    if count == 1:
        # Every run is awaited, so a thread of XLA's own would only add a hand-over, and take the
        # temporaries from a heap in which `Workspace` cannot keep them.
        with contextlib.suppress(RuntimeError):
            return _private_cpu_client(1).devices()
    own = jax.local_devices(backend="cpu")
    if len(own) >= count:
        return own[:count]
    # A client has threads, so sizes are rounded up and each is made once.
    return _private_cpu_client(1 << (count - 1).bit_length()).devices()[:count]


@functools.cache
def _private_cpu_client(devices: int) -> Any:
    with _needed(
        "add CPU devices to a running process",
        f'Pass `placement="folded"`, or set JAX_NUM_CPU_DEVICES={devices} before starting Python.',
    ):
        from jaxlib import xla_client

        return xla_client.make_cpu_client(asynchronous=devices > 1, num_devices=devices)


def detect_cluster(name: str, coordinator: str | None, instances: int, rank: int) -> str:
    """Return the coordinator's address under the launcher `name`, and keep to this task's GPUs.

    Naming the launcher matters: JAX would otherwise ask the network whether this is a cloud host.
    """
    with _for_several_processes():
        from jax._src.clusters import ClusterEnv

        address, _, _, gpus = ClusterEnv.auto_detect_unset_distributed_params(
            coordinator, instances, rank, None, name, _JOIN_SECONDS
        )
        if gpus and jax.config.read("jax_cuda_visible_devices") == "all":
            jax.config.update("jax_cuda_visible_devices", ",".join(map(str, gpus)))
    assert address is not None
    return address


def start_coordinator(bind_address: str, instances: int) -> Any:
    """Start the service of `jax.distributed`. It runs for as long as the result is kept."""
    with _for_several_processes():
        from jax._src.lib import _jax

        # By default an exit waits for all instances, which hides a failure from the launcher.
        return _jax.get_distributed_runtime_service(
            bind_address,
            instances,
            heartbeat_timeout=_HEARTBEAT_SECONDS,
            cluster_register_timeout=_JOIN_SECONDS,
            shutdown_timeout=0,
        )


def connect(address: str, instances: int, rank: int) -> None:
    """Do what `jax.distributed.initialize` does, once the coordinator has been started.

    That function insists on starting the coordinator in instance 0, refuses a process that has
    already computed something, and makes it ignore SIGTERM.
    """
    with _for_several_processes():
        from jax._src.distributed import global_state
        from jax._src.lib import _jax

        client = _jax.get_distributed_runtime_client(
            address, rank, init_timeout=_JOIN_SECONDS, heartbeat_timeout=_HEARTBEAT_SECONDS
        )
        client.connect()
        global_state.client, global_state.coordinator_address = client, address
        global_state.process_id, global_state.num_processes = rank, instances


def coordinator_client() -> Any:
    """Return the connection to the coordinator, which has a key-value store."""
    with _for_several_processes():
        from jax._src.distributed import global_state

        return global_state.client


def job_cpu_devices(per_instance: int, **listen_on: str | None) -> list[Any]:
    """Return new CPU devices in all instances, joined by gloo. Each instance calls this once.

    They become JAX's own, unless it has started already. Left to itself, JAX would make one device
    in each process, and listen on the host's public address.
    """
    with _for_several_processes():
        from jax._src import xla_bridge
        from jax._src.distributed import global_state
        from jax._src.lib import _jax
        from jaxlib import xla_client

        client = xla_client.make_cpu_client(
            distributed_client=global_state.client,
            node_id=global_state.process_id,
            num_nodes=global_state.num_processes,
            collectives=_jax.make_gloo_tcp_collectives(coordinator_client(), **listen_on),
            num_devices=per_instance,
        )
        if not xla_bridge.backends_are_initialized():
            register_backend_factory("cpu", lambda: client, priority=0, fail_quietly=False)
    return client.devices()
