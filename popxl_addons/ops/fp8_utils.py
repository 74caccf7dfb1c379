"""Descriptions of floating-point formats, and what the ops that choose a float8 scale share."""

from typing import NamedTuple

import popxl
from popxl import Tensor
from popxl._build.emit import check_operands, emit
from popxl.core.op import Op, Spec

__all__ = ["FpDef", "float8_143_def", "float8_152_def", "ieee_fp16_denorms", "ieee_fp32_no_denorms"]


class FpDef(NamedTuple):
    """A floating-point format. For float8, `min_exp` is that of the smallest subnormal number."""

    num_exp_bits: int
    num_mantissa_bits: int
    fix_exponent_bias: int
    include_denorm: bool
    has_nans: bool
    max_value: float
    max_exp: int
    min_exp: int


ieee_fp32_no_denorms = FpDef(8, 23, 127, False, True, 3.4028235e38, 127, -126)
ieee_fp16_denorms = FpDef(5, 10, 15, True, True, 65504, 15, -14)
float8_152_def = FpDef(5, 2, 16, True, False, 57344, 15, -17)
float8_143_def = FpDef(4, 3, 8, True, False, 240, 7, -10)

# A scale and its negation must both lie in [-32, 32), which is what the float8 casts take.
_LARGEST_SCALE = 31


def _scale_type(src: object, *, target: FpDef) -> Spec:
    return Spec((), popxl.int32)


def _emit_scale(op: Op, src: Tensor, dtype: popxl.dtype) -> Tensor:
    check_operands(src=src)
    if src.dtype not in (popxl.float16, popxl.bfloat16, popxl.float32):
        raise RuntimeError(f"`src` must be float16, bfloat16 or float32, but is {src._value}.")
    if dtype is not popxl.float8_143 and dtype is not popxl.float8_152:
        raise TypeError(f"`dtype` must be popxl.float8_143 or popxl.float8_152, but is {dtype}.")
    return emit(op, src, target=float8_143_def if dtype is popxl.float8_143 else float8_152_def)
