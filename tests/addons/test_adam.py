"""The optimizer, against `torch.optim.AdamW`."""

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl_addons.optimizers import AdamOptimizerStep
from tests.addons.against_torch import as_torch, normal, torch
from tests.programs import run

SHAPE, LR = (150, 200), 0.01
WEIGHT = np.float32(normal(*SHAPE) * 0.02)


def torch_steps(weight, grads, clip_to=None, **settings):
    parameter = as_torch(weight).requires_grad_()
    optimizer = torch.optim.AdamW([parameter], LR, **{"eps": 1e-5, **settings})
    for grad in grads:
        parameter.grad = as_torch(grad)
        if clip_to:
            torch.nn.utils.clip_grad_norm_([parameter], clip_to)
        optimizer.step()
    return parameter.detach().numpy()


def add_steps(var, grads, **settings):
    """Add a step for each of `grads`, and return the optimizer's state."""
    factories, graph = AdamOptimizerStep().create_graph(var, grads[0], **settings)
    assert not graph.graph.outputs
    state = factories.init()
    factors = [t for t in settings.values() if isinstance(t, popxl.Tensor)]
    for grad in grads:
        graph.bind(state).call(var, grad, *factors)
    return state


@pytest.mark.parametrize("weight_decay", [0, pytest.param(0.1, marks=pytest.mark.long)])
def test_first_step_is_exact_although_the_moment_is_stored_as_float16(weight_decay):
    grad = (normal(*SHAPE, seed=1) * 0.01).astype(np.float16)

    def build(var, g):
        state = add_steps(
            var, [g], lr=LR, weight_decay=weight_decay, first_order_dtype=popxl.float16
        )
        return var, g, state.first_order, state.second_order, state.step

    var, unchanged, m, v, step = run(build, WEIGHT, grad)
    expected = torch_steps(WEIGHT, [grad], weight_decay=weight_decay)
    np.testing.assert_allclose(var, expected, rtol=0, atol=5e-6 * LR)
    np.testing.assert_array_equal(unchanged, grad)
    assert (m.dtype, v.dtype, step.dtype, step) == (np.float16, np.float32, np.float32, 1)
    np.testing.assert_allclose(m, 0.1 * np.float64(grad), rtol=2**-11, atol=2**-24)
    np.testing.assert_allclose(v, 0.001 * np.float64(grad) ** 2, rtol=2e-5)


@pytest.mark.long
@pytest.mark.parametrize(
    ("as_tensors", "clip_to"), [(True, 2), pytest.param(False, 1000, marks=pytest.mark.long)]
)
def test_steps_with_loss_scaling_and_clipping(as_tensors, clip_to):
    grads = [np.float32(normal(*SHAPE, seed=seed)) for seed in range(1, 4)]
    grads = [grad * np.float32(100 / np.linalg.norm(grad)) for grad in grads]

    def build(var, *scaled):
        settings = {"lr": LR, "beta1": 0.8, "beta2": 0.9, "eps": 1e-2, "weight_decay": 1}
        settings |= {"loss_scaling": 64, "global_norm": 100.0, "global_norm_max": clip_to}
        for name in settings if as_tensors else ["global_norm"]:
            settings[name] = popxl.constant(settings[name])
        add_steps(var, scaled, first_order_dtype=popxl.float32, **settings)
        return var

    actual = run(build, WEIGHT, *(grad * 64 for grad in grads))
    expected = torch_steps(WEIGHT, grads, clip_to, betas=(0.8, 0.9), eps=1e-2, weight_decay=1)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * LR)


def test_float16_weights_are_rounded_once_and_bias_correction_can_be_left_out():
    weight, grad = WEIGHT.astype(np.float16), np.float32(normal(*SHAPE, seed=1))

    def build(var, g):
        state = add_steps(var, [g], lr=1e-3, beta2=0.75, bias_correction=False)
        assert state.keys() == ["first_order", "second_order"]
        return var

    w, g = np.float64(weight), np.float64(grad)
    expected = w - 1e-3 * (0.1 * g / (np.sqrt(0.25 * g**2) + 1e-5) + 0.01 * w)
    np.testing.assert_allclose(run(build, weight, grad), expected, rtol=2**-11, atol=2**-24)


@pytest.mark.long
@pytest.mark.parametrize("stochastic", [True, pytest.param(False, marks=pytest.mark.long)])
def test_steps_too_small_for_float16_survive_only_stochastic_rounding(stochastic):
    def build(var, g):
        popxl.gir().options.enableStochasticRounding = stochastic
        add_steps(var, [g], lr=1e-4, weight_decay=0)
        return var

    ones = np.ones((2, *SHAPE), np.float16)
    first, second = run(build, ones, ones, replicas=2)
    np.testing.assert_array_equal(first, second)
    assert 1 - first.mean(dtype=float) == pytest.approx(1e-4 * stochastic, rel=0.05)


@pytest.mark.long
@pytest.mark.parametrize("shards", [2, pytest.param(1, marks=pytest.mark.long)])
def test_moments_of_a_shard_are_shards(shards):
    grad = np.float32(normal(*SHAPE, seed=1))

    def build(whole, g):
        group = popxl.gir().replica_grouping(group_size=shards)
        var, g = (ops.collectives.replica_sharded_slice(t, group) for t in (whole, g))
        factories, graph = AdamOptimizerStep().create_graph(var, g, lr=LR)
        moment = SHAPE if shards > 1 else None
        assert [f.meta_shape for f in factories.values()] == [moment, moment, None]
        graph.bind(factories.init_zero()).call(var, g)
        return ops.collectives.replicated_all_gather(var, group=group)

    actual = run(build, np.stack([WEIGHT] * 2), np.stack([grad] * 2), replicas=2)
    np.testing.assert_allclose(actual, [torch_steps(WEIGHT, [grad])] * 2, rtol=0, atol=5e-6 * LR)


def test_state_is_grouped_like_the_variable_but_for_the_counter():
    ir, spec = popxl.Ir(2), popxl.TensorSpec((3,), popxl.float32)
    with ir.main_graph:
        alone = ir.replica_grouping(group_size=1)
        factories, graph = AdamOptimizerStep().create_graph(spec, spec, alone, lr=LR)
    assert [f.replica_grouping.group_size for f in factories.values()] == [1, 1, 2]
    assert [t.name for t in graph.graph.inputs] == ["var", "grad", *factories.keys()]


def test_errors():
    spec, scalar = popxl.TensorSpec((3,), popxl.float32), popxl.TensorSpec((), popxl.float32)
    with popxl.Ir().main_graph:
        with pytest.raises(AssertionError, match="global_norm_max"):
            AdamOptimizerStep().create_graph(spec, spec, lr=LR, global_norm=scalar)
        with pytest.raises(ValueError, match="must have the shape"):
            AdamOptimizerStep().create_graph(spec, scalar, lr=LR)
        with pytest.raises(ValueError, match="`lr` must be a number or a scalar"):
            AdamOptimizerStep().create_graph(spec, spec, lr=spec)
