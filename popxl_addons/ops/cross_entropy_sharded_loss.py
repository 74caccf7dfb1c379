"""The softmax cross-entropy of logits whose classes are spread over replicas.

Only statistics of the rows are exchanged: first the maxima, then the sums that depend on them. The
gradient is made from the logits and those statistics, so nothing else as large is saved.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from popxl import ReplicaGrouping, Tensor, ops
from popxl._build.emit import check_operands, emit
from popxl.core.gradient import STOP, Built, Refuse
from popxl.core.ir import Node, Value
from popxl.core.op import Spec, define_op
from popxl.core.reductions import working_dtype
from popxl.errors import PopartError
from popxl.ops._shared.choices import require_one_of
from popxl.ops._shared.indices import bounded, one_hot_mask, signed
from popxl.ops._shared.precision import approximates, widened
from popxl.ops._shared.rules import broadcast_shapes, listed, require_floats, require_ints
from popxl.ops.negative_log_likelihood import REDUCTION_TYPE, _averaged, _reduced

__all__ = ["cross_entropy_sharded_loss"]


def _statistics(logits: Value, *leading: int) -> Spec:
    return Spec((*leading, logits.shape[0]), working_dtype(logits.dtype, "add"))


@define_op(infer=_statistics, grad=STOP)
def _row_maxima(logits: Array) -> Array:
    return widened(logits).max(1, initial=-jnp.inf)


@define_op(infer=lambda logits, indices, maxima: _statistics(logits, 3), grad=STOP)
def _row_sums(logits: Array, indices: Array, maxima: Array) -> Array:
    """This block's terms of the denominator, the label's logit and the label's holders."""
    columns = bounded(indices, logits.shape[1])
    is_here = columns < logits.shape[1]
    at_label = jnp.take_along_axis(logits, columns[:, None], 1, mode="fill", fill_value=0)[:, 0]
    denominator = jnp.exp(widened(logits) - maxima[:, None]).sum(1)
    shifted = jnp.where(is_here, widened(at_label) - maxima, 0)
    return jnp.stack([denominator, shifted, is_here.astype(maxima.dtype)])


def _counted(indices: Array, ignore_index: Array | None) -> Array:
    if ignore_index is None:
        return jnp.ones(indices.shape, bool)
    return signed(indices) != signed(ignore_index)


@approximates
@define_op(
    infer=lambda grad, logits, *others, reduction: logits,
    grad=Refuse("the sharded loss has no second derivative"),
)
def _cross_entropy_sharded_loss_grad(
    grad: Array,
    logits: Array,
    indices: Array,
    maxima: Array,
    sums: Array,
    ignore_index: Array | None = None,
    *,
    reduction: str,
) -> Array:
    counted = _counted(indices, ignore_index)
    probs = jnp.exp(widened(logits) - maxima[:, None]) / sums[0][:, None]
    errors = probs - one_hot_mask(indices, logits.shape[1]).astype(probs.dtype)
    weights = _averaged(widened(grad), counted, reduction)[..., None]
    return jnp.where(counted[:, None], errors * weights, 0).astype(logits.dtype)


def _build_grad(
    add: Callable[..., Sequence[Value]], node: Node, operand: int, grads: Sequence[Value]
) -> Value:
    return add(_cross_entropy_sharded_loss_grad, *grads, *node.inputs, **node.attrs)[0]


def _infer_loss(logits: Value, indices: Value, *others: Any, reduction: str) -> Spec:
    return Spec(indices.shape if reduction == "none" else (), logits.dtype)


@define_op(infer=_infer_loss, grad=(Built(_build_grad), STOP))
def _cross_entropy_sharded_loss(
    logits: Array,
    indices: Array,
    maxima: Array,
    sums: Array,
    ignore_index: Array | None = None,
    *,
    reduction: str,
) -> Array:
    denominator, at_label, holders = sums
    losses = jnp.where(holders > 0, holders * jnp.log(denominator) - at_label, 0)
    return _reduced(losses, _counted(indices, ignore_index), reduction).astype(logits.dtype)


def check_block(logits: Value, indices: Value) -> None:
    """Raise unless `logits` is a block of classes with a row for each of the labels `indices`."""
    if logits.rank != 2 or indices.shape != logits.shape[:1]:
        raise PopartError(
            f"The logits and the labels must have shapes (N, C) and (N,), but are "
            f"{listed(logits, indices)}. Reshape them, so that each row has one label."
        )
    require_floats(logits)
    require_ints(indices)


def _check_ignore_index(ignore_index: Tensor, indices: Tensor) -> None:
    check_operands(ignore_index=ignore_index)
    require_ints(ignore_index._value)
    if broadcast_shapes(ignore_index.shape, indices.shape) != indices.shape:
        raise PopartError(
            f"`ignore_index` must be a scalar or have the shape of the labels, {indices.shape}, "
            f"but is {ignore_index._value}."
        )


def cross_entropy_sharded_loss(
    logits: Tensor,
    indices: Tensor,
    ignore_index: Tensor | None = None,
    replica_grouping: ReplicaGrouping | None = None,
    reduction: REDUCTION_TYPE = "mean",
    available_memory_proportion: float = 0.4,
) -> Tensor:
    """Return the cross-entropy over all the classes that a group of replicas holds between them.

    The gradient involves no communication, so the loss's own must be equal on all members.

    Args:
        logits: This replica's block of the classes, of shape `(N, C)`.
        indices: The `N` labels, **less this replica's first class**. A label that falls into no
            block has no loss, but its row still gets the softmax as its gradient.
        ignore_index: A scalar tensor. Rows whose entry in `indices` equals it have no loss and no
            gradient, and `"mean"` does not count them.
        replica_grouping: The replicas that hold one set of classes. None is all of them.
        reduction: `"mean"` or `"sum"` for a scalar, `"none"` for a loss for each row.
        available_memory_proportion: Has no effect.
    """
    require_one_of("reduction", reduction, REDUCTION_TYPE)
    check_operands(logits=logits, indices=indices)
    check_block(logits._value, indices._value)
    optional = []
    if ignore_index is not None:
        _check_ignore_index(ignore_index, indices)
        optional.append(ignore_index)

    all_reduce = ops.collectives.replicated_all_reduce
    maxima = all_reduce(emit(_row_maxima, logits), "max", replica_grouping)
    sums = all_reduce(emit(_row_sums, logits, indices, maxima), "add", replica_grouping)
    return emit(
        _cross_entropy_sharded_loss, logits, indices, maxima, sums, *optional, reduction=reduction
    )
