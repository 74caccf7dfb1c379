"""Converting host data to and from float8, and choosing its scale."""

import operator
from typing import Any

import ml_dtypes
import numpy as np

from popxl import dtypes
from popxl._base.host_data import as_array

_LOG2_SCALES = range(-32, 32)
_FLOAT8S = (dtypes.float8_143, dtypes.float8_152)
_WIDE_FLOATS = (dtypes.float16, dtypes.bfloat16, dtypes.float32, dtypes.float64)


def host_pow2scale_cast_to_fp8(
    src: Any, dtype: dtypes.dtype | None = None, log2_scale: int = 0, nan_on_overflow: bool = True
) -> np.ndarray:
    """Return `src * 2**log2_scale` encoded as the float8 type `dtype`, rounded to nearest even.

    Finite values that are too large become NaN, or the largest value if `nan_on_overflow` is
    false. Infinities always become NaN.
    """
    dtype = _require(dtype, _FLOAT8S, "`dtype`")
    array = as_array(src)
    _require(dtypes._BY_NUMPY.get(array.dtype, array.dtype), _WIDE_FLOATS, "`src`")
    info = ml_dtypes.finfo(dtype._native)
    with np.errstate(over="ignore", invalid="ignore"):
        scaled = array.astype(np.float64) * _factor(log2_scale)
        if not nan_on_overflow:
            largest = float(info.max)
            scaled = np.where(np.isfinite(array), np.clip(scaled, -largest, largest), np.nan)
        # ml_dtypes goes through float32, which would round a float64 twice.
        spacing = np.exp2(np.maximum(np.frexp(scaled)[1] - 1, info.minexp) - float(info.nmant))
        rounded = np.rint(scaled / spacing) * spacing
        return np.asarray(rounded).astype(dtype._native, order="C").view(dtype.as_numpy())


def host_pow2scale_cast_from_fp8(
    src: np.ndarray, dtype: dtypes.dtype | None = None, log2_scale: int = 0
) -> np.ndarray:
    """Return the float8 array `src`, decoded and multiplied by `2**log2_scale`, as `dtype`.

    Both directions multiply, so undo an encoding by negating its scale.
    """
    dtype = _require(dtype, _WIDE_FLOATS, "`dtype`")
    array = as_array(src)
    source = _require(dtypes._BY_NUMPY.get(array.dtype, array.dtype), _FLOAT8S, "`src`")
    scaled = array.view(source._native).astype(np.float64) * _factor(log2_scale)
    with np.errstate(over="ignore"):
        return np.asarray(scaled).astype(dtype.as_numpy(), order="C")


def host_fp8_mse_scale(src: np.ndarray, dtype: dtypes.dtype | None = None) -> tuple[float, int]:
    """Return `(cost, log2_scale)`: the scale to encode `src` with for the least squared error.

    The error is estimated from a histogram of exponents. Any `dtype` but `float8_152` means
    `float8_143`.
    """
    array = as_array(src)
    source = dtypes._BY_NUMPY.get(array.dtype, array.dtype)
    source = _require(source, (dtypes.float16, dtypes.bfloat16, dtypes.float32), "`src`")
    target = ml_dtypes.finfo((dtype if dtype is dtypes.float8_152 else dtypes.float8_143)._native)
    lowest, highest = target.minexp - target.nmant, target.maxexp - 1
    rounding = 4.0 ** (target.nmant - ml_dtypes.finfo(source._native).nmant)

    values = array.astype(np.float32)
    exponents = np.frexp(values[np.isfinite(values) & (values != 0)])[1] - 1
    bins, counts = np.unique(exponents, return_counts=True)
    energies = [(int(k), n / array.size * 4.0 ** int(k)) for k, n in zip(bins, counts, strict=True)]

    costs = {}
    for shift in range(-31, 32):
        cost = 0.0
        # Not `sum`, which compensates on newer Pythons and would break ties differently.
        for k, energy in energies:
            cost += energy * (rounding if lowest <= k - shift <= highest else 1.0)
        costs[shift] = float(cost)
    least = min(costs.values())
    cheapest = [shift for shift, cost in costs.items() if cost == least]
    return least, -cheapest[len(cheapest) // 2]


def host_fp8_mse_scale_pb(src: Any, dtype: dtypes.dtype | None = None) -> int:
    """Return only the scale of `host_fp8_mse_scale`. Here `dtype` must be a float8 type."""
    return host_fp8_mse_scale(src, _require(dtype, _FLOAT8S, "`dtype`"))[1]


def _require(found: object, allowed: tuple[dtypes.dtype, ...], what: str) -> dtypes.dtype:
    for dtype in allowed:
        if found is dtype:
            return dtype
    names = ", ".join(f"popxl.{dtype.name}" for dtype in allowed)
    raise RuntimeError(f"The type of {what} is {found}, which is not supported. Use {names}.")


def _factor(log2_scale: int) -> float:
    if operator.index(log2_scale) not in _LOG2_SCALES:
        raise RuntimeError(f"`log2_scale` is {log2_scale}, but must be in the range [-32, 32).")
    return 2.0 ** int(log2_scale)
