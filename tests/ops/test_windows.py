"""How convolution and pooling derive their padding, and how they compare with PyTorch."""

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.errors import ApplicationRuntimeError
from tests.ops.rows.windows import conv, conv_transpose, pool
from tests.ops.table import sample
from tests.programs import run


def assert_all_close(actual, expected):
    for result, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(result, np.float32(wanted), 1e-5, 1e-5, strict=True)


# With the dilation, the kernel covers (5, 1). The second axis would need a padding of -1.
@pytest.mark.parametrize(
    ("pad_type", "padding"),
    [("same_upper", (1, 0, 2, 0)), ("same_lower", (2, 0, 1, 0)), ("valid", (0, 0, 0, 0))],
)
def test_pad_type_replaces_the_padding(pad_type, padding):
    x, w = sample((1, 2, 6, 5)), sample((2, 2, 3, 1))
    stride, dilation, ignored = (2, 3), (2, 1), (4, 4, 4, 4)

    def build(x, w):
        pooling = {"dilation": dilation, "auto_pad": pad_type, "ceil_mode": True}
        return (
            ops.conv(x, w, stride, ignored, dilation, pad_type=pad_type),
            ops.average_pool(x, (3, 1), stride, ignored, **pooling),
        )

    averages = pool(np.mean, x, (3, 1), stride, padding, dilation)
    assert_all_close(run(build, x, w), [conv(x, w, stride, padding, dilation), averages])


def test_output_shape_crops_a_transposed_convolution():
    x, w = sample((1, 2, 4)), sample((2, 3, 3))
    full = conv_transpose(x, w, (2,), output_padding=(1,))
    assert full.shape == (1, 3, 10)
    cases = [
        ({"pad_type": "same_upper"}, full),
        ({"output_shape": (7,), "pad_type": "same_upper"}, full[..., 2:9]),
        ({"output_shape": (7,), "pad_type": "same_lower"}, full[..., 1:8]),
        ({"output_shape": (7,), "padding": (3, 0)}, full[..., 1:8]),
        ({"output_shape": (1, 3, 7), "pad_type": "same_upper"}, full[..., 2:9]),
        ({"output_shape": (1, 3, 7), "padding": (3, 0), "pad_type": "valid"}, full[..., 3:]),
        ({"output_shape": (12,)}, np.pad(full, [(0, 0), (0, 0), (1, 1)])),
    ]

    def build(x, w):
        return [ops.conv_transpose(x, w, (2,), output_padding=(1,), **kw) for kw, _ in cases]

    assert_all_close(run(build, x, w), [expected for _, expected in cases])


def test_a_short_stride_of_pooling_is_filled_with_ones():
    x = sample((1, 1, 5, 4))
    actual = run(lambda x: [ops.max_pool(x, (2, 2), (2,), (1, 0, 0, 0), storage_order="any")], x)
    assert_all_close(actual, [pool(np.max, x, (2, 2), (2, 1), (1, 0, 0, 0))])


def test_unsupported_pooling_arguments_still_shape_the_result():
    with popxl.Ir().main_graph:
        x = ops.init((1, 1, 4, 4), popxl.float32)
        y = ops.average_pool(x, (2, 2), out_pads=(1, 0, 2, 0), in_dilations=(1, 3))
    assert y.shape == (1, 1, 1 + 3 + 2, 9)


def test_pooling_keeps_a_nan_or_infinity_to_its_own_windows():
    x = np.array([[[np.nan, 1, -np.inf, -np.inf, 2, np.inf, 3, 4]]], np.float32)
    actual = run(lambda x: [ops.max_pool(x, (2,), (2,)), ops.average_pool(x, (2,), (2,))], x)
    assert_all_close(actual, [[[[np.nan, -np.inf, np.inf, last]]] for last in (4, 3.5)])


@pytest.mark.parametrize("op", [ops.conv_pow2scaled, ops.conv_transpose_pow2scaled])
def test_scale_out_of_range_fails_the_run(op):
    def build():
        x = popxl.constant(np.ones((1, 1, 1)), popxl.float8_143)
        return op(x, x, popxl.constant(32))

    with pytest.raises(ApplicationRuntimeError, match=op.__name__):
        run(build)


@pytest.mark.long
def test_values_match_pytorch():
    torch = pytest.importorskip("torch")
    x, w = sample((2, 4, 9, 8)), sample((4, 2, 3, 2))

    def build(x, w):
        return (
            ops.conv(x, w, (2, 1), (1, 2, 1, 2), (1, 2), 2),
            ops.conv_transpose(x, w, (2, 3), (1, 2, 1, 2), (2, 1), 2, output_padding=(1, 2)),
            ops.max_pool(x, (3, 2), (2, 2), (1, 0, 1, 0), dilation=(1, 2), ceil_mode=True),
            ops.average_pool(x, (3, 3), (2, 2), (1, 1, 1, 1), ceil_mode=True),
            ops.interpolate(x, (1, 1, 1.7, 0.6), "linear"),
            ops.interpolate(x, (1, 1, 0.6, 2.5), "cubic"),
            ops.interpolate(x, (1, 1, 2, 3), "cubic", "floor", "align_corners"),
            ops.interpolate(x, (1, 1, 1.5, 0.75), "nearest", "floor", "asymmetric"),
        )

    functions, tx, tw = torch.nn.functional, torch.from_numpy(x), torch.from_numpy(w)
    expected = [
        functions.conv2d(tx, tw, None, (2, 1), (1, 2), (1, 2), 2),
        functions.conv_transpose2d(tx, tw, None, (2, 3), (1, 2), (1, 2), 2, (2, 1)),
        functions.max_pool2d(tx, (3, 2), (2, 2), (1, 0), (1, 2), ceil_mode=True),
        functions.avg_pool2d(tx, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        functions.interpolate(tx, None, (1.7, 0.6), "bilinear"),
        functions.interpolate(tx, None, (0.6, 2.5), "bicubic"),
        functions.interpolate(tx, None, (2, 3), "bicubic", align_corners=True),
        functions.interpolate(tx, None, (1.5, 0.75), "nearest"),
    ]
    assert_all_close(run(build, x, w), [y.numpy() for y in expected])
