"""Weights in four bits. Each group of consecutive values shares a scale and a bias."""

import numpy as np

from popxl import Tensor
from popxl._build.emit import check_operands, emit
from popxl.ops._shared.nibbles import LARGEST_CODE, SHIFTS, _group_quantize_decompress, decoded
from popxl.utils import to_numpy

__all__ = [
    "group_quantize_compress_numpy",
    "group_quantize_decompress",
    "group_quantize_decompress_numpy",
]


def count_groups(length: int, group_size: int) -> int:
    """Return the number of groups along an axis of `length`, which they must fill exactly."""
    if group_size < 1 or group_size % len(SHIFTS) or length % group_size:
        raise ValueError(
            f"`group_size` is {group_size}, but must be a positive multiple of {len(SHIFTS)} that "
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
        scale = (groups.max(-1, keepdims=True).astype(np.float16) - bias) / LARGEST_CODE
        codes = np.where(scale == 0, 0, np.rint((groups - bias) / scale))
    if not np.isfinite(scale).all():
        raise ValueError(
            "`t` cannot be compressed: it holds an infinity or a NaN, or a group's values or their "
            "range exceed float16."
        )
    codes = codes.clip(0, LARGEST_CODE).astype(np.uint16)
    words = codes.reshape(*groups.shape[:-1], group_size // len(SHIFTS), len(SHIFTS))
    return (words << SHIFTS).sum(-1, dtype=np.uint16), scale, bias


def group_quantize_decompress_numpy(
    t: np.ndarray, group_scale: np.ndarray, group_bias: np.ndarray, dim: int = -1
) -> np.ndarray:
    """Undo `group_quantize_compress_numpy`, up to the error of the codes."""
    return np.moveaxis(decoded(t, group_scale, group_bias), -1, dim)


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
