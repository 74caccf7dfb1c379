"""What holds when ops are compiled together, at the sizes from which XLA changes its methods."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from numpy.testing import assert_allclose, assert_array_equal

import popxl
from popxl import ops
from popxl.ops.collectives import replicated_all_reduce
from tests.lowering.helpers import graph_of
from tests.programs import PLACEMENTS, run
from tests.transforms.gradients import gradients

BFLOAT16 = popxl.bfloat16.as_numpy()
FLOATS = [np.float32, np.float16, BFLOAT16]


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def assert_all_equal(found, expected):
    for i, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        assert_array_equal(ours.astype(float), np.asarray(theirs).astype(float), f"result {i}")


def test_every_window_of_a_multiply_add_passes_its_gradient_on():
    x, s = normal(8, 6, 16, 16), normal(8, 1, 16, 16)

    def model(x, s):
        y = x + s * 0.3
        return ops.sum(ops.max_pool(y, (2, 2), (2, 2))) + ops.sum(ops.min(y, 0))

    y = x + s * np.float32(0.3)
    windows = y.reshape(8, 6, 8, 2, 8, 2)
    expected = (windows == windows.max((3, 5), keepdims=True)).reshape(y.shape) * 1.0
    (found,) = gradients(model, x, s, required=[0])
    assert_array_equal(found, expected + (y == y.min(0)))


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_reader_of_a_tensor_sees_the_bits_that_the_host_does(dtype):
    def build(x, s):
        for y in (
            x * 0.3,
            x + s * 0.3,
            ops.scaled_add(x, x * s, a=0.7, b=0.3),
            ops.gelu(x * s),
            ops.rsqrt(x * x + 1),
            ops.exp(x) * s,
        ):
            yield from (y, y - ops.max(y, 1, keepdims=True), y - x, (y.T + x.T).T)

    x, s = normal(96, 256, dtype=dtype), normal(96, 1, dtype=dtype)
    found = run(lambda x, s: list(build(x, s)), x, s)
    for i in range(0, len(found), 4):
        y = found[i]
        assert_all_equal(found[i + 1 : i + 4], [y - y.max(1, keepdims=True), y - x, y + x])


def test_a_softmax_of_scaled_logits_is_finite():
    logits = normal(64, 128) * np.float32(1e12)
    logits[0] = np.finfo(np.float32).min
    probabilities, total = run(
        lambda s: [ops.softmax(s * 0.3, 1), ops.logsumexp(s * 0.3, 1)], logits
    )
    assert_allclose(probabilities.sum(1), 1, rtol=1e-6)
    assert_allclose(total, logits.max(1) * np.float32(0.3), rtol=1e-6)


def test_casts_happen_and_integers_wrap_before_a_reduction():
    x = normal(16384) * 3
    a, b = np.random.default_rng(0).integers(0, 256, (2, 16384), np.uint8)

    def through(x, dtype):
        return ops.cast(ops.cast(x, dtype), popxl.float32)

    def build(x, a, b):
        errors = [x - through(x, dtype) for dtype in (popxl.int8, popxl.bfloat16, popxl.float16)]
        means = [ops.mean(ops.cast(a - b, popxl.float32)), ops.mean(through(a, popxl.int8))]
        return [*map(ops.sumsquare, errors), *means]

    errors = [
        np.square(x - x.astype(dtype).astype(float)).sum()
        for dtype in (np.int8, BFLOAT16, np.float16)
    ]
    assert_allclose(run(build, x, a, b), [*errors, (a - b).mean(), a.astype(np.int8).mean()], 1e-4)


FORMULAS = [
    lambda x, y, c: c(1) - x + c(1e-8),
    lambda x, y, c: x * c(256) * c(512),
    lambda x, y, c: x / c(1e-5),
    lambda x, y, c: x / c(41),
    lambda x, y, c: x / y[:1],
    lambda x, y, c: x / y / y,
    lambda x, y, c: x / (y / x),
    lambda x, y, c: (x + c(12288)) - c(12288),
    lambda x, y, c: x * c(3) + y * c(3),
    lambda x, y, c: x * y[:1] * y[1:2],
    lambda x, y, c: x * y - y * x,
    lambda x, y, c: c(3) / y[:1] + x,
    lambda x, y, c: (c(2) - x) - c(1e-3) - y + c(0.1),
]


@pytest.mark.parametrize("dtype", FLOATS)
def test_arithmetic_is_done_as_it_is_written(dtype):
    x, y = normal(8192, dtype=dtype), (normal(8192, seed=1) * 300).astype(dtype)
    x[:6] = 1, 82, 1e-3, 0, np.inf, 60000

    def build(x, y):
        return [f(x, y, lambda number: popxl.constant(number, x.dtype)) for f in FORMULAS]

    with np.errstate(all="ignore"):
        expected = [f(x, y, lambda number: np.array(number).astype(dtype)) for f in FORMULAS]
    assert_all_equal(run(build, x, y), expected)


@pytest.mark.long
@pytest.mark.parametrize("dtype", FLOATS)
def test_no_extremum_of_many_elements_loses_a_nan(dtype):
    x = normal(4, 3, 64, 70, dtype=dtype)
    x[0, 0, 0, 69] = x[1, 2, 5, 3] = np.nan
    axes = [None, 3, 0, (0, 1), (2, 3), (1, 3)]

    def build(x):
        pooled = ops.max_pool(x, (2, 2), (2, 2))
        return [pooled, *(op(ops.abs(x), axis) for op in (ops.max, ops.min) for axis in axes)]

    x64 = x.astype(float)
    expected = [op(abs(x64), axis) for op in (np.max, np.min) for axis in axes]
    assert_all_equal(run(build, x), [x64.reshape(4, 3, 32, 2, 35, 2).max((3, 5)), *expected])


def test_a_sum_after_a_product_is_right_on_folded_replicas():
    points, matrix, six_axes = normal(2, 40001, 3), normal(2, 3, 3), normal(2, 1, 2, 2, 8, 8, 8)

    def build(p, m, a):
        return ops.sumsquare(m @ p.T, 0), ops.sum(a * a, 2)

    lengths, sums = run(build, points, matrix, six_axes, replicas=2, placement="folded")
    assert_allclose(lengths, np.square(matrix.astype(float) @ points.mT).sum(1), 1e-4, 1e-5)
    assert_allclose(sums, np.square(six_axes).sum(3), 1e-6)


@pytest.mark.long
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_a_sum_over_replicas_is_not_split_over_a_difference_or_taken_before_a_scaling(placement):
    shared = np.random.default_rng(0).uniform(1, 2, (16, 16)).astype(np.float32)
    local = shared + normal(12, 16, 16) * np.float32(1e-6)

    def build(x, big):
        w, identity = popxl.variable(shared), popxl.constant(np.eye(16))
        differences = [
            x - w,
            x + -w,
            ops.scaled_add(x, w, b=-1.0),
            ops.var_updates.accumulate_(ops.identity(x), w, -1.0),
            x @ identity - w,
            (x - w) @ identity,
            ops.call(graph_of(ops.add, x, w), x, -w)[0],
        ]
        scaled = [big * 0.0625, big / 16, big @ (identity / 16)]
        return [replicated_all_reduce(t) for t in differences + scaled]

    found = run(build, local, np.full_like(local, 2e38), replicas=12, placement=placement)
    for total in found[:7]:
        assert_array_equal(total[0], (local - shared).astype(float).sum(0))
    assert_allclose(found[7:], 1.5e38, 1e-6)


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("communicates", [False, True])
def test_a_custom_op_runs_only_for_the_replicas_that_take_its_branch(placement, communicates):
    seen = []

    @popxl.custom_op
    def noted(x):
        return io_callback(lambda x: seen.append(int(x)) or x, jax.typeof(x), x)

    @popxl.custom_op
    def steps_down_to_one(x):
        # The limit stands in for a loop that would never end, and is reported if it is reached.
        def goes_on(state):
            return (state[0] != 1) & (state[1] < 1000)

        steps = lax.while_loop(goes_on, lambda s: (s[0] // 2, s[1] + 1), (x, jnp.int32(0)))[1]
        return jax.pure_callback(lambda n: seen.append(-int(n)) or n, jax.typeof(steps), steps)

    def taken(x):
        (x,) = ops.call(graph_of(lambda x: steps_down_to_one(noted(x)), x), x)
        return replicated_all_reduce(x, group=pairs()) if communicates else x * 2

    def pairs():
        return popxl.gir().replica_grouping(stride=2, group_size=2)

    def build(x):
        is_positive = ops.greater(x, popxl.constant(0))
        return ops.conditional(is_positive, graph_of(taken, x), graph_of(ops.negate, x), [x], [x])[
            0
        ]

    found = run(build, np.int32([8, 0, 9, -5]), replicas=4, placement=placement)
    assert (found.tolist(), sorted(seen)) == ([6, 0, 6, 5], [-3, -3, 8, 9])


def test_a_barrier_in_a_small_loop_does_not_end_the_process():
    fenced = popxl.custom_op(lambda x: lax.optimization_barrier(x) + 1)
    assert run(lambda x: ops.repeat(graph_of(fenced, x), 3, x)[0], np.float32(1)) == 4
