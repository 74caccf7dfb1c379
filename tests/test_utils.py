import re

import ml_dtypes
import numpy as np
import pytest

import popxl
from popxl.utils import downcast_np_dtypes, table_to_string, to_numpy

MEMMAP = "^When passing a memory-mapped NumPy array, "


def assert_same(found, expected):
    assert type(found) is np.ndarray
    assert found.flags.c_contiguous
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize(
    ("data", "narrow", "wide"),
    [
        (1, "int32", "int64"),
        (1.5, "float32", "float64"),
        (True, "bool", "bool"),
        ([], "float32", "float64"),
        (range(3), "int32", "int64"),
        (np.uint64(7), "uint32", "uint64"),
        (np.ones(2, "float16"), "float16", "float16"),
        (np.arange(3, dtype=">f8"), "float32", "float64"),
        (1j, "complex128", "complex128"),
    ],
)
def test_an_inferred_type_is_narrowed_unless_told_not_to(data, narrow, wide):
    assert_same(to_numpy(data), np.array(data, narrow))
    assert_same(to_numpy(data, downcast=False), np.array(data, wide))


def test_only_64_bit_reals_are_narrowed():
    names = {wide.name: narrow.name for wide, narrow in downcast_np_dtypes.items()}
    assert names == {"int64": "int32", "uint64": "uint32", "float64": "float32"}


def test_casts_are_unchecked_and_an_explicit_type_is_kept():
    assert_same(to_numpy([1.7, -1.7], popxl.int32), np.int32([1, -1]))
    assert_same(to_numpy(-1, popxl.uint8), np.array(255, "uint8"))
    assert_same(to_numpy([2**32 + 5]), np.int32([5]))
    assert_same(to_numpy([2**40], popxl.int64), np.int64([2**40]))
    assert_same(to_numpy(2**70, popxl.float32), np.array(2.0**70, "float32"))


def test_memory_is_shared_only_if_allowed_and_nothing_is_converted():
    array = np.arange(6, dtype="float32").reshape(2, 3)
    assert np.shares_memory(to_numpy(array, copy=False), array)
    assert not np.shares_memory(to_numpy(array), array)
    for view in (array.T, array[:, ::-1], np.broadcast_to(array, (2, 2, 3))):
        assert_same(to_numpy(view, copy=False), view)


@pytest.mark.parametrize("data", [None, "1.5", [1, None], {"a": 1}, iter([1])])
def test_data_that_is_not_numeric_is_refused(data):
    with pytest.raises(TypeError, match="not numeric"):
        to_numpy(data, popxl.float32)


def test_torch_tensors_are_detached_and_viewed():
    torch = pytest.importorskip("torch")
    t = torch.arange(6.0).reshape(2, 3).requires_grad_()
    assert np.shares_memory(to_numpy(t, copy=False), t.detach().numpy())
    assert not np.shares_memory(to_numpy(t), t.detach().numpy())
    assert_same(to_numpy(t.T, popxl.float16), np.float16([[0, 3], [1, 4], [2, 5]]))
    assert_same(to_numpy(torch.tensor(3)), np.array(3, "int32"))
    assert_same(to_numpy(t[0].bfloat16()), np.array([0, 1, 2], ml_dtypes.bfloat16))


def test_a_memmap_that_needs_no_conversion_is_returned_itself(tmp_path):
    mapped = np.memmap(tmp_path / "data", "float32", "w+", shape=(2, 3))
    assert to_numpy(mapped, popxl.float32, copy=False) is mapped
    assert not np.shares_memory(to_numpy(mapped), mapped)


@pytest.mark.parametrize(
    ("stored", "order", "dtype", "problem"),
    [
        ("float64", "F", popxl.float32, "the `dtype` parameter"),
        ("float64", "F", None, "it must already be in C-ordered"),
        ("int64", "C", None, "the dtype None is not supported, as it requires downcasting"),
        ("float64", "C", popxl.float64, "the dtype popxl.dtypes.float64 is not supported, as it"),
    ],
)
def test_a_memmap_is_never_converted(tmp_path, stored, order, dtype, problem):
    mapped = np.memmap(tmp_path / "data", stored, "w+", shape=(2, 3), order=order)
    with pytest.raises(ValueError, match=MEMMAP + re.escape(problem)):
        to_numpy(mapped, dtype, downcast=False)


def test_floats_are_encoded_as_float8_and_float8_passes_through():
    encoded = to_numpy([3.0, 1e3], popxl.float8_143, log2_scale=-1)
    assert encoded.dtype == popxl.utils.np_dtype_float8_143
    assert encoded.view("uint8").tolist() == [0x44, 0x80]
    assert to_numpy(1e3, popxl.float8_143, nan_on_overflow=False).view("uint8") == 0x7F
    again = to_numpy(encoded, popxl.float8_143, log2_scale=5)
    assert_same(again, encoded)
    assert not np.shares_memory(again, encoded)


def test_other_data_is_not_converted_to_or_from_float8():
    encoded = to_numpy([1.0], popxl.float8_143)
    for data, dtype in [(1, popxl.float8_143), (encoded, popxl.float8_152), (encoded, popxl.half)]:
        with pytest.raises(TypeError):
            to_numpy(data, dtype)


@pytest.mark.parametrize("option", [{"log2_scale": 0}, {"nan_on_overflow": False}])
@pytest.mark.parametrize("dtype", [None, popxl.float32])
def test_float8_options_need_a_float8_type(dtype, option):
    with pytest.raises(RuntimeError, match="only to float8"):
        to_numpy(1.0, dtype, **option)


def test_table_to_string():
    rows = [["num", "x"], [1, "long"]]
    assert table_to_string(rows) == "num | x   \n-----------\n1   | long\n"
    assert table_to_string(rows, ",", header=False) == "num,x   \n1  ,long\n"
    assert table_to_string(rows[:1]) == "num | x\n"
    assert table_to_string([]) == ""
