"""Changing the dtype of a tensor."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from popxl import dtypes
from popxl._build.emit import check_operands, emit
from popxl.core.gradient import STOP, Chosen, GradRule, by_hand
from popxl.core.ipu_tags import on_any_ipu
from popxl.core.ir import Node, Value
from popxl.core.op import Op, Spec, define_op
from popxl.errors import PopartError
from popxl.lowering.functionalise.faults import takes_log2_scale
from popxl.lowering.replicas.linearity import LINEAR
from popxl.ops._shared.float8 import NO_GRADIENT, check_float8_operands, pow2scaled
from popxl.ops._shared.rules import require_dtypes, require_no_float8
from popxl.tensor import Tensor

__all__ = ["cast", "pow2scale_cast_from_fp8", "pow2scale_cast_to_fp8"]

# What float8 is cast to and from.
_FLOATS = (dtypes.float16, dtypes.bfloat16, dtypes.float32)
_require_castable_to_float8 = require_dtypes(_FLOATS.__contains__, "float16, bfloat16 or float32")


def _retyped(t: Value, *others: Value, dtype: dtypes.dtype) -> Spec:
    return Spec(t.shape, dtype, t.meta_shape)


def _emit_cast(op: Op, t: Tensor, *others: Tensor, dtype: dtypes.dtype) -> Tensor:
    return emit(op, t, *others, name=f"{t.name}_{dtype.name}", dtype=dtype)


def _converted(x: Array, dtype: np.dtype) -> Array:
    if dtype.kind == "b":
        return x != 0
    return (x.real if jnp.iscomplexobj(x) and dtype.kind != "c" else x).astype(dtype)


_CAST_BACK = by_hand(lambda grad, t, dtype: _converted(grad, t.dtype))


def _cast_grad(node: Node, operand: int) -> GradRule:
    source = node.inputs[0].dtype
    return _CAST_BACK if source.is_floating_point or source.is_complex else STOP


@LINEAR.declare(lambda operands, attrs: ((0,),) if attrs["dtype"].is_floating_point else ())
@define_op(infer=_retyped, check=require_no_float8, grad=Chosen(_cast_grad))
def _cast(t: Array, *, dtype: dtypes.dtype) -> Array:
    return _converted(t, dtype._native)


def cast(t: Tensor, data_type: dtypes.dtype) -> Tensor:
    """Return a copy of `t` converted to `data_type`. Neither type may be float8.

    A float becomes an integer by truncation; it saturates, and NaN gives 0. Integers wrap.
    Anything but 0 is true. A complex number gives its real part. Integers get no gradient.
    """
    check_operands(t=t)
    dtype = dtypes.dtype.as_dtype(data_type)
    if dtype._is_float8:
        raise TypeError(
            f"`cast` cannot convert '{t.name}' to {dtype}. Use `pow2scale_cast_to_fp8`."
        )
    return _emit_cast(_cast, t, dtype=dtype)


@takes_log2_scale(operand=1)
@on_any_ipu()
@define_op(
    infer=_retyped,
    check=lambda t, log2_scale, dtype: _require_castable_to_float8(t),
    grad=NO_GRADIENT,
)
def _pow2scale_cast_to_fp8(t: Array, log2_scale: Array, *, dtype: dtypes.dtype) -> Array:
    return pow2scaled(t, log2_scale).astype(dtype._native)


def pow2scale_cast_to_fp8(t: Tensor, log2_scale: Tensor, data_type: dtypes.dtype) -> Tensor:
    """Return `t * 2**log2_scale`, rounded to the float8 type `data_type`. Overflow gives NaN.

    `log2_scale` is an int32 scalar. A run raises if it is outside [-32, 32).
    """
    if data_type not in (dtypes.float8_143, dtypes.float8_152):
        raise TypeError(
            f"`data_type` must be popxl.float8_143 or popxl.float8_152, but is {data_type}."
        )
    check_operands(t=t)
    check_float8_operands(log2_scale)
    return _emit_cast(_pow2scale_cast_to_fp8, t, log2_scale, dtype=data_type)


def _decoded(t: Value, log2_scale: Value, *, dtype: dtypes.dtype) -> Spec:
    if not t.dtype._is_float8:
        raise PopartError(f"{t} is not float8. Use `ops.cast`.")
    return _retyped(t, dtype=dtype)


@takes_log2_scale(operand=1)
@on_any_ipu()
@define_op(infer=_decoded, grad=NO_GRADIENT)
def _pow2scale_cast_from_fp8(t: Array, log2_scale: Array, *, dtype: dtypes.dtype) -> Array:
    return pow2scaled(t, log2_scale).astype(dtype._native)


def pow2scale_cast_from_fp8(t: Tensor, log2_scale: Tensor, data_type: dtypes.dtype) -> Tensor:
    """Return the float8 tensor `t` times `2**log2_scale`, as float16, bfloat16 or float32.

    Both casts multiply, so negate the scale to undo `pow2scale_cast_to_fp8`.
    """
    if data_type not in _FLOATS:
        raise TypeError(
            "`data_type` must be popxl.float16, popxl.bfloat16 or popxl.float32, but is "
            f"{data_type}."
        )
    check_operands(t=t)
    check_float8_operands(log2_scale)
    return _emit_cast(_pow2scale_cast_from_fp8, t, log2_scale, dtype=data_type)
