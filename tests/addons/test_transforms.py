"""Gradients, accumulation, recomputation, batch serialisation, loops and pipelines."""

import numpy as np
import pytest

import popxl
import popxl_addons as addons
from popart._internal.ir.op import AccumulateOp
from popxl import ops
from popxl_addons import NamedTensors, RemoteHandle
from popxl_addons.named_replica_grouping import NamedReplicaGrouping
from popxl_addons.patterns import apply_pre_alias_patterns
from popxl_addons.testing_utils import ops_of_type
from popxl_addons.transforms.autodiff import remap_grad_info
from popxl_addons.transforms.repeat_graph import repeat_graph
from tests.programs import run, store

W = np.float32([0.5, -1, 2, 1.5])
XS = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)
SPEC = popxl.TensorSpec(W.shape, popxl.float32)


class Wave(addons.Module):
    def build(self, x):
        return ops.sin(x * self.add_variable_input("fc.w", lambda: W))


def derivatives(x, w=W):
    return np.cos(x * w) * w, np.cos(x * w) * x


@pytest.mark.parametrize("recompute", [False, True])
def test_accumulators_hold_a_running_mean_that_the_counter_restarts(recompute):
    def build(xs):
        factories, graph = Wave().create_graph(SPEC)
        x, w = graph.graph.inputs
        accumulators, gradient = addons.autodiff_with_accumulation(
            graph, (t for t in (w, x)), grads_required=[x]
        )
        keys = ["mean_accum_counter", "accum.fc.w", "accum.x"]
        assert accumulators.keys_flat() == [t.name for t in gradient.graph.inputs[-3:]] == keys
        assert gradient.grad_graph_info.outputs == (x, w, x)
        if recompute:
            gradient = addons.recompute_graph(gradient)
            assert {*gradient.grad_graph_info.inputs[1:]} == {x, w}
            assert [t.name for t in gradient.graph.inputs[3:]] == sorted(keys)
        variables, means = factories.init(), accumulators.init_zero()
        for i in range(3):
            site = graph.bind(variables).call_with_info(xs[i])
            saved = gradient.grad_graph_info.inputs_dict(site)
            (dx,) = gradient.bind(means).call(np.ones_like(W), args=saved)
            if i == 0:
                ops.var_updates.accumulator_zero_(means.mean_accum_counter)
        return dx, *means.tensors

    dx, mean_dw, mean_dx, count = run(build, XS)
    dxs, dws = derivatives(XS[1:])
    np.testing.assert_allclose([dx, mean_dw, mean_dx], [dxs[1], dws.mean(0), dxs.mean(0)], 1e-5)
    assert count == 2


def test_accumulators_take_their_grouping_by_key_and_may_be_on_other_ipus():
    def spread(a, b):
        with popxl.ipu(1):
            y = (a * a).copy_to_ipu(2)
        with popxl.ipu(2):
            return y * b

    ir = popxl.Ir(2)
    with ir.main_graph:
        graph = addons.GraphWithNamedArgs(ir.create_graph(spread, SPEC, SPEC))
    own = ir.replica_grouping(group_size=1)
    factories, gradient = addons.autodiff_with_accumulation(
        graph, graph.graph.inputs, replica_groupings=NamedReplicaGrouping(b=own)
    )
    assert [f.replica_grouping.num_groups for f in factories.values_flat()] == [1, 1, 2]
    assert not gradient.graph.outputs
    assert ops_of_type(gradient.graph._pb_graph.getOps(), AccumulateOp) == len(factories.to_dict())


def test_a_recomputed_gradient_serves_a_caller_and_infos_can_be_remapped():
    def build(x):
        factories, graph = Wave().create_graph(x)
        gradient = addons.recompute_graph(addons.autodiff(graph))
        info = gradient.grad_graph_info
        twin = Wave().create_graph(x)[1].graph
        assert remap_grad_info(info, twin, info.graph).outputs == twin.inputs

        outer = x.ir.create_graph(lambda x, w: graph.call(x, w)[0], x, x)
        outer_info = addons.autodiff(outer, None, None, {graph: gradient}).grad_graph_info
        assert outer_info.graph.called_graphs == (gradient.graph,)
        site = ops.call_with_info(outer, x, factories.init().fc.w)
        return ops.call(outer_info.graph, np.ones_like(W), inputs_dict=outer_info.inputs_dict(site))

    np.testing.assert_allclose(run(build, XS[0]), derivatives(XS[0]), 1e-5)


@pytest.mark.long
def test_a_serialised_graph_follows_its_handles_seeds_and_references():
    def step(x, seed, total: popxl.TensorByRef, scale):
        total += x
        return x * scale

    ir = popxl.Ir(2)
    ir.num_host_transfers = 6
    with ir.main_graph, popxl.in_sequence():
        seed, total = popxl.constant([1, 2], popxl.uint32), popxl.variable(0 * W)
        graph = addons.GraphWithNamedArgs(ir.create_graph(step, SPEC, seed, SPEC, SPEC))
        (x, seed_in, total_in, _), (y,) = graph.graph.inputs, graph.graph.outputs
        graph.args.insert("total", total_in)
        group = ir.replica_grouping()
        table = popxl.remote_buffer((2,), y.dtype)
        source, sink = popxl.h2d_stream(**_type(x)), popxl.d2h_stream(**_type(y))
        seeds, expected_seeds = popxl.d2h_stream(**_type(seed)), popxl.d2h_stream(**_type(seed))
        stores = {y: (table, 1, group), total: "a tensor of another graph"}
        first = addons.batch_serialise(
            graph, 3, {x: source}, {y: sink, seed_in: seeds}, stores, seed_in, 2
        )
        assert first.stored_buffers == {y: RemoteHandle(table, 1, group)} and table.entries == 9
        assert isinstance(stores[y], tuple)
        assert first.remap_tensors(graph.args).total is first.graph.graph.inputs[2]
        assert first.graph.call(1, seed, total, popxl.constant(W)) == ()

        back = RemoteHandle(table, lambda n: 2 - n, group)
        second = addons.batch_serialise(graph, 3, {x: back}, {y: sink}, {x: (table, None)})
        assert second.stored_buffers[x] is back
        second.graph.call(0, seed, total, popxl.constant(W))
        for _ in range(3):
            used, seed = ops.split_random_seed(seed)
            ops.host_store(expected_seeds, used)

    with popxl.Session(ir, "cpu") as session:
        outputs = session.run({source: np.stack([np.tile(XS, (2, 1))] * 2, 1)})
    np.testing.assert_array_equal(outputs[sink][:, 1], [*(XS * W), *(XS * W * W)])
    np.testing.assert_array_equal(outputs[seeds][:3], outputs[expected_seeds][:3])
    np.testing.assert_allclose(session.get_tensor_data(total), (XS + XS * W).sum(0), 1e-5, 1e-6)


def _type(t):
    return {"shape": t.shape, "dtype": t.dtype}


class WaveByHand(Wave):
    def build(self, x):
        self.aux["w"] = w = self.add_variable_input("fc.w", lambda: W)
        self.aux["x"], self.aux["angle"] = x, x * w
        return ops.sin(x * w)

    def build_grad(self, dy):
        slope = dy * ops.cos(self.aux["angle"])
        self.var_grad["fc.w"] = slope * self.aux["x"]
        return slope * self.aux["w"]


@pytest.mark.parametrize(
    ("module", "recompute"),
    [pytest.param(Wave, False, marks=pytest.mark.long), (Wave, True), (WaveByHand, False)],
)
def test_two_serialised_layers_give_the_gradient_of_the_batch(module, recompute):
    ir = popxl.Ir()
    ir.num_host_transfers = 6
    with ir.main_graph, popxl.in_sequence():
        factories, graph = module().create_graph(SPEC)
        x, y = graph.graph.inputs[0], graph.graph.outputs[0]
        gradient = addons.recompute_graph(graph.autodiff()) if recompute else graph.autodiff()
        dy, (dx, dw) = gradient.graph.inputs[0], gradient.graph.outputs
        xs, dxs = addons.batch_serial_buffer(x, 3), addons.batch_serial_buffer(x, 3, 3)
        sink = popxl.d2h_stream(**_type(dw))
        loads, stores = {x: (xs, 0), dy: (dxs, 1)}, {y: (xs, 1), dx: (dxs, 0)}
        forward, backward = addons.batch_serialise_fwd_and_grad(
            graph, gradient, graph.args, 3, loads, {dw: sink}, stores, rows=2
        )
        assert backward.graph.args.keys_flat() == ["fc.w"]
        assert backward.graph.grad_graph_info is gradient.grad_graph_info
        assert len(forward.stored_buffers) == (2 if recompute else 3)
        for i in range(3):
            ops.remote_store(xs, i, popxl.constant(XS[i]))
            ops.remote_store(dxs, 6 + i, popxl.constant(np.ones_like(W)))
        variables = factories.init()
        for serialised, row in (forward, 0), (forward, 1), (backward, 1), (backward, 0):
            serialised.graph.bind(variables).call(row)

    with popxl.Session(ir, "cpu") as session:
        found = session.run()[sink]
    dx_second, dw_second = derivatives(np.sin(XS * W))
    np.testing.assert_allclose(found, [*dw_second, *(dx_second * derivatives(XS)[1])], 1e-4)


def test_what_cannot_be_serialised(ir):
    _, graph = Wave().create_graph(SPEC)
    x, w = graph.graph.inputs
    buffer = addons.batch_serial_buffer(x)
    for settings in ({"rows": 0}, {"io_mode": "fast"}):
        with pytest.raises(ValueError, match=next(iter(settings))):
            addons.batch_serialise(graph, 2, {}, {}, {}, **settings)
    with pytest.raises(TypeError, match="RemoteHandle"):
        addons.batch_serialise(graph, 2, {x: buffer}, {}, {})
    with pytest.raises(KeyError, match="fc.w"):
        addons.batch_serialise(graph, 2, {w: (buffer, 0)}, {}, {})
    with pytest.raises(ValueError, match="load_handles"):
        addons.batch_serialise_fwd_and_grad(graph, graph.autodiff(), NamedTensors(), 2, {}, {}, {})
    assert buffer.entries == 1


def test_a_repeated_main_graph_equals_as_many_runs():
    ir = popxl.Ir(2)
    ir.num_host_transfers = 3
    with ir.main_graph, popxl.in_sequence():
        source = popxl.h2d_stream(W.shape, popxl.float32)
        variable, shard = popxl.replica_sharded_variable(W)
        fresh = ops.init(W.shape, popxl.float32)
        fresh += ops.host_load(source)
        shard += ops.collectives.replica_sharded_slice(fresh)
        sink = store(ops.collectives.replicated_all_gather(shard))
    assert repeat_graph(ir.main_graph, 1) is ir.main_graph
    assert ir.main_graph.called_graphs == () and fresh not in repeat_graph(ir.main_graph, 3).inputs
    with ir.main_graph, pytest.raises(ValueError, match="not in the current graph"):
        fresh + 1

    with popxl.Session(ir, "cpu") as session:
        found = session.run({source: np.stack([XS, XS], 1)})[sink]
    np.testing.assert_allclose(found[:, 0], W + XS.cumsum(0), 1e-5)
    np.testing.assert_array_equal(session.get_tensor_data(variable), found[-1, 0])


def test_a_pipeline_accumulates_over_its_steps():
    ir = popxl.Ir()
    ir.num_host_transfers = 3
    with ir.main_graph:
        ones = popxl.constant(W) * 0 + 1
        with addons.pipelined_execution(3) as pipeline:
            with pipeline.stage(0), popxl.ipu(0):
                source = popxl.h2d_stream(W.shape, popxl.float32)
                x = ops.host_load(source).copy_to_ipu(1)
            with pipeline.stage(1), popxl.ipu(1):
                factories, graph = Wave().create_graph(x)
                accumulators, gradient = addons.autodiff_with_accumulation(
                    graph, graph.args.tensors
                )
                site = graph.bind(factories.init()).call_with_info(x)
                means, seen = accumulators.init(), popxl.variable(0)
                sink = store(seen)
            with pipeline.stage(2), popxl.ipu(1):
                saved = pipeline.stash_and_restore_activations(site, gradient.grad_graph_info)
                gradient.bind(means).call(ones, args=saved)
                seen += 1

    with popxl.Session(ir, "cpu") as session:
        assert session.run({source: XS})[sink].tolist() == [0, 1, 2]
    found = session.get_tensor_data(means.accum.fc.w)
    np.testing.assert_allclose(found, derivatives(XS)[1].mean(0), 1e-5)


def test_misuse_of_a_pipeline(ir):
    v = popxl.variable(1)
    with pytest.raises(RuntimeError, match="needs a stage"), addons.pipelined_execution(4) as p:
        with p.stage(1):
            t = v + 1
            assert p.stash_and_restore_tensor(v, from_stage=0) is v
            with pytest.raises(RuntimeError, match="from_stage"):
                p.stash_and_restore_tensor(v)
            with p.stage(0), pytest.raises(TypeError, match="later stage"):
                p.stash_and_restore_tensor(t)
        t + 1
    assert t + 1 in ir.main_graph and not ir.main_graph.called_graphs


def test_tuning_changes_nothing(ir):
    popxl.variable(W) @ popxl.constant(W)
    before = ir.listing()
    addons.set_available_memory_proportion_by_ipu(ir, [0.2])
    addons.set_graph_available_memory_proportion_by_ipu(ir.main_graph, [0.2])
    addons.disable_fc_pass(ir)
    addons.enable_fc_pass(ir)
    apply_pre_alias_patterns(ir, "all")
    assert ir.listing() == before
    with pytest.raises(KeyError, match="level"):
        apply_pre_alias_patterns(ir, "most")
