"""The element types of tensors."""

from __future__ import annotations

import builtins
import sys
from typing import Any

import ml_dtypes
import numpy as np

from popxl._base.refusals import Refused

np_dtype_float8_143 = np.dtype([("float8_143", "u1")])
np_dtype_float8_152 = np.dtype([("float8_152", "u1")])

_BY_NAME: dict[str, dtype] = {}
_BY_NUMPY: dict[np.dtype, dtype] = {}


class dtype:
    """An element type. Each is a singleton, such as `popxl.float32`."""

    _name: str
    _kind: str
    _host: np.dtype
    # What JAX computes in. It differs from `_host` only for float8, which PopXL exposes as records.
    _native: np.dtype
    _pb_dtype = Refused("Use the dtype itself, its `name` or `as_numpy()`.")

    def __init__(self) -> None:
        raise TypeError("A dtype cannot be constructed. Use an existing one, like `popxl.float32`.")

    @property
    def name(self) -> str:
        """The canonical name, such as `"float32"`."""
        return self._name

    @property
    def is_complex(self) -> builtins.bool:
        """Whether this is a complex type."""
        return self._kind == "c"

    @property
    def is_int(self) -> builtins.bool:
        """Whether this is an integer type. `bool` is not."""
        return self._kind in "iu"

    @property
    def is_floating_point(self) -> builtins.bool:
        """Whether this is a real floating-point type."""
        return self._kind == "f"

    @property
    def is_signed(self) -> builtins.bool:
        """Whether this type holds negative values."""
        return self._kind in "ifc"

    @property
    def _is_float8(self) -> builtins.bool:
        return self._host.names is not None

    @classmethod
    def from_name(cls, name: str) -> dtype:
        """Return the dtype with the canonical name `name`."""
        if name not in _BY_NAME:
            raise ValueError(f"There is no dtype named {name!r}. Use one of {', '.join(_BY_NAME)}.")
        return _BY_NAME[name]

    @classmethod
    def as_dtype(cls, type_value: Any) -> dtype:
        """Return the dtype of a name, a Python, NumPy or torch type, or an array, unnarrowed."""
        if isinstance(type_value, dtype):
            return type_value
        if isinstance(type_value, str) and type_value in _BY_NAME:
            return _BY_NAME[type_value]
        if type_value is builtins.float:
            return float32
        found = _from_foreign_type(type_value)
        if found is None and hasattr(type_value, "dtype"):
            found = _from_foreign_type(type_value.dtype)
        if found is None:
            raise ValueError(
                f"There is no popxl dtype for {type_value!r}. Use one of {', '.join(_BY_NAME)}."
            )
        return found

    def as_numpy(self) -> np.dtype:
        """Return the dtype of host arrays. For float8 it is a record with one byte field."""
        return self._host

    def as_torch(self) -> Any:
        """Return the matching `torch.dtype`. Needs PyTorch."""
        import torch

        if self._is_float8 or self in (uint16, uint32, uint64):
            raise TypeError(f"{self} has no PyTorch counterpart. Use `as_numpy`, or cast first.")
        return getattr(torch, self._name)

    def __repr__(self) -> str:
        return f"popxl.dtypes.{self._name}"

    def __reduce__(self) -> str:
        # Copying or pickling gives the singleton back.
        return self._name


def _from_foreign_type(value: Any) -> dtype | None:
    if isinstance(value, dtype):
        return value
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.dtype):
        value = str(value).removeprefix("torch.")
    try:
        return _BY_NUMPY.get(np.dtype(value).newbyteorder("="))
    except (TypeError, ValueError):
        return None


def _define(name: str, kind: str, native: Any = None, host: np.dtype | None = None) -> dtype:
    new = object.__new__(dtype)
    new._name, new._kind, new._native = name, kind, np.dtype(native or name)
    new._host = new._native if host is None else host
    _BY_NAME[name] = _BY_NUMPY[new._native] = _BY_NUMPY[new._host] = new
    return new


bool = _define("bool", "b")
int8 = _define("int8", "i")
int16 = _define("int16", "i")
int32 = _define("int32", "i")
int64 = _define("int64", "i")
uint8 = _define("uint8", "u")
uint16 = _define("uint16", "u")
uint32 = _define("uint32", "u")
uint64 = _define("uint64", "u")
float8_143 = _define("float8_143", "f", ml_dtypes.float8_e4m3fnuz, np_dtype_float8_143)
float8_152 = _define("float8_152", "f", ml_dtypes.float8_e5m2fnuz, np_dtype_float8_152)
bfloat16 = _define("bfloat16", "f", ml_dtypes.bfloat16)
float16 = half = _define("float16", "f")
float32 = float = _define("float32", "f")
float64 = double = _define("float64", "f")
complex64 = _define("complex64", "c")
complex128 = _define("complex128", "c")
