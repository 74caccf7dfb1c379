import numpy as np

from popxl import ops
from tests.ops.table import BFLOAT16, Case, Gradient, Row, sample


def along_channels(parameter, t):
    return parameter.reshape(-1, *[1] * (t.ndim - 2))


def group_norm(t, weight, bias, num_groups=1, eps=1e-5):
    x = t.reshape(len(t), num_groups, -1)
    y = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)
    return y.reshape(t.shape) * along_channels(weight, t) + along_channels(bias, t)


def batch_norm(t, *parameters, epsilon=1e-5):
    scale, bias, mean, var = (along_channels(parameter, t) for parameter in parameters)
    return (t - mean) / np.sqrt(var + epsilon) * scale + bias


def batch_norm_training(t, scale, bias, mean, var, epsilon=1e-5, momentum=0.9):
    axes = (0, *range(2, t.ndim))
    return (
        batch_norm(t, scale, bias, t.mean(axes), t.var(axes), epsilon=epsilon),
        momentum * mean + (1 - momentum) * t.mean(axes),
        momentum * var + (1 - momentum) * t.var(axes, ddof=1),
    )


def rms_norm(t, weight, eps=1e-5):
    return t / np.sqrt(np.mean(t**2, tuple(range(-weight.ndim, 0)), keepdims=True) + eps) * weight


def with_parameters(shape, dtype=np.float32, low=-3, high=3):
    return sample(shape, dtype, low, high), sample(shape[1], dtype), sample(shape[1], dtype)


def with_statistics(shape, dtype=np.float32, of_statistics=np.float32):
    mean, var = sample(shape[1], of_statistics), sample(shape[1], of_statistics, 1, 2)
    return *with_parameters(shape, dtype), mean, var


def label_terms(probs, labels, ignore_index, reduction):
    """Return the one-hot labels, their probabilities, and the weight of each label in the loss."""
    one_hot = labels[..., None] == np.arange(probs.shape[-1])
    counted = labels != ignore_index
    weights = counted / (max(counted.sum(), 1) if reduction == "mean" else 1)
    return one_hot, np.where(one_hot, probs, 0).sum(-1), weights


def reduced(losses, reduction):
    return losses if reduction == "none" else losses.sum()


def nll_loss(probs, labels, ignore_index=None, reduction="mean", log_prob=False):
    _, p, weights = label_terms(probs, labels, ignore_index, reduction)
    return reduced(-weights * (p if log_prob else np.log(np.maximum(p, 1e-7))), reduction)


def cross_entropy(logits, labels, ignore_index=-100, reduction="mean"):
    log_probs = logits - np.logaddexp.reduce(logits, -1, keepdims=True)
    return nll_loss(log_probs, labels, ignore_index, reduction, log_prob=True)


def nll_loss_with_softmax_grad(probs, labels, loss_grad=1, ignore_index=None, reduction="mean"):
    one_hot, p, weights = label_terms(probs, labels, ignore_index, reduction)
    dx = (probs - one_hot) * (weights * loss_grad)[..., None]
    return reduced(-weights * np.log(p + 1e-7), reduction), dx


def probs(shape, dtype=np.float32):
    return sample(shape, dtype, 0.05, 1)


LABELS = np.array([[2, 0, 1], [1, 1, 2]], np.int32)
PADDED = np.array([-100, 2, 1, -100], np.int32)

ROWS = [
    Row(
        ops.group_norm,
        group_norm,
        [
            Case(*with_parameters((2, 4, 3)), 2),
            Case(*with_parameters((2, 6, 1, 2), np.float64), 3, eps=0.5),
            Case(*with_parameters((3, 6), BFLOAT16), 2),
            # The squares are beyond float16.
            Case(*with_parameters((1, 2, 5), np.float16, 300, 900), 2),
        ],
        saves=[0, 1, "other", "other"],
    ),
    Row(
        ops.layer_norm,
        lambda *operands, eps=1e-5, flatten=None: group_norm(*operands, eps=eps),
        [
            Case(*with_parameters((3, 5))),
            Case(*with_parameters((2, 3, 4), np.float16), eps=0.1, flatten=True),
        ],
        saves=[0, 1, "other", "other"],
    ),
    Row(
        ops.batch_norm_inference,
        batch_norm,
        [
            Case(*with_statistics((2, 3, 2, 2))),
            Case(*with_statistics((2, 3, 4), np.float16), epsilon=0.5),
            Case(*with_statistics((4, 2), np.float64, np.float64)),
        ],
        saves=[0, 1, 3, 4],
    ),
    Row(
        ops.batch_norm_training,
        batch_norm_training,
        [
            Case(*with_statistics((2, 3, 2, 2))),
            Case(*with_statistics((2, 3, 4), np.float16), epsilon=0.5, momentum=0.25),
            Case(*with_statistics((4, 2), np.float64, np.float64)),
        ],
        dtype=lambda t, scale, bias, mean, var, **options: (t.dtype, mean.dtype, var.dtype),
        wrt=[0, 1, 2],
        saves=[0, 1],
    ),
    Row(
        ops.rms_norm,
        rms_norm,
        [
            Case(sample((2, 3, 4)), sample(4)),
            Case(sample((2, 3, 2), np.float64), sample((3, 2), np.float64), eps=0.5),
            Case(sample((5,), BFLOAT16), sample(5)),
            # The squares are beyond float16.
            Case(sample((2, 5), np.float16, 300, 900), sample(5, np.float16)),
        ],
        saves=[0, 1],
    ),
    Row(
        ops.cross_entropy,
        cross_entropy,
        [
            Case(sample((2, 3, 3)), LABELS),
            Case(sample((2, 3, 4), np.float16, -90, 90), LABELS.astype(np.uint32), 1),
            Case(sample((4, 3), np.float64), PADDED),
            Case(sample((4, 3), BFLOAT16), PADDED % 3, None, "none"),
            Case(np.float32([-np.inf, 500, 501]), np.array(1, np.int64), reduction="sum"),
        ],
        wrt=[0],
        saves=[0, 1],
    ),
    Row(
        ops.nll_loss,
        nll_loss,
        [
            Case(probs((2, 3, 3)), LABELS),
            Case(probs((2, 3, 4), np.float16), LABELS.astype(np.uint32), 1),
            Case(probs((4, 3), np.float64), PADDED, -100, "none"),
            Case(sample((4, 3), BFLOAT16), PADDED, -100, "sum", True),
            Case(probs((3,)), np.array(2, np.int64), 2),
            Case(np.array([[-np.inf, -1, -np.inf]] * 2), LABELS[1, :2], log_prob=True),
        ],
        wrt=[0],
        saves=[0, 1],
    ),
    Row(
        ops.nll_loss_with_softmax_grad,
        nll_loss_with_softmax_grad,
        [
            Case(probs((2, 3, 3)), LABELS, sample(())),
            Case(probs((2, 3, 4), np.float16), LABELS.astype(np.uint32), 128, 1),
            Case(probs((4, 3), np.float64), PADDED, sample((4,)), -100, "none"),
            Case(probs((4, 3), BFLOAT16), PADDED, sample((1,)), -100, reduction="sum"),
            Case(probs((2, 3)), LABELS[1, :2], ignore_index=1),
        ],
        gradient=Gradient.REFUSED,
    ),
]
