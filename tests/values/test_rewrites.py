"""Values that XLA's rewrites, or popxl's own, have changed in random programs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal

import popxl
from popxl import ops
from tests.programs import run


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def test_a_division_by_a_broadcast_is_a_division_at_any_rank():
    x = normal(2, 6, 50, 4)

    def quotients(x):
        return [x / 41, x[0] / 41, x / x[:1], x / x[:, :1, :1], x[:, :1] / x[:1, :, :1, :1]]

    found = run(quotients, [x, -x], replicas=2)
    for ours, theirs in zip(found, quotients(x), strict=True):
        assert_array_equal(ours[0], theirs)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_number_in_a_formula_divides_exactly(dtype):
    x = (normal(50, 100) * 2000).astype(dtype)
    numbers = [dtype(n) for n in (1, 2, -4, 0.5, 48, 2**14, 2**15)]

    def quotients(x):
        return tuple(x / n for n in numbers)

    for ours, theirs in zip(run(popxl.custom_op(quotients), x), quotients(x), strict=True):
        assert_array_equal(ours, theirs, strict=True)


def test_a_product_with_one_may_change_the_type():
    x = normal(50, 100).astype(np.float16)
    widen = popxl.custom_op(lambda x: lax.mul(x, np.float16(1), out_dtype=np.float32))
    assert_array_equal(run(widen, x), x.astype(np.float32), strict=True)


@pytest.mark.on_a_cpu
def test_the_divisions_of_adam_are_divisions():
    def updates(m, v, root, k, beta):
        return (
            ops.var_updates.adam_updater(m, v, time_step=k + 0, beta1=beta, beta2=0.75),
            ops.var_updates.adamax_updater(m, v, time_step=k + 0, beta1=0.5),
            ops.var_updates.adam_updater(root, root * root, epsilon=0),
        )

    m, v, root = normal(200, 100), abs(normal(200, 100, seed=1)), np.arange(1, 4000, dtype="f")
    adam, adamax, ones = run(updates, m, v, root, np.float32(2), np.float32(0.5))
    assert_array_equal(adam, m / (1 - 0.5**3) / (np.sqrt(v / (1 - 0.75**3)) + 1e-7))
    assert_array_equal(adamax, m / (1 - 0.5**3) / (v + 1e-7))
    assert_array_equal(ones, 1)


@pytest.mark.parametrize("rows", [1, 9])
def test_the_transpose_of_a_product_has_the_bits_of_the_product(rows):
    product, transposed = run(lambda x, w: [y := x @ w, y.T], normal(rows, 512), normal(512, 64))
    assert_array_equal(transposed, product.T)


def formula(x):
    return (np.float32(1) - x + np.float32(1e-8)) / np.float32(41)


def with_a_callback(x):
    jax.debug.callback(lambda: None)
    return formula(x)


def until_it_has_run(x):
    """The condition depends on `x`, so folded replicas each have their own."""
    start = jnp.isnan(x[0, 0]).astype(int)
    return lax.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, formula(s[1])), (start, x))[1]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: lax.scan(lambda n, row: (n + 1, formula(row + 0 * x[0])), 0, x, reverse=True)[1],
        until_it_has_run,
        lambda x: lax.cond(jnp.arange(2).sum() > 0, formula, jnp.negative, x),
        jax.checkpoint(formula),
        with_a_callback,
    ],
    ids=["scan", "while", "cond", "checkpoint", "callback"],
)
def test_arithmetic_is_done_as_it_is_written_anywhere_in_a_custom_op(function):
    x = normal(2, 3, 100)
    x[:, 1] = 1
    assert_array_equal(run(popxl.custom_op(function), x, replicas=2), formula(x))


def test_each_folded_replica_leaves_the_loop_of_a_custom_op_in_its_own_time():
    halved = popxl.custom_op(lambda x: lax.while_loop(lambda x: x[0] > 1, lambda x: x / 2, x))
    found = run(halved, np.float32([[8, 24], [1, 5], [3, 4]]), replicas=3, placement="folded")
    assert found.tolist() == [[1, 3], [1, 5], [0.75, 1]]


def test_an_integer_division_by_a_zero_that_xla_can_see_does_not_end_the_process():
    def build(x):
        zeros = x * 0, x - x, popxl.constant([0])
        return [*(zero / zero for zero in zeros), ops.mean(x[:0], keepdims=True), x % zeros[1]]

    assert np.ravel(run(build, np.int32([5]))).tolist() == [-1, -1, -1, -1, 0]


@pytest.mark.parametrize("dtype", [np.int8, np.int32])
def test_a_square_or_a_magnitude_that_wraps_is_negative(dtype):
    x = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max ** 0.5 + 1, 3]).astype(dtype)

    def build(x):
        zero = popxl.constant(0, x.dtype)
        signs = [ops.less(t, zero) for t in (x * x, ops.abs(x))]
        return [ops.abs(x * x), ops.abs(ops.sumsquare(x, [])), ops.relu(ops.abs(x)), *signs]

    expected = [abs(x * x), abs(x * x), abs(x).clip(0), x * x < 0, abs(x) < 0]
    assert_array_equal(run(build, x), expected)


def test_adding_a_constant_zero_makes_a_negative_zero_positive():
    found = run(lambda x: [1 / (x + 0), 1 / (0 - x), 1 / (x - 0)], np.float32([-0.0]))
    assert np.ravel(found).tolist() == [np.inf, np.inf, -np.inf]


@pytest.mark.parametrize("dtype", [popxl.float32, popxl.float16])
def test_a_zero_that_xla_can_work_out_keeps_its_sign(dtype):
    def zeros(ints, minus_zero):
        seen = ops.init(ints.shape, dtype, init_type="zero")
        plus_a_number = popxl.custom_op(lambda x: x + 0.0)
        positive = [seen * seen, ops.sqrt(seen), ops.tanh(seen), plus_a_number(minus_zero)]
        return [-seen * seen, ops.cast(ops.greater(ints, ints), dtype), *positive]

    negative, *positive = run(zeros, np.ones(5000, np.uint8), np.full(5000, -0.0, dtype.as_numpy()))
    assert np.signbit(negative).all()
    assert_array_equal(np.signbit(positive).any(1), False)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.complex64])
def test_exp_keeps_a_nan_that_comes_from_constants(dtype):
    def build(x, mask):
        nan, infinity = (popxl.constant(np.array(each, dtype)) for each in (np.nan, -np.inf))
        hidden = ops.where(mask, x, infinity)
        return [ops.exp(t) for t in (nan, ops.where(mask, x, nan), hidden - hidden)]

    for found in run(build, np.ones(32, dtype), np.zeros(1, bool)):
        assert np.isnan(found).all()


@pytest.mark.parametrize("op", [ops.exp, ops.sigmoid, lambda t: ops.softmax(t, 1)])
def test_exp_keeps_a_nan_that_is_looked_up_in_a_constant(op):
    def build():
        table = popxl.constant(np.full((1, 1), np.nan, np.float32))
        return op(ops.gather(table, popxl.constant([0]), 1))

    assert np.isnan(run(build)).all()
