"""Values that XLA's rewrites, or popxl's own, have changed in random programs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal

import popxl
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
