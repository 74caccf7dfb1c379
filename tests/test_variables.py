"""What is checked when a variable is made. Its life in a Session is tested with the runtime."""

import numpy as np
import pytest

import popart
import popxl

DATA = np.ones((2, 3), "float32")


@pytest.fixture
def ir():
    with popxl.Ir(4).main_graph as main:
        yield main.ir


def remote(data, **options):
    return popxl.remote_variable(data, popxl.remote_buffer((3,), popxl.float32), **options)


def remote_sharded(data, **options):
    buffer = popxl.remote_buffer((3,), popxl.float32)
    return popxl.remote_replica_sharded_variable(data, buffer, **options)


def sharded(data, **options):
    return popxl.replica_sharded_variable(data, **options)[0]


each_kind = pytest.mark.parametrize("make", [popxl.variable, remote, remote_sharded, sharded])


@each_kind
@pytest.mark.parametrize("assignment", [[0, 0, 1, 1], [0, 1, 0, 1]])
def test_several_groups_take_the_first_axis(ir, make, assignment):
    grouping = ir.replica_grouping_from_assignments(assignment)
    w = make(DATA, replica_grouping=grouping, retrieval_mode="all_replicas")
    assert (w.shape, w.shape_on_replica, w.shape_on_host) == ((3,), (3,), (2, 3))
    assert (w.replica_grouping, w.retrieval_mode) == (grouping, "all_replicas")
    assert ir.main_graph.variables == (w,)


@each_kind
def test_one_group_keeps_a_first_axis_of_one(ir, make):
    w = make(DATA[:1])
    assert w.shape == w.shape_on_host == (1, 3)
    assert (w.replica_grouping, w.retrieval_mode) == (ir.replica_grouping(), "one_per_group")


@each_kind
def test_a_bad_variable_is_not_added(ir, make):
    for assignment in ([0, 0, 1, 1], [0, 1, 1, 0]):
        grouping = ir.replica_grouping_from_assignments(assignment)
        for data in (1.0, DATA.T):
            with pytest.raises(popart.popart_exception, match="'w'.*2 groups"):
                make(data, name="w", replica_grouping=grouping)
    with pytest.raises(ValueError, match="'some'"):
        make(DATA, retrieval_mode="some")
    with pytest.raises(TypeError, match="ReplicaGrouping"):
        make(DATA, replica_grouping=2)
    with ir.create_empty_graph(), pytest.raises(ValueError, match="main graph"):
        make(DATA)
    assert ir.main_graph.tensors == ()


@pytest.mark.parametrize("make", [remote_sharded, sharded])
def test_sharding_needs_replicas(make):
    with popxl.Ir().main_graph, pytest.raises(ValueError, match="one replica"):
        make(DATA)


@pytest.mark.parametrize("make", [popxl.remote_variable, popxl.remote_replica_sharded_variable])
def test_a_remote_variable_must_suit_its_buffer(make):
    with popxl.Ir(4).main_graph:
        foreign = popxl.remote_buffer((6,), popxl.float32)
    with popxl.Ir(4).main_graph:
        buffer = popxl.remote_buffer((6,), popxl.float32, entries=2)
        for problem, arguments in [
            ("another Ir", (DATA, foreign)),
            ("float16", (DATA.astype("float16"), buffer)),
            ("offset 2", (DATA, buffer, 2)),
            ("offset -1", (DATA, buffer, -1)),
        ]:
            with pytest.raises(ValueError, match=problem):
                make(*arguments)
        with pytest.raises(TypeError, match="RemoteBuffer"):
            make(DATA, popxl.float32)


def test_a_remote_variable_has_as_many_elements_as_its_slot(ir):
    assert remote(np.ones((1, 3), "float32")).shape == (1, 3)
    for data, elements in (DATA, 6), ([1.0, 2.0], 2):
        with pytest.raises(ValueError, match=f"{elements} elements"):
            remote(data)


def test_a_sharded_variable_gives_its_shape_to_the_buffer(ir):
    buffer = popxl.remote_buffer((2,), popxl.float32, entries=2)
    with pytest.raises(ValueError, match="9 elements"):
        popxl.remote_replica_sharded_variable(np.ones(9), buffer)
    popxl.remote_replica_sharded_variable(DATA, buffer)
    assert buffer.meta_shape == (2, 3)
    with pytest.raises(ValueError, match=r"\(3, 2\)"):
        popxl.remote_replica_sharded_variable(DATA.T, buffer, 1)


@pytest.mark.parametrize(("shard_over", "length"), [(None, 2), (2, 3), (1, 6)])
def test_a_shard_is_a_plain_flat_tensor(ir, shard_over, length):
    handle, shard = popxl.replica_sharded_variable(DATA, shard_over=shard_over)
    assert type(shard) is popxl.Tensor
    assert (handle.shape, shard.shape, shard.meta_shape) == ((2, 3), (length,), (2, 3))
    assert handle.location_info == popxl.TensorLocation(
        popxl.TensorStorage.OffChip, popxl.ReplicatedTensorSharding.On
    )


@each_kind
def test_a_memmap_with_an_irregular_grouping_warns_once(ir, make, tmp_path, capfd):
    mapped = np.memmap(tmp_path / "data", "float32", "w+", shape=(2, 3))
    make(mapped, replica_grouping=ir.replica_grouping(stride=2))
    make(mapped, replica_grouping=ir.replica_grouping_from_assignments([0, 1, 1, 0]))
    warning = "you have passed np.memmap data and a non-const replica grouping"
    assert capfd.readouterr().err.count(warning) == 1
