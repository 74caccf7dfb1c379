"""Weights of 8 or 4 bits, for `ops.quantized_matmul`.

Each column of a `(k, n)` matrix is cut into groups of rows. A group has one scale, and each of its
weights is a small whole number, its code, times that scale.

The codes lie in the order in which a product reads them: in panels of 16 columns, and within a
panel 4 rows of a column at a time. The last panel is padded with the code 0.

- 8 bits: codes run from -127 to 127. They are int8 of shape `(ceil(n / 16), k / 4, 16, 4)`, and
  `codes[b, q, c, j]` belongs to column `16b + c` and row `4q + j`.
- 4 bits: codes run from -8 to 7, and are stored plus 8. They are uint8 of shape
  `(ceil(n / 16), k / 8, 16, 4)`. The low half of that byte is row `8q + j`, and the high half is
  row `8q + 4 + j`.
"""

import operator
from typing import Any, NamedTuple

import numpy as np

from popxl import dtypes
from popxl._base.host_data import as_array

__all__ = ["Quantized", "dequantize", "quantize"]

PANEL, RUN = 16, 4  # The columns of a panel, and the rows of a column that lie together.
GROUP_STEP = 32
_BLOCK_SIZE = 1 << 16  # The weights that are worked on at once. Their temporaries stay in cache.
# The codes that the search tries for a group's largest weight. Those beyond -8 clip it.
_PEAK_CODES = (-8.0, -7.0, -7.33, -7.67, -8.33, -8.67, -9.0, 7.0)


class Quantized(NamedTuple):
    """A quantised `(k, n)` matrix.

    Attributes:
        codes: int8 for 8 bits, or uint8 with two codes in each byte for 4.
        scales: bfloat16, of shape `(k / group_size, n)`. They may be negative.
    """

    codes: np.ndarray
    scales: np.ndarray


def quantize(matrix: Any, bits: int = 8, group_size: int = 32) -> Quantized:
    """Return the codes and scales of a `(k, n)` matrix, for `ops.quantized_matmul`.

    With 4 bits, each scale is the best of several for its group's squared error. The matrix is read
    a block at a time, so a transposed or memory-mapped one is not copied.

    Args:
        matrix: Finite floats. For a linear layer of PyTorch, pass `weight.T`.
        bits: 8 or 4.
        group_size: The rows that share a scale: a multiple of 32 that divides `k`.
    """
    matrix, bits, group_size = as_array(matrix), operator.index(bits), operator.index(group_size)
    _check_arguments(matrix, bits, group_size)
    rows, columns = matrix.shape
    shape = (-(-columns // PANEL), rows * bits // 8 // RUN, PANEL, RUN)
    codes = np.empty(shape, np.int8 if bits == 8 else np.uint8)
    scales = np.empty((rows // group_size, len(codes) * PANEL), dtypes.bfloat16.as_numpy())
    step = max(1, _BLOCK_SIZE // (rows * PANEL))
    for first in range(0, len(codes), step):
        window = slice(first * PANEL, (first + step) * PANEL)
        groups = _groups(matrix[:, window], group_size)
        whole, chosen = _quantize_groups(groups, bits)
        scales[:, window] = chosen
        codes[first : first + step] = _pack(whole.swapaxes(0, 1).reshape(rows, -1), bits)
    return Quantized(codes, np.ascontiguousarray(scales[:, :columns]))


def dequantize(codes: Any, scales: Any) -> np.ndarray:
    """Return the float32 `(k, n)` matrix that `codes` and `scales` stand for. It is exact."""
    codes, scales = as_array(codes), as_array(scales)
    if problem := format_problem(codes.shape, codes.dtype, scales.shape, scales.dtype):
        raise ValueError(f"Cannot dequantize: {problem}")
    return decode(codes, scales)


def decode(codes: Any, scales: Any) -> Any:
    """Dequantise well-formed arrays of NumPy or of JAX."""
    if codes.dtype == np.uint8:
        halves = codes.__array_namespace__().stack([codes & 15, codes >> 4], axis=2)
        codes = halves.astype(np.int8).reshape(len(codes), 2 * codes.shape[1], PANEL, RUN) - 8
    rows, (groups, columns) = codes.shape[1] * RUN, scales.shape
    whole = codes.transpose(1, 3, 0, 2).reshape(groups, rows // groups, len(codes) * PANEL)
    weights = whole[..., :columns].astype(np.float32) * scales[:, None].astype(np.float32)
    return weights.reshape(rows, columns)


def row_count(shape: tuple[int, ...], dtype: np.dtype) -> int:
    """Return `k`, for codes of this shape and dtype."""
    return shape[1] * RUN * (2 if dtype == np.uint8 else 1)


def format_problem(
    shape: tuple[int, ...], dtype: np.dtype, scales_shape: tuple[int, ...], scales_dtype: np.dtype
) -> str | None:
    """Say why `quantize` cannot have made such codes and scales, if it cannot."""
    if dtype not in (np.int8, np.uint8) or shape[2:] != (PANEL, RUN):
        problem = f"the codes must be int8 or uint8 of shape (_, _, 16, 4), not {dtype} {shape}"
    elif scales_dtype != dtypes.bfloat16.as_numpy() or len(scales_shape) != 2:
        problem = f"the scales must be a bfloat16 matrix, not {scales_dtype} {scales_shape}"
    else:
        rows, (groups, columns) = row_count(shape, dtype), scales_shape
        if (
            rows
            and groups
            and rows % (groups * GROUP_STEP) == 0
            and -(-columns // PANEL) == shape[0]
        ):
            return None
        problem = f"scales of shape {scales_shape} do not belong to {dtype} codes of shape {shape}"
    return f"{problem}. Pass the two results of one call of `popxl.quantize`."


def _check_arguments(matrix: np.ndarray, bits: int, group_size: int) -> None:
    if bits not in (8, 4):
        raise ValueError(f"`bits` must be 8 or 4, not {bits}.")
    if group_size <= 0 or group_size % GROUP_STEP:
        raise ValueError(f"`group_size` must be a positive multiple of 32, not {group_size}.")
    if matrix.dtype.kind != "f" and matrix.dtype != dtypes.bfloat16.as_numpy():
        raise TypeError(f"`matrix` is {matrix.dtype}. Convert it to float32 first.")
    if matrix.ndim != 2 or not len(matrix):
        raise ValueError(f"`matrix` must have two axes and some rows, but is {matrix.shape}.")
    if len(matrix) % group_size:
        raise ValueError(
            f"The {len(matrix)} rows of `matrix` cannot be cut into groups of {group_size}. Pad "
            "them with zeros, or choose another `group_size`."
        )


def _groups(block: np.ndarray, group_size: int) -> np.ndarray:
    """Return whole panels in float32, with the axes (row within its group, group, column).

    With the short axis first, NumPy reduces over it a long vector at a time.
    """
    rows, columns = block.shape
    groups = np.zeros((group_size, rows // group_size, columns + -columns % PANEL), np.float32)
    with np.errstate(over="ignore"):
        wide = block.astype(np.float32, copy=False)
    groups[..., :columns] = wide.reshape(-1, group_size, columns).swapaxes(0, 1)
    return groups


def _quantize_groups(groups: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the codes, as int8 in the shape of `groups`, and the scales."""
    highest, lowest = groups.max(axis=0), groups.min(axis=0)
    peaks = np.where(highest > -lowest, highest, lowest)
    if not np.isfinite(peaks).all():
        raise ValueError("`matrix` has a weight that is NaN, or infinite in float32.")
    if bits == 8:
        scales, limits = np.abs(peaks) / 127, (-127, 127)
    else:
        scales, limits = peaks * _best_steps(groups / _nonzero(peaks)), (-8, 7)
    # Hardware may flush a subnormal scale to zero.
    scales[np.abs(scales) < np.finfo(np.float32).smallest_normal] = 0
    scales = scales.astype(dtypes.bfloat16.as_numpy())
    whole = np.rint(groups / _nonzero(scales.astype(np.float32))).clip(*limits)
    return whole.astype(np.int8), scales


def _best_steps(groups: np.ndarray) -> np.ndarray:
    """Return a 4-bit scale for each group, whose largest weight is 1.

    Each trial rounds the weights, and fits a scale to those codes by least squares. That leaves the
    error `sum(w * w) - sum(w * q)**2 / sum(q * q)`, so the largest second term wins.
    """
    best, best_gain = np.zeros((2, *groups.shape[1:]), np.float32)
    whole = np.empty_like(groups)
    for peak_code in _PEAK_CODES:
        np.multiply(groups, peak_code, out=whole)
        np.rint(whole, out=whole).clip(-8, 7, out=whole)
        overlap = np.einsum("i...,i...->...", groups, whole)
        step = overlap / _nonzero(np.einsum("i...,i...->...", whole, whole))
        best = np.where(overlap * step > best_gain, step, best)
        best_gain = np.maximum(best_gain, overlap * step)
    return best


def _nonzero(divisors: np.ndarray) -> np.ndarray:
    return np.where(divisors == 0, np.float32(1), divisors)


def _pack(whole: np.ndarray, bits: int) -> np.ndarray:
    """Lay out the int8 codes of whole panels."""
    runs = whole.reshape(len(whole) // RUN, RUN, -1, PANEL)
    if bits == 4:
        halves = (runs + 8).view(np.uint8)
        runs = halves[0::2] | halves[1::2] << 4
    return runs.transpose(2, 0, 3, 1)
