"""Products with weights of 8 or 4 bits."""

import jax.numpy as jnp
from jax import Array

from popxl import dtypes
from popxl._build.emit import emit
from popxl.core.gradient import STOP, by_vjp
from popxl.core.ir import Value
from popxl.core.op import Spec, define_op
from popxl.errors import PopartError
from popxl.lowering.saturation import Overflow, overflows
from popxl.ops._shared.precision import widened
from popxl.quantization import decode, format_problem, row_count
from popxl.tensor import Tensor

__all__ = ["quantized_matmul"]


def _infer(x: Value, codes: Value, scales: Value) -> Spec:
    if x.dtype not in (dtypes.float32, dtypes.float16, dtypes.bfloat16):
        raise PopartError(f"{x} must be float32, float16 or bfloat16. Convert it with `ops.cast`.")
    stored = codes.shape, codes.dtype._native
    if problem := format_problem(*stored, scales.shape, scales.dtype._native):
        raise PopartError(problem)
    if x.shape[-1:] != (rows := row_count(*stored),):
        raise PopartError(f"the last axis of {x} must match the {rows} rows that {codes} holds.")
    return Spec((*x.shape[:-1], scales.shape[1]), x.dtype)


@overflows(Overflow.IN_A_PRODUCT)
@define_op(infer=_infer, grad=(by_vjp(1, 2), STOP))
def _quantized_matmul(x: Array, codes: Array, scales: Array) -> Array:
    return jnp.matmul(widened(x), decode(codes, scales)).astype(x.dtype)


def quantized_matmul(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    """Return `x @ popxl.dequantize(codes, scales)`, summed in float32, in the dtype of `x`.

    A kernel may round each 32 consecutive elements of a row of `x` to int8 with a scale of their
    own, which moves each by up to 1/254 of the largest among them. Only `x` has a gradient, which
    ignores that rounding.

    Args:
        x: Of shape `(..., k)`, and float32, float16 or bfloat16.
        codes: The first result of `popxl.quantize` for a `(k, n)` matrix.
        scales: Its second result.
    """
    return emit(_quantized_matmul, x, codes, scales)
