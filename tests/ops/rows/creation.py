import numpy as np

import popxl
from popxl import ops
from tests.ops.table import BFLOAT16, Case, Gradient, Row, sample


def fill_row(op, function):
    return Row(
        op,
        lambda shape, dtype=None: function(shape),
        [Case((2, 3)), Case(4, popxl.bool), Case((), np.int64), Case([2, 0], dtype=popxl.bfloat16)],
        dtype=lambda shape, dtype=np.float32: dtype,
        gradient=Gradient.STOPS,
    )


def triangle_row(op, function):
    cases = [
        Case(sample((3, 4))),
        Case(sample((2, 4, 3), BFLOAT16), 1),
        Case(sample((3, 3), bool), k=-1),
        Case(np.float16([[np.nan, np.inf], [np.inf, np.nan]])).values_only(),
        *(Case(sample((2, 3), np.int64), k) for k in (2**40, -(2**40))),
    ]
    return Row(op, function, cases)


def range_dtype(*numbers, dtype=None):
    return dtype or (np.float32 if any(isinstance(x, float) for x in numbers) else np.int32)


ROWS = [
    fill_row(ops.zeros, np.zeros),
    fill_row(ops.ones, np.ones),
    Row(
        ops.arange,
        lambda *numbers, dtype=None: np.arange(*numbers),
        [
            Case(5),
            Case(7, -3, -3),
            Case(3, 3),
            Case(5, 0),
            Case(0, 1, 0.1),
            Case(2.5),
            Case(255, -1, -1, dtype=popxl.uint8),
            Case(2**60, 2**60 + 3, dtype=popxl.int64),
            Case(3000, dtype=popxl.bfloat16),
        ],
        dtype=range_dtype,
        gradient=Gradient.STOPS,
    ),
    triangle_row(ops.tril, np.tril),
    triangle_row(ops.triu, np.triu),
]
