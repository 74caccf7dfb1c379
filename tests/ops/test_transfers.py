"""Streams, remote buffers and `init`."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import popxl
from popxl import ops
from tests.lowering.helpers import graph_of, nothing, per_replica, scratch_bytes
from tests.programs import PLACEMENTS, load, run, store


def test_each_stream_has_one_cursor_that_restarts_with_every_run():
    ir = popxl.Ir()
    ir.num_host_transfers = 7
    with ir.main_graph, popxl.in_sequence():
        a, b = (popxl.h2d_stream((), popxl.int32) for _ in range(2))
        y = popxl.d2h_stream((), popxl.int32)

        def body():
            t = ops.host_load(a) * 100 + ops.host_load(b) * 10 + ops.host_load(b)
            ops.host_store(y, t)
            t += 1

        ops.host_load(b)
        ops.repeat(graph_of(body), 3)
    with popxl.Session(ir) as session:
        for _ in range(2):
            outputs = {y: np.full(7, -1, np.int32)}
            session.run_with_outputs(dict.fromkeys((a, b), np.arange(7, dtype=np.int32)), outputs)
            assert outputs[y].tolist() == [12, 134, 256, -1, -1, -1, -1]


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_a_branch_that_a_replica_does_not_take_moves_none_of_its_cursors(placement):
    ir = popxl.Ir(4)
    ir.num_host_transfers = 2
    with ir.main_graph, popxl.in_sequence():
        xs, ys = popxl.h2d_stream((), popxl.int32), popxl.d2h_stream((), popxl.int32)
        forward = graph_of(lambda: ops.host_store(ys, ops.host_load(xs)))
        ops.conditional(per_replica([True, False, False, True]), forward, nothing())
        ops.host_store(ys, -ops.host_load(xs))
    outputs = {ys: np.zeros((2, 4), np.int32)}
    with popxl.Session(ir, placement=placement) as session:
        session.run_with_outputs({xs: np.arange(1, 9, dtype=np.int32).reshape(2, 4)}, outputs)
    assert outputs[ys].tolist() == [[1, -2, -3, 4], [-5, 0, 0, -8]]


@pytest.mark.long
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_every_kind_of_tensor_survives_a_remote_buffer_in_a_branch(placement):
    def round_trip(*ts):
        buffers = [popxl.remote_buffer(t.shape, t.dtype, 2) for t in ts]
        for buffer, t in zip(buffers, ts, strict=True):
            ops.remote_store(buffer, 1, t)
        return [ops.remote_load(buffer, 1) for buffer in buffers]

    def build(flag, *ts):
        return ops.conditional(
            flag, graph_of(round_trip, *ts), graph_of(lambda *ts: ts, *ts), ts, ts
        )

    data = np.arange(8).reshape(4, 2)
    dtypes = popxl.bool, popxl.int8, popxl.float16, popxl.bfloat16, popxl.complex128
    arrays = [data.astype(dtype.as_numpy()) for dtype in dtypes]
    arrays += [data + 2**40, data[:, 0] / 3, np.zeros((4, 0), np.float32)]
    arrays.append((data * 32).astype(np.uint8).view(popxl.float8_152.as_numpy()))
    results = run(build, np.arange(4) > 0, *arrays, replicas=4, placement=placement)
    for result, array in zip(results, arrays, strict=True):
        assert_array_equal(result, array, strict=True)


def test_a_loaded_entry_is_a_copy_and_entries_last_from_run_to_run():
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        buffer = popxl.remote_buffer((), popxl.int32)
        popxl.remote_variable(1, buffer)
        old = ops.remote_load(buffer, 0)
        ops.remote_store(buffer, 0, old * 2)
        old += 100
        streams = store(old), store(ops.remote_load(buffer, 0))
    with popxl.Session(ir) as session:
        results = [session.run() for _ in range(2)]
    assert [[result[s] for s in streams] for result in results] == [[101, 2], [102, 4]]


def test_a_small_loop_can_load_and_store_one_buffer():
    def build(x):
        buffer = popxl.remote_buffer((), x.dtype, 3)
        ops.remote_store(buffer, 1, x * 0)

        def swap(x):
            old = ops.remote_load(buffer, 1)
            ops.remote_store(buffer, 1, x + old)
            return old + 1

        return ops.repeat(graph_of(swap, x), 3, x)

    assert run(build, np.int32(5)) == [7]


def swap(buffer, offset, x):
    old = ops.remote_load(buffer, offset)
    ops.remote_store(buffer, offset, x)
    return old


def store_then_load(buffer, offset, x):
    ops.remote_store(buffer, offset, x)
    return ops.remote_load(buffer, offset + 1)


def load_two_then_store_both(buffer, offset, x):
    first, second = ops.remote_load(buffer, 0), ops.remote_load(buffer, offset)
    ops.remote_store(buffer, 0, second)
    ops.remote_store(buffer, offset, first)
    return first


def in_a_loop(buffer, offset, x):
    graph = graph_of(lambda x, offset: swap(buffer, offset, x), x, offset)
    return ops.repeat(graph, 3, x, offset)[0]


def in_one_branch(buffer, offset, x):
    then = graph_of(lambda x, offset: swap(buffer, offset, x), x, offset)
    flag = ops.greater(offset, popxl.constant(0))
    return ops.conditional(flag, then, graph_of(lambda x: x, x), [x, offset], [x])[0]


def loaded_in_a_branch_and_stored_after(buffer, offset, x):
    then = graph_of(lambda offset: ops.remote_load(buffer, offset), offset)
    flag = ops.greater(offset, popxl.constant(0))
    (old,) = ops.conditional(flag, then, graph_of(lambda x: x, x), [offset], [x])
    ops.remote_store(buffer, offset, x)
    return old


def in_both_branches(buffer, offset, x):
    def loads(x):
        return ops.remote_load(buffer, 0), ops.remote_load(buffer, 1)

    def store_and_loads(x):
        ops.remote_store(buffer, 0, x)
        return loads(x)

    ops.remote_store(buffer, 0, x)
    flag = ops.greater(offset, popxl.constant(0))
    return ops.concat(
        ops.conditional(flag, graph_of(loads, x), graph_of(store_and_loads, x), [x], [x])
    )


def in_a_branch_in_a_loop(buffer, offset, x):
    graph = graph_of(lambda x, offset: in_one_branch(buffer, offset, x), x, offset)
    return ops.repeat(graph, 3, x, offset)[0]


@pytest.mark.parametrize(
    ("replicas", "devices", "dtype"),
    [(1, 1, popxl.float32), (2, 2, popxl.float8_143), (2, 1, popxl.float8_152)],
)
@pytest.mark.parametrize(
    "use",
    [
        swap,
        store_then_load,
        load_two_then_store_both,
        in_a_loop,
        in_one_branch,
        loaded_in_a_branch_and_stored_after,
        in_both_branches,
        in_a_branch_in_a_loop,
    ],
)
def test_using_one_entry_makes_no_copy_of_the_buffer(use, replicas, devices, dtype):
    entries, length = 1000, 256
    ir = popxl.Ir(replicas)
    with ir.main_graph, popxl.in_sequence():
        buffer = popxl.remote_buffer((length,), dtype, entries)
        x = ops.host_load(popxl.h2d_stream((length,), dtype))
        store(use(buffer, load(np.int32(0))[1], x))
    assert scratch_bytes(ir, devices) < entries * length // 10


def test_the_tensors_that_transfers_add_are_named_as_in_popxl():
    ir = popxl.Ir()
    with ir.main_graph:
        stream, buffer = (
            popxl.h2d_stream((), popxl.int32, "x"),
            popxl.remote_buffer((), popxl.int32),
        )
        assert ops.host_load(stream).name == "x_hostload"
        assert ops.host_load(stream, "y").name == "y_hostload"
        assert ops.remote_load(buffer, 0).name == "id_1_offset_offset_remote_loaded"
        assert ops.remote_load(buffer, 0, "z").name == "z_remote_loaded"
    assert {"x_init", "offset", "z_remote_load"} <= {t.name for t in ir.main_graph.tensors}


def test_loads_take_the_meta_shape_of_the_buffer():
    with popxl.Ir(2).main_graph:
        buffer = popxl.replica_sharded_buffer((2, 3), popxl.float32)
        t = ops.init((3,), popxl.float32)
        loaded = ops.remote_load(buffer, 0), ops.remote_load_(buffer, 0, t), t
    assert [t.meta_shape for t in loaded] == [(2, 3)] * 3


def test_a_transfer_that_does_not_fit_is_refused_and_adds_nothing():
    with popxl.Ir().main_graph:
        foreign = popxl.d2h_stream((2,), popxl.int32), popxl.remote_buffer((2,), popxl.int32)
    ir = popxl.Ir()
    with ir.main_graph:
        t, buffer = popxl.variable([1, 2]), popxl.remote_buffer((3,), popxl.int32)
        wide, real = popxl.d2h_stream((1, 2), t.dtype), popxl.d2h_stream((2,), popxl.float32)
        before = ir.main_graph.tensors
        for error, message, op, *arguments in [
            (ValueError, "Cannot store", ops.host_store, wide, t),
            (ValueError, "Cannot store", ops.host_store, real, t),
            (ValueError, "another Ir", ops.host_store, foreign[0], t),
            (TypeError, "HostToDeviceStream", ops.host_load, wide),
            (ValueError, "does not match buffer", ops.remote_store, buffer, 0, t),
            (ValueError, "does not match buffer", ops.remote_load_, buffer, 0, t),
            (ValueError, "another Ir", ops.remote_load, foreign[1], 0),
            (TypeError, "RemoteBuffer", ops.remote_load, t, 0),
            (ValueError, "`offset` is -1", ops.remote_load, buffer, -1),
            (TypeError, "`offset`", ops.remote_load, buffer, 0.5),
            (ValueError, "init_type", ops.init, (2,), t.dtype, None, "ones"),
        ]:
            with pytest.raises(error, match=message):
                op(*arguments)
        assert ir.main_graph.tensors == before


@pytest.mark.parametrize("init_type", ["zero", "undef"])
def test_init_gives_zeros_every_time_it_runs(init_type):
    def body(total):
        t = ops.init((), total.dtype, init_type=init_type)
        t += 1
        return total + t

    assert run(lambda x: ops.repeat(graph_of(body, x), 3, x), np.int32(0)) == [3]
