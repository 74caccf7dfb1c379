"""Data and tensor parallelism at once: folded replicas hold each distinct value once."""

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import popxl
from popxl import ops
from popxl.lowering.pipeline import optimise
from popxl.lowering.replicas.axes import rows
from popxl.lowering.replicas.placement import Placement
from popxl.ops.collectives import replicated_all_gather, replicated_all_reduce
from popxl.ssa.ir import all_steps
from popxl.targets import CPU
from tests.lowering.helpers import graph_of, lowered, per_replica
from tests.programs import store

DATA, TENSOR, BATCH, WIDTH, HIDDEN = 4, 2, 24, 128, 160
RATE = 0.25
long = pytest.mark.long


def train(x, w1, w2, tensor_is_inner, placement):
    """Return the Ir of one step on a two-layer net, and the weights that it leaves."""
    ir = popxl.Ir(DATA * TENSOR)
    tensor = ir.replica_grouping(stride=1 if tensor_is_inner else DATA, group_size=TENSOR)
    data = tensor.transpose()
    with ir.main_graph, popxl.in_sequence():
        own_x = per_replica(x[list(tensor.assignment)])
        weights = [
            popxl.variable(np.stack(np.split(w, TENSOR, axis)), replica_grouping=data)
            for w, axis in ((w1, 1), (w2, 0))
        ]
        forward = graph_of(lambda x, a, b: ops.tanh(x @ a) @ b, own_x, *weights)
        backward = popxl.transforms.autodiff(forward, grads_required=forward.inputs[1:])
        site = ops.call_with_info(forward, own_x, *weights)
        y = replicated_all_reduce(site.outputs[0], group=tensor)
        grads = ops.call(backward.graph, y, inputs_dict=backward.inputs_dict(site))
        for weight, grad in zip(weights, grads, strict=True):
            weight += replicated_all_reduce(grad * (-RATE / BATCH), "mean", data)
    with popxl.Session(ir, placement=placement) as session:
        session.run()
    shards = [session.get_tensor_data(weight) for weight in weights]
    return ir, np.concatenate(shards[0], 1), np.concatenate(shards[1], 0)


@pytest.mark.parametrize(
    ("dtype", "tensor_is_inner", "placement"),
    [
        (np.float32, True, "folded"),
        (np.float16, False, "folded"),
        (ml_dtypes.bfloat16, True, "mixed"),
        pytest.param(ml_dtypes.bfloat16, True, "folded", marks=long),
        pytest.param(np.float16, True, "spread", marks=long),
        pytest.param(np.float32, False, "mixed", marks=long),
    ],
)
def test_each_shard_and_its_gradient_exist_once(dtype, tensor_is_inner, placement):
    random = np.random.default_rng(0)
    x = random.normal(size=(DATA, BATCH, WIDTH)).astype(dtype)
    w1, w2 = (random.normal(0, 0.1, s).astype(dtype) for s in [(WIDTH, HIDDEN), (HIDDEN, WIDTH)])
    ir, *found = train(x, w1, w2, tensor_is_inner, placement)

    inputs, a, b = (torch.tensor(t.astype(np.float64), requires_grad=True) for t in (x, w1, w2))
    ((torch.tanh(inputs @ a) @ b).square().sum() / (2 * DATA * BATCH)).backward()
    for new, old in zip(found, (a, b), strict=True):
        expected = (old - RATE * old.grad).detach().numpy()
        assert_allclose(new.astype(np.float64), expected, atol=4 * ml_dtypes.finfo(dtype).eps)

    shapes = {(WIDTH, HIDDEN // TENSOR), (HIDDEN // TENSOR, WIDTH)}
    temps = [t for step in all_steps(optimise(lowered(ir), CPU)) for t in step.outputs]
    assert {rows(temp.varying) for temp in temps if temp.shape in shapes} == {TENSOR}


@pytest.mark.parametrize("by_autodiff", [False, True])
def test_a_float16_mean_does_not_overflow_because_its_sum_joined_the_product(by_autodiff):
    ir = popxl.Ir(8)
    with ir.main_graph:
        x = per_replica(np.full((8, 128, 160), 16, np.float16))
        if by_autodiff:
            w = popxl.variable(np.zeros((160, 160), np.float16))
            forward = graph_of(lambda x, w: x @ w, x, w)
            backward = popxl.transforms.autodiff(forward, grads_required=forward.inputs[1:])
            saved = backward.inputs_dict(ops.call_with_info(forward, x, w))
            (product,) = ops.call(backward.graph, x, inputs_dict=saved)
        else:
            product = x.T @ x
        stream = store(replicated_all_reduce(product, "mean"))
    assert "sum_of_results" in {step.op.name for step in all_steps(optimise(lowered(ir), CPU))}
    with popxl.Session(ir, placement="folded") as session:
        assert_array_equal(session.run()[stream], np.full((8, 160, 160), 128 * 16 * 16))


@pytest.mark.long
@pytest.mark.parametrize("placement", ["folded", "mixed"])
def test_groupings_that_no_one_split_suits_still_give_their_members(placement):
    ir, values = popxl.Ir(12), np.arange(12, dtype=np.int32) ** 2
    groupings = [ir.replica_grouping(*pair) for pair in [(1, 2), (1, 3), (2, 3), (3, 2), (6, 2)]]
    pairs = [(first, second) for first in groupings for second in groupings]
    with ir.main_graph:
        x = per_replica(values)
        streams = [
            store(replicated_all_gather(replicated_all_reduce(x, group=first), group=second))
            for first, second in pairs
        ]
    with popxl.Session(ir, placement=placement) as session:
        outputs = session.run()
    for (first, second), stream in zip(pairs, streams, strict=True):
        a, b = np.array(first.assignment), np.array(second.assignment)
        sums = np.array([values[a == group].sum() for group in a])
        assert_array_equal(outputs[stream], [sums[b == group] for group in b])


def test_the_axis_that_weights_vary_along_lies_outermost():
    weights, seeds = tuple(r % 2 for r in range(16)), tuple(range(16))
    placement = Placement(16, 1).split_for({weights: 10_000, seeds: 2})
    assert [(axis.stride, axis.size) for axis in sorted(placement.axes)] == [(1, 2), (2, 8)]
