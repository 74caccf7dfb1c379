import functools
import itertools

import jax
import numpy as np
import pytest
from jax import lax

import popxl
from popxl import ops
from popxl.targets.cpu import matmuls
from tests.lowering.helpers import graph_of, scratch_bytes, with_cpu_rules
from tests.programs import run, store

# Batch axes are a and b, k is contracted, and the second operand is the matrix.
SIZES = {"a": 2, "b": 1, "k": 5, "m": 1, "r": 2, "s": 3, "n": 40}


def random(axes, dtype=np.float32):
    shape = [SIZES[axis] for axis in axes]
    return np.random.default_rng(len(axes)).integers(-4, 5, shape).astype(dtype)


def contractions(function, arrays):
    """Return the dimension numbers and the operands' shapes of each product in `function`."""
    return [
        (equation.params["dimension_numbers"], [x.aval.shape for x in equation.invars])
        for equation in jax.make_jaxpr(function)(*arrays).eqns
        if equation.primitive.name == "dot_general"
    ]


def dimension_numbers(lhs, rhs):
    batch = [axis for axis in "ba" if axis in lhs and axis in rhs]
    return tuple(tuple(tuple(map(x.index, axes)) for x in (lhs, rhs)) for axes in ("k", batch))


@pytest.mark.parametrize(
    ("rows", "matrix"),
    [("k", "kn"), ("mk", "kn"), ("rk", "skn"), ("kra", "askn"), ("mabk", "abkn"), ("rsk", "akn")],
)
def test_every_order_of_axes_gives_what_dot_general_does(rows, matrix, monkeypatch):
    attempts, rewrite = [], matmuls._with_few_rows
    monkeypatch.setattr(
        matmuls, "_with_few_rows", lambda *args: attempts.append(rewrite(*args)) or attempts[-1]
    )

    def products(x, stored, stored_axes, matrix_axes):
        w = lax.transpose(stored, [stored_axes.index(axis) for axis in matrix_axes])
        for operands, axes in ((x, w), (rows, matrix_axes)), ((w, x), (matrix_axes, rows)):
            yield lax.dot_general(*operands, dimension_numbers(*axes))

    # Pairs of the order in memory, and the order that the product is given.
    orders = list(itertools.permutations(matrix))
    stored_orders = [matrix, matrix[:-2] + "nk"]
    cases = [*itertools.product(stored_orders, orders[:: len(orders) // 6 + 1])]

    def all_products(x, *matrices):
        return [p for w, case in zip(matrices, cases, strict=True) for p in products(x, w, *case)]

    arrays = [random(rows), *(random(stored) for stored, _ in cases)]
    rewritten = with_cpu_rules(all_products, *arrays)
    both = jax.jit(lambda *arrays: (rewritten(*arrays), all_products(*arrays)))
    for found, expected in zip(*both(*arrays), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)
    assert sum(product is not None for product in attempts) >= 8


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int32])
@pytest.mark.parametrize("replicas", [1, 2])
def test_a_row_times_a_transposed_matrix(dtype, replicas):
    leading = "a" * (replicas > 1)
    x, w = random(leading + "mk", dtype), random(leading + "nk", dtype)
    found = run(lambda x, w: x @ w.T, x, w, replicas=replicas, placement="folded")
    np.testing.assert_array_equal(found, x @ w.mT, strict=True)


def test_the_output_type_is_that_of_the_sum():
    x, w = np.full((1, 4), 200, np.float16), np.full((32, 4), 200, np.float16)
    found = run(lambda x, w: ops.matmul(x, w.T, output_type=popxl.float32), x, w)
    np.testing.assert_array_equal(found, np.full((1, 32), 160_000, np.float32), strict=True)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rows", [1, 8])
def test_the_matrices_of_folded_replicas_are_not_copied(rows, transposed):
    def step(x, w):
        return ops.collectives.replicated_all_reduce(ops.tanh(x @ (w.T if transposed else w)))

    ir = popxl.Ir(4)
    matrices = np.ones((4, 256, 256), np.float32)
    with ir.main_graph:
        x = popxl.variable(np.ones((rows, 256), np.float32))
        w = popxl.variable(matrices, replica_grouping=ir.replica_grouping(group_size=1))
        store(ops.repeat(graph_of(step, x, w), 3, x, w)[0])
    assert scratch_bytes(ir) < matrices.nbytes / 4


def test_a_batch_of_one_does_not_hide_a_transpose():
    def scores(q, k):
        return q @ (k + 1).transpose((0, 1, 3, 2))

    q, k = random("bamk"), random("bank")
    np.testing.assert_array_equal(run(scores, q, k), q @ (k + 1).mT, strict=True)

    ir = popxl.Ir()
    with ir.main_graph:
        store(scores(popxl.variable(q), popxl.variable(k)))
    (product,) = [x for x in popxl.Session(ir).stablehlo().splitlines() if "dot_general" in x]
    assert "(tensor<2x40x5xf32>, tensor<2x5x1xf32>)" in product


@pytest.mark.parametrize(("lhs", "rhs"), [("ark", "arn"), ("arsk", "ars"), ("ar", "arkn")])
def test_leading_axes_are_contracted_as_one(lhs, rhs):
    leading = tuple(i for i, axis in enumerate(lhs) if axis in rhs)
    product = functools.partial(lax.dot_general, dimension_numbers=((leading, leading), ((), ())))
    arrays = random(lhs), random(rhs)
    rewritten = with_cpu_rules(product, *arrays)
    np.testing.assert_array_equal(rewritten(*arrays)[0], product(*arrays), strict=True)
    assert [numbers for numbers, _ in contractions(rewritten, arrays)] == [(((0,), (0,)), ((), ()))]


@pytest.mark.parametrize(("columns", "contracted"), [(100, 0), (300, 1)])
def test_the_small_operand_of_a_weights_gradient_is_transposed(columns, contracted):
    generator = np.random.default_rng(0)
    x, grad = (generator.integers(-4, 5, (70, n)).astype("f") for n in (90, columns))
    rewritten = with_cpu_rules(functools.partial(jax.numpy.einsum, "km,kn"), x, grad)
    np.testing.assert_array_equal(rewritten(x, grad)[0], x.T @ grad, strict=True)
    ((numbers, _),) = contractions(rewritten, (x, grad))
    assert numbers[0] == ((contracted,), (0,))


@pytest.mark.parametrize("rhs", ["ank", "nak", "akn", "asnk", "knsa"])
@pytest.mark.parametrize("lhs", ["amk", "samk"])
def test_contracted_axes_that_lie_apart_are_not_transposed_together(lhs, rhs):
    sizes = {"a": 3, "s": 2, "m": 20, "n": 24, "k": 200}
    batch = "s" * ("s" in lhs and "s" in rhs)
    numbers = tuple(tuple(tuple(map(x.index, axes)) for x in (lhs, rhs)) for axes in ("ak", batch))
    generator = np.random.default_rng(0)
    arrays = [generator.integers(-4, 5, [*map(sizes.get, x)]).astype("f") for x in (lhs, rhs)]
    rewritten = with_cpu_rules(
        functools.partial(lax.dot_general, dimension_numbers=numbers), *arrays
    )

    kept = batch + "".join(axis for axis in lhs + rhs if axis not in "ak" + batch)
    expected = np.einsum(f"{lhs},{rhs}->{kept}", *arrays)
    np.testing.assert_array_equal(rewritten(*arrays)[0], expected, strict=True)
    assert [len(contracted[0]) for (contracted, _), _ in contractions(rewritten, arrays)] == [1]


def test_a_sum_of_one_term_is_rounded_before_what_follows():
    x, y = np.random.default_rng(0).standard_normal((2, 611, 1), np.float32)
    w = np.float32([[0.7]])
    np.testing.assert_array_equal(run(lambda x, w, y: x @ w + y, x, w, y), x * w + y)
