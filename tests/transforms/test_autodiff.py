import numpy as np
import pytest

import popart
import popxl
from popxl import ops
from popxl.transforms import ExpectedConnection, ExpectedConnectionType, GradGraphInfo, autodiff
from tests.programs import run
from tests.transforms.gradients import (
    VECTOR,
    backward,
    call,
    check_gradients,
    finite_differences,
    gradients,
    samples,
    structure,
)

MATRIX = popxl.TensorSpec((3, 3), popxl.float32)
Fwd, FwdGrad = ExpectedConnectionType.Fwd, ExpectedConnectionType.FwdGrad


def names(tensors):
    return [t.name for t in tensors]


def layer(x, w):
    return ops.gelu(x @ w)


@pytest.mark.parametrize(
    ("fn", "reference"),
    [
        (lambda x, w: (x * w + x) * x, lambda x, w: (x * w + x) * x),
        (lambda x, w: (x, w * x), lambda x, w: (x, w * x)),
        (lambda x, w: [x * w] * 2, lambda x, w: [x * w] * 2),
        (lambda x, w: (y := x * w, ops.sin(y)), lambda x, w: (x * w, np.sin(x * w))),
        (lambda x, w: x.reshape_((3, 1)) * w, lambda x, w: x[:, None] * w),
        (lambda x, w: ops.split(x * w, 3)[1], lambda x, w: (x * w)[1]),
    ],
    ids=["reuse", "input returned", "returned twice", "output used", "view", "unused result"],
)
def test_contributions_add_up(fn, reference):
    check_gradients(fn, reference, *samples(2))


def test_a_detached_result_of_an_op_counts_as_zeros():
    def fn(x):
        a, b, c = ops.split(x, 3)
        return a.detach() * b + c

    np.testing.assert_array_equal(gradients(fn, np.float32([2, 3, 4]))[0], [0, 2, 1])


def test_integers_are_differentiated_like_floats():
    a, b = np.int32([[1, 2], [3, 4]])
    da, db = gradients(lambda a, b: ops.concat_([a + b, a]), a, b)
    assert da.dtype == db.dtype == np.int32
    np.testing.assert_array_equal([da, db], [[2, 2], [1, 1]])


def test_the_gradient_of_indices_just_ends():
    (grad,) = gradients(lambda x: ops.topk(x, 1, 0, True, True), np.float32([1, 5, 2]))
    np.testing.assert_array_equal(grad, [0, 1, 0])


def test_signature_follows_the_order_given():
    inner = []

    def fn(x, w, unused):
        inner.append(x * w)
        return ops.sin(inner[0]), x + w, unused * 2

    x, w, u = samples(3)

    def build(*tensors):
        graph = popxl.gir().create_graph(fn, *tensors)
        (a, b, c), (x, w, _) = graph.outputs, graph.inputs
        info = autodiff(graph, iter([c, b, a]), iter([w, *inner, x, w]))
        assert info.inputs[:3] == (c, b, a) and info.outputs == (w, *inner, x, w)
        assert len(set(info.graph.outputs)) == 4
        return backward(info, ops.call_with_info(graph, *tensors), [u, u, np.ones(3)])

    dw = np.cos(x * w) * x + u
    expected = [dw, np.cos(x * w), np.cos(x * w) * w + u, dw]
    np.testing.assert_allclose(run(build, x, w, u), expected)


@pytest.mark.parametrize(
    ("fn", "required", "saved", "appended"),
    [
        (layer, [0, 1], ["matmul_out", "w", "x"], ["matmul_out"]),
        (layer, [1], ["matmul_out", "x"], ["matmul_out"]),
        (lambda x, w: x @ w + x, [0, 1], ["w", "x"], []),
        (lambda x, w: ops.relu(x @ w), [0, 1], ["relu_out", "w", "x"], []),
        (lambda x, w: x * 0.5 + w, [0], ["mul_out", "t", "x"], ["mul_out", "t"]),
        (lambda x, w: ops.sin(ops.cos(x)) + w, [1], [], []),
        (lambda x, w: call(lambda t: t.detach(), x)[0] @ w + x, [0], [], []),
    ],
)
def test_exactly_what_is_needed_is_saved(fn, required, saved, appended):
    graph = popxl.Ir().create_graph(fn, MATRIX, MATRIX)
    (y,) = graph.outputs

    info = autodiff(graph, grads_required=[graph.inputs[i] for i in required])

    assert names(info.inputs[1:]) == names(info.graph.inputs[1:]) == saved
    assert graph.outputs[0] == y and names(graph.outputs[1:]) == appended
    assert [c.connection_type for c in info.expected_inputs] == [FwdGrad] + [Fwd] * len(saved)


def test_info():
    ir = popxl.Ir()
    with ir.main_graph:
        x, w = (popxl.variable(np.eye(3)) for _ in range(2))
        graph = ir.create_graph(layer, x, w)
        site = ops.call_with_info(graph, x, w)
        before = site.outputs
        info = autodiff(graph)
        grad_site = ops.call_with_info(info.graph, x, inputs_dict=info.inputs_dict(site))
        assert len(ops.call(graph, x, w)) == 2

    assert (len(before), len(site.outputs)) == (1, 2)
    assert (info.forward_graph, info.graph.id) == (graph, graph.id + "_bwd")
    assert names(info.graph.outputs) == names(grad_site.outputs) == ["Gradient___x", "Gradient___w"]
    assert info.expected_outputs.index(info.expected_outputs[1]) == 1
    assert [(c.connection_type.value, c.fwd_tensor) for c in info.expected_outputs] == [
        ("FwdGrad", t) for t in graph.inputs
    ]
    assert list(info.inputs_dict(site).values()) == [site.outputs[1], w, x]
    dx, dw = grad_site.outputs
    assert info.fwd_parent_ins_to_grad_parent_outs(site, grad_site) == {x: dx, w: dw}
    assert list(info.fwd_graph_ins_to_grad_parent_outs(grad_site).items()) == [
        (graph.inputs[0], dx),
        (graph.inputs[1], dw),
    ]
    text = repr(info)
    assert text.startswith("GradGraphInfo[") and text.endswith("]")
    assert text.index("graph=") < text.index("expected_inputs=") < text.index("expected_outputs=")
    for cls in GradGraphInfo, ExpectedConnection:
        with pytest.raises(TypeError):
            cls()


def test_info_refuses_other_sites_and_hidden_tensors():
    ir, inner = popxl.Ir(), []
    with ir.main_graph:
        x = popxl.variable(1.0)
        graph = ir.create_graph(lambda a: inner.append(-a) or -inner[0], x)
        info = autodiff(graph, grads_required=inner)
        grad_site = ops.call_with_info(info.graph, x)
        for site in (
            grad_site,
            ops.repeat_with_info(graph, 2, x),
            ops.conditional_with_info(popxl.constant(True), graph, graph, [x], [x]),
        ):
            with pytest.raises(TypeError, match="call_with_info"):
                info.inputs_dict(site)
        with pytest.raises(ValueError, match="neither an input nor an output"):
            info.fwd_parent_ins_to_grad_parent_outs(ops.call_with_info(graph, x), grad_site)


def test_a_call_gains_a_saved_output_that_was_added_after_it():
    def build(x):
        graph = popxl.gir().create_graph(lambda a: None, x)
        site = ops.call_with_info(graph, x)
        with graph:
            popxl.graph_output(ops.exp(graph.inputs[0]))
        return backward(autodiff(graph), site, 1)[0]

    assert run(build, np.float32(2)) == pytest.approx(np.exp(2))


def test_a_saved_input_is_the_parents_own_tensor():
    def build(x):
        graph = popxl.gir().create_graph(ops.sin, x)
        site = ops.call_with_info(graph, x)
        x += 1
        return backward(autodiff(graph), site, 1)[0]

    assert run(build, np.float32(1)) == pytest.approx(np.cos(2))


@pytest.mark.long
def test_a_second_autodiff_provides_for_the_appended_outputs():
    def reference(x, w, b):
        mean, scale = x.mean(1), (x.var(1) + 1e-5) ** -0.5
        return np.sum((x - mean[:, None]) * scale[:, None] * w + b) + mean.sum() + scale.sum()

    arrays = [*samples(1, (2, 3)), *samples(2)]

    def build(*tensors):
        graph = popxl.gir().create_graph(lambda x, w, b: ops.layer_norm(x, w, b), *tensors)
        first, second = autodiff(graph), autodiff(graph)
        assert second.graph != first.graph and second.inputs[:3] == graph.outputs
        site = ops.call_with_info(graph, *tensors)
        return backward(second, site, *(np.ones(t.shape) for t in graph.outputs))

    for i, grad in enumerate(run(build, *arrays)):
        np.testing.assert_allclose(grad, finite_differences(reference, arrays, i), 1e-5)


def test_a_gradient_graph_can_be_differentiated():
    def build(x, indices):
        graph = popxl.gir().create_graph(lambda x, i: ops.sin(ops.gather(x, i)), x, indices)
        info = autodiff(graph, grads_required=graph.inputs[:1])

        def slope(x, i):
            return backward(info, ops.call_with_info(graph, x, i), np.ones(1))

        outer = popxl.gir().create_graph(slope, x, indices)
        second = autodiff(outer, grads_required=outer.inputs[:1])
        return backward(second, ops.call_with_info(outer, x, indices), np.ones(3))[0]

    np.testing.assert_allclose(run(build, np.float64([1, 2, 3]), np.int32([1])), [0, -np.sin(2), 0])


def test_the_gradient_graph_can_be_edited_to_accumulate():
    def build(x, total):
        graph = popxl.gir().create_graph(lambda a: a * a, x)
        site, info = ops.call_with_info(graph, x), autodiff(graph)
        with info.graph:
            accumulator = popxl.graph_input((), popxl.float32, by_ref=True)
            accumulator += info.graph.outputs[0]
        info.graph._body.outputs.pop()
        for seed in 1, 10:
            bound = info.inputs_dict(site) | {accumulator: total}
            assert ops.call(info.graph, seed, inputs_dict=bound) == ()
        return total

    assert run(build, np.float32(3), np.float32(1)) == 67


def test_hooks_and_scopes_do_not_apply_and_ipus_are_inherited():
    ir, seen = popxl.Ir(), []
    with popxl.ipu(2):
        graph = ir.create_graph(layer, MATRIX, MATRIX)
    graph.register_op_created_hook(seen.append)
    with popxl.ipu(1), popxl.name_scope("outer"), popxl.in_sequence("not a mode"):
        info = autodiff(graph)

    assert seen == []
    assert {t.ipu for t in info.graph.tensors} == {2}
    assert not any("outer" in t.name for t in info.graph.tensors)


def test_a_provided_tensor_that_is_not_an_output_draws_a_warning():
    inner = []
    graph = popxl.Ir().create_graph(lambda x: inner.append(-x) or ops.sin(inner[0]), VECTOR)
    with pytest.warns(UserWarning, match="not an output"):
        assert autodiff(graph, inner).inputs == tuple(inner)


def test_only_gradients_that_are_needed_are_printed(capfd):
    def fn(x, w):
        x = ops.print_tensor(x, "x", print_gradient=True)
        return x * ops.print_tensor(w, "w", print_self=False, print_gradient=True)

    gradients(fn, np.float32(2), np.float32(3), required=[0])
    assert [line.split(":")[0] for line in capfd.readouterr().err.splitlines()] == [
        "x",
        "x_gradient",
    ]


def writes_a_temporary(x, y):
    ops.relu_(x * 2)
    return x + y


def takes_by_ref(x: popxl.TensorByRef):
    return x * 2


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (
            writes_a_temporary,
            r"^The graph writes_a_temporary_subgraph\(0\) contains a modifying op",
        ),
        (lambda x, y: call(writes_a_temporary, x, y), r"^The graph writes_a_temporary_subgraph\(1"),
        (lambda x, y: call(takes_by_ref, x + y), "^The graph <lambda>.* contains a modifying op"),
        (lambda x, y: ops.sin(x), "No gradient reaches 'y'"),
        (lambda x, y: x * y.detach(), "No gradient reaches 'y'"),
        (lambda x, y: call(lambda a, b: ops.sin(a), x, y), "No gradient reaches 'y'"),
        (lambda x, y: call(lambda a, b: (a, b), x, y)[0], "No gradient reaches 'y'"),
        (lambda x, y: (x + y, ops.greater(x.detach(), y.detach())), "`greater` at .*test_autodiff"),
        (lambda x, y: (ops.equal(x, y), *call(lambda a: ops.sin(a * a), x)), "`equal`"),
    ],
)
def test_a_failure_leaves_the_ir_unchanged(fn, message):
    ir = popxl.Ir()
    graph = ir.create_graph(fn, VECTOR, VECTOR)
    with ir.main_graph:
        ops.call(graph, np.ones((2, 3)))
    before = structure(ir)

    with pytest.raises(popart.popart_exception, match=message):
        autodiff(graph)

    assert structure(ir) == before


def test_bad_arguments():
    ir = popxl.Ir()
    graph, other = (ir.create_graph(takes_by_ref, VECTOR) for _ in range(2))
    for arguments, error, message in [
        ((graph, None, []), popart.popart_exception, "is required"),
        ((ir.create_empty_graph(),), popart.popart_exception, "is required"),
        ((graph, other.outputs), popart.popart_exception, "grads_provided"),
        ((graph, None, other.inputs), popart.popart_exception, "grads_required"),
        ((graph, []), popart.popart_exception, "No gradient reaches"),
        ((graph, None, None, {graph: autodiff(other)}), popart.popart_exception, "forward_graph"),
        ((ir.main_graph,), popart.popart_exception, "main graph"),
        ((takes_by_ref,), TypeError, "takes a Graph"),
        ((graph, graph.outputs[0]), TypeError, "list of Tensors"),
        ((graph, None, ["x"]), TypeError, "must hold Tensors"),
        ((graph, None, None, {other: other}), TypeError, "GradGraphInfo"),
    ]:
        with pytest.raises(error, match=message):
            autodiff(*arguments)


def test_a_long_chain_needs_no_recursion():
    def chain(x):
        for _ in range(5000):
            x = ops.sin(x)
        return x

    graph = popxl.Ir().create_graph(chain, VECTOR)
    assert len(autodiff(graph).inputs) == len(graph.outputs) + 1 == 5001


def test_decompose_sum_returns_its_graph():
    graph = autodiff(popxl.Ir().create_graph(lambda x: x * x * x, VECTOR)).graph
    assert popxl.transforms.decompose_sum(graph) is graph
    with pytest.raises(TypeError, match="takes a Graph"):
        popxl.transforms.decompose_sum(None)
