"""How replicas are laid over devices."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from popxl.replica_grouping import Assignment

AXIS = "replicas"


@dataclass(frozen=True)
class Placement:
    """Each device runs `fold` consecutive replicas, as a batch axis.

    The devices form the `shard_map` axis `AXIS`. With a fold of 1 the replicas are *spread*, with
    one device they are *folded*, and otherwise the placement is *mixed*.

    Attributes:
        instances: The number of processes. Each has an equal run of the devices.
    """

    replicas: int
    devices: int
    instances: int = 1

    @property
    def fold(self) -> int:
        """The number of replicas on a device."""
        return self.replicas // self.devices

    def differs_within_a_device(self, labels: Sequence[Hashable]) -> bool:
        """Whether two replicas of one device have different labels."""
        return any(label != labels[r - r % self.fold] for r, label in enumerate(labels))

    def factor(self, assignment: Assignment) -> tuple[Assignment, Assignment] | None:
        """Split a grouping into one of the devices and one of the fold, if it is their product."""
        across, within = _renumbered(assignment[:: self.fold]), assignment[: self.fold]
        product = _renumbered((device, member) for device in across for member in within)
        return (across, within) if product == assignment else None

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
