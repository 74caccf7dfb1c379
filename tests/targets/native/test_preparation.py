"""Weights that are laid out before the run give the same values, and never stale ones."""

import dataclasses
import gc
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import popxl
from popxl import ops, targets
from tests.lowering.helpers import graph_of, per_replica
from tests.programs import load, store
from tests.values.helpers import long

pytestmark = pytest.mark.on_a_cpu

ROWS, WIDTH = 50, 300
PANELS_BYTES = WIDTH * 320 * 4  # At most, since the columns are padded to whole panels.


def numbers(*shape, seed=0, dtype=np.float32):
    """They are small and sparse, so that even the half types hold their sums exactly."""
    rng = np.random.default_rng(seed)
    return (rng.integers(-1, 2, shape) * (rng.random(shape) < 0.2)).astype(dtype)


X, W, OTHER = numbers(ROWS, WIDTH), numbers(WIDTH, WIDTH, seed=1), numbers(WIDTH, WIDTH, seed=2)


class Program:
    """`build(x)` for an input like `x`."""

    def __init__(self, build, x=X, replicas=1):
        self.ir, self.x = popxl.Ir(replicas), np.stack([x] * replicas) if replicas > 1 else x
        with self.ir.main_graph, popxl.in_sequence():
            self.input, tensor = load(x)
            self.output = store(build(tensor))

    def run(self, session):
        return session.run({self.input: self.x})[self.output]

    def check(self, expected, copies):
        with popxl.Session(self.ir, "cpu") as session:
            for _ in range(2):
                assert_array_equal(np.float32(self.run(session)), np.float32(expected))
        if copies is not None:
            assert -(-session.report().prepared_bytes // PANELS_BYTES) == copies
        return session


def linear(**variable):
    program = Program(lambda x: x @ popxl.variable(W.copy(), name="w", **variable))
    (program.w,) = program.ir.main_graph.variables
    return program


@pytest.mark.parametrize("dtype", [np.float32, long(np.float16), ml_dtypes.bfloat16])
@pytest.mark.parametrize("is_transposed", [False, long(True)])
@pytest.mark.parametrize("shape", [(602, 70), long((257, 333)), long((1000, 53))])
def test_a_layer_with_a_bias_a_residual_and_an_activation(dtype, is_transposed, shape):
    shapes = (ROWS, shape[0]), shape, shape[1:]
    x, w, bias = (numbers(*shape, seed=i, dtype=dtype) for i, shape in enumerate(shapes))

    def layer(x):
        matrix = popxl.variable(w.T.copy()).T if is_transposed else popxl.variable(w)
        y = x @ matrix + 2 * popxl.variable(bias)
        return ops.relu(y + x @ matrix)

    expected = (2 * (np.float32(x) @ np.float32(w) + np.float32(bias))).clip(0)
    assert Program(layer, x).check(expected, None).report().prepared_bytes >= w.nbytes


def test_a_batch_norms_factors_leave_the_run():
    x, w = numbers(2, 32, 9, 9), numbers(40, 32, 3, 3, seed=1)
    scale, shift, mean = (numbers(40, seed=seed) + 2 for seed in range(3))
    variance = np.float32(4) ** numbers(40, seed=3)

    def layer(x):
        norm = map(popxl.variable, (scale, shift, mean, variance))
        return ops.batch_norm_inference(ops.conv(x, popxl.variable(w)), *norm, epsilon=0)

    y = torch.conv2d(torch.tensor(x), torch.tensor(w)).movedim(1, -1).numpy()
    expected = np.moveaxis((y - mean) * scale / np.sqrt(variance) + shift, -1, 1)
    assert "sqrt" not in Program(layer, x).check(expected, None).stablehlo()


def test_work_on_weights_leaves_the_run_and_a_constant_is_a_weight():
    a, b = numbers(WIDTH, 8, seed=3), numbers(8, WIDTH, seed=4)
    program = Program(lambda x: x @ (popxl.constant(W) + popxl.variable(a) @ popxl.variable(b)))
    assert "dot_general" not in program.check(X @ (W + a @ b), copies=1).stablehlo()
    Program(lambda x: x @ popxl.constant(W)).check(X @ W, copies=1)


def test_each_site_has_its_own_weights_and_each_weight_one_copy():
    def build(x):
        w, other = popxl.variable(W), popxl.variable(OTHER)
        layer = graph_of(lambda x, w: ops.sign(x @ w), x, w)
        twice = graph_of(lambda x, a, b: ops.call(layer, ops.call(layer, x, a)[0], b), x, w, w)
        (x,) = ops.repeat(twice, 2, x, w, other)
        return ops.call(twice, x, other, other)[0]

    expected = X
    for w in W, OTHER, W, OTHER, OTHER, OTHER:
        expected = np.sign(expected @ w)
    Program(build).check(expected, copies=2)


def test_what_a_loop_carries_or_one_site_computes_is_not_fixed():
    def carried(x):
        body = graph_of(lambda y, w, x: (y + x @ w, w + w), x, w := popxl.variable(W), x)
        return ops.repeat(body, 3, x, w, x)[0]

    def computed(x):
        layer = graph_of(lambda x, w: x @ w, x, w := popxl.variable(W))
        return ops.call(layer, x, w)[0] + ops.call(layer, x, w + x[0])[0]

    Program(carried).check(X + 7 * X @ W, copies=0)
    Program(computed).check(X @ W + X @ (W + X[0]), copies=0)


@pytest.mark.long
def test_a_graph_that_a_branch_runs_too():
    def build(x):
        w = popxl.variable(W)
        layer = graph_of(lambda x, w: x @ w + x @ popxl.constant(OTHER), x, w)
        (y,) = ops.conditional(ops.sum(x * x) > 0, layer, layer, [x, w], [-x, w])
        return y + ops.call(layer, x, w)[0]

    Program(build).check(2 * X @ (W + OTHER), copies=None)


@pytest.mark.long
@pytest.mark.parametrize("is_shared", [False, True])
def test_folded_replicas(is_shared):
    weights = np.stack([W, W if is_shared else OTHER])
    program = Program(
        lambda x: x @ (popxl.variable(W) if is_shared else per_replica(weights)), X, 2
    )
    program.x[1] = -X
    program.check(program.x @ weights, copies=2 - is_shared)


def test_every_change_by_the_host_reaches_the_next_run(tmp_path):
    program = linear()
    with popxl.Session(program.ir, "cpu") as session:
        assert_array_equal(program.run(session), X @ W)
        session.save_variables(tmp_path / "first")
        session.write_variable_data(program.w, OTHER)
        assert_array_equal(program.run(session), X @ OTHER)
        session.load_variables(tmp_path / "first")
        assert_array_equal(program.run(session), X @ W)
    session.write_variable_data(program.w, -W)
    with session:
        assert_array_equal(program.run(session), -X @ W)
    assert session.report().prepared_bytes


def test_a_weight_that_another_entry_point_writes_is_not_prepared():
    program = linear()
    with program.ir.entry_point("double"):
        program.w *= 2
    with popxl.Session(program.ir, "cpu") as session:
        for factor in 1, 2:
            assert_array_equal(program.run(session), factor * X @ W)
            session.run(entry_point="double")
    assert not session.report().prepared_bytes


def test_a_file_is_still_read_where_it_lies(tmp_path):
    file = np.memmap(tmp_path / "w", np.float32, "w+", shape=W.shape)
    program = Program(lambda x: x @ popxl.variable(file))
    with popxl.Session(program.ir, "cpu") as session:
        for w in W, OTHER:
            file[...] = w
            assert_array_equal(program.run(session), X @ w)


def test_a_detach_frees_the_copies():
    program = linear()
    with popxl.Session(program.ir, "cpu") as session:
        program.run(session)
        copy = weakref.ref(session._Session__entry_points[None]._prepared._results[0])
    gc.collect()
    assert copy() is None


def test_an_idle_entry_point_keeps_nothing_of_a_replaced_weight():
    program = linear()
    with popxl.Session(program.ir, "cpu") as session:
        program.run(session)
        prepared = session._Session__entry_points[None]._prepared
        old = [*prepared._sources, weakref.ref(prepared._results[0])]
        session.write_variable_data(program.w, OTHER)
        gc.collect()
        assert [each() for each in old] == [None, None]


def test_a_cached_executable_has_its_preparation(tmp_path, monkeypatch):
    monkeypatch.setenv("POPXL_CACHE_DIR", str(tmp_path))
    hits = [linear().check(X @ W, copies=1).report().cache_hit for _ in range(2)]
    assert hits == [False, True]


@pytest.mark.parametrize("limit", [W.nbytes - 1, W.nbytes + 1])
def test_weights_or_copies_beyond_the_limit_are_left_alone(limit, monkeypatch):
    monkeypatch.setattr(targets, "CPU", dataclasses.replace(targets.CPU, prepared_bytes=limit))
    linear().check(X @ W, copies=0)


@pytest.mark.long
def test_the_debugger_sees_new_weights():
    kept = []
    program = Program(lambda x: kept.append(x @ popxl.variable(W.copy())) or kept[0] + 1)
    (w,), inputs = program.ir.main_graph.variables, {program.input: X}
    with popxl.Session(program.ir, "cpu") as session:
        for data in W, OTHER:
            session.write_variable_data(w, data)
            assert_array_equal(session.watch(kept, inputs)[kept[0]][0][0], X @ data)
        assert "matmul" in str(session.profile(inputs))
