"""Calling kernels from JAX code, and keeping their machine code in the process."""

import ctypes
import functools
import hashlib
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from popxl._base import fallback
from popxl.targets.cpu.native import ffi, isa, pool
from popxl.targets.cpu.native.builder import (
    BYTE,
    INDEX,
    Module,
    Pointer,
    Value,
    address_of,
    loop,
    module,
)
from popxl.xla.jaxprs import nested
from popxl.xla.primitives import names

(_FFI_CALL,) = names("ffi_call")
# Large vectors are wanted even where LLVM prefers shorter ones, and a large stack frame is probed.
_ATTRIBUTES = (
    '"min-legal-vector-width"="512" "prefer-vector-width"="512" "probe-stack"="inline-asm"'
)

_lock = threading.RLock()
_linked: dict[str, bytes] = {}


class Stage(NamedTuple):
    """Tasks that may run at once.

    Attributes:
        write: Writes the code of one task, given its number, the sizes, and pointers to the
            operands and then the results. It may be a `functools.partial`, whose arguments' reprs
            name it.
        rounds: How often that many tasks run, each time after all earlier ones. The numbers go on.
    """

    write: Callable[..., None]
    tasks: int
    rounds: int = 1


def launch(
    stages: Sequence[Stage],
    sizes: Any,
    operands: Sequence[Any],
    results: Sequence[jax.ShapeDtypeStruct],
    aliases: Mapping[int, int] | None = None,
    awaited: Sequence[Array] = (),
    is_typed: bool = True,
) -> Sequence[Array]:
    """Return what `stages` write, one after another, into arrays like `results`.

    Args:
        stages, operands, results: See `Stage`.
        sizes: A named tuple of integers, which the code gets as values.
        aliases: From operands to the results that overwrite them.
        awaited: Arrays that must be computed first, though the code does not read them.
        is_typed: Whether its pointers are to elements. With bytes, one kernel serves all types.
    """
    assert jax.enable_x64.value, "JAX would narrow the indices."
    types = [
        [as_stored(x.dtype) if is_typed else BYTE for x in arrays] for arrays in (operands, results)
    ]
    target = isa.current()
    facts = repr(([_described(stage.write) for stage in stages], sizes._fields, types, target))
    name = f"popxl_{_function_of(stages[-1].write).__name__.strip('_')}"
    name += f"_{hashlib.sha256(facts.encode()).hexdigest()[:16]}"
    with _lock:
        if name not in _linked:
            write = functools.partial(_write_kernel, name, stages, type(sizes), *types)
            link({**_pool_code(), name: compiled(write, target)})
    numbers = np.array(
        [*(n for stage in stages for n in (stage.tasks, stage.rounds)), *sizes], np.int64
    )
    call = jax.ffi.ffi_call(name, results, input_output_aliases=dict(aliases or {}))
    return call(*operands, numbers, *awaited)


def words(*columns: Any, after: Sequence[int] = ()) -> Any:
    """Return an operand of indices: a row for each element of `columns`, and then some more.

    It is a constant if they all are.
    """
    xp: Any = jnp if any(isinstance(x, Array) for x in columns) else np
    rows = xp.stack(xp.broadcast_arrays(*(xp.asarray(x, np.int64) for x in columns)), -1)
    return xp.concatenate([rows.ravel(), np.array(after, np.int64)])


def is_a_launch(op: object, attrs: Mapping[str, Any], write: Callable[..., None]) -> bool:
    """Whether a step calls a kernel whose last stage is `write`."""
    prefix = f"popxl_{write.__name__.strip('_')}"
    return op == _FFI_CALL and attrs["target_name"].rpartition("_")[0] == prefix


def _function_of(write: Any) -> Any:
    return getattr(write, "func", write)


def _described(write: Any) -> object:
    function = _function_of(write)
    return function.__module__, function.__qualname__, getattr(write, "keywords", None)


def as_stored(dtype: np.dtype) -> np.dtype:
    """Types that LLVM's arithmetic lacks are given to a kernel as their bits."""
    is_native = dtype.kind in "iu" or dtype in (np.float16, np.float32, np.float64)
    return np.dtype(dtype) if is_native else np.dtype(f"u{min(dtype.itemsize, 8)}")


def _write_kernel(
    name: str,
    stages: Sequence[Stage],
    record: Any,
    operands: Sequence[np.dtype],
    results: Sequence[np.dtype],
) -> None:
    code, functions = module(), []
    for i, stage in enumerate(stages):
        with code.function(f"stage{i}", [code.ir.PointerType(), code.type_of(INDEX)]) as function:
            function.linkage, frame = "internal", Pointer(function.args[0])
            numbers = ffi.buffer(frame, len(operands), INDEX) + 2 * len(stages)
            stage.write(
                Value(function.args[1], INDEX),
                record(*(numbers[k] for k in range(len(record._fields)))),
                *(ffi.buffer(frame, k, dtype) for k, dtype in enumerate(operands)),
                *(ffi.buffer(frame, k, dtype, is_result=True) for k, dtype in enumerate(results)),
            )
        functions.append(address_of(function))

    def run(frame: Pointer) -> None:
        counts = ffi.buffer(frame, len(operands), INDEX)
        for i, function in enumerate(functions):
            for turn in loop(0, counts[2 * i + 1]):
                pool.share(frame, function, turn * counts[2 * i], counts[2 * i])

    ffi.write_handler(name, run)


def _pool_code() -> dict[str, bytes]:
    return {pool.SHARE: _linked.get(pool.SHARE) or compiled(pool.write_pool, isa.host())}


def compiled(write: Callable[[], None], target: isa.Isa) -> bytes:
    """Return the object code of the functions that `write` adds to a module."""
    code, llvm = Module(target), _llvm()
    with code.written():
        write()
    parsed = llvm.parse_assembly(str(code.llvm).replace(" nounwind", f" nounwind {_ATTRIBUTES}"))
    machine = _machine(target)
    parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
    parsed.verify()
    # The code is vectorised and unrolled as it was written.
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = tuning.loop_vectorization = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(parsed, passes)
    return machine.emit_object(parsed)


def code_in(jaxpr: Any) -> dict[str, bytes]:
    """Return the object code that a traced program needs, for `link` in another process."""
    calls = (each.equation.params for each in nested(jaxpr) if each.name == _FFI_CALL)
    used = {name: _linked[name] for params in calls if (name := params["target_name"]) in _linked}
    return {**_pool_code(), **used} if used else {}


def link(objects: Mapping[str, bytes]) -> None:
    """Load object code for good, and let XLA call its kernels. The pool's must come first."""
    with _lock:
        for name, data in objects.items():
            if name in _linked:
                continue
            builder = _llvm().JITLibraryBuilder().add_object_img(data).add_current_process()
            if name != pool.SHARE:
                builder.add_jit_library(pool.SHARE)
            library = _for_good(builder.export_symbol(name).link(_linker(), name))
            if name != pool.SHARE:
                handler = jax.ffi.pycapsule(ctypes.c_void_p(library[name]))
                jax.ffi.register_ffi_target(name, handler, platform="cpu")
            _linked[name] = data


@functools.cache
def is_available() -> bool:
    """Whether code can be generated here. If not, it warns once."""
    return fallback.attempt("native kernels", _linker) is not None


@functools.cache
def _llvm() -> Any:
    from llvmlite import binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding


def _machine(target: isa.Isa) -> Any:
    features = ",".join(f"+{name}" for name in sorted(target.features))
    # The CPU's name would bring back features that a virtual machine has turned off.
    off = [name for name in _llvm().get_host_cpu_features() if name not in target.features]
    if target.triple == isa.host().triple:
        features = ",".join([*(f"-{name}" for name in off), features])
    return (
        _llvm()
        .Target.from_triple(target.triple)
        .create_target_machine(target.cpu, features, opt=3, reloc="pic", codemodel="small")
    )


@functools.cache
def _linker() -> Any:
    # LLVM's older linker may put a kernel's constants too far from its code, and then aborts.
    return _for_good(_llvm().create_lljit_compiler(use_jit_link=True, suppress_errors=True))


def _for_good(owner: Any) -> Any:
    """It is never freed, since a helper may still be in its code when the process ends."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
    return owner
