"""The defaults of the add-ons that differ from Graphcore's, since those lose accuracy."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import popxl
import popxl_addons as addons
from popxl import ops
from popxl.errors import ApplicationRuntimeError
from popxl_addons import NamedTensors, NamedVariableFactories, rts
from popxl_addons.layers import Embedding
from popxl_addons.layers.linear_fp8 import LinearFP8
from popxl_addons.ops.replicated_strided_collectives import replicated_all_reduce_strided_graph
from popxl_addons.optimizers.adam import AdamOptimizerStep
from popxl_addons.variable_factory import VariableFactory
from tests.programs import load, run
from tests.values.helpers import gradients_of


def with_adam(memmap_dir=None, read_only=False, **settings):
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        weight = popxl.variable(np.zeros(4, np.float32), name="w")
        stream, grad = load(np.zeros(4, np.float32))
        factories, step = AdamOptimizerStep().create_graph(weight, grad, lr=1e-3, **settings)
        state = factories.init("adam", memmap_dir=memmap_dir, read_only_if_exists=read_only)
        step.bind(state).call(weight, grad)
    return addons.TaskSession([stream], [], state, ir=ir), weight


def test_a_weight_comes_to_rest_once_its_gradients_are_0():
    session, weight = with_adam()
    expected = torch.zeros(4, requires_grad=True)
    optimizer = torch.optim.AdamW([expected], lr=1e-3, eps=1e-5)
    with session:
        for step in range(1000):
            expected.grad = torch.full((4,), 0.0 if step else 1e-4)
            optimizer.step()
            session.run({session.inputs[0]: expected.grad})
    assert_allclose(session.get_tensor_data(weight), expected.detach(), rtol=1e-3)


@pytest.mark.parametrize("stored", ["safetensors", "folder", "memmap", "read-only memmap"])
def test_a_float16_first_moment_is_widened_when_it_is_loaded(stored, tmp_path):
    memmap_dir = tmp_path / "mapped" if "memmap" in stored else None
    old, _ = with_adam(memmap_dir, first_order_dtype=popxl.float16)
    with old:
        old.run({old.inputs[0]: np.float32([10, 20, 30, 40])})
        old.save_variables(tmp_path / "old.safetensors")
        old.save_checkpoint(tmp_path / "old")
    new, _ = with_adam(memmap_dir, read_only="read-only" in stored)
    if stored == "safetensors":
        new.load_variables(tmp_path / "old.safetensors")
    elif stored == "folder":
        new.load_checkpoint(tmp_path / "old")
    assert_array_equal(
        new.get_tensor_data(new.state.first_order), np.float32([1, 2, 3, 4]), strict=True
    )
    if memmap_dir:
        size = (memmap_dir / "adam.first_order.npy").stat().st_size
        assert size == (8 if "read-only" in stored else 16)


def test_cross_entropy_of_many_float16_classes_has_no_floor():
    logits, labels = np.zeros((2, 50257), np.float16), np.int32([3, 0])
    logits[1, 0] = -30

    def build(x, labels):
        def loss(x):
            return addons.cross_entropy(x, popxl.constant([3, 0]))

        return loss(x), *gradients_of(loss, x), *addons.cross_entropy_with_grad(x, labels, 8)

    x = torch.tensor(logits, dtype=torch.float64, requires_grad=True)
    expected = torch.nn.functional.cross_entropy(x, torch.tensor(labels).long())
    expected.backward()
    loss, grad, same_loss, scaled_grad = run(build, logits, labels)
    assert_allclose([loss, same_loss], expected.item(), rtol=1e-3)
    assert_allclose([grad, scaled_grad / 8], [x.grad] * 2, rtol=1e-3, atol=1e-7)


def test_only_a_sharded_embedding_takes_ids_outside_its_table():
    def build(ids, is_sharded):
        grouping = popxl.gir().replica_grouping() if is_sharded else None
        factories, graph = Embedding(popxl.float32, 16, 2, 0, grouping).create_graph(ids)
        return graph.bind(factories.init()).call(ids)[0]

    ids = np.int32([-100])
    assert not run(lambda ids: build(ids, True), ids).any()
    with pytest.raises(ApplicationRuntimeError, match="the index -100"):
        run(lambda ids: build(ids, False), ids)


def test_a_float32_float8_layer_does_not_round_to_float16():
    def build(x):
        _, graph = LinearFP8(1, bias=False).create_graph(x)
        return graph.bind(NamedTensors(weight=x.T)).call(x)[0]

    assert run(build, np.float32([[512, 2]])) == 512**2 + 4


def test_an_empty_variable_is_zeros_and_integers_must_fit():
    with popxl.Ir().main_graph:
        factory = VariableFactory(lambda: np.full(5000, 2**31), popxl.int32, "n")
        np.full(5000, 7, np.int32)  # It leaves memory for the next array to find.
        assert not factory.next_data(empty=True).any()
        with pytest.raises(ValueError, match="holds 2147483648"):
            factory.create_tensor()


def test_anything_with_the_attributes_of_a_tensor_is_a_model_for_an_input():
    def build(x):
        group = popxl.gir().replica_grouping()
        whole = VariableFactory(lambda: np.zeros(4), popxl.float32, "whole")
        shard = VariableFactory(lambda: np.zeros(4), popxl.float32, shard_over=2)
        plain = SimpleNamespace(shape=[4], dtype=popxl.float32, name="x", meta_shape=None)
        assert rts.replica_sharded_spec(whole, None) == popxl.TensorSpec((2,), x.dtype, (4,))
        assert rts.replica_sharded_spec(plain, group) == rts.replica_sharded_spec(shard, group)
        assert addons.named_buffers(NamedVariableFactories(w=shard)).w.meta_shape == (4,)

        reduce, _ = rts.reduce_replica_sharded_graph(NamedVariableFactories(w=whole))
        gather, _ = rts.all_gather_replica_sharded_graph(NamedVariableFactories(w=shard))
        total, _ = replicated_all_reduce_strided_graph(NamedVariableFactories(w=whole))
        return ops.call(gather.graph, ops.call(reduce.graph, x))[0], ops.call(total.graph, x)[0]

    x = np.arange(8, dtype=np.float32).reshape(2, 4)
    assert_array_equal(run(build, x, replicas=2), [[x.sum(0)] * 2] * 2)
