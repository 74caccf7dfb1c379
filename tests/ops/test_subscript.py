import numpy as np
import pytest

import popxl
from popxl import ops
from tests.programs import run

DATA = np.arange(1, 25, dtype=np.float32).reshape(2, 3, 4)


@pytest.mark.long
def test_basic_keys_mean_what_they_do_in_numpy():
    s = np.s_
    keys = [0, -1, np.int64(1), (), s[::-1], s[1, -1, 2], s[:, 5:], s[:, 2:0:-1, ::3], s[..., -1]]
    keys += [s[None, 0], s[0, ..., None, 1:], s[np.int8(-2), :, None], s[1, 2, 3, ...]]
    results = run(lambda x: [x[key] for key in keys], DATA)
    for key, result in zip(keys, results, strict=True):
        np.testing.assert_array_equal(result, DATA[key], str(key), strict=True)


def test_integer_keys_gather_rows():
    index = np.array([[1, 0], [1, 1]])
    results = run(lambda x, key: [x[key], x[index], x[index.tolist()]], DATA, index.astype("u4"))
    for result in results:
        np.testing.assert_array_equal(result, DATA[index], strict=True)


def test_boolean_keys_zero_elements():
    rows, columns = np.array([[True], [False], [True]]), [True, False, False, True]
    by_rows, by_columns = run(lambda x, key: [x[key], x[columns]], DATA, rows)
    np.testing.assert_array_equal(by_rows, DATA * rows, strict=True)
    np.testing.assert_array_equal(by_columns, DATA * columns, strict=True)


@pytest.mark.parametrize("dtype", [popxl.int8, popxl.bool, popxl.float8_143, popxl.complex64])
def test_a_boolean_key_keeps_the_dtype(dtype):
    with popxl.Ir().main_graph:
        assert ops.init((2,), dtype)[[True, False]].dtype is dtype


@pytest.mark.parametrize(
    ("error", "keys"),
    [
        (
            TypeError,
            [True, np.True_, "a", 1.0, None, ..., [0.5], np.ones(1), (0, [1]), np.s_[:0.5]],
        ),
        (IndexError, [2, -3, (0, 3), (0, 0, 0, 0), (..., 0, ...)]),
        (ValueError, [np.s_[::0]]),
    ],
)
def test_bad_keys(error, keys):
    with popxl.Ir().main_graph:
        x = popxl.variable(DATA)
        for key in keys:
            with pytest.raises(error):
                x[key]
