"""Telling the replicas apart."""

import numpy as np

from popxl import dtypes
from popxl.ops.collectives.across_replicas import _assignment, replicated_slice
from popxl.replica_grouping import ReplicaGrouping
from popxl.tensor import Tensor, constant

__all__ = ["replica_index"]


def replica_index(group: ReplicaGrouping | None = None) -> Tensor:
    """Return this replica's position in its `group`, as an int32 scalar. Nothing is exchanged.

    By default the group is all replicas, of all instances.
    """
    members = _assignment(group).count(0)
    return replicated_slice(constant(np.arange(members), dtypes.int32, "ranks"), group=group)
