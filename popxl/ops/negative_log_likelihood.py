"""The negative log-likelihood loss, of probabilities or of logits."""

import enum
import math
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

from popxl import dtypes
from popxl._build.emit import check_operands, emit, emit_all
from popxl.core.gradient import STOP, Refuse, by_hand
from popxl.core.ir import Value
from popxl.core.op import Op, Spec, define_op
from popxl.errors import PopartError
from popxl.lowering.functionalise.index_ranges import IndexRange, along, takes_indices
from popxl.lowering.saturation import Overflow, overflows
from popxl.ops._shared.choices import require_one_of
from popxl.ops._shared.indices import bounded, one_hot_mask, signed
from popxl.ops._shared.numbers import as_int
from popxl.ops._shared.precision import approximates, widened
from popxl.ops._shared.rules import require_floats, require_ints, require_numbers
from popxl.tensor import Tensor, constant

__all__ = ["cross_entropy", "nll_loss", "nll_loss_with_softmax_grad"]


class ReductionType(enum.Enum):
    """How the losses of the labels are combined (`popart.ReductionType`)."""

    Sum = 0
    Mean = 1
    NoReduction = 2


REDUCTION_TYPE = Literal["mean", "sum", "none"]
REDUCTION_MAP = {
    "mean": ReductionType.Mean,
    "sum": ReductionType.Sum,
    "none": ReductionType.NoReduction,
}

# What keeps a probability away from 0 in the logarithm, and in its derivative.
_LOG_FLOOR, _DIVISION_FLOOR, _FLOAT16_FLOOR = 1e-7, 1e-10, 6.104e-5


def _loss_attrs(ignore_index: int | None, reduction: str) -> dict[str, Any]:
    require_one_of("reduction", reduction, REDUCTION_TYPE)
    ignored = None if ignore_index is None else as_int("ignore_index", ignore_index)
    return {"ignored": ignored, "reduction": reduction}


def _loss_type(probs: Value, labels: Value, reduction: str) -> Spec:
    return Spec(labels.shape if reduction == "none" else (), probs.dtype)


def _label_range(
    scores: Value, labels: Value, *others: Value, ignored: int | None, **attrs: Any
) -> list[IndexRange]:
    way_out = "To skip a label, pass it as `ignore_index`."
    return [along(labels, scores, -1, way_out)._replace(ignored=ignored)]


def _at_labels(probs: Array, labels: Array) -> Array:
    indices = bounded(labels, probs.shape[-1])[..., None]
    return widened(jnp.take_along_axis(probs, indices, -1, mode="fill", fill_value=0)[..., 0])


def _counted(labels: Array, ignored: int | None) -> Array:
    if ignored is None:
        return jnp.ones(labels.shape, bool)
    # Both are reinterpreted alike, so -100 also matches a -100 that was stored as uint32.
    labels = signed(labels)
    return labels != np.array(ignored).astype(labels.dtype)


def _averaged(x: Array, counted: Array, reduction: str) -> Array:
    if reduction != "mean":
        return x
    return x / jnp.maximum(counted.sum(dtype=jnp.int32), 1).astype(x.dtype)


def _reduced(losses: Array, counted: Array, reduction: str) -> Array:
    losses = jnp.where(counted, losses, 0)
    return losses if reduction == "none" else _averaged(losses.sum(), counted, reduction)


def _floored(p: Array, floor: float, probs: Array) -> Array:
    return jnp.maximum(p, _FLOAT16_FLOOR if probs.dtype == jnp.float16 else floor)


def _infer_nll_loss(probs: Value, labels: Value, *, reduction: str, **attrs: Any) -> Spec:
    if not probs.rank or labels.shape != probs.shape[:-1]:
        raise PopartError(
            f"the labels {labels} must have the shape of {probs} without its last axis, "
            "which holds the classes."
        )
    require_ints(labels)
    return _loss_type(probs, labels, reduction)


def _probs_grad(
    grad: Array, probs: Array, labels: Array, *, ignored: int | None, reduction: str, log_prob: bool
) -> Array:
    counted = _counted(labels, ignored)
    slope = -_averaged(widened(grad), counted, reduction)
    if not log_prob:
        slope /= _floored(_at_labels(probs, labels), _DIVISION_FLOOR, probs)
    is_label = one_hot_mask(labels, probs.shape[-1]) & counted[..., None]
    return jnp.where(is_label, slope[..., None], 0)


@approximates
@overflows(Overflow.IN_ROUNDING)
@takes_indices(_label_range)
@define_op(
    infer=_infer_nll_loss,
    check=lambda probs, labels, **attrs: require_floats(probs),
    grad=(by_hand(_probs_grad, 0, 1), STOP),
)
def _nll_loss(
    probs: Array, labels: Array, *, ignored: int | None, reduction: str, log_prob: bool
) -> Array:
    p = _at_labels(probs, labels)
    losses = -p if log_prob else -jnp.log(_floored(p, _LOG_FLOOR, probs))
    return _reduced(losses, _counted(labels, ignored), reduction).astype(probs.dtype)


def nll_loss(
    probs: Tensor,
    labels: Tensor,
    ignore_index: int | None = None,
    reduction: REDUCTION_TYPE = "mean",
    log_prob: bool = False,
) -> Tensor:
    """Return `-log(p)`, where `p` is the probability of each label.

    `p` counts as at least 1e-7 (6.104e-5 for float16). A run raises for a label out of range.

    Args:
        probs: Probabilities, never logits, with the classes on the last axis.
        labels: Integers, in the shape of `probs` without its last axis.
        ignore_index: A label that has no loss, and that `"mean"` does not count.
        reduction: `"mean"` or `"sum"` for a scalar, `"none"` for a loss for each label.
        log_prob: Whether `probs` holds logarithms already.
    """
    attrs = _loss_attrs(ignore_index, reduction)
    return emit(_nll_loss, probs, labels, log_prob=bool(log_prob), **attrs)


def _shifted(logits: Array) -> Array:
    """Return the logits less each row's maximum, so that none overflows in `exp`."""
    x = widened(logits)
    return x - x.max(-1, keepdims=True, initial=-np.inf)


def _is_class(labels: Array, logits: Array) -> Array:
    return bounded(labels, logits.shape[-1]) < logits.shape[-1]


def _logits_grad(
    grad: Array, logits: Array, labels: Array, *, ignored: int | None, reduction: str
) -> Array:
    counted, weights = _counted(labels, ignored), jnp.exp(_shifted(logits))
    is_label = one_hot_mask(labels, logits.shape[-1]).astype(weights.dtype)
    errors = weights / weights.sum(-1, keepdims=True) - is_label
    slope = _averaged(widened(grad), counted, reduction)
    return jnp.where((counted & _is_class(labels, logits))[..., None], errors * slope[..., None], 0)


@approximates
@overflows(Overflow.IN_ROUNDING)
@takes_indices(_label_range)
@define_op(
    infer=_infer_nll_loss,
    check=lambda logits, labels, **attrs: require_floats(logits),
    grad=(by_hand(_logits_grad, 0, 1), STOP),
)
def _cross_entropy(logits: Array, labels: Array, *, ignored: int | None, reduction: str) -> Array:
    x = _shifted(logits)
    losses = jnp.log(jnp.exp(x).sum(-1)) - _at_labels(x, labels)
    losses = jnp.where(_is_class(labels, logits), losses, 0)
    return _reduced(losses, _counted(labels, ignored), reduction).astype(logits.dtype)


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    ignore_index: int | None = -100,
    reduction: REDUCTION_TYPE = "mean",
) -> Tensor:
    """Return `-log(softmax(logits))` at each label, computed in at least float32 with no floor.

    The classes are on the **last** axis of `logits`. The other arguments are those of `nll_loss`.
    """
    return emit(_cross_entropy, logits, labels, **_loss_attrs(ignore_index, reduction))


def _infer_loss_and_grad(
    probs: Value, labels: Value, loss_grad: Value, *, reduction: str, **attrs: Any
) -> list[Spec]:
    return [_loss_type(probs, labels, reduction), Spec(probs.shape, probs.dtype)]


def _check_loss_and_grad(
    probs: Value, labels: Value, loss_grad: Value, *, reduction: str, **attrs: Any
) -> None:
    require_floats(probs)
    if not probs.rank or labels.nelms != math.prod(probs.shape[:-1]):
        raise PopartError(
            f"the labels {labels} must have one element for each row of {probs}, whose last axis "
            "holds the classes."
        )
    require_ints(labels)
    require_numbers(loss_grad)
    shape = _loss_type(probs, labels, reduction).shape
    if loss_grad.nelms != 1 and loss_grad.shape != shape:
        raise PopartError(f"{loss_grad} must have one element, or the shape of the loss, {shape}.")


_IS_A_GRADIENT = Refuse("it computes a gradient itself. Use the plain loss with `autodiff`")
_define_loss_and_grad = define_op(
    infer=_infer_loss_and_grad,
    check=_check_loss_and_grad,
    grad=(_IS_A_GRADIENT, STOP, _IS_A_GRADIENT),
)


@approximates
@overflows(Overflow.IN_ROUNDING)
@takes_indices(_label_range)
@_define_loss_and_grad
def _nll_loss_with_softmax_grad(
    probs: Array, labels: Array, loss_grad: Array, *, ignored: int | None, reduction: str
) -> tuple[Array, Array]:
    counted, rows = _counted(labels, ignored), probs.reshape(*labels.shape, probs.shape[-1])
    p = _at_labels(rows, labels)
    loss = _reduced(-jnp.log(p + _LOG_FLOOR), counted, reduction)
    scale = loss_grad.astype(p.dtype).reshape(() if loss_grad.size == 1 else labels.shape)
    errors = widened(rows) - one_hot_mask(labels, probs.shape[-1]).astype(p.dtype)
    dx = jnp.where(counted[..., None], errors * _averaged(scale, counted, reduction)[..., None], 0)
    return loss.astype(probs.dtype), dx.reshape(probs.shape).astype(probs.dtype)


@overflows(Overflow.IN_ROUNDING)
@takes_indices(_label_range)
@_define_loss_and_grad
def _cross_entropy_with_grad(
    logits: Array, labels: Array, loss_grad: Array, **attrs: Any
) -> tuple[Array, Array]:
    rows = logits.reshape(*labels.shape, logits.shape[-1])
    scale = loss_grad.astype(widened(rows).dtype).reshape(
        () if loss_grad.size == 1 else labels.shape
    )
    dx = _logits_grad(scale, rows, labels, **attrs).reshape(logits.shape)
    return _cross_entropy.compute(rows, labels, **attrs), dx.astype(logits.dtype)


def _emit_with_grad(
    op: Op, scores: Tensor, labels: Tensor, loss_grad: float | Tensor, attrs: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    check_operands(**{op.operand_name(0): scores}, labels=labels)
    if not isinstance(loss_grad, Tensor):
        loss_grad = constant(loss_grad, dtypes.float32, "loss_grad")
    loss, dx = emit_all(op, scores, labels, loss_grad, **attrs)
    return loss, dx


def nll_loss_with_softmax_grad(
    probs: Tensor,
    labels: Tensor,
    loss_grad: float | Tensor = 1,
    ignore_index: int | None = None,
    reduction: REDUCTION_TYPE = "mean",
) -> tuple[Tensor, Tensor]:
    """Return the loss of the softmax outputs `probs`, and its gradient for the softmax's inputs.

    Each loss is `-log(p + 1e-7)`. `loss_grad` scales only the gradient: it has one element, or with
    `reduction="none"` one for each label. `labels` may have any shape with one element for each row
    of `probs`. The other arguments are those of `nll_loss`.
    """
    attrs = _loss_attrs(ignore_index, reduction)
    return _emit_with_grad(_nll_loss_with_softmax_grad, probs, labels, loss_grad, attrs)
