"""The names that all collectives share."""

import enum
from dataclasses import dataclass
from typing import Literal

from popxl.ops._shared.choices import require_one_of

CollectiveOps = Literal["add", "mean", "mul", "min", "max", "and", "or", "square_add"]


def _check_reduction(op: str) -> str:
    require_one_of("op", op, CollectiveOps)
    return op


class CommGroupType(enum.Enum):
    """How old programs described groups. No function takes it: use `Ir.replica_grouping`."""

    All = 0
    Consecutive = 1
    Orthogonal = 2
    Ungrouped = 3


@dataclass
class CommGroup:
    """A group as old programs described it. No function takes it: use `Ir.replica_grouping`."""

    type: CommGroupType = CommGroupType.All
    replicaGroupSize: int = 0
