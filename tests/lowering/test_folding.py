"""Replicas on one device share what is equal, and sum their gradients as they make them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import popxl
from popxl import ops
from popxl.lowering.pipeline import optimise
from popxl.lowering.replicas.axes import rows
from popxl.ops import var_updates
from popxl.ops.collectives import replicated_all_reduce, replicated_all_reduce_
from popxl.ssa.ir import all_steps
from popxl.targets import CPU
from tests.lowering.helpers import (
    graph_of,
    lowered,
    per_replica,
    scratch_bytes,
    step_names,
)
from tests.programs import store

REPLICAS, WIDTH = 8, 96
DATA = np.random.default_rng(0).normal(size=(REPLICAS, 2, WIDTH)).astype(np.float32)


def gradient(x, w):
    return x.T @ (x @ w)


def directly(x, w):
    return replicated_all_reduce(gradient(x, w))


def through_linear_ops(x, w):
    return replicated_all_reduce_(
        (gradient(x, w).T * 0.5 + gradient(x * 2, w)).reshape(w.shape), "mean"
    )


def out_of_a_call(x, w):
    return replicated_all_reduce(*ops.call(graph_of(gradient, x, w), x, w))


def inside_a_call(x, w):
    return ops.call(graph_of(lambda g: replicated_all_reduce(g), w), gradient(x, w))[0]


def by_autodiff(x, w):
    forward = graph_of(lambda x, w: x @ w, x, w)
    site = ops.call_with_info(forward, x, w)
    backward = popxl.transforms.autodiff(forward, grads_required=forward.inputs[1:])
    (g,) = ops.call(backward.graph, site.outputs[0], inputs_dict=backward.inputs_dict(site))
    return replicated_all_reduce(g)


def carried_round_a_loop(x, w):
    body = graph_of(lambda total, x, w: total + gradient(x, w), w, x, w)
    return replicated_all_reduce(*ops.repeat(body, 3, ops.init(w.shape, w.dtype), x, w))


def accumulated_by_reference(x, w):
    def body(total: popxl.TensorByRef, x, w):
        var_updates.accumulate_(total, gradient(x, w), 0.5)

    total = ops.init(w.shape, w.dtype)
    ops.repeat(graph_of(body, total, x, w), 3, total, x, w)
    return replicated_all_reduce(total)


def accumulated_in_a_variable(x, w):
    def body(total: popxl.TensorByRef, x, w):
        var_updates.accumulate_(total, gradient(x, w))

    total = popxl.variable(np.zeros(w.shape))
    ops.repeat(graph_of(body, total, x, w), 3, total, x, w)
    reduced = replicated_all_reduce(total, "mean")
    var_updates.accumulator_zero_(total)
    return reduced


def training(reduced_gradient, dtype=np.float32):
    ir = popxl.Ir(REPLICAS)
    with ir.main_graph, popxl.in_sequence():
        w = popxl.variable(np.eye(WIDTH, dtype=dtype), retrieval_mode="all_replicas")
        w += reduced_gradient(per_replica(DATA.astype(dtype)), w) * -0.001
    return ir, w


@pytest.mark.long
@pytest.mark.parametrize(
    "reduced_gradient",
    [
        directly,
        through_linear_ops,
        out_of_a_call,
        inside_a_call,
        by_autodiff,
        carried_round_a_loop,
        accumulated_by_reference,
        accumulated_in_a_variable,
    ],
)
def test_no_weight_or_gradient_exists_once_for_each_replica(reduced_gradient):
    ir, w = training(reduced_gradient)
    for devices in (1, 2):
        steps = all_steps(optimise(lowered(ir, devices), CPU))
        assert not any(var.varying and var.shape == w.shape for s in steps for var in s.outputs)

    weights = {}
    for placement in ("spread", "mixed", "folded"):
        ir, w = training(reduced_gradient)
        with popxl.Session(ir, placement=placement) as session:
            session.run()
            session.run()
        weights[placement] = session.get_tensor_data(w)
        assert_allclose(weights[placement], weights["spread"], atol=1e-6)
    assert np.abs(weights["spread"] - np.eye(WIDTH)).max() > 1e-3


def test_xla_needs_no_room_for_a_gradient_of_each_replica():
    assert scratch_bytes(training(by_autodiff)[0]) < REPLICAS * WIDTH * WIDTH * 4 // 2


def rounded_first(x, w):
    return replicated_all_reduce(ops.cast(ops.cast(gradient(x, w), popxl.float16), w.dtype))


def also_used_whole(x, w):
    g = gradient(x, w)
    store(g)
    return replicated_all_reduce(g)


@pytest.mark.parametrize(
    ("reduced_gradient", "dtype"),
    [
        (rounded_first, np.float32),
        (also_used_whole, np.float32),
        (lambda x, w: replicated_all_reduce(ops.relu(gradient(x, w))), np.float32),
        (lambda x, w: replicated_all_reduce(gradient(x, w), "max"), np.float32),
    ],
)
def test_a_sum_stays_where_moving_it_would_change_values_or_add_work(reduced_gradient, dtype):
    ir, _ = training(reduced_gradient, dtype)
    assert "sum_of_results" not in step_names(ir)
    assert [bool(state.temp.varying) for state in lowered(ir).written] == [False]


def test_a_variable_that_diverges_only_in_a_later_run_is_not_shared():
    ir = popxl.Ir(2)
    with ir.main_graph, popxl.in_sequence():
        first, second = (popxl.variable(0, retrieval_mode="all_replicas") for _ in range(2))
        second += first
        first += per_replica([1, 2], popxl.int32)
    with popxl.Session(ir, placement="folded") as session:
        for _ in range(3):
            session.run()
    assert session.get_tensor_data(second).tolist() == [3, 6]


def test_a_grouped_variable_is_shared_where_a_device_holds_one_group():
    ir = popxl.Ir(4)
    with ir.main_graph:
        store(popxl.variable([1, 2], replica_grouping=ir.replica_grouping(group_size=2)))
    assert [rows(lowered(ir, n).read[0].temp.varying) for n in (1, 2)] == [2, 1]
