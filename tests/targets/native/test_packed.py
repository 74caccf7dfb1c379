"""The native products with packed weights on drawn shapes, against NumPy."""

import dataclasses
import re

import jax
import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.targets.cpu.native import isa, library, quantized
from popxl.targets.cpu.native.entries import Located
from popxl.targets.cpu.native.vectors import BFLOAT16
from popxl.targets.cpu.packed import _nibble_product
from popxl_addons.ops.group_quantize_decompress import (
    group_quantize_compress_numpy,
    group_quantize_decompress,
    group_quantize_decompress_numpy,
)
from tests.lowering.helpers import scratch_bytes
from tests.programs import run, store
from tests.targets.native.guarded import CPUS, between_guards
from tests.values.helpers import long


def stacked(arrays):
    arrays = np.stack(arrays)
    return Located(arrays, arrays.shape[1:], np.arange(len(arrays)) * arrays[0].size, 0, False)


def rounded(rows):
    blocks = rows.reshape(-1, 32).astype(np.float64)
    steps = np.abs(blocks).max(1, keepdims=True) / 127
    return (np.rint(blocks / np.where(steps, steps, 1)) * steps).reshape(rows.shape)


def multiplied(rows, packed):
    return quantized.quantized_product(rows, *map(stacked, zip(*packed, strict=True)))


def check_drawn_sizes(bits, heights):
    rng = np.random.default_rng(bits)
    for _ in range(12):
        count, group, width = rng.integers(1, 3), rng.choice([32, 96]), 16 * rng.integers(1, 20)
        depth = group * rng.integers(1, 12)
        # Each block has the same peak, so no activation is near a tie.
        rows = rng.integers(-126, 127, (count, rng.choice(heights), depth)) + 0.25
        rows[..., 5::32], rows[:, 0, :32] = -127, 0
        rows = (rows * np.repeat(rng.uniform(1, 9, depth // 32), 32)).astype(np.float32)
        packed = [popxl.quantize(rng.normal(size=(depth, width)), bits, group) for _ in rows]
        expected = rounded(rows) @ np.stack([popxl.dequantize(*each) for each in packed])
        found = multiplied(rows, packed)
        np.testing.assert_allclose(found, expected, atol=2e-6 * np.abs(expected).max())


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize(
    ("bits", "heights"), [(8, [1]), (4, [4, 7, 130]), long(4, [1]), long(8, [3, 5, 9, 900])]
)
def test_whole_numbers_give_numpys_sums_of_the_rounded_rows(cpu, bits, heights):
    with between_guards(cpu):
        check_drawn_sizes(bits, heights)


@pytest.mark.long
@pytest.mark.parametrize("lanes", [4, 16])
@pytest.mark.parametrize("bits", [4, 8])
def test_the_portable_arithmetic_does_too(monkeypatch, lanes, bits):
    with between_guards("host"):
        cpu = dataclasses.replace(isa.host(), lanes=lanes, registers=31)  # It names other kernels.
        monkeypatch.setattr(isa, "current", lambda: cpu)
        monkeypatch.setattr(quantized, "_arithmetic", lambda _, n: quantized._Portable(n, lanes))
        check_drawn_sizes(bits, [4, 7])
        monkeypatch.undo()


@pytest.mark.long
@pytest.mark.parametrize(
    ("features", "prefix"),
    [
        ("avx512f avx512bw avx512vl avx512vnni", rb"\x62[\x02-\xf2].[\x40-\x4f]\x50"),
        ("avx2 fma f16c avxvnni", rb"\xc4[\x02-\xe2].\x50"),
    ],
)
def test_a_cpu_with_vnni_gets_that_instruction(monkeypatch, features, prefix):
    cpu, linked = isa.Isa.of("x86_64-linux-gnu", "x86-64", frozenset(features.split())), {}
    monkeypatch.setattr(isa, "current", lambda: cpu)
    monkeypatch.setattr(library, "link", linked.update)
    packed = [popxl.quantize(np.ones((32, 16)), 8)]
    with jax.enable_x64(True):
        jax.eval_shape(lambda x: multiplied(x, packed), np.ones((1, 1, 32), np.float32))
    assert len(re.findall(prefix, [*linked.values()][-1], re.DOTALL)) >= 32


@pytest.mark.parametrize(
    ("codes", "value"), [(np.int8(-128), -128), (np.uint8(255), 7), (np.uint8(0), -8)]
)
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_products_do_not_overflow(codes, value, sign):
    packed = (
        np.full((1, 64 // (4 if value == -128 else 8), 16, 4), codes),
        np.ones((2, 16), BFLOAT16),
    )
    with between_guards("host"):
        found = multiplied(np.full((1, 4, 64), 127.0 * sign, np.float32), [packed])
    np.testing.assert_array_equal(found, 64 * 127 * sign * value)


@pytest.mark.parametrize("bits", [4, long(8)])
@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf, 3e38])
def test_an_extreme_activation_reaches_its_own_row_with_the_right_sign(odd, bits):
    rows = np.ones((1, 4, 64), np.float32)
    rows[0, 2, 40] = odd
    packed = popxl.quantize(np.resize([1e-3, -1e-3], (64, 16)), bits)
    with between_guards("host"), np.errstate(invalid="ignore"):
        expected = rows @ popxl.dequantize(*packed)
        np.testing.assert_allclose(multiplied(rows, [packed]), expected, rtol=1e-5)


def test_a_decompressed_matrix_that_is_also_stored_has_one_value():
    def build(identity, *parts):
        matrix = group_quantize_decompress(*parts)
        return matrix, ops.matmul(identity, matrix, output_type=popxl.float32)

    parts = group_quantize_compress_numpy(np.random.default_rng(0).normal(size=(64, 64)), 32)
    np.testing.assert_array_equal(*run(build, np.eye(64, dtype=np.float16), *parts))


@pytest.mark.on_a_cpu
@pytest.mark.parametrize("placement", ["folded", long("spread")])
@pytest.mark.parametrize("dim", [0, long(-1)])
def test_a_program_never_stores_its_decompressed_matrix(dim, placement):
    rng = np.random.default_rng(0)
    x, w = np.float16(rng.normal(size=(2, 1, 512))), rng.normal(size=(2, 512, 256))
    parts = [group_quantize_compress_numpy(each, 64, dim) for each in w]
    matrices = np.float32([group_quantize_decompress_numpy(*each, dim) for each in parts])

    def build(x, *parts):
        return x @ group_quantize_decompress(*parts, dim)

    arrays = x, *map(np.stack, zip(*parts, strict=True))
    found = run(build, *arrays, replicas=2, placement=placement)
    np.testing.assert_allclose(found, x @ matrices, atol=0.15)
    with (ir := popxl.Ir()).main_graph:
        store(build(*(popxl.variable(each[0]) for each in arrays)))
    assert scratch_bytes(ir) < matrices[0].size


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize(
    ("transposed", "heights", "group"),
    [(True, [1], 64), (False, [20, 400], 16), long(False, [2], 128), long(True, [17, 50], 48)],
)
def test_nibbles_give_numpys_sums(cpu, transposed, heights, group):
    rng = np.random.default_rng(group)
    with between_guards(cpu):
        for _ in range(12):
            count, lines, groups = rng.integers([1, 2, 1], [3, 400, 1200 // group])
            codes = rng.integers(0, 16, (count, lines, groups, group))
            words = (codes.reshape(count, lines, groups, -1, 4) @ [4096, 256, 16, 1]).astype("u2")
            scales, biases = rng.integers(-4, 5, (2, count, lines, groups, 1)).astype(np.float16)
            w = (codes * scales + biases).reshape(count, lines, -1).astype(np.float32)
            w = w.swapaxes(1, 2) if transposed else w
            rows = rng.integers(-9, 10, (count, rng.choice(heights), w.shape[1])).astype("f")
            found = _nibble_product(rows, stacked(words), scales, biases, transposed=transposed)
            np.testing.assert_array_equal(found, rows @ w, strict=True)
