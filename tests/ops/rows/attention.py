import numpy as np

from popxl import ops
from tests.ops.table import BFLOAT16, Case, Row, sample


def reference(query, key, value, mask=None, is_causal=False, scale=None):
    key, value = (np.repeat(x, query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.swapaxes(-1, -2) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    powers = np.tril(np.exp(scores)) if is_causal else np.exp(scores)
    return powers @ value / np.maximum(powers.sum(-1, keepdims=True), 1e-300)


def case(query, key, *mask, dtype=np.float32, value_size=2, **kwargs):
    shapes = query, key, (*key[:-1], value_size)
    return Case(*(sample(shape, dtype, -1, 1) for shape in shapes), *mask, **kwargs)


ROWS = [
    Row(
        ops.attention,
        reference,
        [
            case((2, 3, 4), (2, 3, 4)),
            case((2, 4, 3, 2), (2, 2, 5, 2), is_causal=True, scale=0.3, dtype=np.float16),
            case((3, 1, 4), (1, 5, 4), np.arange(5) < 3, dtype=BFLOAT16),
            case((2, 3, 2), (1, 2, 2), np.array([[1, 0], [0, 0], [1, 1]], bool), is_causal=True),
            case((1, 2, 2), (1, 0, 2)),
        ],
        wrt=[0, 1, 2],
        saves=[0, 1, 2],
    ),
    # A mask that is added has a gradient too.
    Row(
        ops.attention,
        reference,
        [
            case((4, 2, 3), (2, 3, 3), sample((4, 1, 3), np.float64), dtype=np.float64),
            case((2, 2, 3), (1, 3, 3), sample((2, 3)), dtype=np.float16, value_size=4),
        ],
        saves=[0, 1, 2, 3],
    ),
]
