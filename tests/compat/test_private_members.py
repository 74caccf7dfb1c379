"""The `_pb_*` objects and the protocol of C++ ops."""

import numpy as np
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
    assert isinstance(same, popxl.Constant)
    assert (same.dtype, other.dtype, other.shape) == (popxl.float16, popxl.int32, (2,))


def test_memmap_arr_is_the_array_that_a_session_returns(tmp_path):
    mapped = [np.memmap(tmp_path / name, "float32", "w+", shape=(2,)) for name in "ab"]
    ir = popxl.Ir()
    with ir.main_graph:
        local = popxl.variable(mapped[0])
        remote = popxl.remote_variable(mapped[1], popxl.remote_buffer((2,), popxl.float32))
        assert popxl.variable([1.0])._memmap_arr is None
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
