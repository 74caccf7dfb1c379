import itertools

import numpy as np
import pytest

import popxl
import popxl_addons as addons
from popxl_addons import NamedVariableFactories, VariableFactory
from popxl_addons import named_replica_grouping as groupings


def counting(shape=(2,)):
    counter = itertools.count()
    return lambda: np.full(shape, next(counter), np.float64)


@pytest.fixture
def replicated():
    ir = popxl.Ir(4)
    with ir.main_graph:
        yield ir


def test_variables_draw_in_sorted_key_order_and_groups_in_turn(replicated):
    shared = VariableFactory(
        counting(), popxl.float16, replica_grouping=replicated.replica_grouping(2)
    )
    factories = NamedVariableFactories.from_dict({"b": shared, "a.w": shared})
    factories.init("empty", empty=True)
    variables = factories.init("model")
    assert [t.name for t in variables.values_flat()] == ["model.a.w", "model.b"]
    assert variables.b.dtype is popxl.float16 and variables.b.shape == (2,)
    assert factories.replica_groupings.a.w is shared.replica_grouping
    total = variables.b + variables.a.w
    session = popxl.Session(total.ir, "cpu")
    # The function's first result is dropped.
    assert session.get_tensor_data(variables.a.w).tolist() == [[1, 1], [2, 2]]
    assert session.get_tensor_data(variables.b).tolist() == [[3, 3], [4, 4]]


def test_items_of_an_iterable(ir):
    factory = VariableFactory([[1.5, 2], (3, 4)], name="w")
    assert (factory.shape, factory.dtype, factory.meta_shape) == ((2,), popxl.float32, None)
    assert [factory.next_data().tolist() for _ in range(2)] == [[1.5, 2], [3, 4]]
    with pytest.raises(ValueError, match="'w' has run out"):
        factory.create_tensor()
    assert VariableFactory(counting()).dtype is popxl.float64
    assert VariableFactory([np.int8(3)]).shape == ()


@pytest.mark.parametrize("data", [lambda needed: 1, 3, [], [None], ["text"]])
def test_unusable_data_is_refused_before_a_graph_is_needed(data):
    with pytest.raises(ValueError, match="variable factory"):
        VariableFactory(data)


def test_a_variable_outside_the_main_graph_draws_nothing(ir):
    factory = VariableFactory(counting(), popxl.float32, "w")
    with ir.create_empty_graph(), pytest.raises(ValueError, match="only in the main graph"):
        factory.create_tensor()
    assert factory.next_data()[0] == 1


def test_sharded_factories(replicated):
    with replicated.create_empty_graph():
        t, factory = addons.add_replica_sharded_variable_input("w", counting((2, 4)), popxl.int32)
        assert (t.shape, t.meta_shape, factory.replica_sharded) == ((2,), (2, 4), True)
        assert NamedVariableFactories(w=factory).init_undef().w.spec == t.spec
        assert factory.create_input("layer").name == "layer.w"
        assert addons.add_variable_input("b", counting())[0].meta_shape == ()
    assert factory.create_tensor().shape == (2, 4)
    with pytest.raises(AssertionError):
        VariableFactory(counting((8,)), shard_over=np.int64(8))
    with pytest.raises(ValueError, match="equal shards"):
        VariableFactory(counting((6,)), shard_over=4)


def test_memory_mapped_variables(replicated, tmp_path):
    folder, group = tmp_path / "new", replicated.replica_grouping(group_size=2)
    factories = NamedVariableFactories(
        w=VariableFactory(counting(), popxl.float32, None, False, group)
    )
    made = factories.init("a", memmap_dir=folder, read_only_if_exists=True).w._memmap_arr
    assert (folder / "a.w.npy").read_bytes() == np.float32([1, 1, 2, 2]).tobytes()
    assert made.mode == "r+"
    buffers = addons.named_variable_buffers(factories)
    found = factories.init_remote(buffers, 0, "a", memmap_dir=folder, read_only_if_exists=True)
    assert found.w._memmap_arr.mode == "r" and found.w._memmap_arr.tolist() == [[1, 1], [2, 2]]
    assert not factories.w.next_memmap(folder, "zeros", empty=True).any()
    assert factories.w.next_data()[0, 0] == 3

    (folder / "short.npy").write_bytes(b"1234")
    with pytest.raises(ValueError, match="has 4 bytes"):
        factories.w.next_memmap(folder, "short")
    assert (folder / "short.npy").read_bytes() == b"1234"
    assert VariableFactory([np.int32(7)]).next_memmap(folder, "scalar") == 7


def test_an_empty_memmap_dir_is_none_and_not_the_working_folder(ir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert VariableFactory(counting(), name="w").create_tensor(memmap_dir="")._memmap_arr is None
    assert not list(tmp_path.iterdir())


def test_groupings_are_cut_down_to_a_link_domain(monkeypatch):
    ir = popxl.Ir(128)
    with ir.main_graph:
        monkeypatch.delenv("POPLAR_TARGET_OPTIONS", raising=False)
        assert groupings.get_ild_replica_grouping() == ir.replica_grouping(1, 64)
        monkeypatch.setenv("POPLAR_TARGET_OPTIONS", '{"ipuLinkDomainSize": "16"}')
        inside, across = ir.replica_grouping(4, 4), ir.replica_grouping(4, 8)
        assert groupings.is_cross_ild(across) and not groupings.is_cross_ild(inside)
        assert groupings.get_ild_replica_grouping(across) == inside
        assert groupings.get_instance_replica_grouping(across) is across
        assert not groupings.is_cross_instance(None)
        with pytest.raises(ValueError, match="stride"):
            groupings.get_ild_replica_grouping(ir.replica_grouping(32))
        monkeypatch.setenv("POPLAR_TARGET_OPTIONS", "16")
        with pytest.raises(ValueError, match="POPLAR_TARGET_OPTIONS"):
            groupings.is_cross_ild(None)
