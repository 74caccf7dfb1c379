"""A run that goes wrong names the op and the user's line, and leaves the Session usable."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import popxl
from popxl import ops
from popxl.errors import ApplicationRuntimeError, PopartRuntimeError
from popxl.ops.collectives import replicated_all_gather, replicated_all_reduce
from tests.lowering.helpers import graph_of, here, nothing
from tests.programs import PLACEMENTS, load, store


@pytest.mark.parametrize("op", ["host_load", "host_store"])
def test_an_overrun_with_fixed_trip_counts_is_raised_before_anything_runs(op):
    ir = popxl.Ir()
    ir.num_host_transfers = 5
    with ir.main_graph, popxl.in_sequence():
        counter = popxl.variable(0)
        counter += 1
        stream = (popxl.h2d_stream if op == "host_load" else popxl.d2h_stream)((), popxl.int32, "s")

        def body(t):
            operands = [stream] if op == "host_load" else [stream, t]
            getattr(ops, op)(*operands)
            getattr(ops, op)(*operands)

        line = here(-2)
        ops.repeat(graph_of(body, counter), 3, counter)
    with popxl.Session(ir) as session:
        inputs = {s: np.zeros(5, np.int32) for s in session.expected_inputs()}
        with pytest.raises(PopartRuntimeError, match=f"^`{op}` at {line}: .*'s'.*Nothing has run"):
            session.run(inputs)
        session.weights_to_host()
        assert session.get_tensor_data(counter) == 0


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_an_overrun_in_a_branch_is_raised_only_if_some_replica_takes_it(placement):
    ir = popxl.Ir(4)
    with ir.main_graph, popxl.in_sequence():
        flags, flag = load(np.array(True))
        out = store(popxl.constant(7))
        line, again = here(), graph_of(lambda: ops.host_store(out, popxl.constant(8)))
        ops.conditional(flag, again, nothing())
    with popxl.Session(ir, placement=placement) as session:
        with pytest.raises(PopartRuntimeError, match=f"^`host_store` at {line}: .*partly updated"):
            session.run({flags: np.arange(4) == 3})
        assert_array_equal(session.run({flags: np.zeros(4, bool)})[out], [7] * 4)


def scaled_cast(replicas=1):
    ir = popxl.Ir(replicas)
    with ir.main_graph:
        (scales, scale), x = load(np.int32(0)), popxl.constant(1.0)
        line, y = here(), ops.pow2scale_cast_to_fp8(x, scale, popxl.float8_143)
        return (
            ir,
            scales,
            store(ops.pow2scale_cast_from_fp8(y, popxl.constant(0), popxl.float32)),
            line,
        )


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_a_float8_scale_out_of_range(placement):
    ir, scales, out, line = scaled_cast(4)
    with popxl.Session(ir, placement=placement) as session:
        for bad in (32, -33):
            with pytest.raises(ApplicationRuntimeError, match=f"to_fp8` at {line}: .* is {bad},"):
                session.run({scales: np.array([31, -32, bad, 0], np.int32)})
        assert_array_equal(session.run({scales: np.arange(4, dtype=np.int32)})[out], [1, 2, 4, 8])


def test_the_check_of_float8_scales_can_be_turned_off():
    ir, scales, out, _ = scaled_cast()
    ir.options.throwIfLog2ScaleTensorNotInRange = False
    with popxl.Session(ir) as session:
        assert session.run({scales: np.int32(-40)})[out] == 0


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize(("dtype", "bad"), [(np.int32, -1), (np.uint32, 2**32 - 1)])
def test_a_store_out_of_range_damages_no_entry(placement, dtype, bad):
    ir = popxl.Ir(4)
    with ir.main_graph:
        buffer = popxl.remote_buffer((), popxl.int32, 2)
        entries = [
            popxl.remote_variable(i, buffer, i, retrieval_mode="all_replicas") for i in (0, 1)
        ]
        offsets, offset = load(dtype(0))
        line, _ = here(), ops.remote_store(buffer, offset, popxl.constant(9))
    with popxl.Session(ir, placement=placement) as session:
        with pytest.raises(PopartRuntimeError, match=f"^`remote_store` at {line}: .* is {bad},"):
            session.run({offsets: np.array([0, bad, 2, 1], dtype)})
        assert_array_equal(session.get_tensor_data(entries[0]), [9, 0, 0, 0])
        assert_array_equal(session.get_tensor_data(entries[1]), [1, 1, 1, 9])
        session.run({offsets: np.ones(4, dtype)})
        assert_array_equal(session.get_tensor_data(entries[1]), [9] * 4)


def test_the_first_fault_of_a_run_is_the_one_raised():
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        buffer, (offsets, offset) = popxl.remote_buffer((), popxl.int32, 2), load(np.int32(0))
        line, entry = here(), ops.remote_load(buffer, offset)
        ops.remote_store(buffer, offset + 1, entry)
    with popxl.Session(ir) as session, pytest.raises(PopartRuntimeError, match=f"{line}: .* is 2,"):
        session.run({offsets: np.int32(2)})


@pytest.mark.long
def test_a_constant_offset_out_of_range_is_raised_only_where_it_would_run():
    def session_that_repeats(count):
        ir = popxl.Ir()
        with ir.main_graph:
            buffer = popxl.remote_buffer((), popxl.int32, 2)
            graph = graph_of(lambda: ops.remote_store(buffer, 2, popxl.constant(1)))
            ops.conditional(popxl.variable(False), graph, nothing())
            ops.repeat(graph, count)
        return popxl.Session(ir)

    with session_that_repeats(0) as session:
        assert session.run() == {}
    with session_that_repeats(1) as session, pytest.raises(PopartRuntimeError, match="Nothing has"):
        session.run()


@pytest.mark.long
@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize(
    ("collective", "assignment", "expected"),
    [
        (replicated_all_reduce, [0, 0, 1, 1], [3, 3, -3, -4]),
        (replicated_all_reduce, [0, 1, 0, 1], [4, -2, 4, -4]),
        (replicated_all_gather, [0, 1, 1, 0], [5, -2, -3, 5]),
    ],
)
def test_a_collective_needs_all_of_a_group_or_none(placement, collective, assignment, expected):
    ir = popxl.Ir(4)
    group = ir.replica_grouping_from_assignments(assignment)
    with ir.main_graph:
        (flags, flag), (xs, x) = load(np.array(True)), load(np.int32(0))
        line, inner = here(), graph_of(lambda x: ops.sum(collective(x, group=group)), x)
        then = graph_of(lambda x: ops.call(inner, x), x)
        out = store(*ops.conditional(flag, then, graph_of(lambda x: -x, x), [x], [x]))
    data = np.arange(1, 5, dtype=np.int32)
    with popxl.Session(ir, placement=placement) as session:
        message = f"^`{collective.__name__}` at {line}: only 1 of the 2 replicas"
        with pytest.raises(PopartRuntimeError, match=message):
            session.run({flags: data != 2, xs: data})
        assert_array_equal(session.run({flags: np.equal(assignment, 0), xs: data})[out], expected)
