"""A program for each kind of kernel, which can be traced for a CPU that is not here."""

import contextlib

import pytest

import popxl
from popxl import bfloat16, float16, float32, ops
from popxl.lowering.computation import tracing_settings
from popxl.targets import CPU
from popxl.targets.cpu.native import isa, library
from popxl_addons.ops.group_quantize_decompress import group_quantize_decompress
from tests.lowering.helpers import computation
from tests.programs import store
from tests.values.helpers import gradients_of

AVX2 = "avx avx2 fma f16c"
AVX512 = f"{AVX2} avx512f avx512bw avx512vl avx512dq"
X86, ARM = "x86_64-pc-linux-gnu", "aarch64-unknown-linux-gnu"
# No host has exactly these names, so their kernels are never linked.
CPUS = {
    "avx512": isa.Isa.of(X86, "skylake-avx512", frozenset(AVX512.split())),
    "avx512-bf16-vnni": isa.Isa.of(
        X86, "cooperlake", frozenset(f"{AVX512} avx512bf16 avx512vnni".split())
    ),
    "arm": isa.Isa.of(ARM, "generic", frozenset(["neon"])),
}


def given(dtype, *shape):
    return ops.host_load(popxl.h2d_stream(shape, dtype))


def entry(dtype, *shape):
    return ops.remote_load(popxl.remote_buffer(shape, dtype, 2), given(popxl.int32))


def product(dtype, rows, is_transposed=False):
    w = entry(dtype, 4096, 4096)
    return [given(dtype, rows, 4096) @ (w.T if is_transposed else w)]


def float8_product():
    x, w = given(popxl.float8_143, 2, 4096), entry(popxl.float8_152, 4096, 4096)
    return [ops.matmul_pow2scaled(x, w, popxl.constant(0))]


def quantized_product(bits, rows):
    codes = entry(popxl.int8 if bits == 8 else popxl.uint8, 256, 128 * bits, 16, 4)
    return [ops.quantized_matmul(given(float32, rows, 4096), codes, entry(bfloat16, 128, 4096))]


def nibble_product(rows, dim):
    packed = entry(popxl.uint16, 4096, 64, 16), *(given(float16, 4096, 64, 1) for _ in range(2))
    return [given(float16, rows, 4096) @ group_quantize_decompress(*packed, dim)]


def convolution(dtype):
    y = ops.conv(given(dtype, 8, 128, 56, 56), given(dtype, 128, 128, 3, 3), padding=(1, 1, 1, 1))
    return [ops.relu(y + given(dtype, 128, 1, 1))]


def kernel_gradient(dtype):
    x, w = given(dtype, 32, 128, 28, 28), given(dtype, 128, 128, 3, 3)
    return gradients_of(lambda x, w: ops.conv(x, w, padding=(1, 1, 1, 1)), x, w)


def depthwise(dtype):
    x, w = given(dtype, 16, 144, 56, 56), given(dtype, 144, 1, 3, 3)
    return gradients_of(lambda x, w: ops.conv(x, w, padding=(1, 1, 1, 1), groups=144), x, w)


def decoding():
    keys, values = (entry(float16, 8, 4096, 128) for _ in range(2))
    return [ops.attention(given(float16, 32, 1, 128), keys, values, given(popxl.bool, 4096))]


def training():
    operands = (given(bfloat16, 12, 2048, 64) for _ in range(3))
    return gradients_of(lambda *qkv: ops.attention(*qkv, is_causal=True), *operands)


def written_out_attention():
    query, key, value = (given(float16, 12, 1024, 40) for _ in range(3))
    scores = ops.tanh(query @ key.transpose((0, 2, 1)) * 0.1) + given(float16, 1024, 1024)
    return [ops.dropout(ops.softmax(scores, -1), given(popxl.uint32, 2), 0.1) @ value]


def copies():
    table, i = popxl.remote_buffer((4096, 4096), float16, 2), given(popxl.int32)
    old = ops.remote_load(table, i)
    ops.remote_store(table, i, given(float16, 4096, 4096))
    return [old]


# Each has the names of the kernels that it must reach.
KINDS = {
    "row": (lambda: product(float16, 1), "sum_parts"),
    "rows, transposed": (lambda: product(bfloat16, 4, is_transposed=True), "along_depth"),
    "blocks": (lambda: product(bfloat16, 128), "by_blocks"),
    "blocks, transposed": (lambda: product(float16, 2048, is_transposed=True), "by_blocks"),
    "float8": (float8_product, "sum_parts"),
    "int8 row": (lambda: quantized_product(8, 1), "multiply"),
    "int4 rows": (lambda: quantized_product(4, 512), "multiply"),
    "nibbles, row": (lambda: nibble_product(1, 0), "along_depth"),
    "nibbles, blocks": (lambda: nibble_product(128, -1), "by_blocks"),
    "convolution": (lambda: convolution(float32), "by_blocks"),
    "convolution in pairs": (lambda: convolution(bfloat16), "by_blocks"),
    "kernel's gradient": (lambda: kernel_gradient(float16), "correlate"),
    "kernel's gradient in pairs": (lambda: kernel_gradient(bfloat16), "correlate"),
    "depthwise": (lambda: depthwise(bfloat16), "depthwise"),
    "decoding": (decoding, "join_parts"),
    "training": (training, "attend attend_backward"),
    "written out": (written_out_attention, "attend"),
    "copies": (copies, "copy_lines"),
}


@contextlib.contextmanager
def generating_for(cpu):
    """Yield the object code of the kernels that the block traces, by name. None is linked."""
    with pytest.MonkeyPatch.context() as patch:
        objects = {}
        patch.setattr(isa, "current", lambda: cpu)
        patch.setattr(library, "link", objects.update)
        yield objects


def trace(kind, objects):
    """Return the names of the kernels that are of that kind."""
    ir, (build, names) = popxl.Ir(), KINDS[kind]
    with ir.main_graph, popxl.in_sequence():
        for result in build():
            store(result)
    with tracing_settings(CPU):
        computation(ir).trace("popxl")
    found = {name.rpartition("_")[0]: name for name in objects}
    return [found[f"popxl_{name}"] for name in names.split()]
