"""Native depthwise convolutions, against PyTorch and against XLA's own on whole numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax import lax

from popxl import ops
from popxl.targets.cpu.native.epilogue import Epilogue
from popxl.targets.cpu.native.vectors import BFLOAT16
from popxl.targets.cpu.native_depthwise import native_depthwise
from tests.programs import run
from tests.targets.native.guarded import CPUS, between_guards
from tests.targets.native.test_convolutions import (
    in_torch,
    kernel_gradient,
    primitives_of_equal_results,
)
from tests.targets.test_cpu_convolutions import UNEVEN, convolution, whole_numbers, with_gradients
from tests.values.helpers import gradients_of, long

pytestmark = pytest.mark.on_a_cpu

FORMS = {
    "strided": ((3, 72, 21, 19), (3, 2), (2, 1), {"rhs_dilation": (1, 2)}),
    "transposed": ((2, 40, 13, 14), (3, 4), (1, 2), {"lhs_dilation": (3, 2)}),
    "one image": ((1, 130, 14, 14), (7, 7), (1, 1), {}),
    "a kernel larger than the result": ((9, 100, 8, 9), (7, 7), (1, 1), {}),
    "one axis": ((2, 24, 900), (4,), (1,), {}),
    "a long kernel": ((2, 16, 700), (300,), (1,), {}),
    "three axes": ((2, 16, 9, 8, 11), (2, 3, 3), (1, 1, 2), {}),
}


@pytest.mark.parametrize("form", [form if form == "strided" else long(form) for form in FORMS])
def test_each_form_and_its_gradients(form):
    images, entries, stride, params = FORMS[form]
    padding = (UNEVEN * 2)[: len(stride)]
    function = convolution(stride, padding, feature_group_count=images[1], **params)
    arrays = whole_numbers(*images), whole_numbers(images[1], 1, *entries)
    assert primitives_of_equal_results(with_gradients(function), *arrays).count("ffi_call") == 3


@pytest.mark.long
@pytest.mark.parametrize("mapped", [(0, None), (None, 0), (0, 0)])
def test_mapped_over_replicas(mapped):
    function = with_gradients(convolution((1, 2), UNEVEN, feature_group_count=32))
    shapes = (2, 32, 15, 20), (32, 1, 3, 3)
    arrays = [whole_numbers(*[3] * (a == 0), *s) for a, s in zip(mapped, shapes, strict=True)]
    assert "ffi_call" in primitives_of_equal_results(jax.vmap(function, mapped), *arrays)


def natively(x, w, params):
    like = {"shape": (), "dtype": np.float32, "flipped": (), "epilogue": Epilogue()}
    return native_depthwise(x, w, **like, **params)


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("dtype", [long(np.float32), long(np.float16), BFLOAT16])
def test_drawn_sizes_between_guard_pages(cpu, dtype):
    rng = np.random.default_rng(0)
    with between_guards(cpu):
        for _ in range(5):
            rank, channels = rng.integers(1, 3), int(rng.integers(2, 150))
            x = whole_numbers(rng.integers(1, 4), *rng.integers(7, 23, rank), channels, dtype=dtype)
            w = whole_numbers(channels, 1, *rng.integers(1, 6, rank), dtype=dtype)
            images = 0, rank + 1, *range(1, rank + 1)
            params = {
                "window_strides": rng.integers(1, 3, rank).tolist(),
                "padding": rng.integers(-1, 3, (rank, 2)).tolist(),
                "lhs_dilation": rng.integers(1, 3, rank).tolist(),
                "rhs_dilation": [1] * rank,
                "dimension_numbers": lax.ConvDimensionNumbers(images, range(rank + 2), images),
                "feature_group_count": channels,
                "batch_group_count": 1,
            }
            np.testing.assert_array_equal(natively(x, w, params), in_torch(x, w, params))
            *drawn, expected = kernel_gradient(rng, dtype, depthwise=channels)
            np.testing.assert_array_equal(natively(*drawn), expected)


@pytest.mark.parametrize("dtype", [np.float32, long(BFLOAT16)])
def test_a_bias_and_an_activation_join_the_kernel(dtype):
    def layer(x, w, bias):
        y = convolution((1, 1), "SAME", feature_group_count=70)(x, w)
        return [jnp.clip(y * 0.75 + bias[:, None, None], 0, 6)]

    shapes = (2, 70, 9, 13), (70, 1, 3, 3), (70,)
    x, w, bias = (whole_numbers(*shape).clip(-1, 1).astype(dtype) for shape in shapes)
    x[1, 2, 3, 4] = np.nan
    primitives = primitives_of_equal_results(layer, x, w, bias)
    assert "ffi_call" in primitives and not {"add", "mul", "max", "min"} & set(primitives)


@pytest.mark.long
@pytest.mark.parametrize("pixels", [(1 << 19,), (700, 700)])
def test_the_gradient_of_the_kernel_is_accurate_over_many_pixels(pixels):
    x = np.random.default_rng(0).uniform(1, 1.1, (1, 8, *pixels)).astype("f")
    w = np.ones((8, 1, *[3] * len(pixels)), "f")
    ones = (1,) * len(pixels)
    found = run(
        lambda x, w: gradients_of(lambda x, w: ops.conv(x, w, ones, None, ones, 8), x, w), x, w
    )
    kernel = torch.tensor(w).double().requires_grad_()
    y = (torch.conv1d, torch.conv2d)[len(pixels) - 1](torch.tensor(x).double(), kernel, groups=8)
    np.testing.assert_allclose(found[1], torch.autograd.grad(y.sum(), kernel)[0], 5e-6)
