"""The softmax cross-entropy of logits whose classes are on the last axis."""

from popxl import Tensor, ops
from popxl.ops.negative_log_likelihood import REDUCTION_TYPE

__all__ = ["cross_entropy", "cross_entropy_with_grad"]


def cross_entropy(
    x: Tensor, labels: Tensor, ignore_index: int | None = None, reduction: REDUCTION_TYPE = "mean"
) -> Tensor:
    """Return `popxl.ops.nll_loss` of the softmax of the logits `x`."""
    return ops.nll_loss(ops.softmax(x, axis=-1), labels, ignore_index, reduction)


def cross_entropy_with_grad(
    x: Tensor,
    labels: Tensor,
    loss_scaling: float | Tensor = 1,
    ignore_index: int | None = None,
    reduction: REDUCTION_TYPE = "mean",
) -> tuple[Tensor, Tensor]:
    """Return the loss and its gradient for `x`. `loss_scaling` multiplies only the gradient."""
    probs = ops.softmax(x, axis=-1)
    return ops.nll_loss_with_softmax_grad(probs, labels, loss_scaling, ignore_index, reduction)
