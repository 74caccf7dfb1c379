"""Calling kernels without XLA, on buffers that touch pages which no access survives."""

import contextlib
import ctypes
import dataclasses
import itertools
import mmap

import jax
import numpy as np
import pytest

from popxl._base.heap import libc
from popxl.targets.cpu.native import ffi, isa, library

# As it is, with no more than AVX2, and with the vectors of AVX-512 and of Arm in its own features.
CPUS = [
    "host",
    *(pytest.param(name, marks=pytest.mark.long) for name in ("avx2", "wide", "narrow")),
]

_NO_POOL = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(lambda arguments: None)
_sides = itertools.cycle([True, True, False])


def cpu_called(name):
    host = isa.host()
    if name == "avx2":
        if "avx512f" not in host.features:
            pytest.skip("This CPU has nothing beyond AVX2 to mask.")
        newer = {x for x in host.features if x.startswith(("avx", "amx", "evex"))} - {"avx", "avx2"}
        return isa.Isa.of(host.triple, "haswell", host.features - newer)
    if name == "host":
        return host
    return dataclasses.replace(host, lanes=16 if name == "wide" else 4, registers=32)


def guarded(array, at_end=None):
    """Return a copy that ends or starts at a page which is closed."""
    array, page = np.asarray(array), mmap.PAGESIZE
    inside = array.nbytes + -array.nbytes % page
    pages = np.frombuffer(mmap.mmap(-1, inside + 2 * page), np.uint8)
    for guard in 0, page + inside:
        assert libc().mprotect(ctypes.c_void_p(pages.ctypes.data + guard), page, 0) == 0
    start = page + (inside - array.nbytes) * (next(_sides) if at_end is None else at_end)
    copy = np.ndarray(array.shape, array.dtype, pages, start)
    copy[...] = array
    return copy


def _struct(kind, kept, **fields):
    words = np.zeros(32, np.int64)
    for name, value in fields.items():
        words[ffi.OFFSETS[f"XLA_FFI_{kind}.{name.replace('__', '.')}"] // 8] = value
    kept.append(words)
    return words.ctypes.data


def _direct_call(name, results, input_output_aliases):
    def call(*operands):
        inputs, kept = [*map(guarded, operands)], []
        outputs = [
            guarded(
                np.full(y.size * y.dtype.itemsize, 0x7F, np.uint8).view(y.dtype).reshape(y.shape)
            )
            for y in results
        ]
        for operand, result in input_output_aliases.items():
            outputs[result] = inputs[operand]
        lists = [
            np.array([_struct("Buffer", kept, data=x.ctypes.data) for x in arrays])
            for arrays in (inputs, outputs)
        ]
        api = _struct(
            "Api", kept, XLA_FFI_ThreadPool_NumThreads=ctypes.cast(_NO_POOL, ctypes.c_void_p).value
        )
        frame = _struct(
            "CallFrame",
            kept,
            api=api,
            args__args=lists[0].ctypes.data,
            rets__rets=lists[1].ctypes.data,
        )
        handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(
            library._for_good(library._linker().lookup(name, name))[name]
        )
        assert handler(frame) is None
        return outputs

    return call


@contextlib.contextmanager
def between_guards(cpu):
    """In this block, a kernel that is given NumPy's arrays runs at once."""
    with pytest.MonkeyPatch.context() as patch, jax.enable_x64(True):
        chosen = cpu_called(cpu)
        patch.setattr(isa, "current", lambda: chosen)
        patch.setattr(jax.ffi, "ffi_call", _direct_call)
        yield
