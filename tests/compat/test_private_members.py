"""The `_pb_*` objects and the protocol of C++ ops."""

import numpy as np
import pytest

import popart
import popart._internal.ir as _ir
import popxl
from popxl import ops
from popxl.context import get_current_context
from popxl.errors import PopartError, UnsupportedError
from tests.programs import run

SPEC = popxl.TensorSpec((2,), popxl.float32)


@pytest.mark.parametrize(
    ("reach", "message"),
    [
        (lambda t: t.ir._pb_ir.getMainGraph(), "ir._pb_ir.getMainGraph.*ir.listing"),
        (lambda t: popxl.gcg()._pb_graph.getTensors(), "graph._pb_graph.getTensors.*graph.listing"),
        (lambda t: t._pb_tensor, "Tensor._pb_tensor.*get_tensor_data"),
        (lambda t: t.dtype._pb_dtype, "dtype._pb_dtype.*as_numpy"),
    ],
)
def test_the_cpp_core_is_refused_with_a_way_out(reach, message):
    with popxl.Ir().main_graph, pytest.raises(UnsupportedError, match=message) as caught:
        reach(popxl.variable(1))
    assert "is not supported here" in str(caught.value)


def test_log_ir_logs_the_listing(capfd, monkeypatch):
    monkeypatch.setenv("POPART_LOG_LEVEL", "DEBUG")
    ir = popxl.Ir()
    ir.create_graph(lambda x: -x, SPEC)
    ir._pb_ir.logIr()
    assert ir.listing() in capfd.readouterr().err


def test_a_graph_can_opt_out_of_being_differentiated_as_a_callee():
    ir = popxl.Ir()
    callee = ir.create_graph(lambda x: x * x, SPEC)
    caller = ir.create_graph(lambda x: ops.call(callee, x), SPEC)
    callee._pb_graph.setCanBeRecursivelyAutodiffed(False)
    with pytest.raises(popart.popart_exception):
        popxl.transforms.autodiff(caller)
    callee._pb_graph.setCanBeRecursivelyAutodiffed(True)
    assert popxl.transforms.autodiff(caller).outputs == caller.inputs


def test_ensure_tensor_makes_constants_of_the_receivers_dtype_unless_told_another():
    with popxl.Ir().main_graph:
        x = popxl.variable([1, 2], popxl.float16)
        assert x._ensure_tensor(x, popxl.int32) is x
        same, other = x._ensure_tensor(3), x._ensure_tensor([3, 4], dtype=popxl.int32)
    assert isinstance(same, popxl.tensor.Constant)
    assert (same.dtype, other.dtype, other.shape) == (popxl.float16, popxl.int32, (2,))


def test_memmap_arr_is_the_array_that_a_session_returns(tmp_path):
    mapped = [np.memmap(tmp_path / name, "float32", "w+", shape=(2,)) for name in "ab"]
    ir = popxl.Ir()
    with ir.main_graph:
        local = popxl.variable(mapped[0])
        remote = popxl.remote_variable(mapped[1], popxl.remote_buffer((2,), popxl.float32))
        assert popxl.variable([1.0])._memmap_arr is None
        local += 1
    local._memmap_arr.base.flush()
    session = popxl.Session(ir)
    assert local._memmap_arr is mapped[0] is session.get_tensor_data(local)
    assert remote._memmap_arr is mapped[1] is session.get_tensor_data(remote)


def test_a_tensor_leads_to_the_op_that_hooks_saw():
    seen = []
    with popxl.Ir().main_graph as main:
        main.register_op_created_hook(seen.append)
        x = popxl.variable(1.0)
        assert (x._producer, (-x)._producer) == (None, *seen)


def test_ops_are_listed_in_order_and_told_apart_by_class():
    ir = popxl.Ir()
    with ir.main_graph as main:
        x, row = popxl.variable(np.ones((2, 2), "f")), popxl.variable(np.ones(2, "f"))
        callee = ir.create_graph(lambda x: x + x, x)
        steps = [
            ("AddOp", lambda: x + x),
            ("SubtractOp", lambda: x - x),
            ("MulOp", lambda: x * 2),
            ("MatMulOp", lambda: x @ x),
            ("GatherOp", lambda: ops.gather(x, popxl.constant([0]))),
            ("GeluOp", lambda: ops.gelu(x)),
            ("GroupNormOp", lambda: ops.layer_norm(x, row, row)),
            ("GroupNormOp", lambda: ops.group_norm(x, row, row, 1)),
            ("ReshapeOp", lambda: x.reshape((4,))),
            ("SplitOp", lambda: ops.split(x, 2)),
            ("TransposeOp", lambda: x.T),
            ("AccumulateOp", lambda: ops.var_updates.accumulate_(x, x)),
            ("AccumulateOp", lambda: ops.var_updates.accumulate_moving_average_square_(x, x, 0.5)),
            ("Op", lambda: ops.var_updates.accumulator_zero_(x)),
            ("Op", lambda: ops.add_(x, x)),
            ("Op", lambda: ops.gelu_(x)),
            ("Op", lambda: x.reshape_((4,))),
            ("Op", lambda: x.T_),
            ("Op", lambda: ops.call(callee, x)),
        ]
        for _, step in steps:
            step()
    listed = main._pb_graph.getOps()
    assert list(map(type, listed)) == [getattr(_ir.op, name, _ir.Op) for name, _ in steps]
    assert listed == main._pb_graph.getOpSchedule()
    assert [t.id for t in listed[6].getInputTensors()] == [x.id, row.id, row.id]
    assert not hasattr(listed[3], "setAvailableMemoryProportion")


def test_applying_patterns_to_all_graphs_changes_nothing():
    ir = popxl.Ir()
    graph = ir.create_graph(lambda x: x * 1, SPEC)
    before = ir.listing()
    ir._pb_ir.setPatterns(_ir.patterns.Patterns(_ir.patterns.PatternsLevel.All))
    for pb_graph in ir._pb_ir.getAllGraphs():
        ir._pb_ir.applyPreAliasPatterns(pb_graph)
    assert ir._pb_ir.getAllGraphs() == [ir.main_graph._pb_graph, graph._pb_graph]
    assert ir.listing() == before


def test_by_ref_inputs_and_expected_inputs_have_their_private_names():
    def scale(x: popxl.TensorByRef, y):
        return x * y

    graph = popxl.Ir().create_graph(scale, SPEC, SPEC)
    assert graph._by_ref_inputs == {graph.inputs[0]}
    info = popxl.transforms.autodiff(graph)
    assert info._expected_inputs == info.expected_inputs


def test_the_context_reports_the_ipu_and_the_tile_set():
    def place():
        return get_current_context().ipu_id, get_current_context().io_tile_set

    with popxl.ipu(3), popxl.io_tiles():
        assert place() == (3, True)
    assert place() == (0, False)


def as_a_cpp_op(function, t, results):
    """Take the steps of the Python wrapper of a C++ op."""
    context = get_current_context()
    graph, _ = context.graph, context._get_op_settings("signs")
    ids = {i: graph._create_tensor_id("signs_out") for i in range(results)}
    op = graph._pb_graph.add_op(function, {0: t.id}, ids)
    context._op_created(op)
    tensors = [popxl.Tensor._from_pb_tensor(op.outTensor(i)) for i in ids]
    assert tensors == list(map(graph.get_tensor, ids.values()))
    assert tensors == list(map(popxl.Tensor._from_pb_tensor, tensors))
    return tensors


def test_the_protocol_of_cpp_ops_adds_one_op_with_the_ids_that_were_asked_for():
    both_signs, seen = popxl.custom_op(lambda x: (x, -x)), []

    def layer(x):
        popxl.gcg().register_op_created_hook(seen.append)
        with popxl.name_scope("layer"):
            return as_a_cpp_op(both_signs, x, 2)

    results = run(lambda x: ops.call(popxl.gir().create_graph(layer, x), x), np.float32([1, 2]))
    assert [result.tolist() for result in results] == [[1, 2], [-1, -2]]
    assert [node.outputs[0].name for node in seen] == ["layer/signs_out"]


@pytest.mark.parametrize(("function", "results"), [(lambda x: -x + x, 1), (ops.negate, 2)])
def test_a_stand_in_for_a_cpp_op_must_be_one_op_with_those_results(function, results):
    with popxl.Ir().main_graph, pytest.raises(PopartError, match="must add one op"):
        as_a_cpp_op(function, popxl.variable(1.0), results)
