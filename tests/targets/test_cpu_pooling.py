"""Max pooling of images that are large enough for the CPU's own form."""

import jax
import numpy as np
import pytest
from jax import lax
from numpy.lib.stride_tricks import sliding_window_view

from popxl import ops
from tests.lowering.helpers import with_cpu_rules
from tests.ops.table import BFLOAT16
from tests.programs import run
from tests.values.helpers import long


@pytest.mark.parametrize(
    ("size", "stride", "padding", "dilation", "dtype", "placement"),
    [
        ((3, 3), (2, 2), (1, 1, 1, 1), (1, 1), np.float32, "folded"),
        long((2, 2), (2, 2), (0, 0, 0, 0), (1, 1), np.float16, "spread"),
        long((2, 3), (1, 3), (1, 0, 0, 2), (3, 2), BFLOAT16, "folded"),
        long((1, 4), (3, 1), (0, 3, 0, 0), (1, 1), np.float64, "folded"),
    ],
)
def test_max_pool_keeps_nan_and_infinities(size, stride, padding, dilation, dtype, placement):
    generator = np.random.default_rng(0)
    x = generator.normal(-2, 1, (2, 3, 19, 23, 21))
    for special in np.nan, np.inf, -np.inf:
        x[generator.random(x.shape) < 0.01] = special
    x[0, 0, 0] = -np.inf
    x = x.astype(dtype)

    def pool(t):
        return ops.max_pool(t, size, stride, padding, dilation=dilation)

    widths = [(0, 0)] * 3 + [padding[::2], padding[1::2]]
    spans = [(n - 1) * gap + 1 for n, gap in zip(size, dilation, strict=True)]
    padded = np.pad(x.astype(float), widths, constant_values=-np.inf)
    windows = sliding_window_view(padded, spans, (3, 4))
    expected = windows[..., *(slice(None, None, step) for step in stride + dilation)].max((-2, -1))
    np.testing.assert_array_equal(
        run(pool, x, replicas=2, placement=placement).astype(float), expected
    )


@pytest.mark.parametrize(("channels", "is_left"), [(16, False), (3, True)])
def test_xla_pools_only_images_with_few_channels(channels, is_left):
    def pool(x):
        return lax.reduce_window(x, -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")

    x = np.zeros((2, 32, 32, channels), np.float32)
    assert ("reduce_window" in str(jax.make_jaxpr(with_cpu_rules(pool, x))(x))) == is_left
