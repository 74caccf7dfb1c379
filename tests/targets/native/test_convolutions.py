"""Native convolutions and their epilogues, against XLA's own on whole numbers."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax import lax

from popxl import ops
from popxl.targets.cpu import native_convolutions, native_correlations, products
from popxl.targets.cpu.native import correlation, isa, library, product
from popxl.targets.cpu.native.epilogue import Epilogue
from popxl.targets.cpu.native.vectors import BFLOAT16
from popxl.targets.cpu.tuning import TUNING
from tests.lowering.helpers import with_cpu_rules
from tests.programs import run
from tests.targets.native.guarded import CPUS, between_guards
from tests.targets.test_cpu_convolutions import (
    FORMS,
    UNEVEN,
    convolution,
    whole_numbers,
    with_gradients,
)
from tests.values.helpers import long

pytestmark = pytest.mark.on_a_cpu


@pytest.fixture
def at_any_size(monkeypatch):
    for name, value in {"native_convolution": 0, "fewest_outputs": 1, "shortest_tap": 3}.items():
        monkeypatch.setattr(TUNING, name, value)


def primitives_of_equal_results(function, *arrays):
    """Return the names of the primitives that give what XLA does for `function`."""
    with jax.enable_x64(True):
        traced = jax.jit(with_cpu_rules(function, *arrays, is_native=True)).trace(*arrays)
        found = traced.lower().compile()(*arrays)
        for actual, expected in zip(found, jax.jit(function)(*arrays), strict=True):
            np.testing.assert_array_equal(np.float32(actual), np.float32(expected), strict=True)
            assert actual.dtype == expected.dtype
    return [equation.primitive.name for equation in traced.jaxpr.eqns]


SHORT = "wide", "few channels", "transposed"
NATIVE = [form for form in FORMS if form not in ("one step", "long kernel", "depthwise")]


@pytest.mark.parametrize("form", [form if form in SHORT else long(form) for form in NATIVE])
def test_each_form_and_its_gradients(form, at_any_size):
    x, w, function = FORMS[form]
    arrays = whole_numbers(*x), whole_numbers(*w)
    assert "ffi_call" in primitives_of_equal_results(with_gradients(function), *arrays)


@pytest.mark.long
@pytest.mark.parametrize("mapped", [(0, None), (None, 0), (0, 0)])
def test_mapped_over_replicas(mapped, at_any_size):
    *shapes, function = FORMS["wide"]
    arrays = [whole_numbers(*[3] * (a == 0), *s) for a, s in zip(mapped, shapes, strict=True)]
    mapping = jax.vmap(with_gradients(function), mapped)
    assert "ffi_call" in primitives_of_equal_results(mapping, *arrays)


def drawn_convolution(rng, dtype):
    """Return the operands and the parameters of one, with its channels last."""
    rank, channels, outputs = rng.integers(1, 3), 2 * rng.integers(4, 50), rng.integers(2, 150)
    entries, groups, (strides, gaps) = (
        rng.integers(1, 4, rank),
        rng.integers(1, 3),
        rng.integers(1, 3, (2, rank)),
    )
    x = whole_numbers(
        rng.integers(1, 4), *rng.integers(5, 23, rank), groups * channels, dtype=dtype
    )
    w = whole_numbers(groups * outputs, channels, *entries, dtype=dtype)
    images = 0, rank + 1, *range(1, rank + 1)
    params = {
        "window_strides": strides.tolist(),
        "padding": rng.integers(-1, 3, (rank, 2)).tolist(),
        "lhs_dilation": gaps.tolist(),
        "rhs_dilation": [1] * rank,
        "dimension_numbers": lax.ConvDimensionNumbers(images, tuple(range(rank + 2)), images),
        "feature_group_count": int(groups),
        "batch_group_count": 1,
    }
    return x, w, params


def natively(x, w, params, is_prepared=False):
    like = {"shape": (), "dtype": np.float32, "flipped": (), "epilogue": Epilogue()}
    return native_convolutions._native_convolution(x, w, **like, is_prepared=is_prepared, **params)


def in_torch(x, w, params):
    widths = zip(params["padding"], params["lhs_dilation"], strict=True)
    x = lax.pad(
        np.float32(x), np.float32(0), [(0, 0, 0), *((*p, n - 1) for p, n in widths), (0, 0, 0)]
    )
    x, w = torch.tensor(np.array(x)).movedim(-1, 1), torch.tensor(np.float32(w))
    function = torch.conv1d if x.ndim == 3 else torch.conv2d
    y = function(x, w, stride=params["window_strides"], groups=params["feature_group_count"])
    return y.movedim(1, -1).numpy()


@pytest.mark.long
@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
def test_drawn_sizes_between_guard_pages(cpu, dtype, monkeypatch):
    monkeypatch.setattr(product, "multiplies_pairs", lambda: True)
    rng = np.random.default_rng(0)
    with between_guards(cpu):
        for _ in range(8):
            drawn = drawn_convolution(rng, dtype)
            for is_prepared in False, True:
                np.testing.assert_array_equal(natively(*drawn, is_prepared), in_torch(*drawn))


def test_few_channels_of_bfloat16_are_made_even(monkeypatch):
    for module in product, native_convolutions:
        monkeypatch.setattr(module, "multiplies_pairs", lambda: True)
    x, w = whole_numbers(1, 3, 40, 40, dtype=BFLOAT16), whole_numbers(32, 3, 7, 7, dtype=BFLOAT16)
    x[0, 0, 20, 20] = np.nan
    function = convolution((2, 2), "SAME", preferred_element_type=np.float32)
    assert "ffi_call" in primitives_of_equal_results(lambda x, w: [function(x, w)], x, w)


@pytest.mark.long
def test_a_cpu_that_multiplies_pairs_gets_that_instruction(monkeypatch):
    features = frozenset(["avx512f", "avx512bw", "avx512vl", "avx512bf16"])
    cpu, linked = isa.Isa.of("x86_64-linux-gnu", "x86-64", features), {}
    monkeypatch.setattr(isa, "current", lambda: cpu)
    monkeypatch.setattr(library, "link", linked.update)
    x, w, params = drawn_convolution(np.random.default_rng(0), BFLOAT16)
    with jax.enable_x64(True):
        jax.eval_shape(lambda x, w: natively(x, w, params), x, w)
    vdpbf16ps = rb"\x62[\x02-\xf2].[\x40-\x5f]\x52"
    assert len(re.findall(vdpbf16ps, [*linked.values()][-1], re.DOTALL)) >= 24


@pytest.mark.parametrize("stride", [1, long(2)])
@pytest.mark.parametrize("layout", ["OIHW", long("HWIO")])
def test_a_large_kernel_on_few_pixels(layout, stride):
    function = convolution((stride, 1), UNEVEN, dimension_numbers=("NCHW", layout, "NCHW"))
    kernel = [{"O": 200, "I": 224, "H": 3, "W": 2}[axis] for axis in layout]
    arrays = whole_numbers(2, 224, 7, 6), whole_numbers(*kernel)
    assert "dot_general" not in primitives_of_equal_results(with_gradients(function), *arrays)


@pytest.mark.long
def test_a_nan_spreads_no_further_than_its_window():
    x, w = whole_numbers(2, 200, 6, 6), whole_numbers(200, 200, 3, 3)
    grad = whole_numbers(2, 200, 3, 3)
    x[0, 0, 0, 0] = grad[0, 1, 0, 0] = np.nan

    def all_three(x, w, grad):
        y, pull_back = jax.vjp(convolution((2, 2), [(1, 1), (1, 1)]), x, w)
        return y, *pull_back(grad)

    with jax.enable_x64(True):
        natively = jax.jit(with_cpu_rules(all_three, x, w, grad, is_native=True))
        y, dx, dw = map(np.isnan, natively(x, w, grad))
    assert y[0, :, 0, 0].all() and y.sum() == 200
    assert dx[0, :, :2, :2].all() and dx.sum() == 4 * 200
    assert dw[:, 0, 1, 1].all() and np.delete(dw, 1, 0).sum() == 199


def kernel_gradient(rng, dtype, depthwise=0):
    """Return the operands and the parameters of a correlation, and what PyTorch makes of those."""
    rank, groups = rng.integers(1, 3), int(rng.integers(1, 3))
    channels, outputs = rng.choice([1, 3, 16, 21, 70]), rng.integers(2, 150)
    if depthwise:
        groups, channels, outputs = depthwise, 1, 1
    entries, (strides, dilations) = rng.integers(1, 5, rank), rng.integers(1, 3, (2, rank))
    images = whole_numbers(rng.integers(1, 5), groups * channels, *rng.integers(9, 50, rank))
    x, w = torch.tensor(images), torch.zeros(groups * outputs, channels, *entries)
    geometry = strides.tolist(), rng.integers(0, 3, rank).tolist(), dilations.tolist()
    y = (torch.conv1d, torch.conv2d)[rank - 1](x, w.requires_grad_(), None, *geometry, groups)
    (expected,) = torch.autograd.grad(y, w, torch.tensor(grads := whole_numbers(*y.shape)))
    reach = (np.array(y.shape[2:]) - 1) * strides + (entries - 1) * dilations + 1
    swapped = 1, 0, *range(2, rank + 2)
    params = {
        "window_strides": geometry[2],
        "padding": [*zip(geometry[1], reach - x.shape[2:] - geometry[1], strict=True)],
        "lhs_dilation": [1] * rank,
        "rhs_dilation": geometry[0],
        "dimension_numbers": lax.ConvDimensionNumbers(swapped, swapped, swapped),
        "feature_group_count": 1,
        "batch_group_count": groups,
    }
    return images.astype(dtype), grads.astype(dtype), params, expected.numpy()


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("dtype", [long(np.float32), long(np.float16), BFLOAT16])
def test_a_kernels_gradient_at_drawn_sizes_between_guard_pages(cpu, dtype, monkeypatch):
    monkeypatch.setattr(correlation, "multiplies_pairs", lambda: True)
    monkeypatch.setattr(TUNING, "fewest_part_pixels", 200)
    rng = np.random.default_rng(1)
    with between_guards(cpu):
        for result in [np.dtype("f"), np.dtype(dtype)] * 6:
            x, grads, params, expected = kernel_gradient(rng, dtype)
            found = native_correlations._native_correlation(x, grads, dtype=result, **params)
            np.testing.assert_array_equal(found, expected.astype(result), strict=True)


@pytest.mark.parametrize("result", [BFLOAT16, long(np.float32)])
@pytest.mark.parametrize("equation", ["rm,rn->mn", long("abm,abn->nm"), long("abm,ban->mn")])
def test_the_gradient_of_a_dense_layer_in_bfloat16(equation, result, monkeypatch):
    for module in correlation, native_correlations, products:
        monkeypatch.setattr(module, "multiplies_pairs", lambda: True)
    sizes = {"r": 2200, "a": 18, "b": 18, "m": 150, "n": 401}
    terms = equation.partition("->")[0].split(",")
    arrays = [whole_numbers(*map(sizes.get, term), dtype=BFLOAT16) for term in terms]

    def multiply(x, grads):
        return jnp.einsum(equation, x, grads, preferred_element_type=result)

    with jax.enable_x64(True):
        traced = jax.jit(with_cpu_rules(multiply, *arrays, is_native=True)).trace(*arrays)
        (found,) = traced.lower().compile()(*arrays)
    expected = np.einsum(equation, *map(np.float32, arrays)).astype(result)
    np.testing.assert_array_equal(np.float32(found), np.float32(expected))
    assert ("popxl_correlate" in str(traced.jaxpr)) == ("ban" not in equation)


SAME = convolution((1, 1), "SAME")


def residual(x, w, bias, skip):
    y = (SAME(x, w) - bias[:, None, None]) * 0.75 + SAME(skip, w)
    return [jnp.where(y > 0, y, 0.25 * y)]


@pytest.mark.parametrize("dtype", [np.float32, long(BFLOAT16)])
def test_a_bias_a_residual_and_an_activation_join_the_kernel(dtype, at_any_size):
    shapes = (2, 5, 6, 7), (11, 5, 3, 3), (11,), (2, 5, 6, 7)
    x, w, bias, skip = (whole_numbers(*shape).clip(-1, 1).astype(dtype) for shape in shapes)
    x[1, 2, 3, 4] = np.nan
    primitives = primitives_of_equal_results(residual, x, w, bias, skip[::-1])
    assert primitives.count("ffi_call") == 2
    assert not {"add", "mul", "gt"} & set(primitives)


@pytest.mark.long
def test_what_others_read_too_is_still_stored(at_any_size):
    def shared(x, w, by_pixel):
        biased = (y := SAME(x, w)) + 1
        other = SAME(x, -w) * 2 + by_pixel
        return y.sum(0), jnp.maximum(biased, 0), biased > 3, other, (SAME(x, w * 2) > 0).astype("f")

    arrays = whole_numbers(2, 5, 6, 7), whole_numbers(7, 5, 3, 3), whole_numbers(6, 7)
    assert primitives_of_equal_results(shared, *arrays).count("ffi_call") == 3


@pytest.mark.parametrize("overflow", ["saturate", long("inf")])
def test_float16_overflows_in_an_epilogue_as_it_does_elsewhere(overflow):
    x, w = whole_numbers(2, 32, 9, 9) * 100, whole_numbers(40, 32, 3, 3) * 10
    bias = whole_numbers(40, 1, 1) * 8000

    def narrowed(y):
        with np.errstate(over="ignore"):
            return np.float16(y.clip(-65504, 65504) if overflow == "saturate" else y)

    y = narrowed(torch.conv2d(torch.tensor(x), torch.tensor(w)).numpy())
    expected = narrowed(np.float32(y) + bias).clip(0)
    arrays = map(np.float16, (x, w, bias))
    found = run(
        lambda x, w, bias: ops.relu(ops.conv(x, w) + bias), *arrays, float16_overflow=overflow
    )
    np.testing.assert_array_equal(found, expected)
    assert (expected >= 65504).any()


@pytest.mark.long
def test_an_epilogue_tells_the_two_zeros_apart(at_any_size):
    def extremes(x, w):
        return [1 / f(y := SAME(x, n * w), -y) for n, f in ((1, lax.max), (2, lax.min))]

    arrays = whole_numbers(2, 5, 6, 7), whole_numbers(7, 5, 3, 3)
    assert "max" not in primitives_of_equal_results(extremes, *arrays)


@pytest.mark.parametrize(
    ("images", "kernel", "groups"),
    [((1, 8, 4096), (8, 1, 4096), 8), ((1, 16, 100_000), (16, 16, 35), 1)],
)
def test_a_long_kernel_on_a_long_signal_makes_no_huge_table(images, kernel, groups):
    function = convolution((1,), [(kernel[-1] - 1, 0)], feature_group_count=groups)

    def all_three(x, w):
        y, pull_back = jax.vjp(function, x, w)
        return y, *pull_back(y)

    arrays = np.ones(images, "f"), np.ones(kernel, "f")
    with jax.enable_x64(True):
        traced = jax.make_jaxpr(with_cpu_rules(all_three, *arrays, is_native=True))(*arrays)
    assert max(map(np.size, traced.consts), default=0) <= max(1 << 20, arrays[0].size)
