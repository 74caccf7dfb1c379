"""How replicas are laid over devices."""

import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from popxl.replica_grouping import Assignment
from popxl.ssa.ir import Axes, FoldAxis

AXIS = "replicas"


@dataclass(frozen=True)
class Placement:
    """Each device runs `fold` consecutive replicas, as a batch axis.

    The devices form the `shard_map` axis `AXIS`. With a fold of 1 the replicas are *spread*, with
    one device they are *folded*, and otherwise the placement is *mixed*.

    Attributes:
        instances: The number of processes. Each has an equal run of the devices.
        split: The axes of the fold, if it has several.
    """

    replicas: int
    devices: int
    instances: int = 1
    split: tuple[FoldAxis, ...] = ()

    @property
    def fold(self) -> int:
        """The number of replicas on a device."""
        return self.replicas // self.devices

    @cached_property
    def axes(self) -> Axes:
        """All the axes of the fold. Spread replicas have none."""
        return frozenset(self.split or [FoldAxis(0, 1, self.fold)] * (self.fold > 1))

    def split_for(self, groupings: Mapping[tuple[int, ...], int]) -> "Placement":
        """Return this placement with its fold split into the axes that `groupings` run along.

        Each grouping labels the replicas, and maps to the number of elements in variables that
        have it. Axes that much data varies along come outermost, where a matrix product wants its
        batch. A grouping that does not fit the earlier ones is ignored, which only costs sharing.
        """
        strides = {1, self.fold}
        for labels in sorted(groupings, key=lambda labels: (-groupings[labels], labels)):
            for new in _strides(labels[: self.fold]):
                if all(new % old == 0 or old % new == 0 for old in strides):
                    strides.add(new)
        axes = [FoldAxis(0, a, b // a) for a, b in itertools.pairwise(sorted(strides))]

        def importance(axis: FoldAxis) -> tuple[int, int]:
            sizes = (size for labels, size in groupings.items() if _changes(labels, axis))
            return sum(sizes), axis.stride

        axes.sort(key=importance, reverse=True)
        return replace(self, split=tuple(a._replace(order=i) for i, a in enumerate(axes)))

    def varying(self, labels: Sequence[Hashable]) -> Axes:
        """Return the axes along which two replicas of one device have different labels."""
        return frozenset(axis for axis in self.axes if _changes(labels, axis))

    def factor(self, assignment: Assignment) -> tuple[Assignment, Axes] | None:
        """Split a grouping into one of the devices and the axes that its groups span, if any."""
        across, between = _renumbered(assignment[:: self.fold]), self.varying(assignment)
        product = _renumbered(
            (across[r // self.fold], *(r // axis.stride % axis.size for axis in between))
            for r in range(self.replicas)
        )
        return (across, self.axes - between) if product == assignment else None

    def __str__(self) -> str:
        if self.replicas == 1:
            return "1 replica on 1 device"
        kind = "spread" if self.fold == 1 else "folded" if self.devices == 1 else "mixed"
        devices = f"{self.devices} device{'s' * (self.devices > 1)}"
        instances = f" of {self.instances} instances" * (self.instances > 1)
        return f"{kind}, {self.replicas} replicas on {devices}{instances}"


def _renumbered(labels: Iterable[Hashable]) -> Assignment:
    numbers: dict[Hashable, int] = {}
    return tuple(numbers.setdefault(label, len(numbers)) for label in labels)


def _changes(labels: Sequence[Hashable], axis: FoldAxis) -> bool:
    _, stride, size = axis
    return any(label != labels[r - r // stride % size * stride] for r, label in enumerate(labels))


def _strides(labels: Sequence[int]) -> Iterator[int]:
    """Yield where each regular run of the first group's members starts and ends."""
    members = [position for position, label in enumerate(labels) if label == labels[0]]
    while len(members) > 1:
        stride = members[1]
        run = next((i for i, member in enumerate(members) if member != i * stride), len(members))
        yield from (stride, stride * run)
        members = members[::run]
