import numpy as np

import popxl
from popxl import ops
from tests.ops.table import BFLOAT16, FLOAT8S, Case, Gradient, Row, sample

EDGES = np.array([-np.inf, -0.0, 0.5, np.inf, np.nan])
SPECIAL = [Case(EDGES.astype(dtype)) for dtype in (np.float32, BFLOAT16, np.complex128, FLOAT8S[0])]
SPECIAL.append(Case(np.int32([0, 2])))
ORDERED = [
    Case(EDGES.astype(np.float32)[:, None], EDGES.astype(np.float32)),
    Case(np.float64([1, 1 + 1e-12]), np.array(1.0)),
    *(Case(sample((2, 4), dtype), sample((4,), dtype)) for dtype in (np.uint8, BFLOAT16, bool)),
    Case(EDGES.astype(np.float16), 0.5),
    Case(2**53 + 1, np.int64([2**53, 2**53 + 1])),
    # The tensor's dtype cannot hold these numbers.
    Case(np.int32([0, 1]), 0.5),
    Case(-1, np.uint8([0, 255])),
]
# 2 and 1 share no bit.
TRUTHS = [
    Case(np.float32([[0], [0.5], [np.nan]]), np.float32([-0.0, 3])),
    Case(np.int32([[0], [2]]), np.int32([0, 1])),
    Case(sample((4,), bool), np.array(1j)),
]


def boolean(op, reference, cases, gradient=Gradient.REFUSED):
    return Row(op, reference, cases, dtype=bool, gradient=gradient)


def cast_case(source, target):
    return Case(sample((2, 3), source, -9, 9), target)


def cast(t, data_type):
    return t.real if not data_type.is_complex and data_type is not popxl.bool else t


def scaled(t, log2_scale, data_type):
    return t * 2.0**log2_scale


def target(t, *args):
    return args[-1]


def scale(log2_scale):
    return np.array(log2_scale, np.int32)


EVERY_HALF = np.arange(2**16, dtype=np.uint16).view(np.float16)
EVERY_BYTE = np.arange(256, dtype=np.uint8)

ROWS = [
    boolean(ops.equal, np.equal, [*ORDERED, Case(np.complex64([1, 1j]), np.complex64([1j]))]),
    boolean(ops.not_equal, np.not_equal, [*ORDERED, Case(np.complex64([1, 1j]), 1j)]),
    boolean(ops.greater, np.greater, ORDERED),
    boolean(ops.greater_equal, np.greater_equal, ORDERED),
    boolean(ops.less, np.less, ORDERED),
    boolean(ops.less_equal, np.less_equal, ORDERED),
    boolean(ops.logical_and, np.logical_and, TRUTHS),
    boolean(ops.logical_or, np.logical_or, TRUTHS),
    Row(
        ops.logical_not,
        np.logical_not,
        [*SPECIAL[:3], Case(np.int32([0, 2])), Case(sample((4,), bool))],
        dtype=bool,
        gradient=Gradient.REFUSED,
    ),
    boolean(ops.isnan, np.isnan, SPECIAL, Gradient.STOPS),
    boolean(ops.isinf, np.isinf, SPECIAL, Gradient.STOPS),
    boolean(ops.isfinite, np.isfinite, SPECIAL),
    Row(
        ops.where,
        np.where,
        [
            Case(sample((2, 3), bool), sample((2, 3)), sample((3,))),
            Case(np.int32([[0], [2]]), sample((), np.float16), sample((3,), np.float16)),
            Case(np.float32([0, 0.5]), sample((3, 2), np.int64), sample((1,), np.int64)),
            Case(sample((4,), bool), sample((4,), FLOAT8S[1]), sample((), FLOAT8S[1])),
            Case(sample((4,), bool), sample((4,), np.float16), -2),
        ],
        dtype=lambda condition, lhs, rhs: lhs.dtype,
        wrt=[1, 2],
        saves=[0],
    ),
    Row(
        ops.cast,
        cast,
        [
            cast_case(np.float32, popxl.float16),
            cast_case(np.float16, popxl.float32),
            cast_case(BFLOAT16, popxl.float64),
            cast_case(np.float64, popxl.bfloat16),
            cast_case(np.float32, popxl.float32),
            cast_case(np.float32, popxl.int32),
            cast_case(np.float32, popxl.complex64),
            cast_case(np.complex128, popxl.float64),
            cast_case(np.int32, popxl.uint32),
            cast_case(bool, popxl.float16),
            Case(np.uint32([2**32 - 1, 7]), popxl.int32),
            Case(np.int64([2**53 - 1]), popxl.float64),
            Case(np.float32([0, -0.0, 0.25, np.nan]), popxl.bool).values_only(),
            Case(np.complex64([0, 1j]), popxl.bool),
        ],
        dtype=target,
        gradient=lambda g, t, data_type: g.real,
    ),
    Row(
        ops.pow2scale_cast_to_fp8,
        scaled,
        [
            Case(sample((2, 3)), scale(3), popxl.float8_143),
            Case(EVERY_HALF, scale(-4), popxl.float8_143),
            Case(EVERY_HALF, scale(1), popxl.float8_152),
            Case(sample((5,), BFLOAT16, -1e9, 1e9), scale(-32), popxl.float8_152),
        ],
        dtype=target,
        gradient=Gradient.REFUSED,
    ),
    Row(
        ops.pow2scale_cast_from_fp8,
        scaled,
        [
            Case(EVERY_BYTE.view(FLOAT8S[0]), scale(31), popxl.float32),
            Case(EVERY_BYTE.view(FLOAT8S[1]), scale(-12), popxl.float16),
            Case(EVERY_BYTE.view(FLOAT8S[1]), scale(-32), popxl.bfloat16),
        ],
        dtype=target,
        gradient=Gradient.REFUSED,
        slack=0,
    ),
]
