"""Matrix multiplication."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from popxl import dtypes
from popxl._build.emit import emit
from popxl.context import get_current_graph
from popxl.core.gradient import Chosen, GradRule, Refuse, by_vjp
from popxl.core.ipu_tags import on_any_ipu
from popxl.core.ir import Node, Value
from popxl.core.op import Shape, Spec, define_op
from popxl.errors import PopartError
from popxl.lowering.functionalise.faults import takes_log2_scale
from popxl.lowering.replicas.linearity import SUMMED, contracts, linear_in
from popxl.lowering.saturation import Overflow, overflows
from popxl.ops._shared.float8 import NO_GRADIENT, check_float8_operands, pow2scaled
from popxl.ops._shared.rules import broadcast_shapes, listed, require_numbers, require_same_dtype
from popxl.tensor import Tensor

__all__ = ["matmul", "matmul_pow2scaled"]


def _product_shape(lhs: Value, rhs: Value) -> Shape:
    if not lhs.shape or not rhs.shape:
        raise PopartError(f"one of {listed(lhs, rhs)} is a scalar. Use `ops.mul`.")
    rows, columns = lhs.shape[-2:-1], rhs.shape[1:][-1:]
    inner = rhs.shape[-2:][0]
    if lhs.shape[-1] != inner:
        raise PopartError(
            f"{listed(lhs, rhs)} differ in the contracted size: {lhs.shape[-1]} and {inner}."
        )
    batch = broadcast_shapes(lhs.shape[:-2], rhs.shape[:-2])
    if batch is None:
        raise PopartError(f"the batch axes of {listed(lhs, rhs)} do not broadcast.")
    return batch + rows + columns


def _product(lhs: Array, rhs: Array, dtype: Any = None) -> Array:
    if lhs.ndim > 2 and rhs.ndim == 2:
        # As one matrix, the batch takes a single dot in the gradients too.
        rows = lhs.reshape(math.prod(lhs.shape[:-1]), lhs.shape[-1])
        return _product(rows, rhs, dtype).reshape(*lhs.shape[:-1], rhs.shape[1])
    return jnp.matmul(lhs, rhs, preferred_element_type=dtype)


def _infer_matmul(lhs: Value, rhs: Value, *, dtype: dtypes.dtype | None) -> Spec:
    if lhs.dtype._is_float8 or rhs.dtype._is_float8:
        raise PopartError(f"one of {listed(lhs, rhs)} is float8. Use `ops.matmul_pow2scaled`.")
    return Spec(_product_shape(lhs, rhs), dtype or lhs.dtype)


def _check_matmul(lhs: Value, rhs: Value, *, dtype: dtypes.dtype | None) -> None:
    require_same_dtype(lhs, rhs)
    require_numbers(lhs)
    if dtype and (dtype._is_float8 or (lhs.dtype.is_complex and not dtype.is_complex)):
        raise PopartError(f"the product of {listed(lhs, rhs)} cannot be given the dtype {dtype}.")


def _saving(other: int) -> Chosen:
    rule = by_vjp(other)

    def choose(node: Node, operand: int) -> GradRule:
        dtype = node.attrs["dtype"]
        if dtype is None or dtype.is_floating_point or dtype.is_complex:
            return rule
        return Refuse(f"its `output_type` converts the product to {dtype}")

    return Chosen(choose)


def _summed(varying: Sequence[bool], lhs: Array, rhs: Array, **attrs: Any) -> Array | None:
    """Make the replicas part of the axis that is contracted."""
    if not all(varying):
        return None
    depth = len(lhs) * lhs.shape[-1]
    lhs = jnp.moveaxis(lhs, 0, -2).reshape(*lhs.shape[1:-1], depth)
    if rhs.ndim == 2:
        return _matmul.compute(lhs, rhs.reshape(depth), **attrs)
    rhs = jnp.moveaxis(rhs, 0, -3).reshape(*rhs.shape[1:-2], depth, rhs.shape[-1])
    return _matmul.compute(lhs, rhs, **attrs)


@contracts
@linear_in((0,), (1,))
@SUMMED.declare(_summed)
@define_op(infer=_infer_matmul, check=_check_matmul, grad=(_saving(1), _saving(0)))
def _matmul(lhs: Array, rhs: Array, *, dtype: dtypes.dtype | None) -> Array:
    if dtype is None:
        return _product(lhs, rhs)
    wide = jnp.promote_types(lhs.dtype, dtype._native)
    if lhs.dtype.kind in "iu":
        lhs, rhs = lhs.astype(wide), rhs.astype(wide)
    return _product(lhs, rhs, wide).astype(dtype._native)


def _check_partials_type(partials_type: dtypes.dtype | None) -> None:
    if partials_type is None:
        option = get_current_graph()._body.program.options.partialsTypeMatMuls
        if option.lower() not in ("", "float", "half"):
            raise ValueError(f'`partialsTypeMatMuls` is "float", "half" or "", not {option!r}.')
    elif partials_type not in (dtypes.float16, dtypes.bfloat16, dtypes.float32):
        raise ValueError(f"`partials_type` is popxl.float16 or popxl.float32, not {partials_type}.")


def matmul(
    lhs: Tensor,
    rhs: Tensor,
    available_memory_proportion: float | None = None,
    output_type: dtypes.dtype | None = None,
    partials_type: dtypes.dtype | None = None,
) -> Tensor:
    """Return `lhs @ rhs`, as `numpy.matmul` does, in the operands' dtype or in `output_type`.

    Half precision is accumulated in float32, whatever `partials_type` says.
    """
    _check_partials_type(partials_type)
    dtype = None if output_type is None else dtypes.dtype.as_dtype(output_type)
    converts = isinstance(lhs, Tensor) and dtype is not lhs.dtype
    return emit(_matmul, lhs, rhs, dtype=dtype if converts else None)


@overflows(Overflow.NEVER_SATURATES)
@takes_log2_scale(operand=2)
@on_any_ipu(2)
@define_op(
    infer=lambda lhs, rhs, log2_scale: Spec(_product_shape(lhs, rhs), dtypes.float16),
    grad=NO_GRADIENT,
)
def _matmul_pow2scaled(lhs: Array, rhs: Array, log2_scale: Array) -> Array:
    product = _product(lhs.astype(jnp.float32), rhs.astype(jnp.float32))
    return pow2scaled(product, log2_scale).astype(jnp.float16)


def matmul_pow2scaled(
    lhs: Tensor, rhs: Tensor, log2_scale: Tensor, available_memory_proportion: float | None = None
) -> Tensor:
    """Return `(lhs @ rhs) * 2**log2_scale` as float16, for operands of either float8 type.

    `log2_scale` is an int32 scalar. A run raises if it is outside [-32, 32).
    """
    check_float8_operands(log2_scale, lhs=lhs, rhs=rhs)
    return emit(_matmul_pow2scaled, lhs, rhs, log2_scale)
