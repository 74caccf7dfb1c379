"""The arrays that a run takes and gives back."""

import gc
import types

import jax.numpy as jnp
import numpy as np
import pytest

import popart
import popxl
from popxl import ops
from tests.programs import PLACEMENTS, load, store
from tests.runtime.models import assert_same_bits, summer


def echo(shape, dtype=popxl.float32, transfers=1, replicas=1, uses=None, placement=None):
    """Return an attached Session that sends its input back, and its two streams."""
    ir = popxl.Ir(replicas)
    ir.num_host_transfers = transfers
    with ir.main_graph, popxl.in_sequence():
        x, y = popxl.h2d_stream(shape, dtype, "x"), popxl.d2h_stream(shape, dtype, "y")
        for _ in range(uses or transfers):
            ops.host_store(y, ops.host_load(x))
    return popxl.Session(ir, placement=placement).__enter__(), x, y


def aligned(array, past=0):
    """Return a copy that starts `past` a multiple of 64 bytes. JAX adopts one that is on it."""
    raw = np.empty(array.nbytes + 128, np.uint8)
    copy = raw[-raw.ctypes.data % 64 + past :][: array.nbytes].view(array.dtype)
    copy[...] = array.ravel()
    return copy.reshape(array.shape)


@pytest.mark.parametrize(("transfers", "replicas"), [(1, 1), (3, 1), (1, 2), (3, 2)])
def test_inputs_as_people_have_them_give_the_same_result(transfers, replicas):
    session, x, y = echo((2, 3), transfers=transfers, replicas=replicas, placement="spread")
    shape = (*(n for n in (transfers, replicas) if n > 1), 2, 3)
    assert session._full_input_shape([2, 3]) == shape == session.create_host_outputs()[y].shape
    assert session.expected_inputs() == {x}
    data = np.arange(np.prod(shape), dtype="f").reshape(shape)
    for given in [
        data,
        np.asfortranarray(data),
        np.repeat(data, 2, axis=-1)[..., ::2],
        data[::-1].copy()[::-1],
        np.frombuffer(data.tobytes(), "f").reshape(shape),
        aligned(data, past=1),
        data.astype(">f4"),
        data.astype(">f8"),
        data.tolist(),
        jnp.asarray(data),
    ]:
        assert_same_bits(session.run({x: given})[y], data)
    assert_same_bits(session.run(types.MappingProxyType({x: data}))[y], data)


def test_torch_tensors_are_inputs():
    torch = pytest.importorskip("torch")
    session, x, y = echo((2, 3))
    given = torch.arange(6.0, requires_grad=True).reshape(3, 2).T
    assert session.run({x: given})[y].tolist() == given.tolist()


def test_no_array_is_shared_with_the_device():
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        kept, fixed = (popxl.variable(aligned(np.ones(64, "f"))) for _ in range(2))
        old, same = store(kept), store(fixed)
        x, new = load(np.zeros(64, "f"))
        ops.var_updates.copy_var_update_(kept, new)
        passed, state = store(new), store(kept)
    with popxl.Session(ir) as session:
        given, written = aligned(np.full(64, 2, "f")), aligned(np.full(64, 5, "f"))
        session.write_variable_data(fixed, written)
        first = session.run({x: given})
        assert (given == 2).all()
        for array in (given, written, first[same], first[state], session.get_tensor_data(fixed)):
            array[:] = -1
        second = session.run({x: np.zeros(64, "f")})
    assert [first[s][0] for s in (old, passed)] == [1, 2]
    assert [second[s][0] for s in (old, same)] == [2, 5]


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_rows_that_are_not_stored_keep_their_data(placement):
    session, x, y = echo((), transfers=3, replicas=4, uses=2, placement=placement)
    data, out = np.arange(12, dtype="f").reshape(3, 4), np.full((4, 4), -1, "f")
    for _ in range(2):
        assert session.run_with_outputs({x: data}, {y: out}) is None
        assert out.tolist() == [*data[:2].tolist(), [-1] * 4, [-1] * 4]


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_a_branch_not_taken_leaves_its_replicas_row_alone(placement):
    ir = popxl.Ir(4)
    with ir.main_graph:
        y = popxl.d2h_stream((), popxl.int32)
        send = ir.create_graph(lambda: ops.host_store(y, popxl.constant(7)))
        x, flag = load(np.bool_(True))
        ops.conditional(flag, send, ir.create_empty_graph())
    out = np.full(4, -1, np.int32)
    with popxl.Session(ir, placement=placement) as session:
        session.run_with_outputs({x: [True, False, False, True]}, {y: out})
    assert out.tolist() == [7, -1, -1, 7]


def test_axes_of_size_one_may_differ_only_around_a_single_element():
    session, x, y = echo((1,))
    assert session.run({x: 3.0})[y].tolist() == [3]
    session, x, y = echo((1,), transfers=2)
    assert session.run({x: [[[1.0]], [[2.0]]]})[y].tolist() == [[1], [2]]
    session, x, y = echo((5,), transfers=2, replicas=3)
    for shape, problem in [
        ((), "at least num_host_transfers, 2"),
        ((1, 3, 5), "at least num_host_transfers, 2"),
        ((2,), "replication_factor, 3"),
        ((2, 1, 5), "replication_factor, 3"),
        ((2, 3), r"stream's shape, \(5,\)"),
        ((2, 3, 1, 5), r"stream's shape, \(5,\)"),
    ]:
        with pytest.raises(ValueError, match=f"stream 'x'.*{problem}"):
            session.run({x: np.zeros(shape, "f")})


def test_64_bit_data_is_narrowed_only_where_that_is_asked_for():
    session, x, y = echo((), popxl.int32)
    assert session.run({x: -(2**31)})[y] == session.run({x: -(2**31)}, False)[y] == -(2**31)
    session, x, y = echo((), popxl.float64)
    assert session.run({x: 0.1})[y] == 0.1
    session, x, y = echo(())
    with pytest.raises(popart.popart_runtime_error, match="'x' is float64"):
        session.run({x: 0.1}, downcast_inputs=False)


def test_a_float8_stream_takes_bytes_but_no_floats():
    session, x, y = echo((2,), popxl.float8_143)
    codes, out = np.array([0x40, 0x80], np.uint8), np.zeros(2, np.uint8)
    session.run_with_outputs({x: codes}, {y: out})
    assert out.tolist() == codes.tolist()
    for wrong in (np.ones(2, "f"), codes.view(popxl.float8_152.as_numpy())):
        with pytest.raises(popart.popart_runtime_error, match="the stream is float8_143"):
            session.run({x: wrong})


def test_bad_arguments_run_nothing():
    model, good, out = summer(), np.ones(2, "f"), np.zeros(2, "f")
    x, y, runtime_error = model.x, model.y, popart.popart_runtime_error
    with popxl.Session(model.ir) as session:
        for inputs, outputs, error, message in [
            (None, {y: out}, ValueError, r"inputs.*Missing: \['x'\]"),
            ({x: good, y: good}, {y: out}, ValueError, r"Unexpected: \['d2h_stream'\]"),
            ({0: good}, {y: out}, ValueError, r"Missing: \['x'\]. Unexpected: \[0 \(a int"),
            ({summer().x: good}, {y: out}, ValueError, r"Unexpected: \['x' \(of another Ir"),
            (good, {y: out}, TypeError, "dict from stream to array, not a ndarray"),
            ({x: [[1.0], []]}, {y: out}, ValueError, "input for 'x' is no array"),
            ({x: ["1", "2"]}, {y: out}, TypeError, "input for 'x' is no array"),
            ({x: good.astype("f2")}, {y: out}, runtime_error, "'x' is float16.*float32"),
            ({x: [1, 2]}, {y: out}, runtime_error, "'x' is int64.*float32"),
            ({x: good}, None, ValueError, "outputs.*Missing"),
            ({x: good}, {y: [0, 0]}, TypeError, "must be a NumPy array"),
            ({x: good}, {y: np.zeros(3, "f")}, ValueError, r"shape \(3,\)"),
            ({x: good}, {y: np.zeros(4, "f")[::2]}, popart.popart_exception, "C-contiguous"),
            ({x: good}, {y: np.broadcast_to(out, 2)}, popart.popart_exception, "writable"),
            ({x: good}, {y: np.zeros(2, "i")}, runtime_error, "is int32, not float32"),
        ]:
            with pytest.raises(error, match=message):
                session.run_with_outputs(inputs, outputs)
        assert model.count.in_sync_with_ipu
        assert model.step(session).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("placement", "others"),
    [
        ("spread", "nothing"),
        ("mixed", "an input"),
        ("mixed", "an output"),
        ("spread", "an empty variable"),
    ],
)
def test_streams_may_be_empty(placement, others):
    ir, empty = popxl.Ir(4), np.zeros((4, 0, 3), np.float32)
    with ir.main_graph, popxl.in_sequence():
        stream, x = load(empty[0])
        inputs, output = {stream: empty}, store(x + 1)
        if others == "an input":
            inputs[load(np.int32(0))[0]] = np.int32([1, 2, 3, 4])
        elif others == "an output":
            store(popxl.constant(1))
        elif others == "an empty variable":
            variable = popxl.variable(empty[0])
            variable += x
    with popxl.Session(ir, placement=placement) as session:
        assert [session.run(inputs)[output].shape for _ in range(2)] == [empty.shape] * 2


@pytest.mark.parametrize("placement", ["folded", "spread"])
@pytest.mark.parametrize("dtype", [popxl.float32, popxl.bfloat16, popxl.float64])
def test_large_outputs_are_the_users_own_to_write_and_to_keep(dtype, placement):
    data = (np.arange(2**19) % 100).astype(dtype.as_numpy())
    ir = popxl.Ir(2)
    with ir.main_graph, popxl.in_sequence():
        loaded = ops.host_load(stream := popxl.h2d_stream(data.shape, dtype))
        read, written = (popxl.variable(data, dtype, downcast=False) for _ in range(2))
        ops.var_updates.copy_var_update_(written, loaded)
        constant = popxl.constant(data, dtype, downcast=False)
        for t in (loaded, loaded, read, written, constant):
            store(t)
    expected = np.stack([data, data])
    given = aligned(expected)

    with popxl.Session(ir, placement=placement) as session:
        first = session.run({stream: given}, downcast_inputs=False)
        for mark, output in enumerate(first.values()):
            assert_same_bits(output, expected)
            output[...] = mark
        assert_same_bits(session.get_tensor_data(written), data)
        second = session.run({stream: given}, downcast_inputs=False)
    del session
    gc.collect()

    for output in (given, *second.values()):
        assert_same_bits(output, expected)
    assert [np.unique(output).item() for output in first.values()] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_large_run_keeps_nothing_of_a_large_input(dtype):
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        stream = popxl.h2d_stream((300, 200), popxl.float32)
        previous, x = popxl.variable(np.zeros(stream.shape)), ops.host_load(stream)
        out = popxl.d2h_stream((64, *x.shape), x.dtype)
        ops.host_store(out, previous + np.zeros(out.shape, np.float32))
        ops.var_updates.copy_var_update_(previous, x)

    batches = np.random.default_rng(0).integers(99, size=(3, *x.shape)).astype(dtype)
    with popxl.Session(ir, "cpu") as session:
        results = [session.run({stream: batch})[out] for batch in batches]
    for result, expected in zip(results[1:], batches, strict=False):
        np.testing.assert_array_equal(result, np.broadcast_to(expected, out.shape))
