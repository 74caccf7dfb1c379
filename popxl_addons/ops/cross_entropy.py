"""The softmax cross-entropy of logits whose classes are on the last axis."""

from popxl import Tensor, ops
from popxl.ops.negative_log_likelihood import (
    REDUCTION_TYPE,
    _cross_entropy_with_grad,
    _emit_with_grad,
    _loss_attrs,
)

__all__ = ["cross_entropy", "cross_entropy_with_grad"]


def cross_entropy(
    x: Tensor, labels: Tensor, ignore_index: int | None = None, reduction: REDUCTION_TYPE = "mean"
) -> Tensor:
    """Return `popxl.ops.cross_entropy` of the logits `x`. By default, no label is ignored."""
    return ops.cross_entropy(x, labels, ignore_index, reduction)


def cross_entropy_with_grad(
    x: Tensor,
    labels: Tensor,
    loss_scaling: float | Tensor = 1,
    ignore_index: int | None = None,
    reduction: REDUCTION_TYPE = "mean",
) -> tuple[Tensor, Tensor]:
    """Return the loss and its gradient for `x`. `loss_scaling` multiplies only the gradient."""
    attrs = _loss_attrs(ignore_index, reduction)
    return _emit_with_grad(_cross_entropy_with_grad, x, labels, loss_scaling, attrs)
