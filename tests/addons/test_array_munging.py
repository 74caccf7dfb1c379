import numpy as np
import pytest
from numpy.testing import assert_array_equal

from popxl_addons import array_munging as am

X = np.arange(24, dtype=np.float16).reshape(4, 6)
X.flags.writeable = False
LEFT, RIGHT = X[:, :3], X[:, 3:]
THIRDS = [X[:, :2], X[:, 2:4], X[:, 4:]]
BLOCKS = [third[rows] for rows in (slice(2), slice(2, 4)) for third in THIRDS]


@pytest.mark.parametrize(
    ("compute", "expected"),
    [
        (lambda: am.shard(X, 2, -1), [LEFT, RIGHT]),
        (lambda: am.shard(X, 1, 0), [X]),
        (lambda: am.unshard([LEFT, RIGHT], 1), X),
        (lambda: am.unshard(X[None], -1), X),
        (lambda: am.unshard_arrays([LEFT[None], RIGHT[None]], 1), X),
        (lambda: am.repeat(X, 1), [X]),
        (lambda: am.repeat(X[0, 1], 3), [1, 1, 1]),
        (lambda: am.repeat(X[0, :2], 3, -1), [[0, 0, 0], [1, 1, 1]]),
        (lambda: am.repeat_axis(X[:1, :2], 2, -1), [[0, 1, 0, 1]]),
        (lambda: am.shard2D(X, 2, 3, 0, 1), BLOCKS),
        (lambda: am.unshard2D(BLOCKS, 2, 3, 0, -1), X),
        (lambda: am.unshard2D(am.shard2D(X, 2, 3, 1, 1), 2, 3, 1, 1), X),
        (lambda: am.repeat_shard(X, 2, 3, 1), [THIRDS[p % 3] for p in range(6)]),
        (lambda: am.repeat_shard(X, 2, 3, 1, "strided"), [THIRDS[p // 2] for p in range(6)]),
        (lambda: am.pad_axis(X[:1, :2], 4, -1, 7), [[0, 1, 7, 7]]),
        (lambda: am.pad_axis(X, 4, 0), X),
        (lambda: am.tensor_parallel_input(X, 2, 4), X[[[0, 0, 1, 1], [2, 2, 3, 3]]]),
        (lambda: am.tensor_parallel_input(X[:2, :1], 2, 4), X[[0, 0, 1, 1], :1]),
        (lambda: am.tensor_parallel_input(X[:1, :1], 1, 1), [0]),
    ],
)
def test_results_are_new_arrays_of_the_same_dtype(compute, expected):
    result = compute()
    assert_array_equal(result, np.array(expected, np.float16), strict=True)
    assert result.flags.writeable
    assert not np.shares_memory(result, X)


def test_split2d_nests_the_blocks():
    assert_array_equal(am.split2D(X, 2, 3, 0, 1), [BLOCKS[:3], BLOCKS[3:]])


def test_squeeze_safe_drops_only_axes_of_size_one():
    x = np.zeros((1, 2, 1))
    shapes = [am.squeeze_safe(x, axis).shape for axis in (None, 1, -1, [0, 1, -3], ())]
    assert shapes == [(2,), (1, 2, 1), (1, 2), (2, 1), (1, 2, 1)]


def test_torch_tensors_are_read_even_if_they_have_gradients():
    torch = pytest.importorskip("torch")
    weight = torch.arange(4.0, requires_grad=True)
    assert_array_equal(am.shard(weight, 2, 0), np.float32([[0, 1], [2, 3]]), strict=True)


def test_each_member_gets_what_the_function_makes_of_its_own_copy():
    def offset(data, member):
        assert data.shape == (4, 1)
        data += 10 * member
        return data.astype(np.int32)

    laid_out = am.tensor_parallel_input(np.arange(4), 3, 6, offset)
    expected = np.int32([[0, 10, 20, 1, 11, 21], [2, 12, 22, 3, 13, 23]])
    assert_array_equal(laid_out, expected, strict=True)
    assert am.tensor_parallel_output(laid_out, 2, 3, 6, ()).tolist() == [0, 1, 2, 3]
    members = am.tensor_parallel_output(laid_out, 2, 3, 6, (1,), False, 1)
    assert members.tolist() == [[[0], [10], [20]], [[1], [11], [21]]]


@pytest.mark.parametrize(
    ("compute", "error", "message"),
    [
        (lambda: am.shard(X, 4, 1), ValueError, "4 equal blocks"),
        (lambda: am.shard(X, 2, 2), IndexError, "Axis 2"),
        (lambda: am.shard2D(X, 2, 4, 0, 1), ValueError, "4 equal blocks"),
        (lambda: am.unshard_arrays([X[None], X[:1]], 0), ValueError, "same rank"),
        (lambda: am.unshard_arrays([X, X], 0), ValueError, "first axis of size 1"),
        (lambda: am.unshard2D(X, 2, 3, 0, 0), AssertionError, "2 x 3 blocks"),
        (lambda: am.repeat_shard(X, 2, 2, 0, "mixed"), ValueError, "'mixed'"),
        (lambda: am.pad_axis(X, 3, 0), AssertionError, "longer than 3"),
        (lambda: am.squeeze_safe(X, [-3]), IndexError, "Axis -3"),
        (lambda: am.handle_negative_axis(X[0, 0], 0), IndexError, "Axis 0"),
        (lambda: am.tensor_parallel_input(X, 4, 2), ValueError, "must divide"),
        (lambda: am.tensor_parallel_input(X, 1, 3), ValueError, "whole transfers"),
        (lambda: am.tensor_parallel_output(X, 1, 3, 4, (6,)), ValueError, "must divide"),
        (lambda: am.tensor_parallel_output(X, 2, 2, 4, (6,)), ValueError, "not 2 transfers"),
    ],
)
def test_errors(compute, error, message):
    with pytest.raises(error, match=message):
        compute()
