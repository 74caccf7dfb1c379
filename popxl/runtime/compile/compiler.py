"""Getting a program's executable, from the cache or from XLA."""

import functools
import operator
import os
import pickle
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
from jax.experimental import serialize_executable

from popxl._base import fallback
from popxl._base.collector import collector_paused
from popxl._base.jax_internals import drop_labels, lower_unpinned
from popxl._base.log import Logger
from popxl.core.ir import Program
from popxl.lowering.computation import Computation, tracing_settings
from popxl.lowering.dumps import dumps_are_wanted
from popxl.runtime.compile import xla_flags
from popxl.runtime.compile.cache import CacheFile
from popxl.runtime.compile.cache_key import cache_key, program_key
from popxl.runtime.compile.machine import machine_of
from popxl.runtime.stopwatch import shown_if_slow
from popxl.targets import VENDOR_KERNELS

_log = Logger("session")


class Preparation(NamedTuple):
    """The compiled work on weights. It takes the `read` state at `sources`."""

    compiled: jax.stages.Compiled
    sources: Sequence[int]
    result_bytes: int


@dataclass(frozen=True)
class Executable:
    """A compiled program, and how it was come by. `code` is that of the kernels that it calls."""

    compiled: jax.stages.Compiled
    preparation: Preparation | None
    code: dict[str, bytes]
    cache_hit: bool
    seconds: float
    temporary_bytes: int
    output_bytes: int

    @property
    def prepared_bytes(self) -> int:
        """What is kept between runs."""
        return self.preparation.result_bytes if self.preparation else 0

    def working_bytes(self) -> tuple[int, int]:
        """Return what a run allocates on each device: for temporaries, and for outputs."""
        return self.temporary_bytes, self.output_bytes


Order = Callable[[], Executable]


def order_for(program: Program, computation: Computation) -> Order:
    """Return what obtains the executable. It reads the Ir now, so later edits do not reach it."""
    options = program.options
    if not options.enableEngineCaching:
        return functools.partial(_obtain, computation)
    return functools.partial(
        _obtain, computation, options.cachePath, program_key(program, computation)
    )


def obtain_executables(orders: Sequence[Order]) -> list[Executable]:
    """Obtain several at once, since XLA compiles and loads without Python's lock."""
    with shown_if_slow("Compiling"):
        if len(orders) == 1 or dumps_are_wanted():
            return [order() for order in orders]
        pool = ThreadPoolExecutor(os.cpu_count())
        try:
            return list(pool.map(operator.call, orders))
        finally:
            pool.shutdown(cancel_futures=True)


def obtain_executable(program: Program, computation: Computation) -> Executable:
    """Load the executable if the cache has it. Otherwise compile it, and cache it."""
    return order_for(program, computation)()


def _obtain(computation: Computation, folder: str = "", key: bytes | None = None) -> Executable:
    start = time.perf_counter()
    xla_flags.warn_of_hazards()
    # Asked even without a cache: a backend keeps the number of cores that it was made with.
    machine, cache = machine_of(computation.mesh.devices.flat[0].client), None
    if key is not None:
        cache = CacheFile(folder, cache_key(key, computation, machine))
    executable = _load(cache, computation) if cache else None
    if executable and dumps_are_wanted():
        computation.trace("popxl")
    if executable is None:
        _log.info("Starting compilation")
        with fallback.recording() as skipped:
            executable = _compile(computation, will_be_saved=cache is not None)
        if cache and cache.is_usable and not skipped:
            _save(cache, executable)
    return replace(executable, seconds=time.perf_counter() - start)


def _compile(computation: Computation, will_be_saved: bool) -> Executable:
    name = "popxl"
    if will_be_saved and jax.config.values["jax_compilation_cache_dir"]:
        # What JAX loads from its own cache does not survive being serialized again. A name that
        # was never used makes it compile.
        name = f"popxl_{uuid.uuid4().hex}"
    return compile_as(name, computation)


def compile_as(name: str, computation: Computation) -> Executable:
    """Compile `computation` as an XLA module of the given name, without popxl's cache."""
    start = time.perf_counter()
    try:
        compiled, early, code = _by_xla(name, computation)
    except Exception as error:
        if not computation.target.has_vendor_kernels:
            raise
        plain = computation.target.without_vendor_kernels()
        compiled, early, code = _by_xla(
            name, Computation(computation.lowered, computation.mesh, plain)
        )
        # Only now is it known that the program itself is not at fault.
        fallback.skip("vendor kernels", error, f"{VENDOR_KERNELS}=0 skips the attempt. ")
    return Executable(
        compiled, early, code, False, time.perf_counter() - start, *_working_bytes(compiled)
    )


def _by_xla(
    name: str, computation: Computation
) -> tuple[jax.stages.Compiled, Preparation | None, dict[str, bytes]]:
    target, code = computation.target, dict[str, bytes]()

    def compiled(traced: jax.stages.Traced) -> jax.stages.Compiled:
        with collector_paused():
            lowered = lower_unpinned(traced)
        if computation.mesh.size == 1 and target.drops_labels:
            fallback.attempt("drop_labels", drop_labels, lowered)
        code.update(target.code_in(traced.jaxpr))
        return lowered.compile(xla_flags.merged(target.xla_options(traced.jaxpr)))

    with tracing_settings(target):
        with collector_paused():
            run, prepare, sources = computation.trace_all(name)
        if prepare is None:
            return compiled(run), None, code
        size = sum(y.size * y.dtype.itemsize for y in prepare.out_info)
        return compiled(run), Preparation(compiled(prepare), sources, size), code


def _working_bytes(compiled: jax.stages.Compiled) -> tuple[int, int]:
    """XLA serializes its whole buffer assignment to answer this, so the answer is cached too."""
    memory = compiled.memory_analysis()
    if memory is None:
        return 0, 0
    return memory.temp_size_in_bytes, memory.output_size_in_bytes - memory.alias_size_in_bytes


def _load(cache: CacheFile, computation: Computation) -> Executable | None:
    start, found = time.perf_counter(), cache.read()
    if found is None:
        return None
    path, payload = found
    devices = list(computation.mesh.devices.flat)
    loaded = functools.partial(
        serialize_executable.deserialize_and_load,
        backend=devices[0].client,
        execution_devices=devices,
    )
    try:
        with tracing_settings(computation.target):
            run, prepare, code, working_bytes = pickle.loads(payload)
            computation.target.link(code)
            compiled = loaded(*run)
            preparation = prepare and Preparation(loaded(*prepare[0]), *prepare[1:])
    except Exception as error:
        cache.warn(f"Could not load the executable in {path}, so it is compiled again: {error}")
        return None
    _log.info(f"Loading serialized PopART executable from {path}")
    return Executable(
        compiled, preparation, code, True, time.perf_counter() - start, *working_bytes
    )


def _save(cache: CacheFile, executable: Executable) -> None:
    try:
        run, early = serialize_executable.serialize(executable.compiled), executable.preparation
        prepare = early and (serialize_executable.serialize(early.compiled), *early[1:])
        payload = pickle.dumps((run, prepare, executable.code, executable.working_bytes()))
    except Exception as error:
        cache.warn(
            "This program is not cached, because its executable cannot be serialized. That is "
            f"so if it calls back into Python, as `ops.print_tensor` does. ({error})"
        )
    else:
        cache.write(payload)
