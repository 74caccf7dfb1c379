"""All uses of what is not public JAX API."""

import contextlib
import ctypes
import functools
import inspect
import logging
import os
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.backend import register_backend_factory

from popxl._base.log import Logger

# XLA's timeouts cannot be turned off. Two weeks in milliseconds still fits 32 bits.
NO_TIMEOUT_SECONDS = 14 * 24 * 3600

_GPU_PLATFORMS = ("cuda", "rocm", "oneapi")
_TLS_SETTINGS = ("mtls_cert_file", "mtls_key_file", "mtls_ca_file", "mtls_peer_uri_prefix")
_LABELS = ("sdy.sharding", "jax.result_info")
_REQUIRE_TLS = "jax_distributed_verify_secure_credentials"

_log = Logger("devicex")
_startup_lock = threading.RLock()
_startup_errors: list[str] = []
_private_clients: list[Any] = []
_forked_after_startup = False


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


def _without_tracebacks() -> contextlib.AbstractContextManager[object]:
    """Leave Python's stack out of each instruction. It shows only popxl, and slows loading down."""
    try:
        from jax._src.config import traceback_in_locations_limit
    except ImportError:
        return contextlib.nullcontext()
    return traceback_in_locations_limit(0)


def lower_unpinned(traced: jax.stages.Traced) -> jax.stages.Lowered:
    """Return `traced.lower()`, without leaving the program and its executable in JAX's caches.

    With `keep_unused`, jax 0.12 stores a jaxpr in a weak cache under itself, so it is never freed.
    """
    with _without_tracebacks():
        lowered = traced.lower()
    with contextlib.suppress(ImportError, AttributeError):
        from jax._src.interpreters.pxla import _dce_jaxpr

        _dce_jaxpr.cache_clear()
    return lowered


def hoisted_constants(compiled: jax.stages.Compiled) -> list[Any]:
    """Return the constants that jax 0.12 passes to each call, being too large to embed."""
    return getattr(compiled._params, "const_args", [])


def drop_labels(lowered: jax.stages.Lowered) -> None:
    """Take the shardings and names off the arguments and results of a program for one device.

    They tell XLA nothing, and cost it time that is quadratic in the number of arguments. JAX keeps
    its own record of where the arrays go.
    """
    from jaxlib.mlir import ir

    def without_labels(attributes: Any) -> Any:
        kept = (each for each in ir.DictAttr(attributes) if each.name not in _LABELS)
        return ir.DictAttr.get({each.name: each.attr for each in kept})

    module: Any = lowered.compiler_ir("stablehlo")
    with module.context:
        main = ir.SymbolTable(module.operation)["main"].attributes
        for name in ("arg_attrs", "res_attrs"):
            if name in main:
                main[name] = ir.ArrayAttr.get([*map(without_labels, ir.ArrayAttr(main[name]))])


def optimised_program(compiled: Any) -> tuple[bytes, bytes]:
    """Return XLA's `HloModuleProto` and `BufferAssignmentProto` of an executable."""
    with _needed("read a compiled program", "Install jax 0.10.2 or 0.12.1, which do."):
        module = compiled.runtime_executable().hlo_modules()[0].as_serialized_hlo_module_proto()
        return module, compiled.memory_analysis().serialized_buffer_assignment_proto


class FlagsInForce(NamedTuple):
    """Two of XLA's lists of passes, and all its settings but those for dumps."""

    disabled_passes: str
    only_passes: str
    serialized: bytes


def flags_in_force() -> FlagsInForce:
    """Return what XLA made of `XLA_FLAGS`. It reads them once, and they may have changed since."""
    with _needed("read XLA's flags", "Install jax 0.10.2 or 0.12.1, which do."):
        from jaxlib import xla_client

        options = xla_client.CompileOptions()
        flags = options.executable_build_options.debug_options  # It dangles once `options` is gone.
        for name in dir(flags):
            if name.startswith("xla_dump_"):
                setattr(flags, name, type(getattr(flags, name))())
        passes = flags.xla_disable_hlo_passes, flags.xla_enable_hlo_passes_only
        return FlagsInForce(*passes, options.SerializeAsString())


def cuda_versions() -> dict[str, int]:
    """Return the versions of the CUDA driver and of the libraries that JAX can load."""
    with _needed("read CUDA's versions", "Install jax 0.10.2 or 0.12.1, which do."):
        from jax._src.lib import cuda_versions as plugin

        found = {}
        for library in ("cuda_driver", "cuda_runtime", "cudnn", "cublas") if plugin else ():
            with contextlib.suppress(RuntimeError):  # The library is not installed.
                found[library] = getattr(plugin, f"{library}_get_version")()
        return found


# cuDNN's attention. `jax.nn` rounds its residual, and always asks for the gradient of a bias.


@contextlib.contextmanager
def _cudnn(is_causal: bool, has_lengths: bool) -> Iterator[tuple[Any, Any]]:
    """Yield JAX's wrapper, and its name for this kind of mask."""
    with _needed("call cuDNN's attention", "Install jax 0.10.2 or 0.12.1, which do."):
        from jax._src.cudnn import fused_attention_stablehlo as wrapper

        kind = "_".join(["PADDING"] * has_lengths + ["CAUSAL"] * is_causal) or "NO_MASK"
        yield wrapper, wrapper.MaskType[kind]


def cudnn_attention(
    factors: Sequence[Any], bias: Any, lengths: Any, scale: float, is_causal: bool
) -> Any:
    """Return the result, and each query's log-sum-exp.

    The factors are `(sequences, tokens, heads, depth)`. `lengths` is None, or a pair of arrays.
    """
    with _cudnn(is_causal, lengths is not None) as (wrapper, kind):
        settings = {"scale": scale, "mask_type": kind, "return_residual": True}
        return wrapper.dot_product_attention(*factors, bias, None, *lengths or (), **settings)


def cudnn_attention_grads(
    factors: Sequence[Any], bias: Any, lengths: Any, scale: float, is_causal: bool, saved: Any
) -> Any:
    """Return the gradients of the factors. `saved` is the log-sum-exp, the result and its own."""
    with _cudnn(is_causal, lengths is not None) as (wrapper, kind):
        unused = jax.numpy.zeros(0, factors[0].dtype)
        optional = unused if bias is None else bias, *(lengths or [unused] * 2), *[unused] * 4
        settings = {"scale": scale, "mask_type": kind, "layout": wrapper.AttentionLayout.BTNH.value}
        settings |= {"seed": 0, "dropout_rate": 0.0, "sliding_window_length": None}
        settings["variadic_args"] = bias is not None, False
        if "score_mod" in inspect.signature(wrapper.dot_product_attention).parameters:
            settings["score_mod"] = None
        backward = wrapper._dot_product_attention_bwd_p_wrapper
        return backward.bind(*factors, *optional, *saved, **settings)


# Starting JAX's backends.


@contextlib.contextmanager
def _environment(name: str, value: str) -> Iterator[None]:
    """Set a variable for the block, for a C++ library that takes a setting in no other way."""
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


def _bridge() -> Any:
    with _needed("tell which backends have started", "Install jax 0.10.2 or 0.12.1, which do."):
        from jax._src import xla_bridge

        return xla_bridge


@contextlib.contextmanager
def backend_startup() -> Iterator[None]:
    """If JAX starts its backends during the block, have it do so quietly and with our XLA flags."""
    if _bridge().backends_are_initialized():
        yield
        return
    logger = logging.getLogger(_bridge().__name__)
    with _startup_lock, _environment("XLA_FLAGS", _flags_without_timeouts()):
        logger.addFilter(_screen_startup_record)
        try:
            yield
        finally:
            logger.removeFilter(_screen_startup_record)
            if _bridge().backends_are_initialized():
                flags_in_force()  # XLA reads the flags now, while they include ours.


def _screen_startup_record(record: logging.LogRecord) -> bool:
    """Keep the error of a GPU plugin, and hide the news that there is no TPU."""
    if record.exc_info and _bridge().hardware_utils.has_visible_nvidia_gpu():
        _startup_errors.append(f"{record.getMessage()}: {record.exc_info[1]}")
    return record.levelno != logging.INFO


def _flags_without_timeouts() -> str:
    """Return `XLA_FLAGS`, with defaults under which a CPU collective waits for a slow replica.

    XLA would abort the process after a minute. It reads these flags once for the whole process,
    and ignores them among the options of one compilation.
    """
    flags = os.environ.get("XLA_FLAGS", "").strip()
    if flags and not flags.startswith("--"):
        return flags  # This is the name of a file of flags.
    timeouts = ("collective_call_terminate_timeout", "collective_timeout")
    # If a flag comes twice the later one wins, so the user's come last.
    return " ".join([*(f"--xla_cpu_{t}_seconds={NO_TIMEOUT_SECONDS}" for t in timeouts), flags])


def start_backends() -> None:
    """Start JAX, unless it is running. A GPU that fails is left for `local_gpus` to report."""
    refuse_forked_child()
    with backend_startup():
        try:
            jax.devices()
        except RuntimeError as error:
            if not _bridge().backends_are_initialized():
                raise
            # JAX raises this only once. From then on it acts as if the host had just a CPU.
            _startup_errors.append(str(error))
            _log.warn(str(error))


def local_gpus() -> list[Any]:
    """Return this process's GPUs. There are none only if JAX has no backend for them.

    Raises:
        RuntimeError: If there is a backend, but it failed to start.
    """
    start_backends()
    try:
        return jax.local_devices(backend="gpu")
    except RuntimeError as error:
        causes = [] if str(error).startswith("Unknown backend") else [str(error)]
    quiet_errors = getattr(_bridge(), "_backend_errors", {})
    causes += _startup_errors + [quiet_errors[p] for p in _GPU_PLATFORMS if p in quiet_errors]
    hidden_on_purpose = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if causes and not hidden_on_purpose:
        raise RuntimeError(
            'JAX\'s GPU backend failed to start. Mend the cause below, or use the device "cpu", or '
            "set JAX_PLATFORMS=cpu.\n" + "\n".join(causes)
        )
    return []


def is_forked_child() -> bool:
    """Whether this process has inherited JAX's backends, whose threads a fork leaves behind."""
    return _forked_after_startup


def refuse_forked_child() -> None:
    """Raise in such a process."""
    if _forked_after_startup:
        raise RuntimeError(
            "This process was forked after JAX had started, so a Session would hang in it. Use the "
            '"spawn" start method, as in `multiprocessing.get_context("spawn")`, and make the '
            "Session in the new process."
        )


def _note_fork() -> None:
    global _forked_after_startup
    # `backends_are_initialized` takes a lock, which another thread may have held during the fork.
    backends = getattr(_bridge(), "_backends", {})
    _forked_after_startup = bool(backends)
    # Freed as the child exits, each of these would crash in joining threads that are not there.
    pool = getattr(sys.modules.get("jax._src.interpreters.mlir"), "global_thread_pool", None)
    for owner in pool, *backends.values(), *_private_clients:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


os.register_at_fork(after_in_child=_note_fork)


def cpu_devices(count: int) -> list[Any]:
    """Return `count` CPU devices of this process, whatever flags it started with."""
    start_backends()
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

        client = xla_client.make_cpu_client(asynchronous=devices > 1, num_devices=devices)
    _private_clients.append(client)
    return client


# Jobs of several processes.


def use_only_gpus(numbers: str) -> None:
    """Have JAX start on only some of the visible GPUs, unless the script has chosen its own."""
    for setting in ("jax_cuda_visible_devices", "jax_rocm_visible_devices"):
        if jax.config.values.get(setting) == "all":
            jax.config.update(setting, numbers)


def tls_credentials(variables: Mapping[str, str], settings: Mapping[str, Any]) -> dict[str, str]:
    """Return the arguments for mutual TLS that JAX's `settings`, or else `variables`, ask for.

    Raises:
        RuntimeError: If they ask for security that the connection would not have.
    """

    def lookup(setting: str) -> Any:
        return settings.get(setting) or variables.get(setting.upper())

    credentials = {name: value for name in _TLS_SETTINGS if (value := lookup(f"jax_{name}"))}
    is_required = str(lookup(_REQUIRE_TLS)).lower() in ("1", "y", "yes", "t", "true", "on")
    if not credentials and not is_required:
        return {}
    if _REQUIRE_TLS not in jax.config.values:
        raise RuntimeError(
            f"JAX_MTLS_* or {_REQUIRE_TLS.upper()} asks for a secure coordinator, which jax "
            f"{jax.__version__} cannot run. Upgrade jax, or unset them on a network that you trust."
        )
    for name in _TLS_SETTINGS[:3]:
        path = credentials.get(name)
        if not path or not os.access(path, os.R_OK):
            raise RuntimeError(
                f"JAX's settings ask for a secure coordinator, but JAX_{name.upper()} is "
                f"{path!r}. Set the certificate, the key and the CA to files that can be read."
            )
    return credentials


def keep_until_exit(item: object) -> None:
    """Keep `item` from ever being destroyed, even while Python shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(item))


def start_store(bind_address: str, instances: int, **credentials: Any) -> None:
    """Start the service of `jax.distributed`, as a key-value store that watches no instance."""
    with _for_several_processes():
        from jax._src.lib import _jax

        service = _jax.get_distributed_runtime_service(
            bind_address,
            instances,
            heartbeat_timeout=NO_TIMEOUT_SECONDS,
            cluster_register_timeout=NO_TIMEOUT_SECONDS,
            **credentials,
        )
    keep_until_exit(service)  # Its clients would abort if it shut down.


def connect_to_store(
    address: str, proxy: str, instances: int, rank: int, **credentials: Any
) -> None:
    """Do what `jax.distributed.initialize` does, through an HTTP proxy that leads to the store.

    That function insists on starting the store itself, refuses a process that has already computed
    something, and makes it ignore SIGTERM. TLS checks the host in `address`.
    """
    with _for_several_processes():
        from jax._src.distributed import global_state
        from jax._src.lib import _jax

        with _environment("grpc_proxy", f"http://{proxy}"), _environment("no_grpc_proxy", ""):
            client = _jax.get_distributed_runtime_client(
                address,
                rank,
                init_timeout=NO_TIMEOUT_SECONDS,
                heartbeat_timeout=NO_TIMEOUT_SECONDS,
                **credentials,
            )
        keep_until_exit(client)
        client.connect()
        global_state.client, global_state.coordinator_address = client, address
        global_state.process_id, global_state.num_processes = rank, instances


def forget_store() -> None:
    """Have JAX act alone. To start or to exit, it would wait for a store that may be gone."""
    state = _distributed_state()
    state.client, state.process_id, state.num_processes = None, 0, 1


def publish(key: str, value: str) -> None:
    """Put `value` in the store."""
    _distributed_state().client.key_value_set(key, value)


def fetch(key: str, seconds: int) -> str:
    """Return what an instance publishes under `key` within `seconds`."""
    return _distributed_state().client.blocking_key_value_get(key, 1000 * seconds)


def _distributed_state() -> Any:
    with _for_several_processes():
        from jax._src.distributed import global_state

        return global_state


def gloo_collectives(ip: str) -> Any:
    """Start gloo, listening at `ip`. JAX would use whatever the host's name resolves to."""
    with _for_several_processes():
        from jax._src.lib import _jax

        return _jax.make_gloo_tcp_collectives(_distributed_state().client, hostname=ip)


def start_job_backends(cpus: int, collectives: Any) -> list[Any]:
    """Start JAX with `cpus` new CPU devices in each instance, and return those of all instances.

    They become JAX's own, unless it has started already. Each instance calls this once.
    """
    state = _distributed_state()
    with _for_several_processes():
        from jaxlib import xla_client

        with backend_startup():  # Its lock must not be held while waiting for other instances.
            xla_client.CompileOptions()  # XLA reads its flags now.
        client = xla_client.make_cpu_client(
            distributed_client=state.client,
            node_id=state.process_id,
            num_nodes=state.num_processes,
            collectives=collectives,
            num_devices=cpus,
        )
        if not _bridge().backends_are_initialized():
            register_backend_factory("cpu", lambda: client, priority=0, fail_quietly=False)
    start_backends()  # GPUs find each other now, which takes all instances.
    return client.devices()
