"""Weights in four bits.

A group of consecutive values shares a scale and a bias, and each value is `code * scale + bias`.
Four codes fill a uint16, the first in its highest bits.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

import popxl
from popxl import Tensor
from popxl._build.emit import check_operands, emit
from popxl.core.gradient import STOP, by_vjp
from popxl.core.ir import Value
from popxl.core.op import Spec, define_op
from popxl.errors import PopartError
from popxl.ops._shared.precision import widened
from popxl.ops._shared.rules import require_floats, require_same_dtype
from popxl.utils import to_numpy

__all__ = [
    "group_quantize_compress_numpy",
    "group_quantize_decompress",
    "group_quantize_decompress_numpy",
]

_SHIFTS = np.array([12, 8, 4, 0], np.uint16)
_LARGEST_CODE = 15


def count_groups(length: int, group_size: int) -> int:
    """Return the number of groups along an axis of `length`, which they must fill exactly."""
    if group_size < 1 or group_size % len(_SHIFTS) or length % group_size:
        raise ValueError(
            f"`group_size` is {group_size}, but must be a positive multiple of {len(_SHIFTS)} that "
            f"divides {length}, the length of the axis that is compressed."
        )
    return length // group_size


def group_quantize_compress_numpy(
    t: np.ndarray, group_size: int, dim: int = -1
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return `(packed, scale, bias)` for groups of `group_size` values along the axis `dim`.

    Behind the other axes of `t`, `packed` has shape `(groups, group_size / 4)`. `scale` and `bias`
    are float16, and have `(groups, 1)` there.
    """
    t = np.moveaxis(to_numpy(t, downcast=False, copy=False), dim, -1)
    groups = t.reshape(*t.shape[:-1], count_groups(t.shape[-1], group_size), group_size)
    with np.errstate(all="ignore"):
        bias = groups.min(-1, keepdims=True).astype(np.float16)
        scale = (groups.max(-1, keepdims=True).astype(np.float16) - bias) / _LARGEST_CODE
        codes = np.where(scale == 0, 0, np.rint((groups - bias) / scale))
    if not np.isfinite(scale).all():
        raise ValueError(
            "`t` cannot be compressed: it holds an infinity or a NaN, or a group's values or their "
            "range exceed float16."
        )
    codes = codes.clip(0, _LARGEST_CODE).astype(np.uint16)
    words = codes.reshape(*groups.shape[:-1], group_size // len(_SHIFTS), len(_SHIFTS))
    return (words << _SHIFTS).sum(-1, dtype=np.uint16), scale, bias


def _decoded(packed: Any, scale: Any, bias: Any) -> Any:
    """Return the values with their groups joined, for arrays of NumPy or of JAX."""
    *leading, groups, words = packed.shape
    codes = (packed[..., None] >> _SHIFTS) & _LARGEST_CODE
    scale, bias = (factor.reshape(*leading, groups, 1, 1) for factor in (scale, bias))
    values = codes.astype(scale.dtype) * scale + bias
    return values.reshape(*leading, groups * words * len(_SHIFTS))


def group_quantize_decompress_numpy(
    t: np.ndarray, group_scale: np.ndarray, group_bias: np.ndarray, dim: int = -1
) -> np.ndarray:
    """Undo `group_quantize_compress_numpy`, up to the error of the codes."""
    return np.moveaxis(_decoded(t, group_scale, group_bias), -1, dim)


def _infer(t: Value, group_scale: Value, group_bias: Value, *, transposed: bool) -> Spec:
    if t.rank != 3:
        raise NotImplementedError(
            f"Only a matrix can be decompressed, so {t} must have the axes (rows, groups, words)."
        )
    if t.dtype is not popxl.uint16:
        raise PopartError(f"{t} must be uint16, as `group_quantize_compress_numpy` returns it.")
    rows, groups, words = t.shape
    for factor in (group_scale, group_bias):
        if factor.shape not in ((rows, groups), (rows, groups, 1)):
            error = PopartError if factor.shape[:-1] == (rows, groups) else ValueError
            raise error(f"{factor} must have one element for each group of {t}: {rows, groups, 1}.")
    require_floats(group_scale)
    require_same_dtype(group_scale, group_bias)
    shape = rows, groups * words * len(_SHIFTS)
    return Spec(shape[::-1] if transposed else shape, group_scale.dtype)


@define_op(infer=_infer, grad=(STOP, by_vjp(0), by_vjp()))
def _group_quantize_decompress(
    t: Array, group_scale: Array, group_bias: Array, *, transposed: bool
) -> Array:
    values = _decoded(t, widened(group_scale), widened(group_bias)).astype(group_scale.dtype)
    return jnp.transpose(values) if transposed else values


def group_quantize_decompress(
    t: Tensor, group_scale: Tensor, group_bias: Tensor, dim: int = -1
) -> Tensor:
    """Return the matrix that was compressed along `dim`, in the dtype of the scale and the bias.

    The operands are those that `group_quantize_compress_numpy` returns. The last axis of the scale
    and the bias may be left out. Both get gradients.
    """
    check_operands(t=t, group_scale=group_scale, group_bias=group_bias)
    if dim not in (-2, -1, 0, 1):
        raise ValueError(f"`dim` must be an axis of a matrix, but is {dim!r}.")
    return emit(_group_quantize_decompress, t, group_scale, group_bias, transposed=dim in (-2, 0))
