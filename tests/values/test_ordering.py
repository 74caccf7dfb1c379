"""Ordering ops rank every NaN highest and the two zeros alike, in short rows and in long ones."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import popxl
from popxl import ops
from popxl.errors import PopartError
from tests.ops.table import BFLOAT16
from tests.programs import run, store
from tests.values.helpers import gradients, long

SOMETIMES = [np.float16, np.float64, np.int8, np.int32, np.uint32, np.int64, np.uint64]


def awkward_rows(length, dtype):
    """Return rows that are distinct, full of ties, ascending, constant, and holding extremes."""
    generator = np.random.default_rng(length)
    is_integer = np.dtype(dtype).kind in "iu"
    if is_integer:
        info = np.iinfo(dtype)
        rows = generator.integers(info.min, info.max, (6, length), dtype)
        ties, extremes = [0, 1, 2], np.array([info.min, info.max], dtype)
    else:
        rows = generator.standard_normal((6, length)).astype(dtype)
        ties, extremes = [-0.0, 0.0], [np.inf, -np.inf, -np.nan, np.nan]
    rows[1] = generator.choice(ties, length)
    rows[2] = rows[2, np.argsort(exact(rows[2]))]
    rows[3] = extremes[-1]
    rows[4, generator.choice(length, 2 * len(extremes), replace=False)] = np.tile(extremes, 2)
    rows[5, -1] = extremes[-1]
    return rows


def exact(x):
    return x if x.dtype.kind in "iu" else x.astype(np.float64)


def ranks(rows):
    """NumPy's `unique` puts the NaNs together at the end, and takes the zeros as one."""
    return np.stack([np.unique(exact(row), return_inverse=True)[1] for row in rows])


@pytest.mark.long
@pytest.mark.parametrize(
    ("dtype", "length"),
    [
        (np.float32, 5003),
        long(np.float32, 9),
        long(np.float32, 50257),
        long(BFLOAT16, 50257),
        *(long(dtype, 5003) for dtype in SOMETIMES),
    ],
)
def test_ordering_ops_agree_with_a_stable_sort(dtype, length):
    rows, k = awkward_rows(length, dtype), min(length, 12)

    def build(t):
        top, bottom = ops.topk(t, k, 1, True, True), ops.topk(t.T, k, 0, False, True)
        return *top, *bottom, ops.argmax(t.T), ops.argmin(t, -1), ops.median(t, 1)

    top, top_at, bottom, bottom_at, argmax, argmin, median = run(build, rows)
    descending, ascending = (np.argsort(sign * ranks(rows), 1, "stable") for sign in (-1, 1))
    assert_array_equal(top_at, descending[:, :k])
    assert_array_equal(bottom_at.T, ascending[:, :k])
    assert top.tobytes() == np.take_along_axis(rows, descending[:, :k], 1).tobytes()
    assert bottom.T.tobytes() == np.take_along_axis(rows, ascending[:, :k], 1).tobytes()
    assert_array_equal(argmax, descending[:, 0])
    assert_array_equal(argmin, ascending[:, 0])
    in_order = np.sort(exact(rows), 1)
    middle = np.where(np.isnan(in_order[:, -1]), in_order[:, -1], in_order[:, (length - 1) // 2])
    assert_array_equal(exact(median), middle)


@pytest.mark.long
def test_folded_replicas_select_for_themselves():
    rows = np.random.default_rng(0).permutation(3 * 5001).reshape(3, 5001).astype(np.float32)

    def build(t):
        return ops.topk(t, 3, 0, True, True)[1], ops.median(t), ops.cumsum(ops.cast(t, popxl.int32))

    top_at, median, sums = run(build, rows, replicas=3, placement="folded")
    assert_array_equal(top_at, np.argsort(-rows)[:, :3])
    assert_array_equal(median, np.median(rows, 1))
    assert_array_equal(sums, rows.astype(int).cumsum(1))


def test_the_gradient_of_median_goes_to_the_first_tie_or_nan():
    rows = np.float32([[5, 0, -0.0, 0, -1], [1, 2, -np.nan, 3, np.nan]])
    assert_array_equal(gradients(lambda t: ops.median(t, 1), rows)[0], np.eye(5)[[1, 2]])


def test_histogram_counts_any_nan_as_highest_and_both_zeros_alike():
    values = np.tile(np.float32([-np.nan, np.nan, -0.0, 0.0, -1]), 1000)
    counts = run(lambda t: [ops.histogram(t, [zero, 1], False) for zero in (0.0, -0.0)], values)
    assert_array_equal(counts, [[1000, 2000, 2000]] * 2)


@pytest.mark.parametrize(
    "select", [ops.argmax, ops.argmin, ops.median, lambda t: ops.topk(t, 1, 0, True, True)[1]]
)
def test_positions_that_int32_cannot_hold_are_refused(select):
    ir = popxl.Ir()
    with ir.main_graph:
        store(select(ops.host_load(popxl.h2d_stream((2**31 + 1,), popxl.int8))))
    with pytest.raises(PopartError, match="positions are int32.*Reshape it"):
        popxl.Session(ir)
