"""How PopXL's reductions are computed, whether over replicas or over the IPUs of one."""

from popxl import dtypes


def working_dtype(dtype: dtypes.dtype, reduction: str) -> dtypes.dtype:
    """Narrow floats are rounded once, at the end, so that the order of the terms hardly matters."""
    if reduction in ("and", "or"):
        return dtypes.bool
    if dtype.is_floating_point and dtype._native.itemsize < 4:
        return dtypes.float32
    if reduction == "mean" and dtype._native.itemsize < 4:
        return dtypes.int32
    return dtype


def combination(dtype: dtypes.dtype, reduction: str) -> str:
    """Return which of add, mul, min and max combines two terms of the working `dtype`."""
    if dtype is dtypes.bool:
        return "min" if reduction in ("and", "min", "mul") else "max"
    return "add" if reduction in ("mean", "square_add") else reduction
