"""Products of float16, bfloat16 and int8: their values, and that no weight is copied."""

import itertools

import jax
import ml_dtypes
import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.targets import CPU
from tests.lowering.helpers import graph_of, per_replica, scratch_bytes, with_cpu_rules
from tests.programs import run, store
from tests.values.helpers import long

BFLOAT16 = ml_dtypes.bfloat16


def whole_numbers(shape, dtype):
    """Their sums are exact in float32, but far from it in half precision."""
    return np.random.default_rng(sum(shape)).integers(-128, 128, shape).astype(dtype)


def exact(x, w, dtype=None):
    product = x.astype(np.float64) @ w.astype(np.float64)
    return (product.astype(np.int64) if x.dtype == np.int8 else product).astype(dtype or x.dtype)


@pytest.mark.long
@pytest.mark.parametrize(
    ("dtype", "counts"),
    [
        (BFLOAT16, [1, 3, 70]),
        long(np.float16, [1, 5, 8, 9]),
        (np.int8, [1, 70]),
        long(np.float16, [2, 40, 70]),
        long(BFLOAT16, [2, 40]),
        long(np.int8, [2, 5]),
    ],
)
@pytest.mark.parametrize("depth", [520, long(523)])
def test_rows_times_a_matrix_that_is_stored_either_way_round(dtype, counts, depth):
    w = whole_numbers((depth, 601), dtype)
    w = w / dtype(64) if dtype is np.float16 else w
    xs = [whole_numbers((count, depth), dtype) for count in counts]

    def products(w, stored_transposed, *xs):
        return [x @ matrix for x in xs for matrix in (w, stored_transposed.T)]

    for found, x in zip(run(products, w, w.T, *xs), sorted(2 * xs, key=len), strict=True):
        np.testing.assert_array_equal(found, exact(x, w), strict=True)


@pytest.mark.parametrize("dtype", [np.float16, long(BFLOAT16)])
@pytest.mark.parametrize(
    ("stack", "depth", "width"),
    [
        ((), 2075, 1003),  # Several tiles, then whole groups, then a part of one.
        long((), 2048, 1024),
        long((), 11, 4000),
        long((), 4000, 11),
        long((3,), 300, 700),
        long((2, 2, 2, 2), 90, 150),
    ],
)
def test_a_few_rows_whatever_is_left_over_from_the_groups(dtype, stack, depth, width):
    w = whole_numbers((*stack, depth, width), dtype) / dtype(64)
    xs = [whole_numbers((*stack, count, depth), dtype) for count in (1, 2, 7)]
    swapped = *range(len(stack)), len(stack) + 1, len(stack)

    def products(w, stored_transposed, *xs):
        return [x @ matrix for x in xs for matrix in (w, stored_transposed.transpose(swapped))]

    expected = [exact(x, w) for x in xs for _ in range(2)]
    for found, wanted in zip(run(products, w, w.transpose(swapped), *xs), expected, strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize(
    ("dtype", "wide"),
    [(BFLOAT16, "float32"), (np.int8, "int32"), long(np.int8, "int16"), long(np.int8, "int64")],
)
def test_a_wider_output_type_gets_the_whole_sum(dtype, wide):
    x, w = whole_numbers((3, 30, 256), dtype), whole_numbers((256, 200), dtype)
    x[0], w[:, 0] = -128, -128
    found = run(lambda x, w: ops.matmul(x, w, output_type=getattr(popxl, wide)), x, w)
    np.testing.assert_array_equal(found, exact(x, w, wide), strict=True)


@pytest.mark.parametrize("wide", ["int32", "int64"])
def test_a_sum_of_int8_that_passes_int32_wraps_only_in_int32(wide):
    x = np.full((2, 140_000), -128, np.int8)
    found = run(lambda x, w: ops.matmul(x, w, output_type=getattr(popxl, wide)), x, x.T)
    np.testing.assert_array_equal(found, exact(x, x.T, wide), strict=True)


def test_float32_rows_keep_their_precision_against_a_widened_matrix():
    x, w = whole_numbers((1, 64), np.float32) * 9 + 1, whole_numbers((64, 700), BFLOAT16)
    found = run(lambda x, w: x @ ops.cast(w, popxl.float32), x, w)
    np.testing.assert_array_equal(found, exact(x, w), strict=True)


def test_infinity_and_nan_reach_only_their_own_columns():
    x, w = np.ones((1, 256), np.float16), np.ones((256, 256), np.float16)
    w[3, 5], w[200, 7] = np.inf, np.nan
    for found in run(lambda x, w, stored: [x @ w, x @ stored.T], x, w, w.T):
        np.testing.assert_array_equal(found, w.sum(0, keepdims=True), strict=True)


@pytest.mark.parametrize("placement", ["folded", long("spread"), long("mixed")])
@pytest.mark.parametrize("count", [1, long(4), long(80)])
def test_replicas_with_their_own_matrices_and_with_a_shared_one(placement, count):
    x, w = whole_numbers((4, count, 160), BFLOAT16), whole_numbers((4, 160, 230), BFLOAT16)
    own, shared = run(
        lambda x, own: [x @ own, x @ popxl.variable(w[0].T).T],
        *(x, w),
        replicas=4,
        placement=placement,
    )
    np.testing.assert_array_equal(own, exact(x, w), strict=True)
    np.testing.assert_array_equal(shared, exact(x, w[0]), strict=True)


@pytest.mark.parametrize("dtype", [BFLOAT16, long(np.float16)])
@pytest.mark.parametrize(
    ("count", "replicas"), [(1, 1), long(4, 1), long(8, 1), long(1, 2), long(4, 2)]
)
def test_decoding_in_a_loop_makes_no_copy_of_a_weight(dtype, count, replicas):
    def layer(x, up, down):
        return ops.tanh(x @ up) @ down.T

    def step(x, up, down):
        callee = graph_of(layer, x, up, down)
        (x,) = ops.call(callee, *ops.call(callee, x, up, down), up, down)
        return ops.cast(ops.matmul(x, up, output_type=popxl.float32), x.dtype)[:, :1024]

    ir, weight = popxl.Ir(replicas), np.ones((1024, 2000), dtype)
    with ir.main_graph:
        x = popxl.variable(np.ones((count, 1024), dtype))
        own = per_replica([weight] * replicas) if replicas > 1 else popxl.variable(weight)
        operands = x, own, popxl.variable(weight)
        store(ops.repeat(graph_of(step, *operands), 3, *operands)[0])
    assert scratch_bytes(ir) < replicas * weight.nbytes / 2


def test_the_gradient_of_a_bfloat16_weight_widens_neither_operand():
    x, grad = whole_numbers((500, 2000), BFLOAT16), whole_numbers((500, 100), BFLOAT16)
    np.testing.assert_array_equal(run(lambda x, grad: x.T @ grad, x, grad), exact(x.T, grad))

    ir = popxl.Ir()
    with ir.main_graph:
        store(popxl.variable(x).T @ popxl.variable(grad))
    assert scratch_bytes(ir) < 2 * x.nbytes


SIZES = {"a": 2, "b": 1, "j": 3, "k": 48, "m": 1, "r": 5, "s": 70, "n": 130}


@pytest.mark.long
@pytest.mark.parametrize("dtype", [BFLOAT16, np.int8])
@pytest.mark.parametrize(
    ("lhs", "rhs"),
    [("sk", "kn"), ("ask", "akn"), ("bsk", "bkn"), ("jsk", "jkn"), ("rk", "akn"), ("amjk", "ajkn")],
)
def test_every_order_of_axes_runs_and_gives_what_einsum_does(dtype, lhs, rhs):
    """XLA accepts some products of bfloat16 into float32 that it then cannot run."""
    orders = [["".join(order) for order in itertools.permutations(axes)] for axes in (lhs, rhs)]
    cases = [*itertools.product(*orders)]
    cases = cases[:: len(cases) // 6 + 1]
    result = "".join(sorted(set(lhs + rhs) - set("jk")))
    x, w = (whole_numbers([SIZES[axis] for axis in axes], dtype) for axes in (lhs, rhs))
    arrays = [
        [x.transpose([*map(lhs.index, left)]), w.transpose([*map(rhs.index, right)])]
        for left, right in cases
    ]

    def products(*flat):
        return [
            jax.numpy.einsum(f"{left},{right}->{result}", *flat[2 * i : 2 * i + 2]).T
            for i, (left, right) in enumerate(cases)
        ]

    flat = [*itertools.chain(*arrays)]
    traced = jax.jit(with_cpu_rules(products, *flat)).trace(*flat)
    expected = np.einsum(f"{lhs},{rhs}->{result}", x.astype(np.int64), w.astype(np.int64))
    for found in traced.lower().compile(CPU.xla_options(traced.jaxpr.jaxpr))(*flat):
        np.testing.assert_array_equal(found, expected.astype(dtype).T, strict=True)


@pytest.mark.on_a_cpu
@pytest.mark.parametrize("rows", [400, 1024])
def test_more_rows_than_weights_do_not_come_out_transposed(rows):
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-2, 3, (n, 128)).astype(np.float16) for n in (rows, 128))
    with jax.enable_x64(True):
        compiled = jax.jit(with_cpu_rules(lambda x, w: [x @ w], x, w, is_native=True))
        steps = compiled.trace(x, w).jaxpr.eqns
        np.testing.assert_array_equal(compiled(x, w)[0], np.float32(x) @ np.float32(w))
    assert all(y.aval.shape[-1:] != (rows,) for step in steps for y in step.outvars)
