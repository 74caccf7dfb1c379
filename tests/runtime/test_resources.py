"""Sessions leak nothing, and share a process with threads."""

import gc
import mmap
import os
import sys
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest

import popxl
from popxl import ops
from popxl._base import heap
from tests.programs import load, store
from tests.runtime.models import KINDS, assert_same_bits, device_arrays, growing, summer


def large_device_arrays():
    return sum(array.nbytes >= 1000 for array in device_arrays())


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.long
@pytest.mark.parametrize("end", ["exit", "drop"])
def test_device_memory_is_freed_at_once(no_collector, end):
    ir, before = popxl.Ir(2), large_device_arrays()
    with ir.main_graph, popxl.in_sequence():
        for kind in KINDS:
            growing(kind, np.zeros(1000, "f"), 1)
    session = popxl.Session(ir).__enter__()
    session.run()
    session.weights_to_host()
    assert large_device_arrays() > before
    if end == "exit":
        session.__exit__(None, None, None)
    else:
        del session
    assert large_device_arrays() == before


@pytest.mark.long
@pytest.mark.parametrize("placement", ["folded", "spread"])
def test_nothing_keeps_a_dropped_program_alive(placement):
    def use():
        ir = popxl.Ir(2)
        with ir.main_graph, popxl.in_sequence():
            w = popxl.variable(np.ones((4, 4), "f"))
            square = ir.create_graph(lambda x: x @ x + np.ones((4, 4), "f"), w)
            (y,) = ops.repeat(square, 2, *ops.call(square, w))
            w += ops.collectives.replicated_all_reduce(y)
        with popxl.Session(ir, placement=placement) as session:
            session.run()
        session.report()
        return weakref.ref(ir)

    alive = use()
    gc.collect()
    assert alive() is None


@pytest.mark.long
def test_many_runs_allocate_nothing_that_lasts():
    model = summer()
    with popxl.Session(model.ir) as session:
        model.step(session)
        gc.collect()
        objects, arrays = sys.getallocatedblocks(), len(device_arrays())
        for _ in range(10_000):
            model.step(session)
        gc.collect()
        assert sys.getallocatedblocks() < objects + 1000 and len(device_arrays()) <= arrays
        assert session.get_tensor_data(model.count) == 10_001


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
@pytest.mark.long
def test_many_sessions_leave_no_executables_threads_or_files(tmp_path, monkeypatch):
    monkeypatch.setenv("POPXL_CACHE_DIR", str(tmp_path))

    def usage_after(sessions):
        for i in range(sessions):
            model = summer(np.zeros(1 + i % 5, "f"))
            with popxl.Session(model.ir) as session:
                model.step(session)
        del model, session
        gc.collect()
        executables = jax.devices("cpu")[0].client.live_executables()
        return len(executables), *(len(os.listdir(f"/proc/self/{d}")) for d in ("task", "fd"))

    before = usage_after(2)
    assert all(np.less_equal(usage_after(200), before))


def test_transfers_and_checkpoints_make_no_third_copy(tmp_path):
    ir, data = popxl.Ir(), np.zeros(1 << 20, "f")
    with ir.main_graph:
        variables = [growing("plain", data, 1) for _ in range(6)]
    session = popxl.Session(ir)
    tracemalloc.start()
    try:
        with session:
            session.run()
            session.save_variables(tmp_path / "weights")
            session.write_variables_data(dict.fromkeys(variables, data))
            session.load_variables(tmp_path / "weights")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1.5 * data.nbytes


def test_an_irregular_grouping_needs_no_copy_for_each_member():
    rng, replicas = np.random.default_rng(0), 256
    labels = np.concatenate([range(4), rng.permutation(np.arange(replicas - 4) % 4)])
    data = rng.integers(-9, 9, (replicas, 1024)).astype(np.float32)
    ir = popxl.Ir(replicas)
    with ir.main_graph:
        stream, x = load(data[0])
        group = ir.replica_grouping_from_assignments(labels.tolist())
        output = store(ops.collectives.replicated_all_reduce(x, group=group))
    with popxl.Session(ir, placement="mixed") as session:
        totals = session.run({stream: data})[output]
    np.testing.assert_array_equal(totals, [data[labels == label].sum(0) for label in labels])
    assert session.report().temporary_bytes < 8 * data.nbytes


@pytest.mark.long
def test_threads_compile_and_run_at_once(tmp_path, monkeypatch):
    monkeypatch.setenv("POPXL_CACHE_DIR", str(tmp_path))
    shared = summer()
    common = popxl.Session(shared.ir).__enter__()

    def work(model):
        with popxl.Session(model.ir, placement="spread") as session:
            for _ in range(50):
                model.step(session)
                shared.step(common)
                common.get_tensor_data(shared.total)
        return int(session.get_tensor_data(model.count))

    def reduce(amount):
        total = popxl.variable(np.zeros(2, "f"))
        total += ops.collectives.replicated_all_reduce(amount)

    models = [summer(replicas=replicas, then=reduce) for replicas in (1, 2, 4, 4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, models)) == [50] * 4
    assert common.get_tensor_data(shared.count) == 200


@pytest.mark.skipif(not heap.is_glibc(), reason="concerns glibc's allocator")
@pytest.mark.parametrize("placement", ["folded", "spread"])
def test_a_variable_of_zeros_takes_memory_only_where_it_is_written(placement):
    def resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    ir, shape = popxl.Ir(2), (4099, 8191)
    with ir.main_graph, popxl.in_sequence():
        cache = popxl.variable(np.zeros(shape, "f"))
        row = popxl.variable(np.ones((1, shape[1]), "f"))
        ops.dynamic_update_(cache, popxl.variable([2000]), row, [0], [1], True)
    session, before = popxl.Session(ir, placement=placement), resident_bytes()
    with session:
        session.run()
        assert resident_bytes() - before < cache.nelms  # A quarter of its size.
    sums = session.get_tensor_data(cache).sum(1)
    assert sums[2000] == sums.sum() == shape[1]


def test_a_large_variable_that_is_zero_but_for_one_bit_keeps_it():
    data = np.zeros((2, 100_003), "f")
    data[0, -1], data[1, 50_000] = 1e-45, -0.0
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        variables = [popxl.variable(row) for row in data]
        streams = list(map(store, variables))
        for variable in variables:
            variable += 1
    with popxl.Session(ir) as session:
        outputs = session.run()
    assert_same_bits(np.stack([outputs[stream] for stream in streams]), data)
