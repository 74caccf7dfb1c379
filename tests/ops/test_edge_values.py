"""Rules about values that the table of ops cannot state."""

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.errors import ApplicationRuntimeError
from popxl.ops import var_updates
from tests.programs import run
from tests.values import helpers


def gradients(function, *arrays):
    return [grad.tolist() for grad in helpers.gradients(function, *arrays)]


def test_clip_keeps_float16_finite_but_not_bfloat16():
    def build(x):
        return [ops.clip(ops.cast(x, dtype)) for dtype in (popxl.float16, popxl.bfloat16)]

    half, brain = run(build, np.float32([-np.inf, np.inf]))
    assert (half.tolist(), brain.tolist()) == ([-65504, 65504], [-np.inf, np.inf])


def test_cast_saturates_and_really_rounds():
    def build(x):
        narrowed = [ops.cast(x, dtype) for dtype in (popxl.float16, popxl.bfloat16)]
        return [ops.cast(x, popxl.int32), *(ops.cast(t, popxl.float32) for t in narrowed)]

    as_int, *round_trips = run(build, np.float32([1.0001, 1e20, -np.inf, np.nan]))
    assert as_int.tolist() == [1, 2**31 - 1, -(2**31), 0]
    assert [values[0] for values in round_trips] == [1, 1]


def test_histogram_rounds_its_levels_to_the_dtype():
    assert float(np.float16(0.1)) < 0.1
    assert run(lambda x: ops.histogram(x, [0.1], False), np.float16([0.1])).tolist() == [0, 1]


def test_gradients_of_pow_where_the_formulas_are_undefined():
    base, exponent = gradients(ops.pow, np.float32([0, 0, 3]), np.float32([0, 2, 0]))
    assert (base, exponent[:2]) == ([0, 0, 0], [0, 0])


def test_gradient_of_l2_at_zero_is_nan():
    assert np.isnan(gradients(ops.l2, np.zeros(2, np.float32))).all()


def test_a_tied_median_gives_its_gradient_to_one_element():
    (grad,) = gradients(ops.median, np.float32([9, 2, 2, 2]))
    assert (grad[0], sorted(grad)) == (0, [0, 0, 0, 1])


def test_gradients_of_all_the_pieces_of_a_split():
    def function(x):
        first, _, last = ops.split(x, [1, 2, 1])
        return first * 2 + last * 3

    assert gradients(function, np.ones(4, np.float32)) == [[2, 0, 0, 3]]


@pytest.mark.long
def test_integers_are_differentiated_like_floats():
    def function(a, b):
        terms = [
            a @ b,
            ops.sum(ops.concat_([a, b]).T[::-1]),
            ops.sumsquare(a),
            ops.max(b),
            ops.sum(ops.relu(ops.clip(-a)) + ops.scaled_add(a, b, 2, 3) + a**2 + a / 2 * 6),
            ops.einsum("i,i", a, b),
        ]
        return sum(terms[1:], terms[0])

    a, b = np.int32([-1, 2]), np.int32([3, 5])
    expected_a = 2 * b + 1 + 4 * a - (a < 0) + 2 + 3
    assert gradients(function, a, b) == [expected_a.tolist(), (2 * a + 1 + (b == 5) + 3).tolist()]


def test_a_cast_from_an_integer_ends_the_gradient():
    def function(x):
        return x + ops.cast(ops.cast(x, popxl.int32), popxl.float32)

    assert gradients(function, np.float32([1.5])) == [[1]]


def test_a_copy_does_not_follow_its_operand():
    def build(x):
        copies = [op(x) for op in (ops.identity, ops.detach, ops.flatten, ops.squeeze, ops.maximum)]
        copies += [x[:], x.T, ops.cast(x, x.dtype), ops.concat([x]), *ops.split(x, 1)]
        x += 1
        return copies

    assert all(copy.tolist() == [1, 2] for copy in run(build, np.float32([1, 2])))


def test_the_number_zero_ignores_what_it_would_multiply():
    def build(t, x):
        var_updates.accumulate_(t, x, 0)
        var_updates.accumulate_square_(t, x, 0.0)
        return t, var_updates.accumulator_scale_(x, 0)

    t, x = run(build, np.float32([1, 2]), np.float32([np.nan, np.inf]))
    assert (t.tolist(), x.tolist()) == ([1, 2], [0, 0])


def test_copy_var_update_reads_an_overlapping_source_first():
    def build(x):
        var_updates.copy_var_update_(ops.slice_(x, 1), ops.slice_(x, 0, -1))
        return x

    assert run(build, np.int32([1, 2, 3, 4])).tolist() == [1, 1, 2, 3]


@pytest.mark.parametrize("dtype", [np.float32, np.uint32])
def test_each_updater_advances_the_time_step(dtype):
    def build(m, step):
        var_updates.adamax_updater(m, m, time_step=step)
        return var_updates.adam_updater(m, m, time_step=step, beta1=0.5, beta2=0, epsilon=0), step

    update, step = run(build, np.float32(1), dtype(0))
    assert step == 2
    np.testing.assert_allclose(update, 1 / (1 - 0.5**2), 1e-6)


def test_the_updates_compose_to_adamw():
    start, grads = np.float32([1, -2, 3]), np.float32([[0.5, -1, 2], [1, 1, -3], [0, 2, 1]])
    weight, m, v = start.astype(float), 0, 0
    for k, grad in enumerate(grads.astype(float), 1):
        m, v = 0.9 * m + 0.1 * grad, 0.999 * v + 0.001 * grad**2
        weight -= 0.1 * (m / (1 - 0.9**k) / np.sqrt(v / (1 - 0.999**k)) + 0.2 * weight)

    def build(w, *grads):
        m, v, step = ops.init(**w.spec), ops.init(**w.spec), ops.init((), popxl.float32)
        for grad in grads:
            var_updates.accumulate_moving_average_(m, grad, 0.9)
            var_updates.accumulate_moving_average_square_(v, grad, 0.999)
            ops.scaled_add_(w, var_updates.adam_updater(m, v, w, step, 0.2, 0.9, 0.999), b=-0.1)
        return w

    np.testing.assert_allclose(run(build, start, *grads), weight, 1e-5)


@pytest.mark.parametrize(
    "build",
    [
        lambda x, scale: ops.pow2scale_cast_to_fp8(ops.init(x.shape, popxl.half), scale, x.dtype),
        lambda x, scale: ops.pow2scale_cast_from_fp8(x, scale, popxl.float32),
        lambda x, scale: ops.matmul_pow2scaled(x, x, scale),
    ],
)
def test_a_float8_scale_out_of_range_fails_the_run(build):
    with pytest.raises(ApplicationRuntimeError):
        run(build, np.zeros(2, popxl.float8_143.as_numpy()), np.int32(32))


@pytest.mark.long
def test_products_summed_over_folded_replicas():
    generator = np.random.default_rng(0)
    shapes = [(3,), (2, 3), (2, 1, 2, 3), (3,), (3, 4), (2, 3, 4)]
    arrays = [generator.normal(size=(2, *shape)) for shape in shapes]
    pairs = [(i, j) for i in range(3) for j in range(3, 6)]

    def build(*ts):
        return [ops.collectives.replicated_all_reduce(ts[i] @ ts[j]) for i, j in pairs]

    for (i, j), sums in zip(
        pairs, run(build, *arrays, replicas=2, placement="folded"), strict=True
    ):
        expected = sum(lhs @ rhs for lhs, rhs in zip(arrays[i], arrays[j], strict=True))
        np.testing.assert_allclose(sums, [expected, expected])


def test_erf_stays_within_its_bounds():
    assert abs(run(ops.erf, np.linspace(-5, 5, 200_000, dtype=np.float32))).max() == 1
