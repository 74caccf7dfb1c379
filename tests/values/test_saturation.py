"""On an IPU's device string, a float16 result that is too large becomes ±65504."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import popxl
from popxl import ops
from popxl.errors import ApplicationRuntimeError
from popxl.ops import var_updates
from tests.lowering.helpers import graph_of
from tests.programs import PLACEMENTS, load, run, store
from tests.values.helpers import gradients_of, long

LARGEST, INF, NAN = 65504, np.inf, np.nan


def half(data):
    return np.array(data, np.float16)


def saturated(build, *arrays, **settings):
    return run(build, *arrays, float16_overflow="saturate", **settings)


def limited(exact):
    return half(np.clip(exact, -LARGEST, LARGEST))


@pytest.mark.parametrize(
    ("device", "settings", "engine_options", "expected"),
    [
        ("ipu_hw", {}, {}, LARGEST),
        ("ipu_hw", {"float16_overflow": "inf"}, {}, INF),
        ("ipu_hw", {}, {"debug.nanOverflowMode": "true"}, INF),
        ("ipu_hw", {}, {"debug.nanOverflowMode": "false"}, LARGEST),
        ("auto", {}, {}, INF),
        ("ipu_model", {}, {}, INF),
        ("cpu", {"float16_overflow": "saturate"}, {}, LARGEST),
    ],
)
@pytest.mark.on_a_cpu
def test_who_decides_and_that_the_cache_tells_them_apart(
    device, settings, engine_options, expected, tmp_path_factory
):
    ir = popxl.Ir()
    ir.options.engineOptions.update(engine_options)
    ir.options.enableEngineCaching = True
    ir.options.cachePath = str(tmp_path_factory.getbasetemp() / "overflows")
    with ir.main_graph:
        result = store(popxl.variable(half(4e4)) * 2)
    with popxl.Session(ir, device, **settings) as session:
        assert session.run()[result] == expected


def test_an_unknown_mode_is_refused():
    with pytest.raises(ValueError, match='"saturate" or "inf", not \'clip\''):
        run(ops.negate, half(1), float16_overflow="clip")


@pytest.mark.parametrize("copies", [1, long(2000)])
def test_elementwise_ops_keep_only_the_infinities_that_they_are_given(copies):
    x = np.tile(half([6e4, -6e4, INF, -INF, NAN, 3, 0, 6e4]), copies)
    y = np.tile(half([6e4, 6e4, 1, 1, 1, 0, 2, -INF]), copies)

    def build(x, y):
        wide = ops.cast(x, popxl.float32) * 4
        return x + y, x - y, x * y, x / y, ops.exp(x), ops.log(y), ops.cast(wide, popxl.float16)

    a, b = x.astype(float), y.astype(float)
    with np.errstate(all="ignore"):
        exact = [a + b, a - b, a * b, a / b, np.exp(a), np.log(b), a * 4]
    given = [*[np.isinf(a) | np.isinf(b)] * 4, np.isinf(a), np.isinf(b), np.isinf(a)]
    for found, value, is_given in zip(saturated(build, x, y), exact, given, strict=True):
        assert_allclose(found, np.where(is_given, value, limited(value)), rtol=1e-3)


@pytest.mark.parametrize("length", [4, long(5000)])
def test_sums_saturate_row_by_row(length):
    x = np.full((4, length), 3e4, np.float16)
    x[1], x[2, 1], x[3, 2] = -3e4, -INF, NAN

    def build(x):
        images = x.reshape((4, 1, length))
        return (
            ops.sum(x, 1),
            ops.cumsum(x, 1)[:, -1],
            ops.sumsquare(x, 1),
            ops.mean(x, 1),
            ops.average_pool(images, (length,)).reshape((4,)),
        )

    total, running, squares, mean, pooled = saturated(build, x)
    assert_array_equal([total, running], [[LARGEST, -LARGEST, -INF, NAN]] * 2)
    assert_array_equal(squares, [LARGEST, LARGEST, INF, NAN])
    assert_array_equal([mean, pooled], [[3e4, -3e4, -INF, NAN]] * 2)


def test_what_overflows_even_float32_saturates():
    def build(x, zeros, masked, count):
        return ops.prod(x), ops.logsum(zeros), ops.logsumexp(masked), ops.cast(count, popxl.float16)

    found = saturated(build, half([6e4] * 20), half([0, 0]), half([-INF] * 2), np.int32(-(10**6)))
    assert found == [LARGEST, -LARGEST, -INF, -LARGEST]


def test_an_infinity_that_the_program_spells_out_stays():
    masked = popxl.custom_op(lambda x: jnp.where(x > 0, x + 1, -jnp.inf))

    def build(x):
        chosen = ops.where(x > 0, x, -INF)
        scores = ops.log_softmax(chosen, 0)
        return chosen, ops.pad(x, 1, value=-INF)[:2], masked(x), scores, ops.maximum(chosen, chosen)

    found = saturated(build, half([-1, 2]))
    assert_array_equal(found, [[-INF, 2], [-INF, -1], [-INF, 3], [-INF, 0], [-INF, 2]])


@pytest.mark.parametrize("size", [8, long(256)])
def test_products_and_their_gradients_saturate(size):
    generator = np.random.default_rng(0)
    x, w = (half(generator.integers(-2, 3, (size, size)) * 8192) for _ in range(2))

    def build(x, w):
        convolved = ops.conv(x.reshape((size, size, 1)), w.T.reshape((size, size, 1)), (1,), (0, 0))
        return x @ w, convolved.reshape((size, size)), *gradients_of(lambda x, w: x @ w * 4, x, w)

    a, b, grad = x.astype(float), w.astype(float), np.full((size, size), 4)
    assert_array_equal(saturated(build, x, w), limited([a @ b, a @ b, grad @ b.T, a.T @ grad]))


def test_gradients_of_elementwise_ops_and_of_broadcasts_saturate():
    def build(x, y, scale):
        return *gradients_of(ops.mul, x, scale), *gradients_of(lambda y: ops.sqrt(y) / y, y)

    dx, dscale, dy = saturated(build, half([6e4] * 3), half([1e-5]), half(2))
    assert dx.tolist() == [2] * 3 and dscale == LARGEST and np.isfinite(dy).all()


def test_updates_and_custom_ops_saturate_in_loops_and_branches():
    @popxl.custom_op
    def doubled(x):
        return jax.lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] * 2), (0, x))[1]

    def build(x):
        def step(total: popxl.TensorByRef, x):
            var_updates.accumulate_(total, x)

        total, graph = popxl.variable(half([0, 0])), graph_of(doubled, x)
        ops.repeat(graph_of(step, total, x), 4, total, x)
        (chosen,) = ops.conditional(x[0] > 0, graph, graph, [x], [x])
        return total, chosen, ops.scaled_add(x, ops.cast(x, popxl.float32) * 1e33, b=1e9)

    found = saturated(build, half([[3e4, 1], [-3e4, 1]]), replicas=2)
    assert_array_equal(np.abs(found)[..., 0], np.full((3, 2), LARGEST))
    assert_array_equal(np.array(found)[:, 0, 1], [4, 8, LARGEST])


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_a_sum_over_replicas_saturates(placement):
    x = np.tile(half([[3e4, 3e4, 1]]), (4, 1))
    x[2, 1] = -INF

    def build(x):
        product = x[:1].reshape((1, 1)) @ x[2:].reshape((1, 1))
        reduce = ops.collectives.replicated_all_reduce
        return reduce(x), reduce(product), ops.collectives.replicated_all_gather(x)

    total, products, gathered = saturated(build, x, replicas=4, placement=placement)
    assert_array_equal(total, [[LARGEST, -INF, 4]] * 4)
    assert (products == LARGEST).all() and (gathered == x.ravel()).all()


def test_float8_products_never_saturate():
    def build(x):
        one, scale = popxl.constant(0), popxl.constant(10)
        x = ops.pow2scale_cast_to_fp8(x, one, popxl.float8_143)
        image = x.reshape((1, 1, 1, 1))
        convolved = ops.conv_pow2scaled(image, image, scale).reshape((1, 1))
        decoded = ops.pow2scale_cast_from_fp8(x, scale, popxl.float16)
        return ops.matmul_pow2scaled(x, x, scale), convolved, decoded

    assert_array_equal(np.ravel(saturated(build, half([[128]]))), [INF, INF, LARGEST])


@pytest.mark.parametrize("tokens", [16, long(512)])
def test_attention_whose_scores_are_cast_to_float16_stays_finite(tokens):
    def attend(q, v):
        scores = ops.matmul(q, q.transpose((0, 2, 1)), output_type=popxl.float32)
        return ops.softmax(ops.cast(scores, popxl.float16), -1) @ v

    v = half(np.random.default_rng(0).normal(size=(4, tokens, 8)))
    found = saturated(attend, np.full_like(v, 200), v)
    assert_allclose(found, np.broadcast_to(v.mean(1, float, keepdims=True), v.shape), atol=2e-3)


def test_the_checks_report_an_overflow_in_either_mode():
    ir = popxl.Ir()
    with ir.main_graph:
        stream, x = load(half(0))
        store(x * 2)
    session = popxl.Session(ir, "ipu_hw", check_nans=True)
    with session, pytest.raises(ApplicationRuntimeError, match="`mul` .* overflowed float16"):
        session.run({stream: half(4e4)})
    assert not ir.options.enableFloatingPointChecks
