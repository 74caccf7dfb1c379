"""Host-side helpers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from popxl import dtypes
from popxl._base.host_data import as_array
from popxl.dtypes import np_dtype_float8_143, np_dtype_float8_152
from popxl.fp8_utils import host_pow2scale_cast_to_fp8

__all__ = [
    "downcast_np_dtypes",
    "host_pow2scale_cast_to_fp8",
    "np_dtype_float8_143",
    "np_dtype_float8_152",
    "table_to_string",
    "to_numpy",
]

downcast_np_dtypes: dict[np.dtype, np.dtype] = {
    np.dtype("int64"): np.dtype("int32"),
    np.dtype("uint64"): np.dtype("uint32"),
    np.dtype("float64"): np.dtype("float32"),
}


def to_numpy(
    x: Any,
    dtype: dtypes.dtype | None = None,
    downcast: bool = True,
    copy: bool = True,
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> np.ndarray:
    """Return an array, torch tensor, list or number as a C-ordered NumPy array.

    Args:
        x: The data. A `np.memmap` must need no conversion.
        dtype: The type to cast to, unchecked. By default it is inferred.
        downcast: Whether an inferred 64-bit type is narrowed to 32 bits.
        copy: If false, the result shares memory with `x` when nothing had to be converted.
        log2_scale: For a float8 `dtype`, floats are multiplied by `2**log2_scale` first.
        nan_on_overflow: For a float8 `dtype`, whether overflow gives NaN (default) or saturates.
    """
    dtype = None if dtype is None else dtypes.dtype.as_dtype(dtype)
    if isinstance(x, np.memmap):
        _check_memmap(x, dtype)
    array = as_array(x)

    if dtype is not None and dtype._is_float8:
        if array.dtype != dtype.as_numpy():
            return _encode_float8(array, dtype, log2_scale, nan_on_overflow)
    elif log2_scale is not None or nan_on_overflow is not None:
        raise RuntimeError(
            f"`log2_scale` and `nan_on_overflow` apply only to float8, but `dtype` is {dtype}. "
            "Leave them out, or pass popxl.float8_143 or popxl.float8_152."
        )
    elif dtype is not None and array.dtype in (np_dtype_float8_143, np_dtype_float8_152):
        raise TypeError(
            f"Float8 data cannot be read as {dtype}. Decode it with "
            "`popxl.fp8_utils.host_pow2scale_cast_from_fp8`."
        )

    if isinstance(x, np.memmap) and not copy:
        return x
    if dtype is not None:
        target = dtype.as_numpy()
    else:
        target = downcast_np_dtypes.get(array.dtype, array.dtype) if downcast else array.dtype
    return array.astype(target, order="C", copy=copy)


def _check_memmap(x: np.memmap, dtype: dtypes.dtype | None) -> None:
    if dtype is not None and dtype.as_numpy() != x.dtype:
        problem = f"the `dtype` parameter ({dtype}) must be left out or match the array ({x.dtype})"
    elif not (x.flags.c_contiguous and x.flags.aligned and x.dtype.isnative):
        problem = "it must already be in C-ordered form, aligned and in native byte order"
    elif x.dtype in downcast_np_dtypes:
        problem = f"the dtype {dtype} is not supported, as it requires downcasting from {x.dtype}"
    else:
        return
    raise ValueError(
        f"When passing a memory-mapped NumPy array, {problem}. "
        "Rewrite the file, or pass `np.array(data)` to work on a copy."
    )


def _encode_float8(
    array: np.ndarray, dtype: dtypes.dtype, log2_scale: int | None, nan_on_overflow: bool | None
) -> np.ndarray:
    if array.dtype.kind != "f" and array.dtype != dtypes.bfloat16.as_numpy():
        raise TypeError(f"Data of type {array.dtype} cannot be encoded as {dtype}. Pass floats.")
    return host_pow2scale_cast_to_fp8(
        array, dtype, log2_scale or 0, nan_on_overflow is None or nan_on_overflow
    )


def table_to_string(
    rows: Sequence[Sequence[Any]], delimiter: str = " | ", header: bool = True
) -> str:
    """Return `rows` as left-aligned columns. With `header`, dashes follow the first row."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths: dict[int, int] = {}
    for row in cells:
        for column, cell in enumerate(row):
            widths[column] = max(widths.get(column, 0), len(cell))
    lines = [delimiter.join(cell.ljust(widths[i]) for i, cell in enumerate(row)) for row in cells]
    if header and len(lines) > 1:
        lines.insert(1, "-" * (len(lines[0]) + 1))
    return "".join(line + "\n" for line in lines)


def _to_device_info(device_type: str, num_ipus: int = 1, use_popdist: bool = False) -> Any:
    """Return the detached `popart.DeviceInfo` for a device string. Existing programs import it."""
    from popxl.runtime.devices.info import device_for

    return device_for(device_type, num_ipus)
