import itertools

import pytest

import popxl


def assigned(assignment):
    return popxl.Ir(len(assignment)).replica_grouping_from_assignments(assignment)


def all_assignments(replicas, size):
    """Every way to split the replicas into groups of `size`."""

    def split(left):
        if not left:
            yield []
            return
        for others in itertools.combinations(left[1:], size - 1):
            for groups in split([r for r in left[1:] if r not in others]):
                yield [(left[0], *others), *groups]

    for groups in split(list(range(replicas))):
        yield [next(k for k, group in enumerate(groups) if r in group) for r in range(replicas)]


@pytest.mark.parametrize(
    ("arguments", "stride", "size", "assignment"),
    [
        ({}, 1, 12, [0] * 12),
        ({"stride": 3}, 3, 4, [0, 1, 2] * 4),
        ({"group_size": 6}, 1, 6, [0] * 6 + [1] * 6),
        ({"stride": 2, "group_size": 3}, 2, 3, [0, 1] * 3 + [2, 3] * 3),
        ({"stride": 4, "group_size": 1}, 1, 1, list(range(12))),
    ],
)
def test_a_strided_grouping(arguments, stride, size, assignment):
    ir = popxl.Ir(12)
    grouping = ir.replica_grouping(**arguments)
    assert grouping.assignment == assignment
    assert grouping == ir.replica_grouping_from_assignments(assignment)
    assert repr(grouping) == (
        f"ReplicaGrouping(num_replicas=12, stride={stride}, group_size={size}, "
        f"num_groups={12 // size})"
    )
    assert grouping.is_const
    assert grouping.const_rg is grouping
    assert grouping.to_device_map is grouping.to_host_map is None


@pytest.mark.parametrize(
    ("stride", "size"), [(0, None), (-1, 2), (13, 1), (5, 1), (1, 0), (1, 13), (1, 5), (4, 2)]
)
def test_a_stride_and_size_that_do_not_tile_the_replicas(stride, size):
    with pytest.raises(ValueError, match="replication factor, 12"):
        popxl.Ir(12).replica_grouping(stride, size)


@pytest.mark.parametrize(
    ("assignment", "problem"),
    [
        ([0, 0], "each of the 4 replicas"),
        ([0, 0, 0, 1], "same size"),
        ([0, 0, 2, 2], "in order"),
        ([1, 1, 0, 0], "in order"),
    ],
)
def test_a_bad_assignment(assignment, problem):
    with pytest.raises(ValueError, match=problem):
        popxl.Ir(4).replica_grouping_from_assignments(assignment)


@pytest.mark.parametrize(
    ("assignment", "finer", "to_device", "to_host"),
    [
        ([0, 0, 1, 1, 2, 2] * 2, (1, 2), [0, 1, 2, 0, 1, 2], [0, 1, 2]),
        ([0, 0, 1, 2, 2, 1], (1, 1), [0, 0, 1, 2, 2, 1], [0, 2, 3]),
        ([0, 1, 0, 1, 2, 3, 2, 3] * 2, (2, 2), [0, 1, 2, 3] * 2, [0, 1, 2, 3]),
    ],
)
def test_an_irregular_grouping(assignment, finer, to_device, to_host):
    grouping = assigned(assignment)
    assert not grouping.is_const
    assert (grouping.const_rg.stride, grouping.const_rg.group_size) == finer
    assert (grouping.to_device_map, grouping.to_host_map) == (to_device, to_host)
    assert repr(grouping) == f"ReplicaGrouping(assignment={assignment})"
    with pytest.raises(NotImplementedError):
        _ = grouping.stride


@pytest.mark.parametrize(("replicas", "size"), [(6, 1), (6, 2), (6, 3), (8, 2), (8, 4), (9, 3)])
def test_every_grouping_is_refined_by_a_strided_one_and_transposes_to_its_ranks(replicas, size):
    for assignment in all_assignments(replicas, size):
        grouping = assigned(assignment)
        assert (grouping.group_size, grouping.num_groups) == (size, replicas // size)
        ranks = [assignment[:r].count(group) for r, group in enumerate(assignment)]
        assert grouping.transpose().assignment == ranks
        assert grouping.const_rg.is_const
        if not grouping.is_const:
            assert [grouping.to_device_map[c] for c in grouping.const_rg.assignment] == assignment


def test_equality_needs_the_same_ir_and_agrees_with_the_hash():
    ir = popxl.Ir(4)
    pairs = ir.replica_grouping(group_size=2)
    assert len({pairs, ir.replica_grouping(stride=2).transpose(), ir.replica_grouping()}) == 2
    assert pairs != popxl.Ir(4).replica_grouping(group_size=2)
    with pytest.raises(TypeError):
        _ = pairs == None  # noqa: E711


def test_a_grouping_comes_only_from_an_ir_and_keeps_its_replica_count():
    with pytest.raises(RuntimeError):
        popxl.ReplicaGrouping()
    ir = popxl.Ir(2)
    grouping = ir.replica_grouping()
    ir.replication_factor = 4
    assert grouping.assignment == [0, 0]
