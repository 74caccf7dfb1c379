import dataclasses

import numpy as np

import popxl
from popxl import ops
from tests.ops.table import BFLOAT16, FLOAT8S, Alias, Case, Gradient, Row, sample

FLOAT8 = FLOAT8S[0]


def sliced(t, start=None, stop=None, step=None, axis=None):
    given = [None if bound is None else np.ravel(bound).tolist() for bound in (start, stop, step)]
    count = max(len(bounds) for bounds in given if bounds is not None)
    key = [slice(None)] * t.ndim
    for i, a in enumerate(range(count) if axis is None else np.ravel(axis)):
        key[a] = slice(*(bounds and bounds[i] for bounds in given))
    return t[tuple(key)]


def split(t, splits, axis=0):
    return np.split(t, splits if isinstance(splits, int) else np.cumsum(splits)[:-1], axis)


def pad(t, pad_width, mode="constant", value=0):
    return np.pad(t, pad_width, mode, **({"constant_values": value} if mode == "constant" else {}))


def copy_row(op, *args, **row):
    cases = [Case(sample((2, 3), dtype), *args) for dtype in (np.float32, FLOAT8, np.int64)]
    return Row(op, lambda t, *args: t, cases, **row)


WITH_VIEW_FORM = {
    ops.reshape_: Row(
        ops.reshape,
        np.reshape,
        [
            Case(sample((2, 3)), (3, 2)),
            Case(sample((2, 3, 2), np.float16), [-1, np.int64(4)]),
            Case(sample((1, 1), np.complex128), ()),
            Case(sample((4,), FLOAT8), (2, 1, 2)),
        ],
    ),
    ops.flatten_: Row(
        ops.flatten,
        np.ravel,
        [Case(sample((2, 3, 2))), Case(sample((), BFLOAT16)), Case(sample((2, 0), FLOAT8))],
    ),
    ops.transpose_: Row(
        ops.transpose,
        np.transpose,
        [
            Case(sample((2, 3, 4)), (1, 2, 0)),
            Case(sample((2, 3, 4), np.float16)),
            Case(sample((2, 3, 4), FLOAT8), [0, -1, -2]),
            Case(sample((), bool)),
        ],
    ),
    ops.concat_: Row(
        ops.concat,
        np.concatenate,
        [
            Case([sample((2, 3)), sample((1, 3))]),
            Case([sample((2, size), BFLOAT16) for size in (1, 0, 2)], -1),
            Case([sample((2,), np.float64)]),
            Case([sample((2, 2), FLOAT8), sample((2, 1), FLOAT8)], axis=1),
        ],
    ),
    ops.slice_: Row(
        ops.slice,
        sliced,
        [
            Case(sample((4, 3)), 1, 3),
            Case(sample((4, 5), np.float16), [None, -4], [-1, 99], [2, 3]),
            Case(sample((3, 5)), start=9, step=-2, axis=-1),
            Case(sample((3, 4), np.float64), (2, None), (0, 2), (-1, None), (1, 0)),
            Case(sample((4,)), 3, 1),
            Case(sample((4,)), -9, step=-1),
            Case(sample((5, 2), FLOAT8), stop=0, step=-2),
        ],
    ),
    ops.detach_: copy_row(ops.detach, gradient=Gradient.STOPS),
}

ROWS = [
    *WITH_VIEW_FORM.values(),
    *(dataclasses.replace(row, op=op, alias=Alias.VIEW) for op, row in WITH_VIEW_FORM.items()),
    Row(
        ops.squeeze,
        lambda t, axes=None: np.squeeze(t, None if axes is None else tuple(axes)),
        [
            Case(sample((1, 3, 1))),
            Case(sample((1, 3, 1), FLOAT8), [-1]),
            Case(sample((1, 0), np.int8)),
            Case(sample((1, 2), np.float16), []),
        ],
    ),
    Row(
        ops.stack,
        np.stack,
        [
            Case([sample((2, 3)), sample((2, 3))]),
            Case([sample((2, 1), BFLOAT16) for _ in range(3)], -1),
            Case([sample((), np.float64)]),
            Case([sample((2, 2), FLOAT8), sample((2, 2), FLOAT8)], axis=1),
        ],
    ),
    Row(
        ops.broadcast_to,
        np.broadcast_to,
        [
            Case(sample((2, 1)), (3, 2, 4)),
            Case(sample((), np.float16), [5]),
            Case(sample((1, 2), FLOAT8), (0, 2)),
        ],
    ),
    Row(
        ops.split,
        split,
        [
            Case(sample((4, 3)), 2),
            Case(sample((2, 6), np.float16), [1, 0, 5], -1),
            Case(sample((3,), np.float64), 1),
            Case(sample((2, 3), FLOAT8), (2, 1), axis=1),
        ],
    ),
    Row(
        ops.subsample,
        lambda t, strides: t[tuple(slice(None, None, n) for n in np.ravel(strides))],
        [
            Case(sample((4, 5)), [2, 3]),
            Case(sample((5, 2), BFLOAT16), 2),
            Case(sample((2, 5, 2), FLOAT8), (1, 2)),
        ],
    ),
    Row(
        ops.pad,
        pad,
        [
            Case(sample((2, 3)), [(1, 0), (2, 1)], value=-1.5),
            Case(sample((2, 3), np.float16), 1, "edge"),
            Case(sample((3,), np.float64), (4, 1), "reflect"),
            Case(sample((2, 2), BFLOAT16), [[0, 1], [3, 0]], "wrap"),
            Case(sample((2,), FLOAT8), 2, value=0.5),
            Case(sample((2,), np.int64), 1, value=2**62 + 1),
            Case(sample((2,), bool), 1),
        ],
    ),
    copy_row(ops.identity),
    copy_row(ops.ipu_copy, 1, 0),
    copy_row(ops.io_tile_copy),
    copy_row(ops.print_tensor, "title", False),
    Row(ops.replica_index, lambda: 0, [Case()], dtype=np.int32, gradient=Gradient.STOPS),
    Row(
        ops.init,
        lambda shape, dtype: np.zeros(shape),
        [Case((2, 3), popxl.float16), Case((), popxl.int64), Case([2], popxl.float8_152)],
        dtype=lambda shape, dtype: dtype,
        gradient=Gradient.STOPS,
    ),
]
