"""Each form of a convolution gives the values of XLA's own, and so does each of its gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import popxl
from popxl import ops
from popxl.ops.norm import _group_norm
from popxl.targets.cpu.tuning import TUNING
from tests.lowering.helpers import with_cpu_rules
from tests.ops.rows.windows import conv
from tests.programs import run
from tests.transforms.gradients import finite_differences, gradients


def whole_numbers(*shape, dtype=np.float32):
    """Their sums are exact, in whichever order they are taken."""
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


def convolution(stride, padding, **params):
    return functools.partial(
        lax.conv_general_dilated, window_strides=stride, padding=padding, **params
    )


def with_gradients(function):
    def all_three(x, w):
        y, pull_back = jax.vjp(function, x, w)
        return y, *pull_back(whole_numbers(*y.shape, dtype=y.dtype))

    return all_three


def assert_unchanged(function, *arrays):
    both = jax.jit(lambda *arrays: (with_cpu_rules(function, *arrays)(*arrays), function(*arrays)))
    for actual, expected in zip(*both(*arrays), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.fixture(autouse=True)
def on_the_cpu():
    """These tests call JAX directly, and on a host with a GPU that would be its default device."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


UNEVEN = [(2, 0), (-1, 1)]

FORMS = {
    "wide": ((2, 4, 7, 6), (5, 4, 3, 2), convolution((2, 1), UNEVEN, rhs_dilation=(1, 2))),
    "few channels": ((3, 2, 7, 8), (3, 2, 2, 3), convolution((1, 2), UNEVEN)),
    "pointwise": ((2, 4, 5, 5), (3, 4, 1, 1), convolution((2, 1), UNEVEN)),
    "three axes": ((2, 4, 3, 4, 5), (4, 4, 2, 1, 2), convolution((1, 2, 1), "SAME")),
    "one step": ((2, 3, 4), (2, 3, 4), convolution((1,), "VALID")),
    "long kernel": ((1, 2, 300), (2, 2, 130), convolution((1,), "VALID")),
    "transposed": (
        (2, 6, 4, 5),
        (4, 3, 3, 2),
        convolution((1, 2), UNEVEN, lhs_dilation=(3, 2), feature_group_count=2),
    ),
    "few groups": ((2, 8, 9), (10, 4, 3), convolution((2,), "SAME", feature_group_count=2)),
    "many groups": ((2, 20, 8), (25, 4, 2), convolution((1,), "SAME", feature_group_count=5)),
    "narrow groups": ((2, 6, 8), (9, 2, 3), convolution((1,), "SAME", feature_group_count=3)),
    "depthwise": ((2, 3, 7, 6), (6, 1, 2, 2), convolution((2, 1), UNEVEN, feature_group_count=3)),
    "batch groups": ((4, 3, 8), (6, 3, 2), convolution((1,), "SAME", batch_group_count=2)),
    "another layout": (
        (6, 2, 5, 4),
        (3, 2, 4, 2),
        convolution((1, 1), UNEVEN, dimension_numbers=("WNHC", "OHIW", "HCNW")),
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_values_and_gradients_are_unchanged(form):
    x, w, function = FORMS[form]
    assert_unchanged(with_gradients(function), whole_numbers(*x), whole_numbers(*w))


@pytest.mark.long
def test_a_large_window_on_few_channels():
    function = with_gradients(convolution((2, 2), [(3, 3), (3, 3)]))
    assert_unchanged(function, whole_numbers(2, 3, 64, 64), whole_numbers(16, 3, 7, 7))


@pytest.mark.parametrize("mapped", [(0, None), (None, 0), (0, 0)])
@pytest.mark.parametrize("form", ["few groups", "narrow groups"])
def test_mapped_over_replicas(form, mapped):
    *shapes, function = FORMS[form]
    arrays = [whole_numbers(*[3] * (a == 0), *s) for a, s in zip(mapped, shapes, strict=True)]
    assert_unchanged(jax.vmap(with_gradients(function), mapped), *arrays)


@pytest.mark.parametrize("limit", ["cached_patches", "most_patches"])
def test_patches_that_are_too_large_to_make_at_once(limit, monkeypatch):
    monkeypatch.setattr(TUNING, limit, 40 if limit == "most_patches" else 130)
    function = with_gradients(convolution((1,), "SAME"))
    assert_unchanged(function, whole_numbers(6, 2, 8), whole_numbers(3, 2, 3))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float64, np.int32])
def test_other_dtypes_are_summed_in_full(dtype):
    # bfloat16 cannot hold 257, and float32 cannot hold the sum of the others.
    first = 256 if dtype == jnp.bfloat16 else 2**24
    x = np.resize(np.array([first, 1, 1, 1, -first], dtype), (1, 2, 10))
    depthwise = convolution((1,), "VALID", feature_group_count=2)
    with jax.enable_x64(True):
        arrays = x, np.ones((2, 1, 5), dtype)
        (actual,) = jax.jit(with_cpu_rules(depthwise, *arrays))(*arrays)
    np.testing.assert_array_equal(actual, np.full((1, 2, 6), 3, dtype), strict=True)


def test_nothing_is_left_of_a_depthwise_convolution_for_xla():
    x, w, function = FORMS["depthwise"]
    arrays = whole_numbers(*x), whole_numbers(*w)
    jaxpr = jax.make_jaxpr(with_cpu_rules(with_gradients(function), *arrays))(*arrays)
    assert "conv_general_dilated" not in str(jaxpr)


def test_depthwise_convolution_in_a_small_loop():
    x, w = whole_numbers(1, 2, 4), whole_numbers(2, 1, 3)

    def build(x, w):
        body = popxl.gir().create_graph(lambda x, w: ops.conv(x, w, (), (1, 1), groups=2), x, w)
        return ops.repeat(body, 2, x, w)[0]

    expected = conv(conv(x, w, (), (1, 1), groups=2), w, (), (1, 1), groups=2)
    np.testing.assert_array_equal(run(build, x, w), expected)


def test_padding_that_is_negative_before_and_positive_after():
    x, w = whole_numbers(2, 7, 9), whole_numbers(4, 7, 3)
    cropped = run(lambda x, w: ops.conv(x, w, (1,), (-1, 1)), x, w)
    np.testing.assert_array_equal(cropped, conv(x, w, (1,), (-1, 1)))

    # The gradient of an input is padded like that if the input had more padding than the kernel.
    (grad,) = gradients(lambda x, w: ops.conv(x, w, (1,), (3, 1)), x, w, required=[0])
    expected = finite_differences(lambda x: conv(x, w, (1,), (3, 1)), [x], 0, step=1)
    np.testing.assert_array_equal(grad, expected)


def layer(x, w, bias, skip):
    """A convolution, and the kinds of op that usually follow one."""
    y = lax.conv(x, w, (1, 1), "SAME") + bias[:, None, None]
    y = jnp.where(y > 0, y, 0.5 * y) - skip
    sums = [y.sum(axes) for axes in (0, 1, 2, (2, 3), (0, 2, 3))]
    return y, y.astype(jnp.int32), 2 * y.reshape(1, *y.shape), 2 * y.reshape(len(y), -1), *sums


LAYER_SHAPES = (2, 4, 5, 6), (3, 4, 2, 2), (3,), (2, 3, 5, 6)


@pytest.mark.long
def test_ops_after_a_convolution_keep_their_values():
    arrays = [whole_numbers(*shape) for shape in LAYER_SHAPES]
    assert_unchanged(layer, *arrays)
    replicas = whole_numbers(3, *LAYER_SHAPES[0])
    assert_unchanged(jax.vmap(layer, (0, None, None, None)), replicas, *arrays[1:])


def test_ops_after_a_convolution_run_with_the_channels_last():
    arrays = [whole_numbers(7, *LAYER_SHAPES[0]), *(whole_numbers(*s) for s in LAYER_SHAPES[1:])]
    jaxpr = jax.make_jaxpr(with_cpu_rules(jax.vmap(layer, (0, None, None, None)), *arrays))(*arrays)
    after = [e for e in jaxpr.eqns if e.primitive.name in ("add", "gt", "select_n", "sub")]
    shapes = [e.outvars[0].aval.shape for e in after]
    assert shapes.count((7, 2, 5, 6, 3)) >= 4 and (7, 2, 3, 5, 6) not in shapes


def test_a_group_norm_and_its_gradient_run_with_the_channels_last():
    def normalised(x, w):
        y, ones = lax.conv(x, w, (1, 1), "SAME"), jnp.ones(8)
        y = _group_norm.compute(y, ones, ones, groups=2, eps=1e-5, strided=False)[0]
        return jnp.square(y).sum()

    arrays = whole_numbers(2, 4, 5, 6), whole_numbers(8, 4, 2, 2)
    jaxpr = jax.make_jaxpr(with_cpu_rules(jax.grad(normalised, 1), *arrays))(*arrays)
    steps = [e for e in jaxpr.eqns if e.primitive.name in ("reduce_sum", "sub", "add_any")]
    shapes = {e.invars[0].aval.shape for e in steps}
    assert (2, 5, 6, 8) in shapes
    assert (2, 8, 5, 6) not in shapes


def _pooled(y):
    sums = lax.reduce_window(jnp.moveaxis(y, 1, -1), 0.0, lax.add, (1, 2, 2, 1), (1,) * 4, "VALID")
    return jnp.maximum(jnp.moveaxis(sums, -1, 1), 0)


BETWEEN_CONVOLUTIONS = {
    "joined by channels": lambda y: jnp.concatenate([y, -y], 1),
    "joined by lines": lambda y: jnp.concatenate([y, y * 2], 2),
    "split": lambda y: jnp.subtract(*jnp.split(y, 2, 1)),
    "sliced": lambda y: lax.slice(y, (0, 1, 0, 1), (2, 7, 5, 6), (1, 2, 1, 2)),
    "padded": lambda y: lax.pad(y, 2.0, [(0, 0, 0), (1, 0, 0), (0, 2, 0), (-1, 1, 1)]),
    "upsampled": lambda y: y.repeat(2, 3).repeat(3, 2),
    "flattened and back": lambda y: (y.reshape(2, 8, 30) * 2).reshape(2, 8, 6, 5),
    "pooled": _pooled,
}


@pytest.mark.parametrize("between", BETWEEN_CONVOLUTIONS.values(), ids=BETWEEN_CONVOLUTIONS)
def test_an_image_keeps_its_channels_last_between_convolutions(between):
    def layers(x, w):
        y = between(lax.conv(x, w, (1, 1), "SAME"))
        return lax.conv(y, whole_numbers(9, y.shape[1], 2, 2), (1, 1), "SAME")

    arrays = whole_numbers(2, 4, 5, 6), whole_numbers(8, 4, 2, 2)
    assert_unchanged(with_gradients(layers), *arrays)
    steps = jax.make_jaxpr(with_cpu_rules(layers, *arrays))(*arrays).eqns
    orders = [step.params.get("permutation") for step in steps]
    assert (orders.count((0, 2, 3, 1)), orders.count((0, 3, 1, 2))) == (1, 1)
