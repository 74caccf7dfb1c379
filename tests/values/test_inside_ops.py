"""What each op promises about its own result, at sizes at which XLA changes its methods."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import popxl
from popxl import ops
from popxl.ops import var_updates
from tests.ops.table import BFLOAT16
from tests.programs import load, run, store
from tests.targets.test_gpu import for_cuda
from tests.values.helpers import gradients, gradients_of, long

# More ones than either half type can count one by one, and a number that both can hold.
MANY = 8192

halves = pytest.mark.parametrize("dtype", [long(np.float16), BFLOAT16])


def assert_all(results, expected):
    for name, result in results.items():
        assert_array_equal(result.astype(float), np.broadcast_to(expected, result.shape), name)


def run_named(functions, *arrays):
    results = run(lambda *ts: [function(*ts) for function in functions.values()], *arrays)
    return dict(zip(functions, results, strict=True))


def ones(shape, like):
    return popxl.constant(np.ones(shape), like.dtype)


@pytest.mark.long
@pytest.mark.parametrize("dtype", [np.float32, *(long(d) for d in (np.float16, BFLOAT16))])
def test_no_op_loses_nan(dtype):
    def scattered(x, reduction, **start):
        return ops.scatter_reduce(x, popxl.constant(np.zeros(MANY, int)), reduction, **start)

    functions = {
        "relu": lambda x: ops.relu(x)[3],
        "relu_": lambda x: ops.relu_(-x)[3],
        "gelu": lambda x: ops.gelu(x)[3],
        "geluerf": lambda x: ops.geluerf(x)[3],
        "swish": lambda x: ops.swish(x)[3],
        "clip": lambda x: ops.clip(x, 0, 6)[3],
        "maximum": lambda x: ops.maximum(ones((), x), x, ones((), x))[3],
        "minimum": lambda x: ops.minimum(x, ones((), x))[3],
        "median": ops.median,
        "max": ops.max,
        "min": ops.min,
        "max of only NaN": lambda x: ops.max(x * np.nan),
        "max_pool": lambda x: ops.max_pool(x.reshape((1, 1, -1, 64)), [2, 2], [2, 2])[0, 0, 0, 1],
        "average_pool": lambda x: ops.average_pool(x.reshape((1, 1, -1)), [4], [4])[0, 0, 0],
        "scatter max": lambda x: scattered(x, "max", axis_size=1),
        "scatter min": lambda x: scattered(x, "min", axis_size=1),
        "scatter onto NaN": lambda x: scattered(ones(MANY, x), "max", initial_values=x[3:4]),
    }
    x = np.ones(MANY, dtype)
    x[3] = np.nan
    assert_all(run_named(functions, x), np.nan)


@pytest.mark.long
@halves
def test_sums_of_half_precision_are_taken_in_float32(dtype):
    def image(x):
        return x.reshape((1, MANY // 16, 4, 4))

    def sparse(x, zeros):
        return var_updates.sparse_accumulate_(x * 0, x, zeros)[0]

    functions = {
        "sum": lambda x, zeros: ops.sum(x),
        "mean": lambda x, zeros: ops.mean(x * MANY),
        "l1": lambda x, zeros: ops.l1(x),
        "sumsquare": lambda x, zeros: ops.sumsquare(x),
        "cumsum": lambda x, zeros: ops.cumsum(x)[-1],
        "matmul": lambda x, zeros: x @ x,
        "einsum": lambda x, zeros: ops.einsum("i,i", x, x),
        "einsum of one": lambda x, zeros: ops.einsum("i->", x),
        "einsum of three": lambda x, zeros: ops.einsum("i,i,j->j", x * 256, x, x[:1] / 256),
        "einsum that broadcasts": lambda x, zeros: ops.einsum("i,i", x, x[:1]),
        "conv": lambda x, zeros: ops.conv(image(x), image(x)),
        "average_pool": lambda x, zeros: ops.average_pool(x.reshape((1, 1, -1)) * MANY, [MANY]),
        "scatter_reduce": lambda x, zeros: ops.scatter_reduce(x, zeros, "sum", axis_size=1),
        "sparse_accumulate_": sparse,
    }
    assert_all(run_named(functions, np.ones(MANY, dtype), np.zeros(MANY, np.int32)), MANY)


@pytest.mark.long
@halves
def test_gradients_of_half_precision_are_summed_in_float32(dtype):
    def zeros(*shape):
        return popxl.constant(np.zeros(shape, int))

    def boxes(x):
        corners = popxl.constant(np.zeros((MANY, 4)), x.dtype)
        return ops.roi_align(x.reshape((1, 1, 1, 1)), corners, zeros(MANY), (1, 1), 1, 1)

    # Each of these uses its one element MANY times.
    functions = {
        "gather": lambda x: ops.gather(x, zeros(MANY)),
        "subscript": lambda x: x[zeros(MANY)],
        "add": lambda x: x + ones(MANY, x),
        "mul": lambda x: x * ones(MANY, x),
        "where": lambda x: ops.where(zeros(MANY), ones(1, x), x),
        "matmul": lambda x: x.reshape((1, 1, 1)) @ ones((MANY, 1, 1), x),
        "einsum": lambda x: ops.einsum("i,i->i", x, ones(MANY, x)),
        "pad": lambda x: ops.pad(x, (0, MANY - 1), "edge"),
        "nearest": lambda x: ops.interpolate(x, [MANY]),
        "linear": lambda x: ops.interpolate(x, [MANY], "linear"),
        "roi_align": boxes,
        "conv": lambda x: ops.conv(ones((4, 1, 32, 64), x), x.reshape((1, 1, 1, 1))),
        "cumsum": lambda x: ops.cumsum(ops.pad(x, (0, MANY - 1))),
    }
    backward = {name: lambda x, f=f: gradients_of(f, x)[0] for name, f in functions.items()}
    assert_all(run_named(backward, np.ones(1, dtype)), MANY)


@pytest.mark.parametrize("length", [48, 64, 80, 500, 512, 528])
def test_sums_along_short_rows(length):
    x = np.random.default_rng(0).integers(-9, 10, (20, 3, length)).astype(np.float32)
    x[1, 2, 3], x[4, 0, -1] = np.nan, np.inf
    all_axes = [2], [0, 2], [1], [0, 1, 2]
    found = run(lambda t: [ops.sum(t * t, axes) for axes in all_axes], x)
    for sums, axes in zip(found, all_axes, strict=True):
        assert_array_equal(sums, (x * x).sum(tuple(axes)))


def test_the_gradient_of_gelu_far_from_zero():
    x = np.resize(np.float32([-1e18, -6e4, -30, 0, 30, 6e4, 1e18]), MANY)
    assert_array_equal(gradients(ops.gelu, x)[0], (np.sign(x) + 1) / 2)


def test_the_terms_of_a_broadcast_gradient_may_exceed_float16():
    terms = np.float16([60000, -60000, 1])
    assert gradients(lambda x, y: x * y * 2, np.float16(1), terms)[0] == 2


@halves
def test_sparse_accumulate_rounds_each_slice_once(dtype):
    generator = np.random.default_rng(0)
    table = generator.integers(-99, 99, (3, 50, 2)).astype(dtype)
    indices = generator.integers(0, 50, (40, 60), np.int32)
    indices[indices % 7 == 0] = 1
    x = generator.integers(0, 200, (3, 40, 60, 2)).astype(dtype)
    expected = table.astype(float)
    np.add.at(expected, (slice(None), indices), x.astype(float) / 4)
    actual = run(lambda *ts: var_updates.sparse_accumulate_(*ts, axis=1, f=0.25), table, x, indices)
    assert_array_equal(actual, expected.astype(dtype))


@pytest.mark.long
@pytest.mark.on_a_cpu
def test_sparse_accumulate_does_not_widen_the_table():
    ir = popxl.Ir()
    with ir.main_graph:
        table = popxl.variable(np.zeros((MANY, 64), np.float16))
        var_updates.sparse_accumulate_(table, ones((3, 64), table), popxl.variable([5, 5, 7]))
    assert popxl.Session(ir, "cpu").report().temporary_bytes < table.nelms


@pytest.mark.long
@pytest.mark.parametrize("length", [4096, 5003])
def test_cumsum_along_a_long_axis(length):
    x = np.random.default_rng(0).integers(-9, 9, (2, length, 3)).astype(np.float32)
    weights = x[::-1].copy()
    x[0, 4001, 1], x[1, 77, 2] = np.nan, np.inf

    def build(t, w):
        return ops.cumsum(t, 1), gradients_of(lambda t, w: ops.cumsum(t, -2) * w, t, w)[0]

    sums, gradient = run(build, x, weights)
    assert_array_equal(sums, x.cumsum(1))
    assert_array_equal(gradient, weights[:, ::-1].cumsum(1)[:, ::-1])


@pytest.mark.long
def test_random_uniform_stays_below_high():
    ranges = [(0, 1), (-1, 0), (1000, 1008), (-0.3, 0.1)]
    cases = [(*r, d) for r in ranges for d in (popxl.float32, popxl.float16, popxl.bfloat16)]
    draws = run(
        lambda seed: [ops.random_uniform(seed, (10**5,), *c) for c in cases], np.uint32([1, 2])
    )
    for (low, high, _), drawn in zip(cases, draws, strict=True):
        assert float(drawn.min()) == pytest.approx(low, abs=1e-3)
        assert drawn.max() < np.array(high, drawn.dtype)
        assert (low + high) / 2 <= float(drawn.max()) < high


@pytest.mark.long
@pytest.mark.parametrize("replicas", [1, long(2)])
def test_bfloat16_products_with_many_batch_axes_run(replicas):
    generator, leading = np.random.default_rng(0), (replicas,) * (replicas > 1)
    q, k = (generator.integers(0, 2, leading + s) for s in [(3, 3, 3, 1, 128), (3, 3, 128, 64)])

    def products(q, k):
        stacked = k.reshape((3, 3, 1, 128, 64))
        return (
            ops.einsum("bkgts,bksd->btkgd", q, k).transpose((0, 2, 3, 1, 4)),
            q @ stacked,
            ops.matmul(q, stacked, output_type=popxl.float32),
        )

    def build(q, k):
        return *products(q, k), gradients_of(products, q, k)[0]

    placement = "folded" if leading else None
    arrays = q.astype(BFLOAT16), k.astype(BFLOAT16)
    *results, gradient = run(build, *arrays, replicas=replicas, placement=placement)
    assert_all(dict(zip("abc", results, strict=True)), q @ k[..., None, :, :])
    assert_all({"gradient": gradient}, 3 * k.sum(-1)[..., None, None, :])


@pytest.mark.parametrize("convolve", [ops.conv_pow2scaled, ops.conv_transpose_pow2scaled])
def test_a_gpu_convolves_float8_only_after_it_has_been_widened(convolve):
    ir = popxl.Ir()
    with ir.main_graph:
        _, x = load(np.zeros((2, 2, 3, 3), popxl.float8_143.as_numpy()))
        store(convolve(x, x, popxl.constant(0)))
    text = "\n".join(for_cuda(ir))
    barriers = re.findall(r"(%\w+) = stablehlo.optimization_barrier .*x3x3xf32>", text)
    assert len(barriers) == 2 and f"stablehlo.convolution({barriers[0]}," in text


def test_a_float8_scale_that_is_not_checked_saturates():
    ir = popxl.Ir()
    ir.options.throwIfLog2ScaleTensorNotInRange = False
    with ir.main_graph:
        scales, scale = load(np.int32(0))
        y = ops.pow2scale_cast_to_fp8(popxl.constant([1.0, 0.0]), scale, popxl.float8_152)
        out = store(ops.pow2scale_cast_from_fp8(y, popxl.constant(0), popxl.float32))
    with popxl.Session(ir, "cpu") as session:
        results = [session.run({scales: np.int32(s)})[out] for s in (-40, -256, 128, 512)]
    assert_array_equal(results, [[0, 0], [0, 0], [np.nan, 0], [np.nan, 0]])


def test_an_op_that_jax_cannot_map_over_a_fold_is_looped():
    # With several devices, JAX has no batching rule for this gradient.
    def image_gradient(w):
        x = popxl.variable(np.ones((1, 2, 4), np.float32))
        return gradients_of(lambda x, w: ops.conv(x, w, (1,), (0, 0), (1,), 2), x, w)[0]

    w = np.arange(8, dtype=np.float32).reshape(4, 2, 1, 1)
    found = run(image_gradient, w, replicas=4, placement=2)
    np.testing.assert_array_equal(found, np.broadcast_to(w.reshape(4, 1, 2, 1), found.shape))


def test_an_ops_own_while_loop_may_read_a_table_and_a_large_bfloat16_variable():
    table = np.float32([3, 1, 2])

    @popxl.custom_op
    def summed(x):
        def step(state):
            i, total = state
            return i + 1, total + jnp.asarray(table)[i] * x.at[0].set(0)[i]

        return jax.lax.while_loop(lambda state: state[0] < 3, step, (0, np.float32(0)))[1]

    assert run(summed, np.ones(5000, BFLOAT16)) == 3
