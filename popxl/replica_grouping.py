"""Partitions of the replicas into groups of equal size."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable
from functools import cached_property

__all__ = ["ReplicaGrouping"]

# The group of each replica. Groups are numbered in order of their first member.
Assignment = tuple[int, ...]


def members_of(assignment: Assignment) -> tuple[tuple[int, ...], ...]:
    """Return the replicas of each group, in rising order."""
    groups: dict[int, list[int]] = {}
    for replica, group in enumerate(assignment):
        groups.setdefault(group, []).append(replica)
    return tuple(tuple(members) for members in groups.values())


def ranks_of(assignment: Assignment) -> tuple[int, ...]:
    """Return the position of each replica within its group."""
    counters = {group: itertools.count() for group in assignment}
    return tuple(next(counters[group]) for group in assignment)


class ReplicaGrouping:
    """Which replicas share a variable's value, or take part in a collective together.

    Make one with `Ir.replica_grouping` or `Ir.replica_grouping_from_assignments`.
    """

    _ir: object
    _assignment: Assignment
    _members: tuple[tuple[int, ...], ...]

    def __init__(self) -> None:
        raise RuntimeError(
            "A ReplicaGrouping cannot be constructed directly. Use `ir.replica_grouping` or "
            "`ir.replica_grouping_from_assignments`."
        )

    @classmethod
    def _of(cls, ir: object, assignment: Assignment) -> ReplicaGrouping:
        self = object.__new__(cls)
        self._ir, self._assignment, self._members = ir, assignment, members_of(assignment)
        return self

    @classmethod
    def _strided(cls, ir: object, replicas: int, stride: int, size: int | None) -> ReplicaGrouping:
        stride = operator.index(stride)
        if not 1 <= stride <= replicas or replicas % stride:
            raise ValueError(
                f"`stride` is {stride}, but must divide the replication factor, {replicas}."
            )
        size = replicas // stride if size is None else operator.index(size)
        if size < 1 or replicas % (stride * size):
            raise ValueError(
                f"`group_size` is {size} and `stride` is {stride}, but their product must divide "
                f"the replication factor, {replicas}."
            )
        return cls._of(ir, _strided_assignment(replicas, stride, size))

    @classmethod
    def _assigned(cls, ir: object, replicas: int, groups: Iterable[int]) -> ReplicaGrouping:
        assignment = tuple(operator.index(group) for group in groups)
        labels = list(dict.fromkeys(assignment))
        sizes = [len(members) for members in members_of(assignment)]
        if len(assignment) != replicas:
            problem = f"must have one entry for each of the {replicas} replicas"
        elif len(set(sizes)) > 1:
            problem = f"must give every group the same size, not {sizes}"
        elif labels != list(range(len(labels))):
            problem = f"must number its groups 0, 1, ... in order of appearance, not {labels}"
        else:
            return cls._of(ir, assignment)
        raise ValueError(f"The assignment {list(assignment)} {problem}.")

    @property
    def assignment(self) -> list[int]:
        """The group of each replica."""
        return list(self._assignment)

    @property
    def group_size(self) -> int:
        """The number of replicas in each group."""
        return len(self._members[0])

    @property
    def num_groups(self) -> int:
        """The number of groups."""
        return len(self._members)

    @property
    def is_const(self) -> bool:
        """Whether a stride and a group size describe this grouping."""
        return self.const_rg is self

    @property
    def stride(self) -> int:
        """The distance between neighbouring members of a group. Only if `is_const`."""
        if not self.is_const:
            raise NotImplementedError(f"{self} has no constant stride. Use `assignment`.")
        return self._smallest_gap

    @cached_property
    def _smallest_gap(self) -> int:
        gaps = (b - a for members in self._members for a, b in itertools.pairwise(members))
        return min(gaps, default=1)

    @cached_property
    def const_rg(self) -> ReplicaGrouping:
        """The coarsest strided grouping whose groups lie within these groups."""
        stride, replicas = self._smallest_gap, len(self._assignment)
        cuts = (
            position
            for members in self._members
            for position, (a, b) in enumerate(itertools.pairwise(members), 1)
            if b - a > stride
        )
        size = math.gcd(self.group_size, *cuts)
        finer = _strided_assignment(replicas, stride, size)
        if finer == self._assignment:
            return self
        if len(set(zip(finer, self._assignment, strict=True))) != replicas // size:
            # The runs do not line up with the blocks of a strided grouping.
            finer = tuple(range(replicas))
        return self._of(self._ir, finer)

    @property
    def to_device_map(self) -> list[int] | None:
        """For each group of `const_rg`, the group that contains it. None if `is_const`."""
        if self.is_const:
            return None
        return [self._assignment[members[0]] for members in self.const_rg._members]

    @property
    def to_host_map(self) -> list[int] | None:
        """For each group, the group of `const_rg` with its first replica. None if `is_const`."""
        if self.is_const:
            return None
        return [self.const_rg._assignment[members[0]] for members in self._members]

    def transpose(self) -> ReplicaGrouping:
        """Return the grouping whose group `k` holds the `k`-th member of each of these groups."""
        return self._of(self._ir, ranks_of(self._assignment))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ReplicaGrouping):
            raise TypeError(f"A ReplicaGrouping cannot be compared with {type(other).__name__}.")
        return self._ir is other._ir and self._assignment == other._assignment

    def __hash__(self) -> int:
        return hash((self._ir, self._assignment))

    def __repr__(self) -> str:
        if not self.is_const:
            return f"ReplicaGrouping(assignment={self.assignment})"
        return (
            f"ReplicaGrouping(num_replicas={len(self._assignment)}, stride={self.stride}, "
            f"group_size={self.group_size}, num_groups={self.num_groups})"
        )


def _strided_assignment(replicas: int, stride: int, size: int) -> Assignment:
    return tuple(r // (stride * size) * stride + r % stride for r in range(replicas))
