"""What is known about an operand survives the way into a call, a loop or a branch."""

import numpy as np
import pytest

import popxl
from popxl import ops
from tests.lowering.helpers import graph_of, scratch_bytes
from tests.programs import load, run, store

pytestmark = pytest.mark.on_a_cpu
WIDTH = 512


def product(x, w):
    return x @ w


def by_calls(x, w):
    inner = graph_of(product, x, w)
    outer = graph_of(lambda x, w: ops.call(inner, ops.call(inner, x, w)[0], w), x, w)
    return ops.call(outer, ops.call(outer, x, w)[0], w)[0]


def by_a_loop(x, w):
    return ops.repeat(graph_of(product, x, w), 4, x, w)[0]


def by_a_branch(x, w):
    sides = graph_of(by_a_loop, x, w), graph_of(lambda x: x + 1, x)
    return ops.conditional(ops.sum(x * x) > 0, *sides, [x, w], [x])[0]


VIEWS = {
    "transposed": (np.float32, lambda w: w.T),
    "widened": (np.float16, lambda w: ops.cast(w, popxl.float32)),
    "both": (popxl.bfloat16.as_numpy(), lambda w: ops.cast(w, popxl.float32).T),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(
    "site", [by_calls, by_a_loop, pytest.param(by_a_branch, marks=pytest.mark.long)]
)
def test_a_product_reads_the_weight_behind_its_argument_in_place(site, view):
    (dtype, viewed), rng = VIEWS[view], np.random.default_rng(0)
    x, w = rng.integers(9, size=(1, WIDTH)).astype("f"), np.eye(WIDTH)[rng.permutation(WIDTH)]
    ir = popxl.Ir()
    with ir.main_graph:
        store(site(load(x)[1], viewed(popxl.variable(w.astype(dtype)))))
    assert scratch_bytes(ir) < w.size
    expected = x @ np.linalg.matrix_power(w if view == "widened" else w.T, 4)
    np.testing.assert_array_equal(
        run(lambda x, w: site(x, viewed(w)), x, w.astype(dtype)), expected
    )
