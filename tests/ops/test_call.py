import numpy as np
import pytest

import popart
import popxl
from popxl import ops
from tests.programs import run

SCALAR = popxl.TensorSpec((), popxl.float32)
VECTOR = popxl.TensorSpec((2,), popxl.float32)


@pytest.fixture
def ir():
    ir = popxl.Ir()
    with ir.main_graph:
        yield ir


def weighted(a, b, c):
    return a + b * 10 + c * 100


def bump(a):
    a += 10
    return a


def bump_by_ref(a: popxl.TensorByRef):
    return bump(a)


def test_inputs_are_bound_by_position_then_by_key():
    def build(x):
        graph = popxl.gir().create_graph(weighted, x, x, x)
        _, b, c = graph.inputs
        return [
            *ops.call(graph, x, x, x),
            *ops.call(graph, [x, 2], (3,)),
            *ops.call(graph, 4, inputs_dict={c: x, b: np.float64(5)}),
            *ops.call(graph, (n for n in (6, 7, 8))),
        ]

    assert run(build, np.float32(1)) == [111, 321, 154, 876]


def test_an_array_is_taken_whole_if_it_fits_and_else_by_rows():
    def build():
        graph = popxl.gir().create_graph(weighted, VECTOR, VECTOR, VECTOR)
        return ops.call(graph, np.array([1, 2]), np.array([[3, 4], [5, 6]]))[0]

    np.testing.assert_array_equal(run(build), [531, 642])


def test_a_site_adds_only_its_outputs_and_constants(ir):
    x = popxl.variable(1.0, name="x")
    graph = ir.create_graph(lambda a, b: (a, b, a), x, x)
    before = graph.tensors

    outputs = ops.call(graph, x, 2)

    assert graph.tensors == before
    assert len(ir.main_graph.tensors) == 5
    assert [t.name for t in outputs[:2]] == ["a", "b"]
    assert outputs[2].name.startswith("a") and len(set(outputs)) == 3
    assert ops.call(ir.create_empty_graph()) == ()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (lambda x, g, t: ([x, x, x], {}), ValueError, "^Too many inputs have been provided"),
        (lambda x, g, t: ([1, t], {}), ValueError, "not in the current graph"),
        (lambda x, g, t: ([1], {x: x}), ValueError, "not in the called graph"),
        (lambda x, g, t: ([1], {g.inputs[1]: t}), ValueError, "not in the current graph"),
        (lambda x, g, t: ([1], {t: x}), popart.popart_exception, "not an input"),
        (
            lambda x, g, t: ([1], {g.inputs[0]: x}),
            ValueError,
            "^Graph input tensor is specified tw",
        ),
        (lambda x, g, t: ([1], {"b": x}), TypeError, "keys"),
        (lambda x, g, t: ([1, "2"], {}), TypeError, "'b'"),
        (lambda x, g, t: ([1, None], {}), TypeError, "'b'"),
        (lambda x, g, t: ([1, object()], {}), TypeError, "'b'"),
        (lambda x, g, t: ([1], {g.inputs[1]: []}), TypeError, "no elements"),
        (lambda x, g, t: ([1], {}), ValueError, "^Not enough inputs have been provided.*'b'"),
        (lambda x, g, t: ([1], {g.inputs[1]: [1, 2]}), popart.popart_exception, r"shape \(2,\)"),
    ],
)
def test_a_refused_call_leaves_the_graph_unchanged(ir, arguments, error, message):
    x = popxl.variable(1.0)
    graph = ir.create_graph(lambda a, b: a + b, x, x)
    positional, by_key = arguments(x, graph, graph.outputs[0])

    with pytest.raises(error, match=message):
        ops.call(graph, *positional, inputs_dict=by_key)

    assert ir.main_graph.tensors == (x,)
    assert ir.main_graph.called_graphs == ()


@pytest.mark.parametrize(
    "spec", [{"shape": (1,)}, {"dtype": popxl.float16}, {"meta_shape": (4,)}], ids=str
)
def test_nothing_is_broadcast_or_cast(ir, spec):
    graph = ir.create_graph(lambda a: a, VECTOR)
    with pytest.raises(popart.popart_exception, match="Input 'a'.*'other'"):
        ops.call(graph, ops.init(**{**VECTOR, **spec}, name="other"))


def test_graphs_that_cannot_be_called(ir):
    graph = ir.create_empty_graph()
    with pytest.raises(TypeError, match="must be a Graph"):
        ops.call(bump, 1)
    with pytest.raises(ValueError, match="another Ir"):
        ops.call(popxl.Ir().create_empty_graph())
    with graph, pytest.raises(ValueError, match="main graph"):
        ops.call(ir.main_graph)
    with graph, pytest.raises(popart.popart_exception, match="Recursion"):
        ops.call(graph)


@pytest.mark.parametrize("late", [False, True])
def test_an_unbound_input_is_refused_by_the_session(ir, late):
    graph = ir.create_graph(lambda a, b: a + b, SCALAR, SCALAR)
    if late:
        ops.call(graph, 1, 2)
        with graph:
            popxl.graph_input((), popxl.float32, "c")
    else:
        ops.call_with_info(graph, inputs_dict={graph.inputs[1]: 2}, check_inputs=False)

    with pytest.raises(popart.popart_exception, match="'c'" if late else "'a'"):
        popxl.Session(ir, "cpu")


@pytest.mark.parametrize(("fn", "parent"), [(bump, 2), (bump_by_ref, 12)])
def test_writes_reach_the_parent_only_by_reference_and_outputs_never_alias(fn, parent):
    def build(p):
        (output,) = ops.call(popxl.gir().create_graph(fn, p), p)
        p += 1
        return output, p

    assert run(build, np.float32(1)) == [11, parent]


def test_every_level_must_be_by_reference():
    def build(p, q):
        inner = popxl.gir().create_graph(bump_by_ref, p)

        def outer(a: popxl.TensorByRef, b):
            ops.call(inner, a)
            ops.call(inner, b)

        ops.call(popxl.gir().create_graph(outer, p, q), p, q)
        return p, q

    assert run(build, np.float32(1), np.float32(2)) == [11, 2]


def test_one_tensor_cannot_be_passed_twice_if_once_by_reference(ir):
    def fn(a, b: popxl.TensorByRef):
        pass

    x = popxl.variable(1.0)
    with pytest.raises(popart.popart_internal_exception, match="inputs 0 and 1"):
        ops.call(ir.create_graph(fn, x, x), x, x)


def test_site_info_maps_between_the_graphs(ir):
    x, y = popxl.variable(1.0), popxl.variable(2.0)

    def fn(a, b, c):
        total = a + (inner := b * c)
        hidden.append(inner)
        return total, a, total

    hidden = []
    graph = ir.create_graph(fn, x, x, y)
    site = ops.call_with_info(graph, x, x, y)

    assert site.called_graph == graph
    assert site.inputs == (x, x, y) and len(site.outputs) == 3
    assert (site.parent_input(2), site.parent_output(1)) == (y, site.outputs[1])
    assert site.graph_to_parent(graph.outputs[1]) == x
    assert site.graph_to_parent(graph.outputs[2]) == site.outputs[0]
    assert site.parent_to_graph(x) == graph.inputs[0]
    assert site.graph_to_parent_input_index(9) == site.parent_to_graph_input_index(9) == 9
    assert site.graph_to_parent_output_index(9) == site.parent_to_graph_output_index(9) == 9
    for lookup in site.parent_input, site.parent_output:
        for idx in -1, 3:
            with pytest.raises(IndexError):
                lookup(idx)
    with pytest.raises(ValueError, match="neither an input nor an output"):
        site.graph_to_parent(hidden[0])
    with pytest.raises(ValueError, match="not an input"):
        site.parent_to_graph(site.outputs[0])
    for t in x, graph.inputs[2]:
        with pytest.raises(popart.popart_internal_exception, match="exactly once"):
            site.set_parent_input_modified(t)


@pytest.mark.parametrize("infer", [False, True])
def test_marking_an_input_as_modified_holds_for_one_site(infer):
    def build(p, q):
        graph = popxl.gir().create_graph(lambda a: ops.add_(a.reshape_((1,)), a * 2), p)
        assert ops.call_with_info(graph, p).set_parent_input_modified(p, infer) is None
        ops.call(graph, q)
        return p, q

    assert run(build, np.float32(1), np.float32(2)) == [3, 2]


def test_inferred_marking_looks_at_the_callee_as_it_is():
    def build(p):
        graph = popxl.gir().create_graph(lambda a: None, p)
        ops.call_with_info(graph, p).set_parent_input_modified(p, infer_modified_regions=True)
        with graph:
            bump(graph.inputs[0])
        return p

    assert run(build, np.float32(1)) == 1


def test_earlier_sites_run_new_ops_but_gain_no_outputs():
    def build(p):
        graph = popxl.gir().create_graph(bump_by_ref, p)
        early = ops.call_with_info(graph, p)
        with graph:
            doubled = bump(graph.inputs[0]) * 2
            popxl.graph_output(doubled)
        with pytest.raises(IndexError):
            early.graph_to_parent(doubled)
        return *early.outputs, *ops.call(graph, p)

    assert run(build, np.float32(1)) == [21, 41, 82]
