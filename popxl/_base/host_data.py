"""Reading the arrays of other libraries as NumPy arrays, without importing those libraries."""

import numbers
import reprlib
import sys
from typing import Any

import numpy as np

from popxl import dtypes


def is_torch_tensor(x: object) -> bool:
    """Whether `x` is a torch tensor. It cannot be one unless the caller has imported torch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def as_array(x: Any) -> np.ndarray:
    """Return `x` as an array in native byte order, sharing its memory where possible.

    Float8 data, whichever library it came from, comes back with PopXL's record dtype.
    """
    try:
        array = _from_torch(x) if is_torch_tensor(x) else np.asarray(x)
    except TypeError as error:
        raise _not_host_data(x) from error
    if array.dtype.kind in "OSU" and not all(isinstance(e, numbers.Number) for e in array.flat):
        # NumPy would cast None to NaN, and parse strings.
        raise _not_host_data(x)
    if not array.dtype.isnative:
        return array.astype(array.dtype.newbyteorder("="))
    for float8 in (dtypes.float8_143, dtypes.float8_152):
        if array.dtype == float8._native:
            return array.view(float8.as_numpy())
    return array


def _not_host_data(x: Any) -> TypeError:
    return TypeError(
        f"{reprlib.repr(x)} is not numeric host data. Pass an array, a list or a number."
    )


def _from_torch(tensor: Any) -> np.ndarray:
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    dtype = dtypes.dtype.as_dtype(tensor.dtype)
    if dtype._is_float8 or dtype is dtypes.bfloat16:
        # torch refuses to hand NumPy the types that only ml_dtypes knows.
        bits = dtypes.uint8 if dtype._is_float8 else dtypes.int16
        return tensor.view(bits.as_torch()).numpy().view(dtype.as_numpy())
    return tensor.numpy()
