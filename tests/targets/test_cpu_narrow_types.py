"""A row of a bfloat16 or float8 buffer is written, or read, without a pass over the buffer."""

import re

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import popxl
from popxl import ops
from popxl.runtime.compile.compiler import obtain_executable
from tests.lowering.helpers import computation, graph_of, scratch_bytes
from tests.programs import load, run, store
from tests.values.helpers import long

BFLOAT16 = ml_dtypes.bfloat16
ROWS, COLUMNS = 500, 96


def table_of(dtype, seed=0, shape=(ROWS, COLUMNS)):
    values = np.random.default_rng(seed).integers(-8, 9, shape).astype(np.float32)
    if dtype is popxl.bfloat16:
        return values.astype(BFLOAT16)
    return popxl.fp8_utils.host_pow2scale_cast_to_fp8(values, dtype, 0)


def directly(table, row, at):
    ops.dynamic_update_(table, at, row, [0], [1], True)


def through_views(table, row, at):
    flat = table.reshape_((ROWS * COLUMNS,))
    ops.dynamic_update_(flat, at * COLUMNS, row.reshape((COLUMNS,)), [0], [COLUMNS], True)


def into_a_slice(table, row, at):
    ops.var_updates.copy_var_update_(ops.slice_(table, 5, 6), row)


def in_calls_in_a_loop(table, row, at):
    def write(table: popxl.TensorByRef, row, at):
        directly(table, row, at)

    def step(table: popxl.TensorByRef, row, at):
        callee = graph_of(write, table, row, at)
        ops.call(callee, table, row, at)
        ops.call(callee, table, row, at * 1)

    ops.repeat(graph_of(step, table, row, at), 3, table, row, at)


@pytest.mark.parametrize("dtype", [popxl.bfloat16, long(popxl.float8_143), long(popxl.float8_152)])
@pytest.mark.parametrize("write", [directly, through_views, into_a_slice, in_calls_in_a_loop])
def test_a_row_of_a_variable_is_written_in_place(dtype, write):
    ir, expected, row = popxl.Ir(), table_of(dtype), table_of(dtype, 1, (1, COLUMNS))
    with ir.main_graph, popxl.in_sequence():
        table = popxl.variable(expected.copy(), dtype)
        write(table, popxl.variable(row, dtype), popxl.variable(np.int32([5])))
    with popxl.Session(ir, "cpu") as session:
        session.run()
    expected[5] = row[0]
    assert_array_equal(session.get_tensor_data(table), expected, strict=True)

    hlo = obtain_executable(ir._program, computation(ir)).compiled.as_text()
    whole = rf"\[({ROWS},{COLUMNS}|{ROWS * COLUMNS})\]\S* (convert|bitcast-convert|copy)\("
    assert not re.search(whole, hlo)


@pytest.mark.parametrize("placement", ["folded", long("spread"), long("mixed")])
def test_each_replica_writes_its_own_cache_and_attends_to_it(placement):
    def step(total, at, x, cache: popxl.TensorByRef):
        directly(cache, x, at)
        return total + ops.matmul(x, cache.T, output_type=popxl.float32), at + 1

    def decode(x, at):
        operands = popxl.constant(np.zeros((1, ROWS), np.float32)), at, x, popxl.variable(start)
        return ops.repeat(graph_of(step, *operands), 3, *operands)[0], operands[-1]

    start, xs = table_of(popxl.bfloat16), table_of(popxl.bfloat16, 1, (4, 1, COLUMNS))
    starts = np.int32([[0], [7], [8], [ROWS - 3]])
    totals, caches = run(decode, xs, starts, replicas=4, placement=placement)
    for x, (at,), total, cache in zip(xs.astype("f"), starts, totals, caches, strict=True):
        expected, sums = start.astype("f"), 0
        for position in range(at, at + 3):
            expected[position] = x[0]
            sums += x @ expected.T
        assert_array_equal(total, sums)
        assert_array_equal(cache, expected.astype(BFLOAT16), strict=True)


def test_entry_points_share_a_buffer_that_only_one_of_them_patches():
    ir, expected = popxl.Ir(), table_of(popxl.bfloat16)
    with ir.main_graph:
        table = popxl.variable(expected.copy())
    with ir.entry_point("add"):
        ones = popxl.constant(np.ones((2, COLUMNS), BFLOAT16))
        ops.var_updates.sparse_accumulate_(table, ones, popxl.constant([5, 5]))
    with ir.entry_point("read"):
        doubled = table + table
        stream = store(doubled)
    with popxl.Session(ir, "cpu") as session:
        session.run(entry_point="add")
        expected[5] += BFLOAT16(2)
        assert_array_equal(session.run(entry_point="read")[stream], expected + expected)
        watched = session.watch(doubled, entry_point="read")
        assert_array_equal(watched[doubled][0][0], expected + expected)
        session.write_variable_data(table, -expected)
        assert_array_equal(session.run(entry_point="read")[stream], -expected - expected)


def test_a_lookup_in_a_loop_makes_no_copy_of_the_table():
    def step(total, at, table):
        return total + ops.gather(table, at, zero_OOR=True), at + 1

    ir, table = popxl.Ir(), table_of(popxl.bfloat16)
    with ir.main_graph:
        at, start = load(np.int32([0, 0]))
        operands = popxl.constant(np.zeros((2, COLUMNS), BFLOAT16)), start, popxl.variable(table)
        totals = store(ops.repeat(graph_of(step, *operands), 3, *operands)[0])
    with popxl.Session(ir, "cpu") as session:
        found = session.run({at: np.int32([4, ROWS - 1])})[totals]
    assert_array_equal(found, np.stack([table[4:7].sum(0), table[-1]]), strict=True)
    assert scratch_bytes(ir) < table.nbytes / 4


@pytest.mark.parametrize("dtype", [popxl.bfloat16, long(popxl.float8_152)])
@pytest.mark.parametrize("rows", [3, ROWS])
def test_streams_and_remote_buffers_pass_each_row_on_bit_for_bit(dtype, rows):
    ir, size = popxl.Ir(), dtype._native.itemsize
    ir.num_host_transfers = rows
    bits = np.arange(-rows * COLUMNS, 0).astype(f"u{size}").reshape(rows, COLUMNS)  # With NaNs.
    with ir.main_graph:
        source, sink = popxl.h2d_stream((COLUMNS,), dtype), popxl.d2h_stream((COLUMNS,), dtype)
        buffer = popxl.remote_buffer((COLUMNS,), dtype, rows)

        def stash(at):
            ops.remote_store(buffer, at, ops.host_load(source))
            return at + 1

        def fetch(at):
            ops.host_store(sink, ops.remote_load(buffer, at - 1))
            return at - 1

        with popxl.in_sequence():
            at = popxl.constant(0, popxl.int32)
            (at,) = ops.repeat(graph_of(stash, at), rows, at)
            ops.repeat(graph_of(fetch, at), rows, at)
    with popxl.Session(ir, "cpu") as session:
        found = session.run({source: bits.view(dtype.as_numpy())})[sink]
    assert_array_equal(found.view(bits.dtype), bits[::-1], strict=True)

    hlo = obtain_executable(ir._program, computation(ir)).compiled.as_text()
    assert not re.search(rf"\[{rows},{COLUMNS}\]\S* (convert|bitcast-convert)\(", hlo)
