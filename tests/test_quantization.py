import tracemalloc

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.errors import PopartError
from tests.ops.rows.quantized import matrix_of
from tests.programs import run

BFLOAT16 = popxl.bfloat16.as_numpy()


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(
    ("rows", "columns", "group_size"), [(32, 1, 32), (192, 1001, 64), (8192, 17, 32), (64, 0, 32)]
)
def test_each_weight_gets_the_nearest_code_of_its_stored_scale(bits, rows, columns, group_size):
    matrix = normal(columns, rows).astype(BFLOAT16).T
    codes, scales = popxl.quantize(matrix, bits, group_size)
    assert codes.shape == (-(-columns // 16), rows * bits // 32, 16, 4)
    assert (codes.dtype, scales.dtype) == (np.int8 if bits == 8 else np.uint8, BFLOAT16)
    assert scales.shape == (rows // group_size, columns)

    steps = scales.astype(np.float32).repeat(group_size, axis=0)
    limits = (-127, 127) if bits == 8 else (-8, 7)
    expected = np.rint(matrix.astype(np.float32) / steps).clip(*limits) * steps
    np.testing.assert_array_equal(matrix_of(codes, scales), expected)
    np.testing.assert_array_equal(popxl.dequantize(codes, scales), expected, strict=True)
    padding = matrix_of(codes, np.ones((1, 16 * len(codes))))[:, columns:]
    assert not padding.any()


@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
def test_the_error_is_small_at_any_magnitude(size):
    groups = normal(64, 32, 48).astype(np.float64) * size
    peaks = np.take_along_axis(groups, np.abs(groups).argmax(1, keepdims=True), 1)

    def error(bits):
        quantized = popxl.quantize(groups.reshape(-1, 48), bits)
        return popxl.dequantize(*quantized).reshape(groups.shape) - groups

    assert (np.abs(error(8)) <= np.abs(peaks) / 253).all()
    without_search = np.rint(groups / peaks * -8).clip(-8, 7) * peaks / -8 - groups
    assert np.sum(error(4) ** 2) < 0.93 * np.sum(without_search**2)


@pytest.mark.parametrize("bits", [8, 4])
def test_groups_of_zeros_and_of_subnormals_give_zeros(bits):
    matrix = np.float32([[0, 1e-44]] * 32)
    assert not popxl.dequantize(*popxl.quantize(matrix, bits)).any()


def test_a_large_matrix_is_not_copied():
    matrix = np.ones((8192, 512), BFLOAT16).T
    tracemalloc.start()
    codes, _ = popxl.quantize(matrix, 4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < codes.nbytes + matrix.nbytes / 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((normal(32, 2), 5), "must be 8 or 4"),
        ((normal(32, 2), 8, 16), "multiple of 32"),
        ((normal(32, 2), 8, 0), "multiple of 32"),
        ((normal(96, 2), 8, 64), "96 rows .* groups of 64"),
        ((normal(32),), "two axes"),
        ((normal(0, 2),), "some rows"),
        ((np.ones((32, 2), np.int8),), "is int8"),
        *(
            ((np.r_[normal(63, 1), [[bad]]], bits), "NaN, or infinite")
            for bad in (np.nan, np.inf, -np.inf, 1e300)
            for bits in (8, 4)
        ),
    ],
)
def test_what_cannot_be_quantised_is_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        popxl.quantize(*arguments)


def test_operands_that_do_not_belong_together_are_refused():
    codes, scales = popxl.quantize(normal(64, 20))
    for pair, message in [
        ((scales, codes), "codes must be int8 or uint8"),
        ((codes, scales.astype(np.float32)), "scales must be a bfloat16"),
        ((codes, scales[:, :16]), "do not belong"),
        ((codes, scales.repeat(2, axis=0)), "do not belong"),
    ]:
        with pytest.raises(ValueError, match=message):
            popxl.dequantize(*pair)
        with pytest.raises(PopartError, match=message):
            run(ops.quantized_matmul, normal(64), *pair)
    with pytest.raises(PopartError, match="must match the 64 rows"):
        run(ops.quantized_matmul, normal(2, 32), codes, scales)
    with pytest.raises(PopartError, match="must be float32, float16 or bfloat16"):
        run(ops.quantized_matmul, np.ones(64, np.int32), codes, scales)


@pytest.mark.parametrize("placement", ["folded", "spread", "mixed"])
@pytest.mark.parametrize("bits", [8, 4])
def test_replicas_sum_the_products_of_their_own_rows(placement, bits):
    x, matrices = normal(4, 3, 64), normal(4, 64, 40)
    codes, scales = map(np.stack, zip(*(popxl.quantize(m, bits) for m in matrices), strict=True))

    def build(*operands):
        return ops.collectives.replicated_all_reduce(ops.quantized_matmul(*operands))

    actual = run(build, x, codes, scales, replicas=4, placement=placement)
    expected = sum(x[i] @ matrix_of(codes[i], scales[i]) for i in range(4))
    for total in actual:
        np.testing.assert_allclose(total, expected, atol=0.01 * np.abs(expected).max())
