"""The parts of XLA's C interface that a kernel uses, as `xla/ffi/api/c_api.h` lays them out."""

from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from popxl.targets.cpu.native.builder import (
    INDEX,
    Pointer,
    Value,
    array,
    call_address,
    module,
    when,
)

# The byte at which each field starts. A test holds these against the header that jaxlib ships.
OFFSETS = {
    "XLA_FFI_CallFrame.extension_start": 8,
    "XLA_FFI_CallFrame.api": 16,
    "XLA_FFI_CallFrame.ctx": 24,
    "XLA_FFI_CallFrame.args.args": 72,
    "XLA_FFI_CallFrame.rets.rets": 112,
    "XLA_FFI_Buffer.data": 24,
    "XLA_FFI_Extension_Base.type": 8,
    "XLA_FFI_Metadata_Extension.metadata": 24,
    "XLA_FFI_Metadata.api_version.struct_size": 8,
    "XLA_FFI_Metadata.api_version.extension_start": 16,
    "XLA_FFI_Metadata.api_version.major_version": 24,
    "XLA_FFI_Metadata.api_version.minor_version": 28,
    "XLA_FFI_Metadata.traits": 32,
    "XLA_FFI_Metadata.state_type_id": 40,
    "XLA_FFI_Api.XLA_FFI_Error_Destroy": 64,
    "XLA_FFI_Api.XLA_FFI_ThreadPool_Schedule": 136,
    "XLA_FFI_Api.XLA_FFI_ThreadPool_NumThreads": 144,
    # The arguments of those start with their size and an extension, and then have these words.
    "XLA_FFI_Error_Destroy_Args.error": 16,
    "XLA_FFI_ThreadPool_Schedule_Args.ctx": 16,
    "XLA_FFI_ThreadPool_Schedule_Args.task": 24,
    "XLA_FFI_ThreadPool_Schedule_Args.data": 32,
    "XLA_FFI_ThreadPool_NumThreads_Args.ctx": 16,
    "XLA_FFI_ThreadPool_NumThreads_Args.num_threads": 24,
}
METADATA_EXTENSION, VERSION, VERSION_BYTES = 1, (0, 3), 24


def _field(struct: Pointer, name: str, dtype: DTypeLike = INDEX) -> Pointer:
    return (struct + OFFSETS[f"XLA_FFI_{name}"]).of(dtype)


def buffer(frame: Pointer, position: int, dtype: DTypeLike, is_result: bool = False) -> Pointer:
    """Return the data of an operand or of a result."""
    buffers = _field(frame, "CallFrame.rets.rets" if is_result else "CallFrame.args.args")
    return _field((buffers.pointer(INDEX) + position).pointer(), "Buffer.data").pointer(dtype)


def write_handler(name: str, run: Callable[[Pointer], None]) -> None:
    """Write the function that XLA calls. Its first call only asks which version it was made for."""
    code = module()
    with code.function(name, [code.ir.PointerType()], code.ir.PointerType()) as handler:
        frame = Pointer(handler.args[0])
        extension = _field(frame, "CallFrame.extension_start").pointer()
        with when(extension.address != 0):  # noqa: SIM117
            with when(_field(extension, "Extension_Base.type", np.int32)[0] == METADATA_EXTENSION):
                _describe(_field(extension, "Metadata_Extension.metadata").pointer())
                code.at.ret(code.ir.PointerType()(None))
        run(frame)


def _describe(metadata: Pointer) -> None:
    _field(metadata, "Metadata.api_version.struct_size")[0] = VERSION_BYTES
    _field(metadata, "Metadata.api_version.extension_start")[0] = 0
    _field(metadata, "Metadata.api_version.major_version", np.int32)[0] = VERSION[0]
    _field(metadata, "Metadata.api_version.minor_version", np.int32)[0] = VERSION[1]
    _field(metadata, "Metadata.traits", np.int32)[0] = 0
    _field(metadata, "Metadata.state_type_id")[0] = 0


def pool_size(frame: Pointer) -> Value:
    """Return how many threads XLA's pool has, or 0 if this call has none."""
    (threads := array(INDEX, 1))[0] = 0
    _call_pool(frame, "NumThreads", threads.address)
    return threads[0]


def schedule(frame: Pointer, task: Pointer) -> None:
    """Have a thread of XLA's pool call `task`. The pool must exist."""
    _call_pool(frame, "Schedule", task.address, 0)


def _call_pool(frame: Pointer, name: str, *arguments: Value | int) -> None:
    error = _call_api(frame, f"ThreadPool_{name}", _field(frame, "CallFrame.ctx")[0], *arguments)
    with when(error != 0):
        _call_api(frame, "Error_Destroy", error)


def _call_api(frame: Pointer, name: str, *arguments: Value | int) -> Value:
    words = [8 * (2 + len(arguments)), 0, *arguments]
    struct = array(INDEX, len(words))
    for i, word in enumerate(words):
        struct[i] = word
    function = _field(_field(frame, "CallFrame.api").pointer(), f"Api.XLA_FFI_{name}")[0]
    return call_address(function, struct)
