"""The `_pb_*` objects and the protocol of C++ ops."""

import pytest

import popart
import popxl
from popxl import ops
from popxl.context import get_current_context
from popxl.errors import UnsupportedError

SPEC = popxl.TensorSpec((2,), popxl.float32)


@pytest.mark.parametrize(
    ("reach", "message"),
    [
        (lambda t: t.ir._pb_ir.getMainGraph(), "ir._pb_ir.getMainGraph.*ir.listing"),
        (lambda t: popxl.gcg()._pb_graph.getOps(), "graph._pb_graph.getOps.*graph.listing"),
        (lambda t: t._pb_tensor, "Tensor._pb_tensor.*get_tensor_data"),
        (lambda t: t.dtype._pb_dtype, "dtype._pb_dtype.*as_numpy"),
        (lambda t: get_current_context()._get_op_settings("leaky"), "'leaky'.*popxl.custom_op"),
        (lambda t: get_current_context()._op_created(None), "_op_created.*popxl.custom_op"),
        (lambda t: popxl.gcg()._create_tensor_id("out"), "_create_tensor_id.*popxl.custom_op"),
        (lambda t: popxl.Tensor._from_pb_tensor(None), "_from_pb_tensor.*popxl.custom_op"),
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
