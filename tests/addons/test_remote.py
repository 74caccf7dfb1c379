import numpy as np
import pytest

import popxl
import popxl_addons as addons
from popxl import ops
from popxl_addons import NamedTensors, NamedVariableFactories, VariableFactory, rts
from popxl_addons.named_replica_grouping import NamedReplicaGrouping
from popxl_addons.remote import NamedRemoteBuffers, load_remote, store_remote
from tests.programs import run, store


def factories_for(ir):
    def numbered(shape):
        return (
            np.arange(np.prod(shape), dtype=np.float32).reshape(shape) + 100 * i for i in range(9)
        )

    return NamedVariableFactories(
        w=VariableFactory(numbered((2, 4)), replica_grouping=ir.replica_grouping(stride=2)),
        b=VariableFactory(numbered((4,))),
    )


@pytest.mark.parametrize(
    ("shard_over", "shapes"),
    [(True, [(4,), (1,)]), (False, [(2, 4), (4,)]), (2, [(4,), (2,)]), ({"w": 1}, [(2, 4), (1,)])],
)
def test_how_far_buffers_are_sharded(shard_over, shapes):
    ir = popxl.Ir(4)
    with ir.main_graph:
        buffers = addons.named_variable_buffers(factories_for(ir), 3, shard_over)
    for buffer, shape, whole in zip(buffers.values(), shapes, [(2, 4), (4,)], strict=True):
        assert (buffer.tensor_shape, buffer.entries) == (shape, 3)
        assert buffer.meta_shape == (() if shape == whole else whole)


def test_buffers_that_cannot_be_made_and_shards_taken_as_they_are():
    ir = popxl.Ir(4)
    with ir.main_graph:
        for shard_over in (0, 4, "all", None, {"b": 3}):
            with pytest.raises(ValueError):
                addons.named_variable_buffers(factories_for(ir), 1, shard_over)
        with pytest.raises(ValueError, match="equal shards"):
            addons.create_remote_buffer(popxl.TensorSpec((6,), popxl.int32))
        shard = ops.init((4,), popxl.int32, meta_shape=(4,))
        buffer = addons.named_buffers(NamedTensors(t=shard)).t
        assert (buffer.tensor_shape, buffer.meta_shape) == ((4,), (4,))


@pytest.mark.long
@pytest.mark.parametrize("io", [False, True])
def test_sharded_variables_are_loaded_gathered_reduced_and_stored(io):
    ir = popxl.Ir(4)
    with ir.main_graph, popxl.in_sequence(), popxl.name_scope("scope"):
        factories = factories_for(ir)
        groups, buffers = factories.replica_groupings, addons.named_variable_buffers(factories)
        load, keys = addons.load_remote_graph(buffers, 2, io)
        save = addons.store_remote_graph(buffers, 1, io)
        layers = [factories.init_remote(buffers, i, f"layer{i}") for i in range(2)]
        assert keys == ["b", "w"] == [t.name for t in save.graph.inputs[1:]]
        assert [t.name[0] for t in load.graph.outputs] == keys

        shards = NamedTensors.pack(keys, load.call(1))
        gather, _ = rts.all_gather_replica_sharded_graph(shards, io, groups)
        whole = NamedTensors.pack(keys, gather.bind(shards).call())
        assert (shards.w.tile_set, whole.w.tile_set) == ("io" if io else "compute", "compute")
        streams = whole.map(store)
        reduce, _ = rts.reduce_replica_sharded_graph(
            whole, "add", io, NamedReplicaGrouping(w=groups.w)
        )
        reduced = NamedTensors.pack(keys, reduce.bind(whole).call())
        assert reduced.w.spec == rts.replica_sharded_spec(whole.w, groups.w) == shards.w.spec
        save.bind(reduced).call(0)
        addons.load_remote_graph(NamedRemoteBuffers())[0].call(0)

    w, b = np.arange(8.0).reshape(2, 4), np.arange(4.0)
    with popxl.Session(ir, "cpu") as session:
        outputs = session.run()
    np.testing.assert_array_equal(outputs[streams.w], [w + 200, w + 300] * 2)
    np.testing.assert_array_equal(outputs[streams.b], [b + 100] * 4)
    np.testing.assert_array_equal(session.get_tensor_data(layers[0].w), [4 * w + 1000] * 2)
    np.testing.assert_array_equal(session.get_tensor_data(layers[0].b), 4 * b + 400)


def test_what_cannot_be_split_is_reduced_whole_and_trees_move_in_the_current_graph():
    def build(x):
        mean = rts.reduce_replica_sharded_tensor(x, "mean")
        assert rts.gather_replica_sharded_tensor(mean) is mean
        buffers = addons.named_buffers(NamedTensors(x=x, untouched=x), 2)
        store_remote(buffers, NamedTensors(x=mean, spare=x), 1)
        return load_remote(buffers, popxl.constant(1)).x

    assert run(build, np.float32([[0, 1, 2], [2, 3, 4]]), replicas=2).tolist() == [[1, 2, 3]] * 2


def test_a_seed_variable_differs_between_replicas_and_keeps_its_updates():
    ir = popxl.Ir(2)
    with ir.main_graph:
        variable, seed = addons.seed_variable(7)
        seed += 1
        assert addons.seed_variable(7, ir.replica_grouping())[0].shape_on_host == (2,)
    with popxl.Session(ir, "cpu") as session:
        session.run()
        session.run()
    assert variable.name == "random_seed" and seed.shape == (2,)
    expected = popxl.create_seeds(7, replicas=2) + 2
    np.testing.assert_array_equal(session.get_tensor_data(variable), expected)
