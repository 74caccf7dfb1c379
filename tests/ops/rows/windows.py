import functools
import itertools

import numpy as np

import popxl
from popxl import ops
from tests.ops.table import BFLOAT16, FLOAT8S, Case, Gradient, Row, sample


def meetings(lengths, results, sizes, stride, padding, dilation):
    """Yield each (result, kernel entry, input) position whose input is not in the padding."""
    n = len(lengths)
    stride, dilation = np.array(stride or [1] * n), np.array(dilation or [1] * n)
    for result, entry in itertools.product(np.ndindex(*results), np.ndindex(*sizes)):
        position = stride * result + dilation * entry - (padding[:n] if padding else 0)
        if all(position >= 0) and all(position < lengths):
            yield (..., *result), (..., *entry), (..., *position)


def spans(sizes, dilation):
    return np.multiply(np.subtract(sizes, 1), dilation or 1) + 1


def both_ends(padding):
    return np.reshape(padding, (2, -1)).sum(0) if padding else 0


def result_lengths(t, sizes, stride, padding, dilation, rounding=np.floor):
    room = np.array(t.shape[2:]) + both_ends(padding) - spans(sizes, dilation)
    return rounding(room / (stride or 1)).astype(int) + 1


def block_diagonal(weight, groups):
    rows, columns = len(weight) // groups, weight.shape[1]
    dense = np.zeros((len(weight), columns * groups, *weight.shape[2:]))
    for row, kernels in enumerate(weight):
        dense[row, row // rows * columns :][:columns] = kernels
    return dense


@functools.cache
def all_meetings(*args):
    return [*meetings(*args)]


def conv(t, weight, stride=(), padding=(), dilation=(), groups=1):
    sizes, dense = weight.shape[2:], block_diagonal(weight, groups)
    y = np.zeros((len(t), len(weight), *result_lengths(t, sizes, stride, padding, dilation)))
    for out, entry, at in all_meetings(t.shape[2:], y.shape[2:], sizes, stride, padding, dilation):
        y[out] += t[at] @ dense[entry].T
    return y


def conv_transpose(t, weight, stride=(), padding=(), dilation=(), groups=1, output_padding=()):
    sizes, dense = weight.shape[2:], block_diagonal(weight, groups)
    lengths = np.multiply(np.subtract(t.shape[2:], 1), stride or 1) + spans(sizes, dilation)
    y = np.zeros((len(t), dense.shape[1], *(lengths - both_ends(padding) + (output_padding or 0))))
    for at, entry, out in all_meetings(y.shape[2:], t.shape[2:], sizes, stride, padding, dilation):
        y[out] += t[at] @ dense[entry]
    return y


def scaled(convolution):
    return lambda t, weight, log2_scale, *args: convolution(t, weight, *args) * 2.0**log2_scale


def members(t, kernel_size, stride=(), padding=(), dilation=(), ceil_mode=False):
    """Return zeros like the result, and the input positions of each window that has any."""
    rounding = np.ceil if ceil_mode else np.floor
    lengths = tuple(result_lengths(t, kernel_size, stride, padding, dilation, rounding))
    windows = {}
    for out, _, at in all_meetings(t.shape[2:], lengths, kernel_size, stride, padding, dilation):
        windows.setdefault(out, []).append(at)
    return np.zeros(t.shape[:2] + lengths, t.dtype), windows


def pool(reduce, t, *args, **kwargs):
    y, windows = members(t, *args, **kwargs)
    for out, positions in windows.items():
        y[out] = reduce([t[at] for at in positions], 0)
    return y


def max_pool_grad(g, t, *args, **kwargs):
    y, gradient = pool(np.max, t, *args, **kwargs), np.zeros(t.shape)
    for out, positions in members(t, *args, **kwargs)[1].items():
        for at in positions:
            gradient[at] += g[out] * (t[at] == y[out])
    return gradient


def pair(t, weight, dtype=np.float32):
    return sample(t, dtype), sample(weight, dtype)


def float8_pair(t, weight):
    return sample(t, FLOAT8S[0]), sample(weight, FLOAT8S[1])


def pooling_cases(values):
    return [
        Case(values((2, 2, 4, 5), np.float32), (2, 2), (2, 2)),
        Case(values((1, 2, 5, 4), np.float16), (3, 2), (2, 1), (1, 0, 2, 1)),
        Case(values((1, 2, 9), np.float64), (3,), (3,), (1, 0), dilation=(2,)),
        Case(values((1, 1, 3, 4, 3), BFLOAT16), (2, 3, 3)),
        Case(values((1, 1, 6, 5), np.float32), (3, 2), (2, 3), (0, 3, 0, 0), ceil_mode=True),
        Case(values((1, 1, 80), np.float32), (70,), (2,), (3, 1)),
        Case(values((1, 1, 2, 85), np.float32), (2, 40), (1, 40)),
    ]


def negative_with_ties(shape, dtype):
    return sample(shape, np.int32, -4, -1).astype(dtype)


ROWS = [
    Row(
        ops.conv,
        conv,
        [
            Case(*pair((2, 2, 4, 5), (3, 2, 2, 3))),
            Case(*pair((1, 4, 5, 6), (6, 2, 2, 2), np.float16), (2, 1), (1, 0, 2, 3), (1, 2), 2),
            Case(*pair((2, 3, 8), (3, 1, 3), np.float64), (3,), (0, 2), groups=3),
            Case(*pair((1, 2, 3, 2, 3), (2, 2, 2, 1, 2), BFLOAT16)),
        ],
        saves=[0, 1],
    ),
    Row(
        ops.conv_transpose,
        conv_transpose,
        [
            Case(*pair((2, 2, 3, 2), (2, 3, 2, 3)), (2, 3), (1, 0, 0, 2), output_padding=(1, 0)),
            Case(*pair((1, 4, 4), (4, 3, 3), np.float64), (2,), (5, 0), (2,), 2),
            Case(*pair((1, 2, 2, 1, 2), (2, 1, 2, 2, 1), np.float16)),
        ],
        saves=[0, 1],
    ),
    Row(
        ops.conv_pow2scaled,
        scaled(conv),
        [
            Case(
                *float8_pair((1, 4, 4, 3), (2, 2, 2, 2)), np.array(-3, np.int32), (2, 1), (), (), 2
            ),
            # The sum is beyond float16 until it is scaled.
            Case(*[np.full((1, 4, 2), 240, FLOAT8S[0])] * 2, np.array(-10, np.int32)),
        ],
        dtype=popxl.float16,
        gradient=Gradient.REFUSED,
    ),
    Row(
        ops.conv_transpose_pow2scaled,
        scaled(conv_transpose),
        [
            Case(
                *float8_pair((1, 2, 2, 3), (2, 3, 2, 2)),
                np.array(4, np.int32),
                (2, 1),
                (1, 0, 0, 1),
            )
        ],
        dtype=popxl.float16,
        gradient=Gradient.REFUSED,
    ),
    Row(
        ops.average_pool,
        functools.partial(pool, np.mean),
        pooling_cases(sample),
        saves=[0, "result"],
    ),
    Row(
        ops.max_pool,
        functools.partial(pool, np.max),
        [
            *pooling_cases(negative_with_ties),
            Case(negative_with_ties((1, 2, 4), np.int32), (3,), (1,), (1, 1)),
        ],
        gradient=max_pool_grad,
        saves=[0, "result"],
    ),
]
