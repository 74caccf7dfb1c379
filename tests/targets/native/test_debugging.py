"""Runs that must leave no trace, on tables that are given by address."""

import sys

import numpy as np
import pytest

import popart
import popxl
from benchmarks.measure import memory_mb
from popxl import ops
from tests.programs import load, store
from tests.targets.native.decoder import WIDTH, Decoder

pytestmark = [pytest.mark.on_a_cpu, pytest.mark.long]


@pytest.mark.parametrize("placement", ["folded", "mixed"])
def test_patched_entries_outlast_watch_profile_and_a_run_that_is_undone(placement):
    model = Decoder(4)
    with popxl.Session(model.ir, "cpu", placement=placement, check_nans=True) as session:
        for _ in range(2):
            model.check(session, 1)
            inputs = model.inputs(session, np.float32(1), 99)
            for (total,) in session.watch(model.total, inputs)[model.total]:
                expected = model.cache.sum((0, 1, 3))
                expected[99] = model.weights.sum()
                np.testing.assert_array_equal(total[0], expected)
            assert session.profile(inputs).seconds > 0
            with pytest.raises(popart.exception, match="(?s)`matmul` .* has been undone"):
                session.run(model.inputs(session, np.full(WIDTH, 1e20, np.float32), 98))
        model.check(session)
    model.check_caches(session)


@pytest.mark.skipif(sys.platform != "linux", reason="/proc")
def test_they_copy_only_the_entries_that_the_run_writes():
    entry, ir = np.ones((1024, 1024), np.float32), popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        weights, caches = (popxl.remote_buffer(entry.shape, popxl.float32, 32) for _ in range(2))
        for table in weights, caches:
            for i in range(table.entries):
                popxl.remote_variable(entry, table, i)
        (rows, x), (offsets, offset) = load(entry[:1]), load(np.int32(0))
        y, cache = x @ ops.remote_load(weights, offset), ops.remote_load(caches, offset)
        ops.dynamic_update_(cache, popxl.constant([5]), y, [0], [1], False)
        ops.remote_store(caches, offset, cache)
        sink = store(x @ cache)
    inputs = {rows: entry[:1], offsets: np.int32(7)}

    def debug(session):
        session.watch(y, inputs)
        session.profile(inputs)
        assert (session.run(inputs)[sink] == 1024 + 1023).all()

    session = popxl.Session(ir, "cpu", check_nans=True)
    with session:
        debug(session)  # The compiler's memory is not to be counted.
    with session:
        with open("/proc/self/clear_refs", "w") as peak:
            peak.write("5")
        before = memory_mb()
        debug(session)
        assert memory_mb() - before < 32  # Each table has 128.
