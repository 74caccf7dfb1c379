import dataclasses
import functools

import numpy as np

from popxl import constant, ops
from popxl.ops.scatter_reduce import grouped_scatter_reduce
from tests.ops.table import BFLOAT16, FLOAT8S, Case, Row, distinct, in_place, sample


def at(values, dtype=np.int32):
    return np.array(values, dtype)


def take(t, indices, axis=0, zero_OOR=False):
    is_inside = (indices >= 0) & (indices < t.shape[axis])
    with_zeros = np.insert(t, t.shape[axis], 0, axis)
    return np.take(with_zeros, np.where(is_inside, indices.astype(int), -1), axis)


def grouped_take(t, indices, axis=0, group_size=1, zero_OOR=None):
    if group_size == 1:
        return take(t, indices, axis)
    return np.stack([take(*pair, axis % t.ndim - 1) for pair in zip(t, indices, strict=True)])


def onehot(t, classes, values, axis):
    return np.moveaxis(np.where(t[..., None] == np.arange(classes), *values[::-1]), -1, axis)


@functools.wraps(ops.onehot)
def onehot_of_constant(t, classes, values, axis):
    return ops.onehot(t, constant(classes), values, axis)


def moves(indices, axis):
    """Yield the position of each element, and that of its destination."""
    for position in np.ndindex(indices.shape):
        destination = list(position)
        destination[axis] = int(indices[position])
        yield position, tuple(destination)


def scatter(t, indices, values, axis=0):
    return scatter_reduce(values, indices, "none", t, axis, enable_index_broadcast=False)


def scatter_grads(g, t, indices, values, axis=0):
    return scatter_reduce_grads(g, values, indices, "none", t, axis, None, False)[::-1]


def one_for_each_element(indices, data, axis, group_size):
    if indices.ndim < data.ndim:
        kept = [axis % data.ndim] + [0] * (group_size > 1)
        indices = np.expand_dims(indices, [a for a in range(data.ndim) if a not in kept])
    return np.broadcast_to(indices, data.shape)


def scatter_reduce(
    data,
    indices,
    reduction,
    initial_values=None,
    axis=0,
    axis_size=None,
    enable_index_broadcast=True,
    group_size=1,
):
    if enable_index_broadcast:
        indices = one_for_each_element(indices, data, axis, group_size)
    if initial_values is None:
        shape = list(indices.shape)
        shape[axis] = axis_size
        result, is_set = np.zeros(shape, data.dtype), np.zeros(shape, bool)
    else:
        result, is_set = initial_values.copy(), np.ones(initial_values.shape, bool)
    combine = {"sum": np.add, "min": min, "max": max, "none": lambda old, new: new}[reduction]
    for source, target in moves(indices, axis):
        result[target] = combine(result[target], data[source]) if is_set[target] else data[source]
        is_set[target] = True
    return result


def scatter_reduce_grads(
    g,
    data,
    indices,
    reduction,
    initial_values=None,
    axis=0,
    axis_size=None,
    enable_index_broadcast=True,
    group_size=1,
):
    if enable_index_broadcast:
        indices = one_for_each_element(indices, data, axis, group_size)
    y = scatter_reduce(data, indices, reduction, initial_values, axis, axis_size, False)
    compares = reduction in ("min", "max")
    for_data, for_initial = np.zeros(data.shape), g * (initial_values == y if compares else 1)
    for source, target in moves(indices, axis):
        for_data[source] = g[target] * (not compares or data[source] == y[target])
        for_initial[target] *= reduction != "none"
    return (for_data,) if initial_values is None else (for_data, for_initial)


def window(t, index, axes, sizes):
    positions = [np.arange(length) for length in t.shape]
    for axis, start, size in zip(axes, index.ravel().tolist(), sizes, strict=True):
        positions[axis] = np.arange(start, start + size)
    return np.ix_(*positions)


def dynamic_slice(t, index, axes, sizes, no_overlap):
    return t[window(t, index, axes, sizes)]


def dynamic_update(t, index, t_update, axes, sizes, no_overlap):
    result = t.copy()
    result[window(t, index, axes, sizes)] = t_update
    return result


def by_row(function):
    """Return `function`, extended to an index that holds the starts of each row."""

    def reference(t, index, *args):
        *updates, axes, sizes, no_overlap = args
        if index.size == len(axes):
            return function(t, index, *args)
        rows = zip(t[:, None], index, *(update[:, None] for update in updates), strict=True)
        return np.concatenate([function(*row, axes, sizes, no_overlap) for row in rows])

    return reference


def take_along_axis(t, indices, axis=-1):
    return np.take_along_axis(t, indices, axis)


def with_ties(shape, dtype=np.float32):
    return sample(shape, np.int32, -3, -1).astype(dtype)


GATHER = Row(
    ops.gather,
    take,
    [
        Case(sample((4, 3)), at([[0, 3, 3], [-1, 4, 1]]), zero_OOR=True),
        Case(
            sample((2, 3, 2), np.float16),
            at([2, 2**31 + 1, 2**32 - 1], np.uint32),
            -2,
            zero_OOR=False,
        ),
        Case(sample((2, 3), np.float64), at([2**32, 1], np.int64), 1, zero_OOR=True),
        Case(sample((3, 2), BFLOAT16), at(1)),
        Case(at([2**62 + 1, 5], np.int64), at([0, -2]), zero_OOR=True),
        Case(sample((200,), bool), at([127, -1], np.int8), zero_OOR=True),
        Case(sample((3, 2), FLOAT8S[0]), at([2, 3]), zero_OOR=True),
        Case(sample((0, 2)), at([0]), zero_OOR=True).values_only(),
    ],
    wrt=[0],
    saves=[1],
)

DYNAMIC_UPDATE = Row(
    ops.dynamic_update,
    by_row(dynamic_update),
    [
        Case(sample((3, 2, 5)), at([1, 2]), sample((2, 2, 2)), [0, 2], [2, 2], True),
        Case(sample((4, 5), np.float64), at([2, 1]), sample((2, 3), np.float64), [1, 0], [3, 2], 0),
        Case(sample((3, 2), BFLOAT16), at(2, np.uint32), sample((2,), BFLOAT16), [0], [1], True),
        Case(distinct((4,), np.int64), at([[0]]), -distinct((4,), np.int64), [0], [4], False),
        Case(sample((3, 2), FLOAT8S[1]), at(1), sample((3, 1), FLOAT8S[1]), [1], [1], True),
        Case(sample((3, 2, 4, 2)), at([2, 0, 1]), sample((3, 2, 2, 2)), [2], [2], True),
        Case(sample((2, 3, 2)), at([[1, 0], [2, 0]]), sample((2, 1, 2)), [1, 2], [1, 2], True),
        Case(sample((3, 3)), at([1, 2]), sample((1, 1)), [0, 1], [1, 1], True),
    ],
    wrt=[0, 2],
    saves=[1],
)

COLLIDING = at([[0, 2, 0], [0, 1, 2], [2, 2, 0]])

SCATTER_REDUCE = Row(
    ops.scatter_reduce,
    scatter_reduce,
    [
        Case(sample((3, 3)), COLLIDING, "sum", sample((3, 3))),
        Case(with_ties((3, 3)), COLLIDING, "max", with_ties((3, 4)), 1),
        Case(with_ties((3, 3), np.float16), COLLIDING, "max", axis_size=3),
        Case(-with_ties((2, 4), np.float64), at([1, 1, 2, 1]), "min", axis=-1, axis_size=3),
        Case(sample((3, 2)), at([[1], [0], [1]], np.uint32), "none", sample((3, 2))),
        Case(sample((4, 4), BFLOAT16), COLLIDING, "sum", None, 0, 4, False),
        Case(with_ties((4, 4)), COLLIDING, "min", with_ties((3, 5)), 0, None, False),
        Case(with_ties((3, 3), np.int64), COLLIDING, "max", axis_size=4),
        Case(sample((3, 3), np.uint8), COLLIDING, "min", axis_size=4),
        Case(sample((3, 3), np.int32), COLLIDING, "none", axis=1, axis_size=4),
        Case(np.ones(600, BFLOAT16), np.zeros(600, np.int32), "sum", axis_size=1).values_only(),
    ],
    gradient=scatter_reduce_grads,
    wrt=[0, 2],
    saves=[1],
)


def subscript(t, rows, columns):
    return ops._subscript.subscript(t, (rows, slice(None), columns))


ROWS = [
    Row(
        subscript,
        lambda t, rows, columns: t[rows, :, columns],
        [
            Case(sample((3, 2, 4)), np.int32([[2], [2]]), np.uint8([0, 3, 0])),
            Case(sample((2, 1, 2), np.float16), np.array(1), np.int64([1, 1])),
        ],
        wrt=[0],
        saves=[1, 2],
    ),
    GATHER,
    dataclasses.replace(GATHER, op=ops.tied_gather, cases=GATHER.cases[:1]),
    Row(
        ops.groupedgather,
        grouped_take,
        [
            Case(sample((2, 3, 2)), at([[0, 0, 2], [1, -1, 3]]), 1, 2, zero_OOR=True),
            Case(sample((2, 2, 3), np.int32), at([[[0, 2]], [[1, 1]]]), -1, 2),
            Case(sample((3, 2)), at([[2], [0]])),
        ],
        wrt=[0],
        saves=[1],
    ),
    Row(
        ops.scatter,
        scatter,
        [
            Case(sample((3, 3)), COLLIDING, sample((3, 3))),
            Case(sample((4, 3), np.float16), COLLIDING, sample((4, 5), np.float16), -1),
            Case(distinct((2,), np.int64), at([1, 1, 0], np.uint32), at([7, 8, 9], np.int64)),
            Case(sample((2,)), at([1, 0], np.int64), sample((2,))),
            Case(
                sample((2, 3, 2), bool), sample((1, 4, 2), np.int32) % 3, sample((2, 4, 2), bool), 1
            ),
        ],
        gradient=scatter_grads,
        wrt=[0, 2],
        saves=[1],
    ),
    SCATTER_REDUCE,
    dataclasses.replace(
        SCATTER_REDUCE,
        op=grouped_scatter_reduce,
        cases=[
            Case(sample((2, 3, 2)), COLLIDING[1:], "sum", axis=1, axis_size=3, group_size=2),
            Case(sample((3, 2, 3)), COLLIDING[:, None], "none", None, -1, 3, group_size=3),
            Case(with_ties((3, 3)), COLLIDING, "max", with_ties((3, 3)), 1, group_size=3),
        ],
    ),
    Row(
        ops.dynamic_slice,
        by_row(dynamic_slice),
        [
            Case(sample((3, 2, 5)), at([1, 2]), [0, 2], [2, 2], True),
            Case(sample((4, 5), np.float16), at([2, 1], np.uint32), [1, 0], [3, 2], False),
            Case(sample((3, 2), np.float64), at(0), [0], [3], True),
            Case(distinct((2, 3), np.int64), at([[1]], np.int64), [1], [1], True),
            Case(sample((3, 2), FLOAT8S[0]), at(1), [0], [2], True),
            Case(sample((3, 2, 4)), at([1, 2, 0]), [-1], [2], True),
            Case(sample((2, 3, 4), BFLOAT16), at([[1, 2], [0, 0]]), [2, 1], [3, 1], True),
        ],
        wrt=[0],
        saves=[1],
    ),
    Row(
        ops.take_along_axis,
        take_along_axis,
        [
            Case(sample((2, 4)), at([[3, 3, 0], [1, 2, 1]])),
            Case(sample((3, 2, 2), np.float16), at([[[2]], [[0]], [[2]]], np.uint8), 0),
            Case(sample((1, 3), np.float64), at([[2, 1], [1, 1]], np.int64), 1),
            Case(sample((2, 3), bool), at([[1, 0, 1]]), axis=-2),
        ],
        wrt=[0],
        saves=[1],
    ),
    DYNAMIC_UPDATE,
    in_place(ops.dynamic_update_, DYNAMIC_UPDATE),
    Row(
        onehot_of_constant,
        onehot,
        [
            Case(at([[0, 2], [1, 1]]), 3, sample((2,)), -1),
            Case(at([[0, 2], [1, 3]], np.uint32), 4, sample((2,), BFLOAT16), 0),
            Case(at([[1, 2, 0]]), 3, at([-(2**40), 7], np.int64), -2),
            Case(at(1), 2, at([-np.inf, np.inf], np.float16), 0).values_only(),
        ],
        dtype=lambda t, classes, values, axis: values.dtype,
        wrt=[1],
        saves=[0],
    ),
]
