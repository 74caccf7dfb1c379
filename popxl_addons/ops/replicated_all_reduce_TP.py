"""Sums over the replicas that hold the parts of one layer. A `group` of None is all replicas."""

from popxl import ReplicaGrouping, Tensor, ops
from popxl.ops.collectives.collectives import CollectiveOps
from popxl_addons.ops._all_reduce import (
    all_reduce_identical_grad_inputs,
    all_reduce_identical_inputs,
    emit_all_reduce,
    one_of,
)

__all__ = [
    "replicated_all_reduce",
    "replicated_all_reduce_identical_grad_inputs",
    "replicated_all_reduce_identical_inputs",
]


def replicated_all_reduce(
    t: Tensor, op: CollectiveOps = "add", group: ReplicaGrouping | None = None
) -> Tensor:
    """Return the sum of `t` over each `group`. The gradients are summed too."""
    return ops.collectives.replicated_all_reduce(t, one_of(op, "add"), group)


def replicated_all_reduce_identical_inputs(
    t: Tensor, op: CollectiveOps = "add", group: ReplicaGrouping | None = None
) -> Tensor:
    """Return a copy of this replica's `t`. Only the gradients are summed over each `group`."""
    return emit_all_reduce(all_reduce_identical_inputs, t, one_of(op, "add"), group)


def replicated_all_reduce_identical_grad_inputs(
    t: Tensor, op: CollectiveOps = "add", group: ReplicaGrouping | None = None
) -> Tensor:
    """Return the sum of `t` over each `group`. Each replica's gradient passes through as it is."""
    return emit_all_reduce(all_reduce_identical_grad_inputs, t, one_of(op, "add"), group)
