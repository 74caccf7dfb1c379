import numpy as np

from popxl import ops
from tests.ops.table import BFLOAT16, FLOATS, Case, Gradient, Row, distinct, sample, unary_cases


def cases(low=-3, high=3, also=(np.int32, np.complex64)):
    return [
        Case(sample((2, 3, 2), np.float32, low, high), [0, -1]),
        Case(sample((2, 3), np.float16, low, high), -1, True),
        Case(sample((2, 3), BFLOAT16, low, high), keepdims=True),
        Case(sample((2, 3), np.float64, low, high), axis=[]),
        Case(sample((), np.float32, low, high)),
        *(Case(sample((3, 4), dtype, low, high), np.int64(0)) for dtype in also),
    ]


def over_axes(function):
    def reference(t, axis=None, keepdims=False):
        axes = tuple(range(t.ndim) if axis is None else np.ravel(axis).tolist())
        return function(t, axis=axes, keepdims=keepdims)

    return reference


def summing(before=lambda t: t, after=lambda total: total):
    return over_axes(lambda t, **axes: after(np.sum(before(t), **axes)))


def median(t, axis, keepdims):
    return np.quantile(t, 0.5, axis, method="lower", keepdims=keepdims) if axis else t


def to_every_tie(reference):
    def rule(g, t, axis=None, keepdims=False):
        out = reference(t, axis, keepdims=True)
        return g.reshape(out.shape) * (t == out)

    return rule


def extremum_row(op, function):
    reference, ties = over_axes(function), np.float32([[1, 3, 3], [1, 1, 2]])
    all_cases = [*cases(also=(np.int64, bool)), Case(ties, 1), Case(ties)]
    return Row(op, reference, all_cases, gradient=to_every_tie(reference), saves=[0, "result"])


def position_row(op, function):
    return Row(
        op,
        lambda t, dim=0, keepdim=False: function(
            np.where(np.isnan(t), np.inf, t), dim, keepdims=keepdim
        ),
        [
            Case(sample((4, 3))),
            Case(sample((2, 3, 4), np.float16), -2, True),
            Case(sample((3, 4), BFLOAT16), dim=1),
            Case(np.int64([[2, 2, 1, 1]]), 1),
            Case(np.float64([1, np.nan, -1, np.nan])),
        ],
        dtype=np.int32,
        gradient=Gradient.STOPS,
    )


def topk(t, k, axis, largest, sorted):
    keys = t.astype(float)
    indices = np.argsort(-keys if largest else keys, axis, kind="stable").take(range(k), axis)
    return np.take_along_axis(t, indices, axis), indices


def sort(t, axis=-1, descending=False):
    return topk(t, t.shape[axis], axis, descending, True)


def argsort(t, axis=-1, descending=False):
    return sort(t.ravel(), 0, descending)[1] if axis is None else sort(t, axis, descending)[1]


def var(t, axis=None, keepdims=False, ddof=0):
    return over_axes(lambda t, **axes: np.var(t, ddof=ddof, **axes))(t, axis, keepdims)


def verdict_row(op, function):
    mixed = np.float32([[0, 0], [0, np.nan], [-1, 2], [-0.0, 0]])
    all_cases = [Case(mixed, 1), Case(mixed > 0, 0, True), *cases(), NO_ELEMENTS]
    return Row(op, over_axes(function), all_cases, dtype=bool, gradient=Gradient.STOPS)


def histogram(t, levels, absolute_of_input):
    bins = np.searchsorted(levels, np.abs(t) if absolute_of_input else t, "right")
    return np.bincount(bins.ravel(), minlength=len(levels) + 1)


# A sum that were kept in half precision would stop growing at 2048, or overflow.
MANY_ONES = Case(np.ones(6000, np.float16)).values_only()
LARGE_HALVES = Case(np.full(4, 30000, np.float16)).values_only()
NO_ELEMENTS = Case(np.ones((0, 2), np.float32), 0)

ROWS = [
    Row(ops.sum, summing(), [*cases(), MANY_ONES, NO_ELEMENTS, Case(np.int8([100, 100]))]),
    Row(
        ops.mean,
        over_axes(np.mean),
        [*cases(), LARGE_HALVES, Case(np.int32([-4, -5])), Case(np.eye(20, dtype=np.int8))],
    ),
    Row(
        ops.prod,
        over_axes(np.prod),
        [*cases(), NO_ELEMENTS, Case(np.float32([[2, 0, 3], [0, 0, 3]]), 1)],
        saves=[0],
    ),
    Row(
        ops.var,
        var,
        [
            *cases(also=()),
            Case(sample((3, 4)), 1, ddof=1),
            Case(np.float32([1e4, 1e4 + 1, 1e4 + 2])).values_only(),
            LARGE_HALVES,
        ],
        saves=[0],
    ),
    verdict_row(ops.any, np.any),
    verdict_row(ops.all, np.all),
    extremum_row(ops.max, np.max),
    extremum_row(ops.min, np.min),
    Row(ops.l1, summing(np.abs), [*cases(), Case(np.float32([-1, 0, 1]))], saves=[0]),
    Row(
        ops.l2,
        summing(lambda t: np.abs(t) ** 2, np.sqrt),
        [*cases(), LARGE_HALVES],
        saves=[0, "result"],
    ),
    Row(ops.sumsquare, summing(np.square), cases(), saves=[0]),
    Row(ops.logsum, summing(after=np.log), cases(0.5, also=[np.complex64]), saves=["result"]),
    Row(
        ops.logsumexp,
        over_axes(np.logaddexp.reduce),
        [
            Case(sample((2, 3)), 1),
            Case(sample((2, 3), np.float16), [0], True),
            Case(sample((4,), BFLOAT16)),
            Case(sample((2,), np.float64), []),
            Case(np.float32([[1000, 1001], [-np.inf, -np.inf], [np.inf, 0]]), 1).values_only(),
        ],
        saves=[0, "result"],
    ),
    Row(
        ops.lamb_square,
        lambda t: np.sum(t**2),
        [*unary_cases((*FLOATS, np.int32)), LARGE_HALVES],
        dtype=np.float32,
        gradient=Gradient.REFUSED,
    ),
    Row(
        ops.cumsum,
        lambda t, dim=0: np.cumsum(t, dim),
        [
            *(Case(sample((2, 3), dtype), -1) for dtype in (*FLOATS, np.int8, np.complex64)),
            Case(sample((3, 2))),
            Case(np.float32([1, 2, np.inf, np.nan])).values_only(),
            MANY_ONES,
        ],
        saves=[0],
    ),
    Row(
        ops.median,
        over_axes(median),
        [
            Case(distinct((2, 3, 2)), [0, -1]),
            Case(distinct((2, 4), np.float16), -1, True),
            Case(distinct((5,), BFLOAT16)),
            Case(distinct((2, 3), np.float64), []),
            Case(sample((4, 3), np.int64), 0),
            Case(sample(())),
        ],
        saves=["other"],
    ),
    position_row(ops.argmax, np.argmax),
    position_row(ops.argmin, np.argmin),
    Row(
        ops.topk,
        topk,
        [
            Case(distinct((2, 5)), 2, 1, True, True),
            Case(distinct((4, 2, 2), np.float16), 3, 0, False, True),
            Case(distinct((4,), BFLOAT16), 4, -1, True, False),
            Case(distinct((2, 3), np.float64), 0, 1, False, True),
            Case(np.int32([5, -(2**31), 5, 0]), 3, 0, False, True),
            Case(np.uint8([0, 200, 3, 3]), 3, 0, False, True),
        ],
        dtype=(None, np.int32),
        saves=["other"],
    ),
    Row(
        ops.sort,
        sort,
        [
            Case(distinct((2, 5))),
            Case(distinct((4, 2), BFLOAT16), 0, descending=True),
            Case(np.float16([np.nan, 0.0, -np.inf, -0.0, -np.nan, 1])).values_only(),
            Case(np.int64([5, -(2**40), 5, 0]), descending=True),
            Case(np.ones((2, 0), np.float32)),
        ],
        dtype=(None, np.int32),
        saves=["other"],
    ),
    Row(
        ops.argsort,
        argsort,
        [
            Case(sample((2, 5))),
            Case(sample((3, 20), bool), descending=True),
            Case(sample((4, 2), BFLOAT16), None),
            Case(np.float16([np.nan, 0.0, -np.inf, -0.0, -np.nan, 1])),
            Case(sample((9, 2), np.int64), 0),
        ],
        dtype=np.int32,
        gradient=Gradient.STOPS,
    ),
    Row(
        ops.histogram,
        histogram,
        [
            Case(sample((4, 5)), [-1, 0.5, 2], False),
            Case(np.float16([-2, -1, 0, 1, 2, np.inf, np.nan]), (1, 2), True),
            Case(sample((), BFLOAT16), [], False),
        ],
        dtype=np.uint32,
        gradient=Gradient.STOPS,
    ),
]
