import numpy as np
import pytest

import popart
import popxl
from popxl import ops
from popxl.transforms import autodiff
from tests.programs import PLACEMENTS, run
from tests.transforms.gradients import (
    VECTOR,
    backward,
    call,
    check_gradients,
    gradients,
    samples,
    structure,
)


def repeat(fn, count, *tensors):
    return ops.repeat(popxl.gir().create_graph(fn, *tensors), count, *tensors)


def numpy_repeat(fn, count, *arrays, carried=1):
    arrays = list(arrays)
    for _ in range(count):
        arrays[:carried] = fn(*arrays)
    return arrays[:carried]


def conditional(cond, then, then_inputs, otherwise, else_inputs):
    ir = popxl.gir()
    branches = ir.create_graph(then, *then_inputs), ir.create_graph(otherwise, *else_inputs)
    return ops.conditional(cond, *branches, then_inputs, else_inputs)


def wave(x, w):
    return [ops.sin(x * w)]


def numpy_wave(x, w):
    return [np.sin(x * w)]


@pytest.mark.parametrize("count", [0, 1, 4])
def test_loop_with_a_weight(count):
    check_gradients(
        lambda x, w: repeat(wave, count, x, w)[0] + w,
        lambda x, w: numpy_repeat(numpy_wave, count, x, w)[0] + w,
        *samples(2),
    )


@pytest.mark.parametrize(
    ("count", "required"), [(2, [1, 2, 3]), (2, [2]), (5, [0, 1, 2, 3]), (5, [2])]
)
def test_gradients_move_between_carries(count, required):
    def shift(a, b, c, w):
        return b * w, c * c, a + b, w

    check_gradients(
        lambda *xs: repeat(shift, count, *xs)[0],
        lambda *xs: numpy_repeat(shift, count, *xs, carried=4)[0],
        *samples(4),
        required=required,
    )


@pytest.mark.long
def test_loop_that_carries_a_counter_and_a_flag():
    def body(x, i, flag, table):
        x = ops.where(flag, x * ops.gather(table, i), x * x)
        return x, i + 1, ops.greater(x, popxl.constant(1, x.dtype))

    def fn(x, table):
        return repeat(body, 3, x, popxl.constant(0), popxl.constant([True] * 3), table)[0]

    def reference(x, table):
        flag = True
        for scale in table:
            x = np.where(flag, x * scale, x * x)
            flag = x > 1
        return x

    check_gradients(fn, reference, *samples(2))


@pytest.mark.long
def test_loops_calls_and_branches_nest():
    def step(x, w):
        large = ops.greater(ops.sum(x), popxl.constant(2.2, x.dtype))
        (x,) = conditional(large, lambda *xs: call(wave, *xs), [x, w], ops.exp, [x])
        return repeat(wave, 2, x, w)

    def numpy_step(x, w):
        (x,) = numpy_wave(x, w) if x.sum() > 2.2 else [np.exp(x)]
        return numpy_repeat(numpy_wave, 2, x, w)

    check_gradients(
        lambda x, w: repeat(step, 3, x, w),
        lambda x, w: numpy_repeat(numpy_step, 3, x, w),
        *samples(2),
    )


def test_the_gradient_of_a_loop_is_a_loop_that_leaves_the_body_alone():
    def size(count):
        ir = popxl.Ir()
        graph = ir.create_graph(lambda x, w: repeat(wave, count, x, w), VECTOR, VECTOR)
        (body,) = graph.called_graphs
        infos = autodiff(graph, return_all_grad_graphs=True)
        assert set(infos) == {graph, body} and len(graph.outputs) == len(body.outputs) == 1
        return sum(len(tensors) for _, tensors, *_ in structure(ir))

    assert size(3) == size(100_000)


def test_a_weight_that_is_carried_unchanged_is_not_stacked():
    graph = popxl.Ir().create_graph(
        lambda x, w: repeat(lambda x, w: (x @ w, w), 7, x, w),
        VECTOR,
        popxl.TensorSpec((3, 3), popxl.float32),
    )
    assert {t.shape for t in autodiff(graph).graph.tensors if 7 in t.shape} == {(7, 3)}


def test_the_gradient_of_a_loop_can_be_differentiated():
    def slope(x):
        graph = popxl.gir().create_graph(lambda x: repeat(lambda a: a * a, 2, x), x)
        return backward(autodiff(graph), ops.call_with_info(graph, x), np.ones(3))

    check_gradients(slope, lambda x: 4 * x**3, *samples(1))


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_each_replica_differentiates_the_branch_that_it_took(placement):
    def fn(cond, x, w, v):
        return conditional(cond, wave, [x, w], lambda a, b, c: a * b * c, [x, x, v])

    cond = np.array([True, False, False, True])
    x, w, v = samples(3, (4,))

    found = gradients(fn, cond, x, w, v, required=[1, 2, 3], replicas=4, placement=placement)

    slope, zeros = np.cos(x * w), np.zeros(4)
    expected = np.where(cond, [slope * w, slope * x, zeros], [2 * x * v, zeros, x * x])
    np.testing.assert_allclose(found, expected)


def test_a_branch_gains_no_outputs_and_its_gradient_computes_them_again():
    def build(x, w):
        graph = popxl.gir().create_graph(wave, x, w)
        ops.conditional(popxl.constant(True), graph, graph, [x, w], [w, x])
        outer = popxl.gir().create_graph(lambda a, b: ops.call(graph, a, b), x, w)
        info, outer_info = autodiff(graph), autodiff(outer)
        assert len(graph.outputs) == 1 and info.graph.id == graph.id + "_bwd"
        assert info.inputs == graph.outputs + graph.inputs[::-1]
        return [
            *backward(info, ops.call_with_info(graph, x, w), 1),
            *backward(outer_info, ops.call_with_info(outer, x, w), 1),
        ]

    expected = np.cos(6) * np.array([3, 2, 3, 2])
    np.testing.assert_allclose(run(build, np.float64(2), np.float64(3)), expected)


def test_an_earlier_loop_keeps_its_results():
    def build(x, w):
        graph = popxl.gir().create_graph(wave, x, w)
        site = ops.repeat_with_info(graph, 2, x, w)
        autodiff(graph)
        assert len(graph.outputs) == 2
        return site.outputs

    assert run(build, np.float64(2), np.float64(3)) == [pytest.approx(np.sin(np.sin(6) * 3))]


def test_computing_again_repeats_no_side_effect(capfd):
    def fn(x, w):
        buffer = popxl.remote_buffer((), x.dtype)

        def count_and_double(a):
            ops.remote_store(buffer, 0, ops.remote_load(buffer, 0) + 1)
            return ops.print_tensor(a, "doubling") * 2

        (y,) = repeat(lambda a, b: a * call(count_and_double, b)[0], 3, x, w)
        buffers.append(buffer)
        return y

    def build(x, w):
        graph = popxl.gir().create_graph(fn, x, w)
        site = ops.call_with_info(graph, x, w)
        return *backward(autodiff(graph), site, 1), ops.remote_load(buffers[0], 0)

    buffers = []
    assert run(build, np.float32(5), np.float32(1)) == [8, 120, 3]
    assert capfd.readouterr().err.count("doubling") == 3


def test_a_callee_that_writes_is_computed_again_faithfully():
    def bump(a: popxl.TensorByRef):
        a += 1

    def shifted(w):
        with popxl.in_sequence():
            repeat(bump, 2, w.reshape_((3, 1)))
            return w * 2

    check_gradients(
        lambda x, w: repeat(lambda a, b: wave(a, *call(shifted, b)), 2, x, w),
        lambda x, w: numpy_repeat(numpy_wave, 2, x, (w + 2) * 2),
        *samples(2),
        required=[0],
    )


@pytest.mark.parametrize("load", ["host_load", "remote_load"])
@pytest.mark.parametrize(
    "site",
    [
        lambda fn, x: repeat(fn, 2, x),
        lambda fn, x: conditional(popxl.constant(True), fn, [x], fn, [x]),
    ],
    ids=["repeat", "conditional"],
)
def test_loaded_data_is_never_read_again(load, site):
    ir = popxl.Ir()
    with ir.main_graph:
        sources = {
            "host_load": [popxl.h2d_stream((3,), popxl.float32)],
            "remote_load": [popxl.remote_buffer((3,), popxl.float32), 0],
        }

    def loaded():
        return getattr(ops, load)(*sources[load])

    autodiff(ir.create_graph(lambda x: site(lambda a: a + loaded(), x), VECTOR))
    graph = ir.create_graph(lambda x: site(lambda a: a * call(loaded)[0], x), VECTOR)
    before = structure(ir)

    with pytest.raises(popart.popart_exception, match=f"`{load}` at .*pass it in as an input"):
        autodiff(graph)

    assert structure(ir) == before
