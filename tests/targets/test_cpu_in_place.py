"""Updates in place stay right, and cost no more than the part that they change."""

import math
import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import popxl
from popxl import ops
from popxl.runtime.compile.compiler import obtain_executable
from popxl.targets.cpu.tuning import TUNING
from tests.lowering.helpers import computation, graph_of, scratch_bytes
from tests.programs import load, run, store

N = 4


def by_dynamic_update(t, row):
    return ops.dynamic_update(t, popxl.constant([1]), row, [0], [1], True)


def by_scatter(t, row):
    return ops.scatter(t, popxl.constant(np.ones((1, N), np.int32)), row)


def by_scatter_reduce(t, row):
    return ops.scatter_reduce(row, popxl.constant([1]), "max", t)


def by_sparse_accumulate(t, row):
    old = popxl.constant(np.arange(N, 2 * N, dtype=np.float32)[None])
    return ops.var_updates.sparse_accumulate_(t, row - old, popxl.constant([1]))


@pytest.mark.parametrize(
    "update", [by_dynamic_update, by_scatter, by_scatter_reduce, by_sparse_accumulate]
)
def test_a_patch_can_be_computed_from_what_it_overwrites(update):
    def build(x, identity):
        flat = x @ identity
        reversed_row = flat.flatten()[2 * N - 1 : N - 1 : -1].reshape((1, N))
        return update(flat.reshape((N, N)), reversed_row * 2 + 1)

    expected = np.arange(N * N, dtype=np.float32).reshape(N, N)
    x = expected.reshape(-1, 2 * N).copy()
    expected[1] = expected[1, ::-1] * 2 + 1
    assert_array_equal(run(build, x, np.eye(2 * N, dtype=np.float32)), expected)


def test_a_cache_with_a_unit_axis_is_updated_without_a_copy():
    def step(x, position, cache: popxl.TensorByRef):
        ops.dynamic_update_(cache, position, x, [2], [1], True)
        scores = x @ cache.transpose((0, 1, 3, 2))
        return ops.softmax(scores, -1) @ cache, position + 1

    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        cache = popxl.variable(np.zeros((1, 4, 1024, 64)))
        inputs = load(np.zeros((1, 4, 1, 64), "f"))[1], load(np.int32(0))[1], cache
        store(ops.repeat(graph_of(step, *inputs), 8, *inputs)[0])
    assert scratch_bytes(ir) < 4 * cache.nelms // 2


def test_remote_entries_are_not_all_loaded_at_once():
    ir, elements = popxl.Ir(), 1 << 16
    with ir.main_graph, popxl.in_sequence():
        for _ in range(8):
            buffer = popxl.remote_buffer((elements,), popxl.float32, 2)
            ops.remote_store(buffer, 0, ops.remote_load(buffer, 0) + 1)
    assert scratch_bytes(ir) < 3 * 4 * elements


def test_a_spread_weight_is_updated_without_a_copy():
    ir = popxl.Ir(2)
    with ir.main_graph, popxl.in_sequence():
        w, x = popxl.variable(np.zeros((64, 96))), load(np.zeros((8, 64), "f"))[1]
        w += ops.collectives.replicated_all_reduce(x.T @ (x @ w))
    hlo = obtain_executable(ir._program, computation(ir, devices=2)).compiled.as_text()
    assert "all-reduce(" in hlo and not re.search(r"64,96\]\S* copy\(", hlo)


def test_transfers_at_constant_offsets_share_their_kernels(monkeypatch):
    monkeypatch.setattr(TUNING, "addressed_bytes", math.inf)
    ir, rows = popxl.Ir(), np.arange(6 * N, dtype=np.float32).reshape(6, N)
    with ir.main_graph, popxl.in_sequence():
        buffer = popxl.remote_buffer((N,), popxl.float32, len(rows))
        for offset, row in enumerate(rows):
            ops.remote_store(buffer, offset, popxl.variable(row))
        fetch = graph_of(lambda offset: ops.remote_load(buffer, offset), popxl.constant(0))
        streams = [store(ops.call(fetch, popxl.constant(offset))[0]) for offset in (5, 3, 4)]
    with popxl.Session(ir, "cpu") as session:
        outputs = session.run()
    assert_array_equal([outputs[stream] for stream in streams], rows[[5, 3, 4]])
    hlo = obtain_executable(ir._program, computation(ir)).compiled.as_text()
    kernels = hlo[: hlo.index("ENTRY")]
    assert "dynamic-update-slice" in kernels and not re.search(r"constant\([34]\)", kernels)
