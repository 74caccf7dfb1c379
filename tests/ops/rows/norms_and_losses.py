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


def nll_loss_with_softmax_grad(probs, labels, loss_grad=1, ignore_index=None, reduction="mean"):
    one_hot, p, weights = label_terms(probs, labels, ignore_index, reduction)
    dx = (probs - one_hot) * (weights * loss_grad)[..., None]
    return reduced(-weights * np.log(p + 1e-7), reduction), dx


def probs(shape, dtype=np.float32):
    return sample(shape, dtype, 0.05, 1)


LABELS = np.array([[2, 0, 1], [1, 1, 2]], np.int32)
STRAYS = np.array([-1, 3, 1, -100], np.int32)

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
        group_norm,
        [Case(*with_parameters((3, 5))), Case(*with_parameters((2, 3, 4), np.float16), eps=0.1)],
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
        ops.nll_loss,
        nll_loss,
        [
            Case(probs((2, 3, 3)), LABELS),
            Case(probs((2, 3, 4), np.float16), LABELS.astype(np.uint32), 1),
            Case(probs((4, 3), np.float64), STRAYS, -100, "none"),
            Case(sample((4, 3), BFLOAT16), STRAYS, None, "sum", True),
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
            Case(probs((4, 3), np.float64), STRAYS, sample((4,)), -100, "none"),
            Case(probs((4, 3), BFLOAT16), STRAYS, sample((1,)), reduction="sum"),
            Case(probs((2, 3)), LABELS[1, :2], ignore_index=1),
        ],
        gradient=Gradient.REFUSED,
    ),
]
