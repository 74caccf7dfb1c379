"""Converting host data without changing a whole number."""

from typing import Any

import numpy as np

from popxl import dtypes
from popxl._base.host_data import as_array
from popxl.utils import to_numpy


def to_numpy_exactly(x: Any, dtype: dtypes.dtype | None = None, *options: Any) -> np.ndarray:
    """Like `to_numpy`, but raise what `require_held` does."""
    if isinstance(x, np.memmap):  # It is never converted.
        return to_numpy(x, dtype, *options)
    given = as_array(x)
    if dtype is not None:
        require_held(given, dtypes.dtype.as_dtype(dtype).as_numpy(), "The data")
        return to_numpy(given, dtype, *options)
    array = to_numpy(given, None, *options)
    require_held(given, array.dtype, "The data", " Pass `downcast=False` to keep 64 bits.")
    return array


def require_held(data: np.ndarray, dtype: np.dtype, what: str, advice: str = "") -> None:
    """Raise ValueError for an integer that `dtype` cannot hold, or a fraction for an integer type.

    A float type holds any integer that it can round to a finite number.
    """
    if data.dtype == dtype or not data.size or data.dtype.names:
        return
    if dtype.kind in "iu":
        lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
    elif dtype == np.float16 and data.dtype.kind in "iu":
        lowest, highest = -65519, 65519
    else:
        return
    if data.dtype.kind == "c":
        strays, data = data[data.imag != 0][:1].tolist(), data.real
    else:
        strays = []
    with np.errstate(invalid="ignore"):
        if data.dtype.kind not in "iub":
            strays += data[data % 1 != 0][:1].tolist()
        # As Python numbers, the extremes are compared exactly.
        extremes = np.array([data.min(), data.max()], data.dtype).tolist()
    if strays := strays or [x for x in extremes if not lowest <= x <= highest]:
        raise ValueError(
            f"{what} holds {strays[0]}, which {dtype.name} cannot hold.{advice} Use another dtype, "
            "or convert it yourself with `astype` if it is meant to wrap or be truncated."
        )
