"""Gradients and optimizers together, wherever a program can put them."""

import numpy as np
import pytest
import torch

import popxl
from popxl import TensorByRef, ops, optim
from popxl_addons.ops import replicated_all_reduce_TP as tensor_parallel
from tests.programs import load, store
from tests.transforms.against_torch import normal


def squares(params):
    return ops.sumsquare(params["w"])


def in_a_scan(step, params):
    ops.scan(lambda *_: (None, step(params)), None, length=3)


def in_a_function(step, params):
    for _ in range(3):
        popxl.function(step)(params)


def in_a_loop(step, params):
    def iteration(params: dict[str, TensorByRef]):
        step(params)

    ops.repeat(popxl.gir().create_graph(iteration, params), 3, params)


def in_a_branch_in_a_loop(step, params):
    ir = popxl.gir()
    sides = ir.create_graph(popxl.function(lambda: step(params) and None)), ir.create_empty_graph()

    def iteration(i):
        ops.conditional(i < 3, *sides, allow_by_ref=True)
        return i + 1

    ops.repeat(ir.create_graph(iteration, popxl.constant(0)), 5, 0)


def test_a_step_can_be_anywhere():
    ir, weights = popxl.Ir(), []
    with ir.entry_point("train"):
        stream, rate = load(np.float32(0))
        for place in in_a_scan, in_a_function, in_a_loop, in_a_branch_in_a_loop:
            params = {"w": popxl.variable([8.0])}
            optimizer = optim.SGD(params, rate)

            def step(params, optimizer=optimizer):
                return optimizer.step(popxl.value_and_grad(squares)(params)[1]).reshape((1,))

            place(step, params)
            weights.append(params["w"])
    ir.replication_factor = 2
    with popxl.Session(ir) as session:
        session.run({stream: [0.25, 0.25]}, entry_point="train")
    assert [session.get_tensor_data(w).tolist() for w in weights] == [[1]] * 4


def test_a_loop_is_not_left_with_stale_or_other_weights():
    with popxl.Ir().main_graph as main:
        w, other = popxl.variable(1.0, name="w"), popxl.variable(1.0)
        optimizer = optim.SGD(w)

        def by_ref(p: TensorByRef):
            optimizer.step(p)

        by_value = main.ir.create_graph(lambda p: by_ref(p), w)
        with pytest.raises(ValueError, match="first value in every iteration"):
            ops.repeat(by_value, 2, w)
        with pytest.raises(ValueError, match="must be given 'w'"):
            ops.call(main.ir.create_graph(by_ref, w), other)
        with pytest.raises(ValueError, match="reaches it twice"):
            ops.call(main.ir.create_graph(by_ref, w.spec), w)
        with pytest.raises(ValueError, match="1 outputs and 0 inputs"):
            ops.repeat(main.ir.create_graph(lambda: optimizer.step(popxl.constant(1.0))), 2)


@pytest.mark.long
@pytest.mark.parametrize("placement", ["folded", "spread"])
def test_data_and_tensor_parallel_training_with_a_tied_weight(placement):
    first = {"up": normal(16, 64) / 4, "down": normal(64, 16) / 8, "gain": normal(16)}
    batches, settings = normal(3, 2, 8, 16), {"lr": 0.05, "eps": 0.1, "weight_decay": 0.1}

    ir = popxl.Ir(4)
    pairs = ir.replica_grouping(group_size=2)

    def loss(p, x):
        x = tensor_parallel.replicated_all_reduce_identical_inputs(x * p["gain"], group=pairs)
        y = ops.tanh(x @ p["up"]) @ p["down"]
        y = tensor_parallel.replicated_all_reduce_identical_grad_inputs(y, group=pairs)
        return ops.mean((y * p["tied"]) ** 2)

    with ir.main_graph:
        params = dict.fromkeys(["gain", "tied"], popxl.variable(first["gain"]))
        for name, axis in ("up", 1), ("down", 0):
            halves = np.split(first[name], 2, axis)
            params[name] = popxl.variable(halves, replica_grouping=pairs.transpose())
        stream, x = load(np.float32(batches[0, 0]))
        optimizer = optim.AdamW(params, clip_norm=0.1, **settings)
        norm = store(optimizer.step(popxl.value_and_grad(loss)(params, x)[1]))

    weights = {name: torch.tensor(w, requires_grad=True) for name, w in first.items()}
    reference = torch.optim.AdamW(weights.values(), **settings)
    with popxl.Session(ir, "cpu", placement=placement) as session:
        for batch in batches:
            up, down, gain = weights.values()
            reference.zero_grad()
            (torch.tanh(torch.tensor(batch) * gain @ up) @ down * gain).square().mean().backward()
            expected = float(torch.nn.utils.clip_grad_norm_(weights.values(), 0.1))
            reference.step()
            found = session.run({stream: batch.repeat(2, axis=0)})[norm]
            np.testing.assert_allclose(found, expected, rtol=1e-5)
            assert expected > 0.1
    for name, axis in ("up", 1), ("down", 0), ("gain", None):
        found = (
            np.concatenate(session.get_tensor_data(params[name]), axis)
            if axis is not None
            else session.get_tensor_data(params[name])
        )
        np.testing.assert_allclose(found, weights[name].detach(), atol=1e-6)


@pytest.mark.long
@pytest.mark.parametrize("options", [{}, {"accumulate": 2, "skip_nonfinite": True}], ids=str)
def test_folded_replicas_hold_one_copy_of_the_weights_and_of_their_gradients(options):
    def report(replicas):
        ir = popxl.Ir(replicas)
        with ir.main_graph:
            layers = popxl.variable(normal(2, 128, 128))
            x = load(np.ones((16 // replicas, 128), np.float32))[1]

            def loss(layers):
                return ops.mean(ops.scan(lambda h, w: (ops.tanh(h @ w), None), x, layers)[0])

            optim.AdamW(layers, clip_norm=1, **options).step(popxl.value_and_grad(loss)(layers)[1])
        return popxl.Session(ir, "cpu", placement="folded").report()

    one, many = report(1), report(16)
    assert many.variable_bytes == one.variable_bytes
    assert many.temporary_bytes < 2 * one.temporary_bytes
