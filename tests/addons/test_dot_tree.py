import copy
import pickle

import pytest

import popxl
from popxl_addons import NamedTensors
from popxl_addons.dot_tree import DotTree, sanitise
from popxl_addons.named_tensors import print_named_tensors
from tests.programs import run


@pytest.fixture
def tree():
    return DotTree[str].from_dict(
        {"b.x": "bx", 10: "ten", "b.copy.y": "by", 2: "two", "e": DotTree()}
    )


def test_lookup(tree):
    assert tree.b.x == tree["b"]["x"] == tree.get("b.x") == "bx"
    assert (tree[2], getattr(tree, "10"), tree[-1], tree[-9]) == ("two", "ten", "ten", "two")
    assert callable(tree.b.copy) and tree.b["copy"].y == "by"
    for key in ("x", "b.x.y", "b.", -2, -12, 3, None):
        assert key not in tree
        with pytest.raises(KeyError):
            tree[key]
    assert -1 not in DotTree() and not hasattr(tree, "x") and DotTree()


def test_views_keep_insertion_order_and_unpack_sorts_as_strings(tree):
    assert (tree.keys(), tree.len(), tree.len_flat()) == (["b", "10", "2", "e"], 4, 4)
    assert tree.keys_flat() == ["b.x", "b.copy.y", "10", "2"]
    assert tree.values_flat() == ["bx", "by", "ten", "two"]
    assert tree.unpack() == (("10", "2", "b.copy.y", "b.x"), ("ten", "two", "by", "bx"))
    assert DotTree.pack("abc", range(2)).to_dict() == {"a": 0, "b": 1}
    assert DotTree().unpack() == ((), ())
    assert tree.map(len).to_dict() == {"b.x": 2, "b.copy.y": 2, "10": 3, "2": 3}
    assert "e" not in tree.map(len)
    assert tree.to_mapping(DotTree.from_dict({"b.x": 1, "spare": 2})) == {"bx": 1}


@pytest.mark.parametrize("key", ["b.new", 2, -1, "", "a..b", "a.1b", "a/b", 1.5])
def test_a_refused_insert_changes_nothing(tree, key):
    with pytest.raises(ValueError):
        tree.insert(key, "new")
    assert tree.keys() == ["b", "10", "2", "e"] and tree.len_flat() == 4


def test_overwriting_copies_the_subtrees_on_the_way(tree):
    old = tree.b
    tree.insert("b.x.deep", "new", overwrite=True)
    assert list(tree.to_dict().items())[:2] == [("b.x.deep", "new"), ("b.copy.y", "by")]
    assert old.x == "bx"
    with pytest.raises(ValueError, match="already exists"):
        tree.update(DotTree(fresh=1, b=2))
    assert "fresh" not in tree
    tree.update(DotTree(b=DotTree(z=1)), overwrite=True)
    assert tree.keys_flat() == ["b.z", "10", "2"]


def test_subtrees_are_held_by_reference_whatever_their_class(tree):
    tree.insert("other", other := NamedTensors())
    other.insert("a.b", 1)
    assert tree["other.a.b"] == 1 and type(other.a) is NamedTensors
    kept = tree.filter_keys(["other", "b.x", -1, "b.copy"])
    assert kept.keys_flat() == ["other.a.b", "b.x", "b.copy.y", "10"] and kept.other is other
    assert (tree.pop("b.copy.y"), tree.pop(2)) == ("by", "two") and "b.copy" in tree
    tree._clear()
    assert tree.len_flat() == 0 and tree.other is other and "a" in other


@pytest.mark.parametrize("keys", [["b.x", "b.x"], ["b", "b.x"], ["b.x", "b"]])
def test_a_key_cannot_be_given_twice(tree, keys):
    with pytest.raises(ValueError, match="more than once"):
        tree.filter_keys(keys)


@pytest.mark.parametrize(
    "duplicate", [DotTree.copy, copy.deepcopy, lambda tree: pickle.loads(pickle.dumps(tree))]
)
def test_copies_are_new_at_every_level(tree, duplicate):
    other = duplicate(tree)
    assert other.to_dict() == tree.to_dict() and "e" in other
    other.pop("b.copy.y")
    assert "b.copy.y" in tree


def test_sanitise():
    assert [sanitise(name) for name in ("a/b.c", "1st", "ok_1")] == ["a_b_c", "_1st", "ok_1"]


def test_named_tensors_sort_by_name_and_print_by_key(capfd):
    def build():
        z, a = popxl.constant(1, name="z"), popxl.constant(2, name="a")
        tree = NamedTensors.from_dict({"first.w": z, "second": a})
        assert tree.tensors == (a, z)
        assert tree.remap({z: a, a: z}).named_tensors == {"first.w": a, "second": z}
        return print_named_tensors(tree).first.w

    assert run(build) == 1
    assert "first.w" in "".join(capfd.readouterr())
