"""Float8 scales, and four-bit weights on the host."""

import numpy as np
import pytest

import popxl
from popxl.fp8_utils import host_fp8_mse_scale
from popxl_addons.ops import fp8_amax_scale
from popxl_addons.ops.fp8_mse_scale import fp8_mse_scale
from popxl_addons.ops.group_quantize_decompress import (
    group_quantize_compress_numpy as compress,
)
from popxl_addons.ops.group_quantize_decompress import (
    group_quantize_decompress_numpy as decompress,
)
from tests.ops.table import BFLOAT16
from tests.programs import run

LARGEST = {popxl.float8_143: 240, popxl.float8_152: 57344}


def scales_of(function, samples):
    """Return the scales for each float8 type, with one of the `samples` on each replica."""
    results = run(
        lambda t: [function(t, dtype) for dtype in LARGEST],
        samples,
        replicas=len(samples),
        placement="folded",
    )
    assert {(result.dtype.name, result.shape) for result in results} == {("int32", (len(samples),))}
    return dict(zip(LARGEST, map(np.ndarray.tolist, results), strict=True))


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float16, marks=pytest.mark.long)])
def test_amax_scale_is_the_largest_that_fits(dtype):
    with np.errstate(over="ignore"):
        limits = np.outer([240, 57344], 2.0 ** np.arange(-45, 36)).ravel().astype(dtype)
        peaks = np.concatenate([limits, np.nextafter(limits, dtype(np.inf)), np.zeros(1, dtype)])
    for target, scales in scales_of(fp8_amax_scale, np.stack([peaks / 2, -peaks], 1)).items():
        assert scales == [
            max((s for s in range(-31, 32) if peak * 2.0**s <= LARGEST[target]), default=-31)
            for peak in peaks.tolist()
        ]


@pytest.mark.long
@pytest.mark.parametrize(
    ("dtype", "size"),
    [
        (np.float32, 77),
        pytest.param(np.float16, 20_011, marks=pytest.mark.long),
        pytest.param(np.float32, 20_011, marks=pytest.mark.long),
        pytest.param(BFLOAT16, 3, marks=pytest.mark.long),
    ],
)
def test_mse_scale_is_that_of_the_host(dtype, size):
    random = np.random.default_rng(0)
    centres, spreads = random.uniform(-45, 45, (200, 1)), random.uniform(0, 4, (200, 1)) ** 3
    with np.errstate(over="ignore"):
        exponents = centres - spreads * random.random((200, size))
        samples = (2.0**exponents * random.choice([-1, 0, 1], exponents.shape)).astype(dtype)
    samples[0], samples[1], samples[2, 0] = 0, 1e-39, np.nan
    for target, scales in scales_of(fp8_mse_scale, samples).items():
        assert scales == [host_fp8_mse_scale(sample, target)[1] for sample in samples]


@pytest.mark.parametrize("function", [fp8_amax_scale, fp8_mse_scale])
def test_scales_need_floats_and_a_float8_type(function):
    with popxl.Ir().main_graph:
        with pytest.raises(RuntimeError, match="`src` must be"):
            function(popxl.constant(1))
        with pytest.raises(TypeError, match="`dtype` must be"):
            function(popxl.constant(1.0), popxl.float16)


def test_codes_are_packed_from_the_highest_bits_and_ties_go_to_even():
    packed, scale, bias = compress(np.float32([[-2, 28, -1, 1, 5, 5, 5, 5]]), 4)
    assert (packed.dtype, scale.dtype, bias.dtype) == (np.uint16, np.float16, np.float16)
    assert packed.tolist() == [[[0x0F02], [0]]]
    assert (scale.tolist(), bias.tolist()) == ([[[2], [0]]], [[[-2], [5]]])
    assert decompress(packed, scale, bias).tolist() == [[-2, 28, -2, 2, 5, 5, 5, 5]]


def test_codes_beyond_the_rounded_range_do_not_spoil_their_neighbours():
    packed, _, _ = compress(np.float32([1000.2, 999.8, 1000.7, 1000]), 4)
    assert packed.tolist() == [[0x60F0]]


@pytest.mark.parametrize("dim", [0, 1, -1, -2, -3])
def test_decompressing_undoes_compressing(dim):
    t = np.random.default_rng(0).uniform(-1, 1, (8, 16, 24)).astype(np.float32)
    np.testing.assert_allclose(decompress(*compress(t, 8, dim), dim), t, rtol=0, atol=1 / 15)


@pytest.mark.parametrize(
    ("value", "group_size", "match"),
    [(np.inf, 4, "infinity"), (np.nan, 4, "NaN"), (1e6, 4, "exceed float16")]
    + [(1, size, "group_size") for size in (0, 6, 8)],
)
def test_what_cannot_be_compressed(value, group_size, match):
    with pytest.raises(ValueError, match=match):
        compress(np.float32([value] + [0] * 11), group_size)
