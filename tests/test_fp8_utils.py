import numpy as np
import pytest

import popxl
from popxl.fp8_utils import host_fp8_mse_scale, host_fp8_mse_scale_pb
from popxl.fp8_utils import host_pow2scale_cast_from_fp8 as decode
from popxl.fp8_utils import host_pow2scale_cast_to_fp8 as encode

MANTISSA_AND_BIAS = {popxl.float8_143: (3, 8), popxl.float8_152: (2, 16)}
NAN = 0x80

each_format = pytest.mark.parametrize("dtype", MANTISSA_AND_BIAS, ids=lambda dtype: dtype.name)


def positive_values(dtype):
    """The numbers that the codes 0 to 127 stand for."""
    bits, bias = MANTISSA_AND_BIAS[dtype]
    exponent, mantissa = np.divmod(np.arange(128), 2**bits)
    return ((exponent > 0) + mantissa / 2**bits) * 2.0 ** (np.maximum(exponent, 1) - bias)


def codes(*args, **kwargs):
    return encode(*args, **kwargs).view("uint8").tolist()


@each_format
def test_every_code_decodes_and_encodes(dtype):
    values = np.concatenate([positive_values(dtype), [np.nan], -positive_values(dtype)[1:]])
    encoded = np.arange(256, dtype="uint8").view(dtype.as_numpy())
    for wide in (popxl.float16, popxl.float32, popxl.float64):
        expected = values.astype(wide.as_numpy())
        np.testing.assert_array_equal(decode(encoded, wide), expected, strict=True)
        np.testing.assert_array_equal(encode(expected, dtype), encoded, strict=True)


@each_format
def test_rounding_is_to_nearest_with_ties_to_even(dtype):
    values = positive_values(dtype)
    halfway = (values[:-1] + values[1:]) / 2
    assert codes(halfway, dtype) == [code + code % 2 for code in range(127)]
    assert codes(np.nextafter(halfway, 0), dtype) == list(range(127))
    assert codes(np.nextafter(halfway, np.inf), dtype) == list(range(1, 128))
    assert codes([-0.0, -1e-30], dtype) == [0, 0]


@pytest.mark.parametrize(("dtype", "limit"), [(popxl.float8_143, 248), (popxl.float8_152, 61440)])
def test_overflow_gives_nan_or_saturates_but_infinity_is_always_nan(dtype, limit):
    data = [limit - 0.5, limit, -limit, 1e308, np.inf, -np.inf, np.nan]
    assert codes(data, dtype) == [0x7F] + [NAN] * 6
    assert codes(data, dtype, nan_on_overflow=False) == [0x7F, 0x7F, 0xFF, 0x7F, NAN, NAN, NAN]


def test_both_directions_multiply_by_the_scale():
    encoded = encode(3.0, popxl.float8_143, -1)
    assert (encoded.shape, encoded.view("uint8")) == ((), 0x44)
    assert decode(encoded, popxl.float32, 1) == 3.0
    assert codes(np.float16([60000]), popxl.float8_152, 4, nan_on_overflow=False) == [0x7F]
    assert codes(np.float16([2**-24]), popxl.float8_143, 24) == [0x40]


def test_any_layout_keeps_its_shape_and_order():
    data = np.arange(6.0).reshape(2, 3)
    np.testing.assert_array_equal(decode(encode(data.T, popxl.float8_143).T, popxl.half), data)


def test_torch_tensors_are_accepted():
    t = pytest.importorskip("torch").ones(2, requires_grad=True)
    assert codes(t, popxl.float8_152) == [0x40, 0x40]
    assert host_fp8_mse_scale_pb(t, popxl.float8_143) == -2


@pytest.mark.parametrize(
    "call",
    [
        lambda: encode([1.0]),
        lambda: encode([1.0], popxl.float16),
        lambda: encode(np.int32([1]), popxl.float8_143),
        lambda: encode([1.0], popxl.float8_143, 32),
        lambda: encode([1.0], popxl.float8_143, -33),
        lambda: decode(encode([1.0], popxl.float8_143)),
        lambda: decode(encode([1.0], popxl.float8_143), popxl.int32),
        lambda: decode(np.uint8([1]), popxl.float32),
        lambda: host_fp8_mse_scale(np.float64([1]), popxl.float8_143),
        lambda: host_fp8_mse_scale_pb(np.int32([1]), popxl.float8_143),
        lambda: host_fp8_mse_scale_pb(np.float32([1]), popxl.float16),
    ],
)
def test_unsupported_types_and_scales_are_runtime_errors(call):
    with pytest.raises(RuntimeError, match="`src`|`dtype`|`log2_scale`"):
        call()


@pytest.mark.parametrize(
    ("data", "dtype", "cost", "scale"),
    [
        (np.float32([1]), popxl.float8_143, 4.0**-20, -2),
        (np.float32([1]), None, 4.0**-20, -2),
        (np.float16([1, 0]), popxl.float8_152, 4.0**-8 / 2, -1),
        (np.float32([2**20, -1]), popxl.float8_143, 1, -22),
        (np.float32([0]), popxl.float8_143, 0, 0),
    ],
)
def test_the_scale_is_the_middle_one_of_the_cheapest(data, dtype, cost, scale):
    assert host_fp8_mse_scale(data, dtype) == (cost, scale)


@each_format
@pytest.mark.parametrize("spread", [1e-6, 1, 1e6])
def test_the_scale_brings_data_into_range(dtype, spread):
    data = np.random.default_rng(0).normal(0, spread, 500).astype("float32")
    scale = host_fp8_mse_scale_pb(data, dtype)
    restored = decode(encode(data, dtype, scale), popxl.float32, -scale)
    np.testing.assert_allclose(restored, data, rtol=1 / 8, atol=spread / 1000)
