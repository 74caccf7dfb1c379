"""All-reduces that communicate in only one of the two passes, as tensor parallelism needs.

    x = identical_inputs(x)          # Forward: a copy. Backward: the sum of the gradients.
    y = x @ own_columns @ own_rows
    y = identical_grad_inputs(y)     # Forward: the sum. Backward: a copy.

Each is the gradient of the other.
"""

from collections.abc import Callable, Sequence
from typing import Any

from jax import Array

from popxl import ReplicaGrouping, Tensor
from popxl._build.emit import check_operands, emit
from popxl.core.gradient import Built
from popxl.core.ir import Node, Value
from popxl.core.op import Op, define_op
from popxl.errors import PopartError
from popxl.lowering.replicas.collectives import Receives, collective
from popxl.ops._shared.rules import same_as_input
from popxl.ops.collectives.across_replicas import _assignment, _check_group
from popxl.ops.collectives.collectives import CollectiveOps, _check_reduction


def _the_other(
    add: Callable[..., Sequence[Value]], node: Node, operand: int, grads: Sequence[Value]
) -> Value:
    reduces = node.op is all_reduce_identical_grad_inputs
    other = all_reduce_identical_inputs if reduces else all_reduce_identical_grad_inputs
    return add(other, *grads, **node.attrs)[0]


@define_op(infer=same_as_input, check=_check_group, grad=Built(_the_other))
def all_reduce_identical_inputs(t: Array, **attrs: Any) -> Array:
    """A copy. The attributes `group` and `reduction` are those of its gradient."""
    return t


@collective(Receives.REDUCED)
@define_op(infer=same_as_input, check=_check_group, grad=Built(_the_other))
def all_reduce_identical_grad_inputs(t: Array, **attrs: Any) -> Array:
    """The `reduction` over `group`, which the lowering has already made."""
    return t


def emit_all_reduce(
    op: Op, t: Tensor, reduction: CollectiveOps, group: ReplicaGrouping | None
) -> Tensor:
    """Add one of the two ops to the current graph."""
    check_operands(t=t)
    assignment = None if group is None else _assignment(group)
    return emit(op, t, name=f"{t.name}_all_reduce", group=assignment, reduction=reduction)


def one_of(op: CollectiveOps, *supported: str) -> CollectiveOps:
    """Return the reduction `op`, if it is among those that the caller supports."""
    if _check_reduction(op) not in supported:
        raise PopartError(
            f"`op` is {op!r}, but this collective takes only {' and '.join(map(repr, supported))}. "
            "Use the collectives of `popxl.ops.collectives` for the other reductions."
        )
    return op
