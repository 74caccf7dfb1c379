"""The generator again, in Python's integers. `test_random.py` has the statistics."""

import math
from statistics import NormalDist

import numpy as np

import popxl
from popxl import ops
from tests.ops.table import BFLOAT16, Case, Gradient, Row, sample

SEED = np.uint32([2**32 - 5, 12345])


def splitmix64(state):
    while True:
        z = state = (state + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        yield z ^ z >> 31


def bits(seed, shape):
    stream = splitmix64(next(splitmix64(int(seed[0]) << 32 | int(seed[1]))))
    return np.array([next(stream) for _ in range(math.prod(shape))], np.uint64).reshape(shape)


def fractions(seed, shape, dtype):
    digits = 52 if dtype is popxl.float64 else 23
    return ((bits(seed, shape) >> np.uint64(64 - digits)) + 0.5) / 2**digits


def uniform(seed, shape, low=0.0, high=1.0, dtype=popxl.float32):
    if dtype.is_int:
        return low + bits(seed, shape).astype(object) % (high - low + 1)
    return low + (high - low) * fractions(seed, shape, dtype)


def normal(seed, shape, mean=0.0, std=1.0, dtype=popxl.float32):
    return np.vectorize(NormalDist(mean, std).inv_cdf)(fractions(seed, shape, dtype))


def categorical(seed, logits, axis=-1):
    x = np.moveaxis(logits, axis, -1)
    return np.argmax(x - np.log(-np.log(fractions(seed, x.shape, popxl.float32))), -1)


def shaped_dropout(t, seed, shape, ratio):
    return t * (bits(seed, shape) / 2**64 >= ratio) / (1 - ratio) if ratio < 1 else 0 * t


def drawn(*args, dtype=popxl.float32):
    return dtype


ROWS = [
    Row(
        ops.random_uniform,
        uniform,
        [
            Case(SEED, (2, 3)),
            Case(SEED, (5,), -2, 7, dtype=popxl.float16),
            Case(SEED, (), dtype=popxl.float64),
            Case(SEED, (9,), -3, 3, dtype=popxl.int32),
            Case(SEED, (3,), -(2**63), 2**63 - 1, dtype=popxl.int64),
        ],
        dtype=drawn,
        gradient=Gradient.STOPS,
    ),
    Row(
        ops.random_normal,
        normal,
        [
            Case(SEED, (2, 3)),
            Case(SEED, (5,), 3, 0.5, dtype=popxl.bfloat16),
            Case(SEED, (4,), dtype=popxl.float64),
        ],
        dtype=drawn,
        gradient=Gradient.STOPS,
    ),
    Row(
        ops.random_categorical,
        categorical,
        [
            Case(SEED, sample((6, 4))),
            Case(SEED, sample((5, 2, 3), BFLOAT16), 0),
            Case(SEED, np.float16([-np.inf, -60000, -np.inf])),
        ],
        dtype=np.int32,
        gradient=Gradient.STOPS,
    ),
    Row(
        ops.dropout,
        lambda t, seed, p: shaped_dropout(t, seed, t.shape, p),
        [
            Case(sample((3, 4)), SEED, 0.3),
            Case(sample((9,), np.float16), SEED, 0.5),
            Case(sample((9,), np.float64), SEED, 0.1),
            Case(sample((4,), BFLOAT16), SEED, 0),
            Case(sample((4,)), SEED, 1),
        ],
        wrt=[0],
        saves=[1],
    ),
    Row(
        ops.shaped_dropout,
        shaped_dropout,
        [
            Case(sample((2, 6)), SEED, (6,), 0.5),
            Case(sample((6, 2), np.float16), SEED, [6, 1], 0.4),
        ],
        wrt=[0],
        saves=[1],
    ),
]
