import ml_dtypes
import numpy as np
import pytest
import torch

import popxl
from popxl import ops
from tests.programs import PLACEMENTS, run, store
from tests.transforms.against_torch import POPXL, TORCH, check, normal
from tests.transforms.gradients import check_gradients


def test_values():
    def build(x):
        def step(carry, row):
            carry["sum"] = carry["sum"] + row[0] * x[0]
            return {"count": carry["count"] + 1, "sum": carry["sum"]}, [carry["sum"], None, row[1]]

        last, (sums, nothing, rows) = ops.scan(step, {"sum": 0.0, "count": 0}, (x, np.arange(3)))
        _, backwards = ops.scan(lambda c, row: (c + row, c), 0.0, x, reverse=True)
        doubled, none = ops.scan(lambda c, _: (c * 2, None), x, length=4)
        same, empty = ops.scan(lambda c, row: (c + row, c), x, x[:0])
        assert (nothing, none, empty.shape) == (None, None, (0, 3))
        return last["sum"], last["count"], sums, rows, backwards, doubled, same

    expected = [18, 3, [4, 10, 18], [0, 1, 2], [7, 4, 0], [32, 48, 64], [2, 3, 4]]
    assert [x.tolist() for x in run(build, np.float32([2, 3, 4]))] == expected


@pytest.mark.parametrize("reverse", [False, pytest.param(True, marks=pytest.mark.long)])
def test_gradients_of_carries_rows_and_what_is_closed_over(reverse):
    def loss(lib, p):
        def step(carry, x):
            a, b, fixed, _ = carry
            h = lib.tanh(a @ (p["w"] * 2).T + x["a"] * fixed)
            return (b, h, fixed, h), (h, h, a, x["b"], p["w"])

        first = p["a"], p["b"], p["a"], p["b"]
        (a, *_), ys = lib.scan(step, first, p["xs"], reverse=reverse)
        return lib.sum(a) + lib.sum(ys[0] * ys[1] * ys[2] * ys[3]) + lib.sum(ys[4][1])

    xs = {"a": normal(5, 2, 3), "b": normal(5, 2, 3, seed=1), "unused": normal(5)}
    check(loss, {"w": normal(3, 3), "a": normal(2, 3), "b": normal(2, 3, seed=1), "xs": xs})


@pytest.mark.long
@pytest.mark.parametrize("length", [1, 3])
def test_scans_nest_and_are_recomputed(length):
    def loss(lib, p):
        def inner(h, xs):
            return lib.scan(lambda h, x: (lib.tanh(h @ p[0] + x), h), h, xs, reverse=True)

        last, ys = lib.scan(lib.function(inner, recompute=True), p[1][0, 0], p[1])
        again, _ = lib.scan(inner, last, ys)
        return lib.sum(again * last)

    check(loss, [normal(3, 3), normal(length, 4, 2, 3)])


@pytest.mark.long
def test_autodiff_of_a_scan_in_a_repeat_and_of_an_empty_one():
    def fn(h, xs):
        def sweep(h, xs):
            h, _ = ops.scan(lambda h, x: (h + x, x), h, xs[:0])
            return ops.scan(lambda h, x: (ops.sin(h) * x, h), h, xs)

        return ops.repeat(popxl.gir().create_graph(sweep, h, xs), 2, h, xs)[0]

    def reference(h, xs):
        for _ in range(2):
            states = [h, *(h := np.sin(h) * x for x in xs)]
            xs = states[:-1]
        return h

    check_gradients(fn, reference, normal(3), normal(4, 3))


@pytest.mark.long
def test_streams_are_used_once_in_each_iteration_even_with_a_gradient():
    ir = popxl.Ir()
    ir.num_host_transfers = 3
    with ir.main_graph:
        factors = popxl.h2d_stream((), popxl.float32)
        products = popxl.d2h_stream((), popxl.float32)

        @popxl.function
        def step(c, _):
            ops.host_store(products, c)
            return c * (ops.host_load(factors) + 1), None

        grad = store(popxl.value_and_grad(lambda c: ops.scan(step, c, length=3)[0])(2.0)[1])
    with popxl.Session(ir) as session:
        outputs = session.run({factors: [1.0, 2.0, 3.0]})
    assert (outputs[products].tolist(), outputs[grad][0]) == ([2, 4, 12], 24)


def test_only_what_changes_is_saved_for_the_gradient():
    ir = popxl.Ir()
    with ir.main_graph:
        cell = popxl.function(lambda h, w: ops.tanh(h @ ops.exp(w).T * 2))

        def loss(w):
            step = lambda c, _: ((cell(c[0], c[1]) @ (w * w), c[1]), None)  # noqa: E731
            return ops.sum(ops.scan(step, (np.ones((2, 5)), w), length=7)[0][0])

        popxl.value_and_grad(loss)(popxl.variable(np.eye(5)))
    assert "[7, 2, 5]" in ir.listing()
    assert "[7, 5, 5]" not in ir.listing() and "[7]" not in ir.listing()


@pytest.mark.long
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_half_precision_gradient_is_summed_in_float32(dtype):
    def build(w, xs):
        return popxl.value_and_grad(
            lambda w: ops.sum(ops.scan(lambda *a: (None, a[1] * w), None, xs)[1])
        )(w)[1]

    assert (run(build, np.zeros(8, dtype), np.ones((8192, 8), dtype)) == 8192).all()


@pytest.mark.long
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_stacked_layers_on_replicas(placement):
    def loss(lib, p, x):
        return lib.sum(lib.scan(lambda h, w: (lib.tanh(h @ w @ p[1]), None), x, p[0])[0])

    params, x = [normal(3, 64, 64) / 8, normal(64, 64) / 8], normal(4, 16, 64)

    def build(x):
        _, grads = popxl.value_and_grad(lambda p: loss(POPXL, p, x))([*map(popxl.variable, params)])
        return map(ops.collectives.replicated_all_reduce, grads)

    found = run(build, np.float32(x), replicas=4, placement=placement)
    expected = torch.func.grad(lambda p: loss(TORCH, p, torch.tensor(x)))(
        [*map(torch.tensor, params)]
    )
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, [theirs] * 4, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("f", "carry", "xs", "length", "error", "message"),
    [
        (lambda c, x: c, 0.0, np.ones(2), None, TypeError, "must return a pair"),
        (lambda c, x: (x, x), 0, np.ones(2), None, TypeError, "int32.*before.*float32.*after"),
        (lambda c, x: (x, x), 0.0, np.ones((2, 2)), None, TypeError, r"shape \(2,\) after"),
        (lambda c, x: (x, x), None, np.ones(2), None, TypeError, "is None before"),
        (lambda c, x: ({"b": x}, x), {"a": 0.0}, np.ones(2), None, TypeError, r"lacks \['a'\]"),
        (None, 0.0, [np.ones(2), np.ones(3)], None, ValueError, r"`xs\[1\]` has a length of 3"),
        (None, 0.0, np.ones(2), 3, ValueError, "`length` is 3"),
        (None, 0.0, None, -1, ValueError, "not negative"),
        (None, 0.0, None, None, ValueError, "needs a `length`"),
        (None, 0.0, 1.0, None, ValueError, "is a scalar"),
    ],
)
def test_errors(f, carry, xs, length, error, message):
    with popxl.Ir().main_graph as main, pytest.raises(error, match=message):
        ops.scan(f, carry, xs, length)
    assert not main.called_graphs
