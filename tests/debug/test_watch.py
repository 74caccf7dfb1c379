"""`Session.watch` gives every value that a tensor has in a run, and changes nothing."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import popxl
from popxl import ops
from popxl.transforms import autodiff
from tests.debug.helpers import FOLDED_AND_LONG, counting_down
from tests.lowering.helpers import graph_of, nothing, per_replica
from tests.programs import load, store


@pytest.mark.parametrize("placement", FOLDED_AND_LONG)
def test_each_call_iteration_and_replica_has_its_own_value(placement):
    ir, seen = popxl.Ir(4), {}

    def double(x):
        seen["unused"] = x + 1
        return x * 2

    def rarely(x):
        seen["rare"] = -x

    with ir.main_graph:
        stream, x = load(np.zeros(30_000, np.float32))
        graph = graph_of(double, x)
        (y,) = ops.repeat(graph, 3, ops.call(graph, x)[0])
        ops.conditional(ops.greater(x[0], 2.5), graph_of(rarely, y), nothing(), [y])
    data = np.arange(4, dtype=np.float32)[:, None] + np.arange(30_000, dtype=np.float32)
    with popxl.Session(ir, placement=placement) as session:
        values = session.watch([graph.inputs[0], *seen.values(), y], {stream: data})
    inputs = data[:, None] * np.float32([1, 2, 4, 8])[:, None]
    assert_array_equal(values[graph.inputs[0]], inputs)
    assert_array_equal(values[seen["unused"]], inputs + 1)
    assert_array_equal(values[y], 16 * data[:, None])
    assert [each.shape for each in values[seen["rare"]]] == [(0, 30_000)] * 3 + [(1, 30_000)]
    assert_array_equal(values[seen["rare"]][3][0], -16 * data[3])


@pytest.mark.parametrize("placement", FOLDED_AND_LONG)
def test_a_loop_on_a_condition_gives_each_replica_its_own_number_of_values(placement):
    ir, stream, left = counting_down(popxl.Ir(4))
    with popxl.Session(ir, placement=placement) as session:
        values = session.watch(left, {stream: np.float32([1, 3, 0, 2])})[left]
    assert [each.tolist() for each in values] == [[0], [2, 1, 0], [], [1, 0]]


def test_views_and_writes_show_their_own_moment_and_no_state_changes():
    ir = popxl.Ir(2)
    with ir.main_graph, popxl.in_sequence():
        w, idle = popxl.variable([1, 2, 3]), per_replica([7, 8], popxl.int32)
        view = ops.slice_(w, 1, 3)
        written = ops.add_(view, popxl.constant(10))
        again = ops.add_(w, w)
    tensors = [w, view, written, again, idle]
    with popxl.Session(ir, placement="folded") as session:
        first, second = (session.watch(tensors) for _ in range(2))
        session.run()
        assert_array_equal(session.watch(w)[w], [[[2, 24, 26]]] * 2)
    for values in (first, second):
        found = [values[t][1][0].tolist() for t in tensors]
        assert found == [[1, 2, 3], [2, 3], [12, 13], [2, 24, 26], 8]
    assert_array_equal(session.get_tensor_data(w), [2, 24, 26])


@pytest.mark.long
def test_every_dtype_comes_back_as_it_is():
    dtypes = [popxl.bool, popxl.bfloat16, popxl.float16, popxl.int64, popxl.complex64]
    arrays = [np.array([0, 1, 300]).astype(dtype.as_numpy()) for dtype in dtypes]
    arrays += [np.int64(2**40 + 1)[...], np.zeros((0, 3), np.float32)]
    ir = popxl.Ir()
    with ir.main_graph:
        loads = [load(array) for array in arrays]
    with popxl.Session(ir) as session:
        inputs = {stream: array for (stream, _), array in zip(loads, arrays, strict=True)}
        values = session.watch([t for _, t in loads], inputs)
    for (found,), array in zip(values.values(), arrays, strict=True):
        assert_array_equal(found, array[None], strict=True)


def training():
    def cube(x):
        with popxl.name_scope("cube"):
            return x * x * x

    ir = popxl.Ir()
    with ir.main_graph:
        x = popxl.variable(2.0, name="weight")
        graph = graph_of(cube, x)
        gradient = autodiff(graph)
    with ir.entry_point("train"):
        site = ops.call_with_info(graph, x)
        store(
            *ops.call(gradient.graph, popxl.constant(1.0), inputs_dict=gradient.inputs_dict(site))
        )
    with ir.entry_point("idle"):
        store(x)
    return ir, graph, gradient.graph


def test_a_tensor_is_found_by_name_or_id_in_gradient_graphs_and_entry_points():
    ir, graph, gradient = training()
    wanted = ["weight", f"{graph.name}/cube/mul_out", gradient.outputs[0]]
    with popxl.Session(ir) as session:
        values = session.watch(wanted, entry_point="train")
    assert [values[key][0].item() for key in wanted] == [2, 4, 12]


def test_what_cannot_be_watched_is_explained():
    ir, graph, _ = training()
    session = popxl.Session(ir)
    with pytest.raises(ValueError, match="attached .* `watch`"):
        session.watch("weight", entry_point="train")
    with session:
        for tensors, entry_point, error, message in [
            ("wieght", "train", ValueError, r"Did you mean one of \['weight'"),
            ("x", "train", ValueError, f"Several graphs .*'{graph.name[:4]}"),
            (graph.inputs, "idle", ValueError, "which entry point 'idle' never runs"),
            (training()[1].inputs, "train", ValueError, "another Ir"),
            ([3], "train", TypeError, "tensors or their names"),
            ("weight", "test", ValueError, "no entry point 'test'"),
        ]:
            with pytest.raises(error, match=message):
                session.watch(tensors, entry_point=entry_point)
        with graph:
            ops.exp_(graph.inputs[0])
        with pytest.raises(RuntimeError, match="changed since this Session was made"):
            session.watch("weight", entry_point="train")


def test_a_fault_only_warns(capfd):
    ir = popxl.Ir()
    ir.options.enableFloatingPointChecks = True
    with ir.main_graph:
        stream, x = load(np.float32([0, 0]))
        y = ops.sqrt(x)
        store(y)
    with popxl.Session(ir) as session:
        assert_array_equal(session.watch(y, {stream: np.float32([4, -4])})[y], [[[2, np.nan]]])
    assert "`sqrt` at" in capfd.readouterr().err
