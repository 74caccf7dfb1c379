import functools

import numpy as np

from popxl import ops
from tests.ops.table import BFLOAT16, COMPLEX, FLOATS, INTS, Alias, Case, Gradient, Row, sample

PAIRS = [((2, 3), (3,)), ((2, 1), (1, 3)), ((), ()), ((4,), (2, 4))]
ALL = (0, 1, "result")


def binary_cases(dtypes, lhs=(-9, 9), rhs=(1, 4)):
    shapes = [PAIRS[i % len(PAIRS)] for i in range(len(dtypes))]
    return [
        Case(sample(left, dtype, *lhs), sample(right, dtype, *rhs))
        for dtype, (left, right) in zip(dtypes, shapes, strict=True)
    ]


def ints(*values, dtype=np.int32):
    return np.array(values, dtype)


NUMBERS = [
    *binary_cases(FLOATS + INTS + COMPLEX),
    Case(ints(127, -128, dtype=np.int8), ints(3, 1, dtype=np.int8)),
    Case(ints(2**62 + 1, dtype=np.int64), ints(1, dtype=np.int64)),
]
SIGNS = Case(ints(-9, 9, -9, 9), ints(4, -4, -4, 4))


def divide(lhs, rhs):
    return (lhs - np.fmod(lhs, rhs)) // rhs if lhs.dtype.kind in "iu" else lhs / rhs


def power(t, e):
    if t.dtype.kind not in "iu":
        return t**e
    return np.where(np.less(e, 0), 0, t ** np.maximum(e, 0).astype(t.dtype))


def to_every_tie(extremum):
    def rule(g, *ts):
        out = functools.reduce(extremum, ts)
        shares = [g * (t == out) for t in ts]
        return tuple(s.sum(tuple(range(s.ndim - t.ndim))) for s, t in zip(shares, ts, strict=True))

    return rule


def extremum_row(op, extremum):
    ties = np.array([[1, 2, 3], [3, 2, 1]], np.float32)
    cases = [
        Case(ties, ties[0]),
        Case(ties),
        Case(*(sample((4,), BFLOAT16) for _ in range(3))),
        Case(sample((), np.float64), sample((3,), np.float64)),
        Case(sample((2, 1), np.int64), sample((3,), np.int64)),
        Case(np.float16([1, np.nan]), np.float16([np.nan, 1])).values_only(),
        Case(sample((4,), np.int64), 0, -1),
    ]
    reference = lambda *ts: functools.reduce(extremum, ts)  # noqa: E731
    return Row(op, reference, cases, gradient=to_every_tie(extremum), saves=ALL)


def scaled_add(X, Y, a=1, b=1):
    return np.reshape(a, ()) * X + np.reshape(b, ()) * Y


SCALED = [
    Case(sample((2, 3)), sample((2, 3)), a=0.9, b=-0.1),
    Case(sample((3,), np.float16), sample((3,)), a=sample(()), b=2),
    Case(sample((3,)), sample((3,), BFLOAT16), a=0.5, b=sample((1,), np.float16)),
    Case(sample((), np.float64), sample((), np.float64), a=0.1),
    Case(sample((2,)), sample((2,)), a=sample(()), b=sample(())),
    Case(ints(2**62 + 1, 5, dtype=np.int64), ints(2, 7, dtype=np.int64), b=-1),
    Case(ints(5, -5), ints(2, 2), a=0.5),
    Case(sample((2,), np.complex64), sample((2,)), b=3),
    # Each product overflows float16.
    Case(np.float16([60000]), np.float16([59008]), a=2, b=-2),
]

ROWS = [
    Row(ops.add, np.add, NUMBERS),
    Row(
        ops.add_,
        np.add,
        [Case(sample((2, 3), dtype), sample((3,), dtype)) for dtype in (np.float32, np.int32)],
        gradient=Gradient.REFUSED,
        alias=Alias.WRITES,
    ),
    Row(ops.sub, np.subtract, NUMBERS, saves=ALL),
    Row(ops.mul, np.multiply, NUMBERS, saves=ALL),
    Row(ops.div, divide, [*NUMBERS, SIGNS], saves=ALL),
    Row(ops.fmod, np.fmod, [*binary_cases(FLOATS[:2] + INTS), SIGNS], wrt=[0]),
    Row(
        ops.floor_divide,
        np.floor_divide,
        [
            *binary_cases(FLOATS + INTS),
            SIGNS,
            Case(ints(-(2**62) - 1, -8, dtype=np.int64), ints(2, 4, dtype=np.int64)),
            Case(
                np.float32([1, 7.5, -7.5, -6, 1, -1]), np.float32([0.1, -2, -2, 3, np.inf, np.inf])
            ),
            Case(np.float32([1, -1, 0, np.inf, np.nan]), np.float32([0, 0, 0, 1, 1])),
        ],
        gradient=lambda g, lhs, rhs: (np.zeros_like(lhs), np.zeros_like(rhs)),
    ),
    Row(
        ops.pow,
        power,
        [
            *binary_cases(FLOATS + COMPLEX, lhs=(0.5, 2), rhs=(-2, 2)),
            Case(ints(1, -1, 2, 0, 0, -3, 3), ints(-1, -2, -1, 0, 64, 3, 70)),
            Case(sample((3,)), 2),
            Case(sample((3,), np.float16, 1, 2), 0.5),
            Case(ints(2, 3, dtype=np.uint8), 5.0),
        ],
        saves=ALL,
    ),
    extremum_row(ops.maximum, np.maximum),
    extremum_row(ops.minimum, np.minimum),
    Row(ops.scaled_add, scaled_add, SCALED),
    Row(ops.scaled_add_, scaled_add, SCALED[:2], gradient=Gradient.REFUSED, alias=Alias.WRITES),
]
