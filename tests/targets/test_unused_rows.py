"""A program that keeps a few rows of a product computes only those."""

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.errors import ApplicationRuntimeError
from popxl.lowering.computation import tracing_settings
from popxl.lowering.pipeline import optimise
from popxl.ops import collectives
from popxl.ssa.ir import all_steps
from popxl.targets import CPU, GPU
from popxl_addons.ops.replicated_all_reduce_TP import replicated_all_reduce_identical_inputs
from tests.lowering.helpers import graph_of, lowered
from tests.programs import load, run, store
from tests.values.helpers import long

BATCH, TOKENS, WIDTH, WORDS = 2, 48, 32, 200
rng = np.random.default_rng(0)
X = rng.normal(size=(BATCH * TOKENS, WIDTH)).astype(np.float32)
W = rng.normal(0, 0.2, (WIDTH, WORDS)).astype(np.float32)
LAST = np.int32([5, 47])


def rows_multiplied(build, *arrays, replicas=1, devices=1, target=CPU):
    """Return how many rows each product of the compiled program has."""
    ir = popxl.Ir(replicas)
    with ir.main_graph, popxl.in_sequence():
        results = build(*(load(a[0] if replicas > 1 else a)[1] for a in arrays))
        for result in results if isinstance(results, tuple) else [results]:
            store(result)
    with tracing_settings(target):
        steps = all_steps(optimise(lowered(ir, devices), target))
    return [s.inputs[0].nelms // WIDTH for s in steps if s.op.name in ("matmul", "einsum")]


def head(x, w):
    normal = ops.layer_norm(x, w[:, 0], w[:, 1])
    return ops.tanh(replicated_all_reduce_identical_inputs(normal) @ w + w[0]) * 3


def head_in_numpy(x, w):
    x, w = np.float64(x), np.float64(w)
    normal = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    return np.tanh((normal * w[:, 0] + w[:, 1]) @ w + w[0]) * 3


def by_batch(t):
    return t.reshape((BATCH, TOKENS, -1))


def in_each_sequence(t, i):
    return by_batch(t)[np.arange(BATCH), i]


# The lookup in popxl, that in NumPy if it is written differently, and how many rows it takes.
LOOKUPS = {
    "scalar": (lambda t, i: t[i[0]], None, 1),
    "flat": (lambda t, i: t[i + np.int32([0, TOKENS])], None, 2),
    "repeated": (lambda t, i: t[[[3, 3], [-1, 3]]], None, 4),
    "slice": (lambda t, i: by_batch(t)[:, -1, 7:190:2], None, 2),
    "reversed": (lambda t, i: by_batch(t)[::-1, 40:10:-3], None, 20),
    "later axis": (lambda t, i: by_batch(t)[:, i], None, 4),
    "two axes": (in_each_sequence, None, 2),
    "window": (
        lambda t, i: ops.dynamic_slice(t, i[:1], [0], [3], False),
        lambda t, i: t[5:8],
        3,
    ),
    "window of each": (
        lambda t, i: ops.dynamic_slice(by_batch(t), i.reshape((2, 1)), [1], [1], False)[:, 0],
        in_each_sequence,
        2,
    ),
    "along an axis": (
        lambda t, i: ops.take_along_axis(by_batch(t), i.reshape((2, 1, 1)), 1)[:, 0],
        in_each_sequence,
        2,
    ),
    "groups": (lambda t, i: ops.groupedgather(by_batch(t), i, 1, 2), in_each_sequence, 2),
}


@pytest.mark.parametrize("target", [CPU, long(GPU)], ids=["cpu", "gpu"])
@pytest.mark.parametrize("name", LOOKUPS)
def test_every_kind_of_lookup_moves(name, target):
    lookup, _, rows = LOOKUPS[name]
    found = rows_multiplied(lambda x, w, i: lookup(head(x, w), i), X, W, LAST, target=target)
    assert found == [rows]


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(popxl.float32, 1e-4), long(popxl.float16, 0.02), long(popxl.bfloat16, 0.1)],
)
def test_every_kind_of_lookup_gives_its_rows(dtype, tolerance):
    x, w = (a.astype(dtype.as_numpy()) for a in (X, W))
    found = run(lambda x, w, i: [f(head(x, w), i) for f, _, _ in LOOKUPS.values()], x, w, LAST)
    for (name, (lookup, in_numpy, _)), rows in zip(LOOKUPS.items(), found, strict=True):
        expected = (in_numpy or lookup)(head_in_numpy(x, w), LAST)
        np.testing.assert_allclose(np.float64(rows), expected, atol=tolerance, err_msg=name)


@popxl.custom_op
def over_the_count(t):
    return t / len(t)


SEED = np.uint32([1, 2])
# What follows the product, and whether a lookup can pass it.
BETWEEN = {
    "softmax": (lambda t: ops.log_softmax(ops.softmax(t, 1), -1), True),
    "centring": (lambda t: t - ops.max(t, 1, keepdims=True), True),
    "casts": (lambda t: ops.cast(ops.cast(t * 9, popxl.int32), popxl.float32), True),
    "gating": (lambda t: ops.concat([ops.gelu(t[:, :99]) * t[:, 99:198], t], 1), True),
    "positions": (lambda t: (by_batch(t) + W[0] * X[:TOKENS, :1]).reshape(t.shape), True),
    "per sequence": (lambda t: (by_batch(t) / X[:BATCH, :1, None]).reshape(t.shape), True),
    "heads": (lambda t: t.reshape((96, 4, 50)).transpose((2, 0, 1)).transpose((1, 0, 2)), True),
    "rms": (lambda t: ops.rms_norm(t, popxl.constant(W[0])), True),
    "columns": (lambda t: ops.softmax(t, 0, flatten=False), False),
    "batch mean": (lambda t: t - ops.mean(t, 0), False),
    "running sum": (lambda t: ops.cumsum(t, 0), False),
    "triangle": (ops.tril, False),
    "dropout": (lambda t: ops.dropout(t, popxl.constant(SEED), 0.5), False),
    "other rows": (lambda t: t.reshape((64, 300)), False),
    "time major": (lambda t: by_batch(t).transpose((1, 0, 2)).reshape(t.shape), False),
    "no broadcast": (lambda t: ops.broadcast_to(t, t.shape), False),
    "custom, by rows": (over_the_count, True),
    "custom": (popxl.custom_op(lambda t: t[::-1] * t), False),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_a_lookup_passes_only_what_works_row_by_row(name):
    between, passes = BETWEEN[name]
    found = rows_multiplied(lambda x, w, i: between(x @ w)[i], X, W, LAST)
    assert found == [2 if passes else len(X)]


@pytest.mark.long
def test_the_rows_are_those_of_the_whole_tensor():
    def build(x, w, i):
        return [t for f, _ in BETWEEN.values() for t in (f(x @ w)[i + 9], f(x @ w))]

    results = run(build, X, W, LAST)
    for name, rows, whole in zip(BETWEEN, results[::2], results[1::2], strict=True):
        np.testing.assert_allclose(rows, whole[LAST + 9], 1e-4, 1e-4, err_msg=name)


def test_a_residual_block_and_an_einsum_are_passed():
    def build(x, w, i):
        x = x @ w[:, :WIDTH]
        x = x + ops.relu(x @ w[:, -WIDTH:])
        return ops.einsum("...d,dv->...v", by_batch(x), w)[:, i]

    x = X @ W[:, :WIDTH]
    expected = by_batch((x + np.maximum(x @ W[:, -WIDTH:], 0)) @ W)[:, LAST]
    assert rows_multiplied(build, X, W, LAST) == [4, 4, 4]
    np.testing.assert_allclose(run(build, X, W, LAST), expected, atol=1e-4)


def test_a_product_that_is_read_elsewhere_is_computed_once():
    def build(x, w, i):
        hidden = x @ w[:, :WIDTH]
        return (hidden @ w)[i], hidden

    assert rows_multiplied(build, X, W, LAST) == [len(X), 2]
    assert rows_multiplied(lambda x, w: (x @ w)[1:], X, W) == [len(X)]


def test_an_index_out_of_range_still_raises_or_gives_zeros():
    indices = np.int32([7, 96, -1])
    with pytest.raises(ApplicationRuntimeError, match="96"):
        run(lambda x, w, i: head(x, w)[i], X, W, indices)

    def build(x, w, i):
        return ops.gather(head(x, w), i, zero_OOR=True)

    x = np.where(np.arange(len(X))[:, None] == 7, X, np.nan).astype(np.float32)
    expected = [head_in_numpy(X, W)[7], np.zeros(WORDS), np.zeros(WORDS)]
    assert rows_multiplied(build, x, W, indices) == [3]
    np.testing.assert_allclose(run(build, x, W, indices), expected, atol=1e-4)


def test_graphs_with_several_callers_are_seen_through():
    def build(x, w, i):
        inner = graph_of(head, x, w)
        outer = graph_of(lambda x, w: ops.call(inner, x, w)[0] + 1, x, w)
        choose = graph_of(lambda t, i: t[i], outer.outputs[0].spec, i)
        return tuple(ops.call(choose, *ops.call(outer, t, w), i)[0] for t in (x, -x))

    assert rows_multiplied(build, X, W, LAST) == [2, 2]
    expected = [head_in_numpy(x, W)[LAST] + 1 for x in (X, -X)]
    np.testing.assert_allclose(run(build, X, W, LAST), expected, atol=1e-4)


def test_the_gradient_of_the_rows_is_kept():
    def build(x, w, i):
        return popxl.value_and_grad(lambda w: ops.sum((x @ w)[i]))(w)

    loss, grad = run(build, X, W, LAST)
    np.testing.assert_allclose(loss, (X @ W)[LAST].sum(), 1e-4)
    np.testing.assert_allclose(grad, X[LAST].sum(0)[:, None] * np.ones(WORDS), atol=1e-5)


def pairs(stride):
    return popxl.gir().replica_grouping(stride=stride, group_size=2)


def side_by_side(t):
    stack = collectives.replicated_all_gather(t, output_shape="new_axis")
    return stack.transpose((1, 0, 2)).reshape((len(X), -1))


# Each takes one replica's product, and in NumPy those of all four.
COLLECTIVES = {
    "sum": (collectives.replicated_all_reduce, lambda ts: [ts.sum(0)] * 4),
    "max of pairs": (
        lambda t: collectives.replicated_all_reduce(t, "max", pairs(2)),
        lambda ts: [*np.maximum(ts[:2], ts[2:])] * 2,
    ),
    "columns": (lambda t: collectives.replicated_all_gather(t, 1), lambda ts: [np.hstack(ts)] * 4),
    "stack": (side_by_side, lambda ts: [np.hstack(ts)] * 4),
}
NOT_PASSED = {
    "rows": (collectives.replicated_all_gather, lambda ts: [np.vstack(ts)] * 4),
    "two groupings": (
        lambda t: collectives.replicated_all_reduce(
            collectives.replicated_all_reduce(t, "add", pairs(1)), "add", pairs(2)
        ),
        lambda ts: [ts.sum(0)] * 4,
    ),
}
XS, WS = (rng.normal(0, 0.5, (4, *a.shape)).astype(np.float32) for a in (X, W))
OWN = np.int32([[3], [90], [3], [41]])


@pytest.mark.parametrize("devices", [1, 2, 4])
@pytest.mark.parametrize("name", COLLECTIVES)
def test_a_collective_needs_only_the_rows_that_its_group_wants(name, devices):
    collective, _ = COLLECTIVES[name]

    def rows(lookup):
        def build(x, w, i):
            return lookup(collective(ops.relu(x @ w)), i)

        return rows_multiplied(build, XS, WS, OWN, replicas=4, devices=devices)

    assert rows(lambda t, i: t[-1]) == [1]
    assert rows(lambda t, i: t[i]) == [2 if "pairs" in name else 4]


@pytest.mark.parametrize("placement", ["mixed", long("spread"), long("folded")])
def test_the_members_of_a_collective_may_want_different_rows(placement):
    cases = COLLECTIVES | NOT_PASSED

    def build(x, w, i):
        return [collective(x @ w)[key] for collective, _ in cases.values() for key in (i, -1)]

    results = iter(run(build, XS, WS, OWN, replicas=4, placement=placement))
    for name, (_, in_numpy) in cases.items():
        wholes = np.array(in_numpy(XS @ WS))
        expected = wholes[np.arange(4)[:, None], OWN], wholes[:, -1]
        for wanted in expected:
            np.testing.assert_allclose(next(results), wanted, atol=1e-4, err_msg=name)
