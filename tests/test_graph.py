import pytest

import popart
import popxl
from popxl import ops

SCALAR = popxl.TensorSpec((), popxl.float32)


def test_a_graph_cannot_be_constructed():
    with pytest.raises(TypeError):
        popxl.Graph()


def test_identity():
    ir = popxl.Ir()
    main, graph = ir.main_graph, ir.create_empty_graph("g")
    assert main is ir.main_graph is graph.main_graph
    assert graph.ir is graph._ir is ir
    assert (main.id, main.name) == ("", "")
    assert repr(graph) == "Graph[id=g_subgraph(0) name=g_subgraph(0)]"
    assert len({main, ir.main_graph, graph, popxl.Ir().main_graph}) == 3
    assert main != popxl.Ir().main_graph
    with pytest.raises(TypeError):
        _ = main == ""


def test_a_graph_can_be_entered_again_but_not_inside_another_ir():
    graph = popxl.Ir().create_graph(lambda x: -x, SCALAR)
    with graph as entered:
        popxl.graph_output(popxl.graph_input(**SCALAR, name="late"))
        with pytest.raises(RuntimeError, match="Cannot enter"), popxl.Ir().main_graph:
            pass
        assert popxl.gcg() is entered is graph
    assert list(graph.inputs_by_name) == ["x", "late"]
    assert graph.outputs[1] is graph.inputs_by_name["late"]


def test_tensors_are_sorted_by_id_and_include_streams_and_implicit_constants():
    with popxl.Ir().main_graph as main:
        z, a = popxl.variable(1, name="z"), popxl.variable(1, name="a")
        popxl.h2d_stream((), popxl.int32, "s")
        total = z + 1
    assert [t.id for t in main.tensors] == sorted(["z", "a", "s", "t", total.id])
    assert main.variables == (a, z)
    assert main.constants == (main.get_tensor("t"),)


def test_lookup_is_by_full_id():
    ir = popxl.Ir()
    graph = ir.create_graph(lambda x: x, SCALAR)
    (x,) = graph.inputs
    with ir.main_graph as main:
        namesake = popxl.variable(1, name="x")
    assert graph.get_tensor(x.id) is x
    assert (x in graph, x in main, namesake in graph) == (True, False, False)
    with pytest.raises(popart.popart_exception, match="'x'"):
        graph.get_tensor("x")
    with pytest.raises(TypeError):
        _ = "x" in graph


def test_called_graphs_are_the_direct_ones_without_repeats():
    ir = popxl.Ir()
    inner = ir.create_graph(lambda x: -x, SCALAR)
    outer = ir.create_graph(lambda x: ops.call(inner, *ops.call(inner, x)), SCALAR)
    with ir.main_graph as main:
        ops.repeat(outer, 2, popxl.constant(1.0))
    assert [g.called_graphs for g in (main, outer, inner)] == [(outer,), (inner,), ()]


def test_hooks_see_the_ops_of_their_graph_in_order():
    ir, calls = popxl.Ir(), []
    with ir.main_graph as main:
        first = main.register_op_created_hook(lambda op: calls.append("first"))
        second = main.register_op_created_hook(lambda op: calls.append("second"))
        x = popxl.variable(1.0)
        popxl.constant(1), popxl.h2d_stream((), popxl.int32)
        graph = ir.create_graph(lambda x: -x, x)
        assert calls == []
        ops.call(graph, x)
        main.remove_op_created_hook(first)
        _ = -x
    assert calls == ["first", "second", "second"]
    assert second == first + 1
    for owner, handle in [(main, first), (graph, second)]:
        with pytest.raises(ValueError):
            owner.remove_op_created_hook(handle)
