import numpy as np
import pytest

import popart
import popxl
from popxl import ops
from popxl.transforms import ExpectedConnectionType, GradGraphInfo, autodiff
from tests.programs import run
from tests.transforms.gradients import VECTOR, backward, call, check_gradients, samples

Fwd, FwdGrad = ExpectedConnectionType.Fwd, ExpectedConnectionType.FwdGrad


def wave(x, w):
    return ops.sin(x * w)


def writes(x):
    x += 1
    return x


def test_nested_and_shared_callees():
    def fn(x, w):
        inner = popxl.gir().create_graph(wave, x, w)
        (y,) = call(lambda a, b: ops.call(inner, ops.call(inner, a, b), b), x, w)
        return ops.call(inner, y, y)

    check_gradients(fn, lambda x, w: np.sin(np.sin(np.sin(x * w) * w) ** 2), *samples(2))


def test_callee_outputs_that_are_unused_detached_repeated_or_inputs():
    def callee(a, b):
        y = wave(a, b)
        return ops.exp(a), ops.cos(b), y, y, a

    def fn(x, w):
        _, stopped, y, again, same = call(callee, x, w)
        return y * again + same + stopped.detach()

    check_gradients(fn, lambda x, w: np.sin(x * w) ** 2 + x, *samples(2))


def test_callees_are_differentiated_once_in_full_and_grow_at_every_site():
    ir = popxl.Ir()
    callee = ir.create_graph(lambda a, b, c: (wave(a, b), -b, c.detach()), *[VECTOR] * 3)
    outer = ir.create_graph(
        lambda x, w: ops.call(callee, ops.call(callee, x, w, w)[0], w, w)[0], VECTOR, VECTOR
    )
    with ir.main_graph:
        elsewhere = ops.call_with_info(callee, np.ones((3, 3)))

    infos = autodiff(outer, grads_required=outer.inputs[:1], return_all_grad_graphs=True)

    assert set(infos) == {outer, callee}
    assert infos[outer].graph.called_graphs == (infos[callee].graph,)
    assert infos[callee].outputs == callee.inputs[:2]
    provided = [c.fwd_tensor for c in infos[callee].expected_inputs if c.connection_type is FwdGrad]
    assert provided == list(callee.outputs[:2])
    assert len(elsewhere.outputs) == len(callee.outputs) == 4
    assert set(outer.inputs) <= set(infos[outer].inputs)


def test_a_callee_that_was_differentiated_before_just_works():
    def masked(x):
        return ops.where(ops.greater(x, popxl.constant(1, x.dtype)), ops.sin(x * x), x)

    def fn(x):
        callee = popxl.gir().create_graph(masked, x)
        autodiff(callee)
        return ops.call(callee, x)[0]

    check_gradients(fn, lambda x: np.where(x > 1, np.sin(x * x), x), *samples(1))


def test_appended_outputs_count_only_if_they_are_used():
    def fn(x, w):
        callee = popxl.gir().create_graph(wave, x, w)
        autodiff(callee)
        outer = popxl.gir().create_graph(lambda a, b: ops.call(callee, a, b)[0], x, w)
        info = autodiff(outer, return_all_grad_graphs=True)[callee]
        assert [c.connection_type for c in info.expected_inputs].count(FwdGrad) == 1
        return ops.call(callee, x, w)

    check_gradients(fn, lambda x, w: (np.sin(x * w), x * w), *samples(2))


def test_what_is_off_the_gradient_path_is_left_alone():
    def callee(a, frozen):
        return a * call(writes, frozen)[0], ops.greater(a, frozen)

    def fn(x, w):
        bystander = popxl.gir().create_graph(wave, x, w)
        bystander._pb_graph.setCanBeRecursivelyAutodiffed(False)
        ops.call(bystander, x, w)
        return call(callee, x, w)[0]

    check_gradients(fn, lambda x, w: x * (w + 1), *samples(2), required=[0])


def test_a_flagged_graph_needs_supplied_info_only_as_a_callee():
    ir = popxl.Ir()
    callee = ir.create_graph(wave, VECTOR, VECTOR)
    callee._pb_graph.setCanBeRecursivelyAutodiffed(False)
    outer = ir.create_graph(lambda x: ops.call(callee, x, x), VECTOR)
    with pytest.raises(popart.popart_exception, match="has been marked as unsafe to autodiff"):
        autodiff(outer)

    supplied = {callee: autodiff(callee)}
    infos = autodiff(outer, called_graphs_grad_info=supplied, return_all_grad_graphs=True)

    assert infos[callee] is supplied[callee] is autodiff(callee, called_graphs_grad_info=supplied)
    assert infos[outer].graph.called_graphs == (supplied[callee].graph,)


def hand_written(x):
    """Return `(a, b) -> (a + 1, 2b)`, with a gradient for `b` alone that is nothing like it."""
    ir = popxl.gir()
    forward = ir.create_graph(lambda a, b: (call(writes, a)[0], ops.add_(b, b)), x, x)
    graph = ir.create_graph(lambda y, dz, b: y * dz + b, x, x, x)
    (_, b), (y, z) = forward.inputs, forward.outputs
    inputs = [(y, Fwd), (z, FwdGrad), (b, Fwd)]
    return GradGraphInfo._from_connections(forward, graph, inputs, [b])


@pytest.mark.parametrize(
    ("site", "expected"),
    [
        (ops.call, (2 + 1) * 10 + 3),
        (lambda graph, *ab: ops.repeat(graph, 2, *ab), (2 + 1) * ((2 + 2) * 10 + 6) + 3),
        (lambda graph, *ab: ops.conditional(popxl.constant(True), graph, graph, ab, ab), 33),
    ],
    ids=["call", "repeat", "conditional"],
)
def test_supplied_info_replaces_the_derivative(site, expected):
    def build(x, w):
        custom = hand_written(x)
        callee = custom.forward_graph
        outer = popxl.gir().create_graph(lambda a, b: site(callee, a, b)[1], x, w)
        info = autodiff(outer, None, outer.inputs[1:], {callee: custom})
        assert len(callee.outputs) == 2
        return backward(info, ops.call_with_info(outer, x, w), 10)[0]

    assert run(build, np.float32(2), np.float32(3)) == expected


@pytest.mark.parametrize(
    "edit",
    [lambda graph: popxl.graph_input((), popxl.float32), lambda graph: graph._body.outputs.pop()],
)
def test_supplied_info_that_no_longer_fits_its_graph_is_refused(edit):
    ir = popxl.Ir()
    callee = ir.create_graph(wave, VECTOR, VECTOR)
    outer = ir.create_graph(lambda x: ops.call(callee, x, x), VECTOR)
    info = autodiff(callee)
    with info.graph:
        edit(info.graph)

    with pytest.raises(popart.popart_exception, match="its info describes"):
        autodiff(outer, called_graphs_grad_info={callee: info})


def test_a_site_with_an_unbound_input_is_refused():
    ir = popxl.Ir()
    callee = ir.create_graph(wave, VECTOR, VECTOR)
    outer = ir.create_graph(
        lambda x: ops.call_with_info(callee, x, check_inputs=False).outputs, VECTOR
    )
    with pytest.raises(popart.popart_exception, match="nothing for input 'w'"):
        autodiff(outer)
