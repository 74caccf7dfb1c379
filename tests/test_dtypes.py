import copy
import pickle
import sys

import ml_dtypes
import numpy as np
import pytest

import popxl
from popxl.testing import get_all_dtypes, get_all_int_dtypes

SIGNED = ["int8", "int16", "int32", "int64"]
UNSIGNED = ["uint8", "uint16", "uint32", "uint64"]
FLOAT8S = ["float8_143", "float8_152"]
FLOATS = ["float16", "float32", "float64"]
COMPLEX = ["complex64", "complex128"]
NUMPY_NAMES = ["bool", *SIGNED, *UNSIGNED, *FLOATS, "bfloat16", *COMPLEX]


@pytest.mark.parametrize("name", NUMPY_NAMES + FLOAT8S)
def test_a_dtype_is_a_singleton_that_knows_its_kind(name):
    dtype = getattr(popxl, name)
    assert dtype.name == name
    assert repr(dtype) == str(dtype) == f"popxl.dtypes.{name}"
    assert dtype.is_int is (name in SIGNED + UNSIGNED)
    assert dtype.is_floating_point is ("float" in name)
    assert dtype.is_signed is (name not in ["bool", *UNSIGNED])
    assert dtype.is_complex is (name in COMPLEX)
    assert popxl.dtype.from_name(name) is dtype
    assert copy.deepcopy(dtype) is pickle.loads(pickle.dumps(dtype)) is dtype
    for form in (name, dtype, dtype.as_numpy(), np.zeros(2, dtype.as_numpy())):
        assert popxl.dtype.as_dtype(form) is dtype


def test_aliases_are_the_same_objects_but_not_names():
    assert (popxl.half, popxl.float, popxl.double) == (popxl.float16, popxl.float32, popxl.float64)
    with pytest.raises(ValueError, match="'half'"):
        popxl.dtype.from_name("half")


def test_a_dtype_cannot_be_constructed():
    with pytest.raises(TypeError):
        popxl.dtype()


def test_as_numpy():
    for name in NUMPY_NAMES:
        found = getattr(popxl, name).as_numpy()
        assert isinstance(found, np.dtype)
        assert found == np.dtype(name)
    for name in FLOAT8S:
        exported = getattr(popxl.dtypes, f"np_dtype_{name}")
        assert getattr(popxl, name).as_numpy() == exported == np.dtype([(name, "u1")])


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (bool, popxl.bool),
        (int, popxl.int64),
        (float, popxl.float32),
        (complex, popxl.complex128),
        ("half", popxl.float16),
        ("float", popxl.float64),
        (None, popxl.float64),
        (">i2", popxl.int16),
        (np.longlong, popxl.int64),
        (np.float64(1), popxl.float64),
        (ml_dtypes.float8_e4m3fnuz, popxl.float8_143),
        (popxl.TensorSpec((), popxl.uint8), popxl.uint8),
    ],
)
def test_as_dtype_never_narrows(value, expected):
    assert popxl.dtype.as_dtype(value) is expected


@pytest.mark.parametrize("value", [str, object, 3, 1.5, "nonsense", [1], ml_dtypes.float8_e5m2])
def test_as_dtype_refuses_the_rest(value):
    with pytest.raises(ValueError, match="no popxl dtype"):
        popxl.dtype.as_dtype(value)


def test_torch_types_go_both_ways():
    torch = pytest.importorskip("torch")
    for name in ["bool", "uint8", *SIGNED, *FLOATS, "bfloat16", *COMPLEX]:
        ours, theirs = getattr(popxl, name), getattr(torch, name)
        assert ours.as_torch() is theirs
        assert popxl.dtype.as_dtype(theirs) is ours
        assert popxl.dtype.as_dtype(torch.zeros(2, dtype=theirs)) is ours
    for name in UNSIGNED[1:] + FLOAT8S:
        with pytest.raises(TypeError, match=name):
            getattr(popxl, name).as_torch()


def test_as_torch_needs_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ModuleNotFoundError):
        popxl.float32.as_torch()


def test_the_lists_for_tests():
    assert [d.name for d in get_all_int_dtypes(include_unsigned=False)] == SIGNED
    assert [d.name for d in get_all_int_dtypes(include_signed=False)] == UNSIGNED
    assert [d.name for d in get_all_dtypes()] == SIGNED + UNSIGNED + FLOAT8S + FLOATS + COMPLEX
