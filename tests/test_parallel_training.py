"""However training is split over replicas, it reaches the weights of the unreplicated run."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import popxl
from popxl import ops
from popxl.ops import collectives, var_updates
from tests.programs import PLACEMENTS

STEPS, BATCH, FEATURES, HIDDEN, TARGETS = 4, 16, 5, 6, 3
RATE, MOMENTUM = 0.1, 0.9

_rng = np.random.default_rng(0)
X, Y, UP, DOWN = (
    _rng.normal(size=shape).astype(np.float32) / 2
    for shape in [
        (STEPS, BATCH, FEATURES),
        (STEPS, BATCH, TARGETS),
        (FEATURES, HIDDEN),
        (HIDDEN, TARGETS),
    ]
)


def train(placement, data=1, tensor=1, sharded=False):
    """Split the batch over `data` replicas, and the hidden units over `tensor` of them."""
    ir = popxl.Ir(data * tensor)
    ir.num_host_transfers = STEPS
    same_batch = ir.replica_grouping(group_size=tensor)
    same_units = same_batch.transpose()
    rows = BATCH // data

    def model(x, up, down):
        return ops.tanh(x @ up) @ down

    def update(weight, velocity, gradient):
        if sharded:
            gradient = collectives.replicated_reduce_scatter(gradient, "mean", same_units, True)
        else:
            gradient = collectives.replicated_all_reduce(gradient, "mean", same_units)
        var_updates.accumulator_scale_(velocity, MOMENTUM)
        var_updates.accumulate_(velocity, gradient)
        var_updates.accumulate_(weight, velocity, -RATE)

    def step(*state: popxl.TensorByRef):
        x, y, weights = ops.host_load(xs), ops.host_load(ys), state[:2]
        if sharded:
            weights = [collectives.replicated_all_gather(w, group=same_units) for w in weights]
        forward = ir.create_graph(model, x, *weights)
        site = ops.call_with_info(forward, x, *weights)
        error = collectives.replicated_all_reduce(site.outputs[0], group=same_batch) - y
        backward = popxl.transforms.autodiff(forward, grads_required=forward.inputs[1:])
        gradients = ops.call(backward.graph, error / rows, inputs_dict=backward.inputs_dict(site))
        for arguments in zip(state[:2], state[2:], gradients, strict=True):
            update(*arguments)

    def variable(whole, axis):
        parts = np.stack(np.split(whole, tensor, axis)) if tensor > 1 else whole
        if sharded:
            return popxl.replica_sharded_variable(parts, replica_grouping=same_units)
        return (popxl.variable(parts, replica_grouping=same_units),) * 2

    with ir.main_graph, popxl.in_sequence():
        xs, ys = (popxl.h2d_stream((rows, n), popxl.float32) for n in (FEATURES, TARGETS))
        starts = (UP, 1), (DOWN, 0), (UP * 0, 1), (DOWN * 0, 0)
        handles, state = zip(*(variable(*start) for start in starts), strict=True)
        ops.repeat(ir.create_graph(step, *state), STEPS, *state)

    def batches(array):
        return array.reshape(STEPS, data, rows, -1).repeat(tensor, 1).squeeze()

    with popxl.Session(ir, "cpu", placement=placement) as session:
        for _ in range(2):
            session.run({xs: batches(X), ys: batches(Y)})
    up, down = map(session.get_tensor_data, handles[:2])
    return (np.hstack(up), np.vstack(down)) if tensor > 1 else (up, down)


@functools.cache
def unreplicated():
    return train(None)


def test_the_unreplicated_run_is_gradient_descent_with_momentum():
    weights, velocities = [UP.astype(float), DOWN.astype(float)], [0, 0]
    for x, y in [*zip(X, Y, strict=True)] * 2:
        hidden = np.tanh(x @ weights[0])
        error = (hidden @ weights[1] - y) / BATCH
        gradients = x.T @ (error @ weights[1].T * (1 - hidden**2)), hidden.T @ error
        for i, gradient in enumerate(gradients):
            velocities[i] = MOMENTUM * velocities[i] + gradient
            weights[i] -= RATE * velocities[i]
    for actual, expected in zip(unreplicated(), weights, strict=True):
        assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.long
@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize(
    "split",
    [
        pytest.param({"data": 8}, id="data parallel"),
        pytest.param({"tensor": 6}, id="tensor parallel"),
        pytest.param({"data": 4, "sharded": True}, id="sharded optimizer"),
        pytest.param({"data": 4, "tensor": 2, "sharded": True}, id="all three"),
    ],
)
def test_parallel_training_reaches_the_same_weights(split, placement):
    for actual, expected in zip(train(placement, **split), unreplicated(), strict=True):
        assert_allclose(actual, expected, atol=1e-5)
