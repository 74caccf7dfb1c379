"""Giving products with packed weights to native kernels, which never store those as floats.

They are `ops.quantized_matmul`, and a matmul with what the add-ons' `LinearGQ` decompresses. Each
first becomes a primitive, so that its kernel is chosen once it is known where the weights lie.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend import core

from popxl.lowering.kernel import Kernel
from popxl.lowering.saturation import Overflow, overflows
from popxl.ops._shared.nibbles import SHIFTS, _group_quantize_decompress
from popxl.ops.matmul import _matmul
from popxl.ops.quantized import _quantized_matmul
from popxl.quantization import PANEL
from popxl.ssa.ir import Function, Step, Temp, internal_op
from popxl.ssa.rewrite import NoMatch, Rewriter, pattern, rewrite
from popxl.targets.cpu.native import isa
from popxl.targets.cpu.native.builder import FLOAT
from popxl.targets.cpu.native.entries import Located
from popxl.targets.cpu.native.product import Matrices, product
from popxl.targets.cpu.native.quantized import quantized_product
from popxl.targets.cpu.native.vectors import READABLE
from popxl.targets.cpu.native.weights import Nibbles
from popxl.targets.cpu.strides import Run, View, joined, offsets_of, view_in, whole
from popxl.targets.cpu.tuning import TUNING

_LONGEST_BLOCK = 64  # Of codes that are decoded at once.

# From rows `(*stack, height, depth)` and weights with the same first axes, to `width` columns.
# `multiply` takes the rows with one such axis, and the first `located` weights where they lie.
_native = core.Primitive(PACKED_PRODUCT := "packed_product")
_native.def_abstract_eval(
    lambda rows, *weights, width, **attrs: ShapedArray((*rows.shape[:-1], width), FLOAT)
)


def _bind(rows: Array, *weights: Array, **attrs: Any) -> Array:
    """Apply the primitive. Folded replicas are further rows, if they share the weights."""

    @jax.custom_batching.custom_vmap
    def bound(*arrays: Array) -> Array:
        return _native.bind(*arrays, **attrs)

    @bound.def_vmap
    def for_a_fold(size: int, are_mapped: Sequence[bool], *arrays: Array) -> Any:
        if any(are_mapped[1:]):
            pairs = zip(arrays, are_mapped, strict=True)
            stacked = (x if is_mapped else lax.broadcast(x, [size]) for x, is_mapped in pairs)
            return _bind(*stacked, **attrs), True
        *stack, height, depth = rows.shape
        y = _bind(jnp.moveaxis(arrays[0], 0, -3).reshape(*stack, -1, depth), *arrays[1:], **attrs)
        return jnp.moveaxis(y.reshape(*stack, size, height, -1), -3, 0), True

    return bound(rows, *weights)


def _as_rows(x: Array) -> Array:
    return x.astype(FLOAT).reshape(-1, x.shape[-1])


def _has_a_kernel(x: Any, codes: Any, *factors: Any) -> bool:
    return bool(x.size and codes.size and isa.current().lanes)


def _native_quantized_matmul(x: Array, codes: Array, scales: Array) -> Array:
    columns, width = scales.shape[1], len(codes) * PANEL
    scales = jnp.pad(scales, [(0, 0), (0, width - columns)]) if width > columns else scales
    y = _bind(_as_rows(x), codes, scales, width=width, multiply=quantized_product, located=2)
    return y[:, :columns].astype(x.dtype).reshape(*x.shape[:-1], columns)


@overflows(Overflow.IN_A_PRODUCT)
@internal_op
def _decompressed_matmul(x: Array, *packed: Array, transposed: bool, dtype: Any) -> Array:
    matrix = _group_quantize_decompress.compute(*packed, transposed=transposed)
    return _matmul.compute(x, matrix, dtype=dtype)


def join_decompression(main: Function) -> Function:
    """Make one op of each matmul and the decompression of its matrix."""
    return rewrite(main, _decompression)


@pattern(_matmul, is_for_speed=True)
def _decompression(rewriter: Rewriter, step: Step) -> Sequence[Temp] | None:
    x, matrix = step.inputs
    source, (result,) = rewriter.made_by(matrix, _group_quantize_decompress), step.outputs
    if not source or not {x.dtype._native, result.dtype._native} <= set(READABLE):
        return None
    readers = rewriter.original.users.get(matrix, [None])
    if not all(each and each.op is _matmul and each.inputs[0] is not matrix for each in readers):
        raise NoMatch("the kernel does not round the matrix, which something else sees")
    attrs = {**source.attrs, **step.attrs}
    return [rewriter.emit(_decompressed_matmul, x, *source.inputs, out=result, **attrs)]


def _has_whole_vectors(x: Any, words: Any, *factors: Any, **attrs: Any) -> bool:
    is_large = words.size * len(SHIFTS) >= TUNING.smallest_matrix and _has_a_kernel(x, words)
    return is_large and words.shape[-1] * len(SHIFTS) % isa.current().lanes == 0


def _native_decompressed_matmul(x: Array, *packed: Array, transposed: bool, dtype: Any) -> Array:
    lines, groups, words = packed[0].shape
    width = lines if transposed else groups * words * len(SHIFTS)
    multiply = functools.partial(_nibble_product, transposed=transposed)
    y = _bind(_as_rows(x), *packed, width=width, multiply=multiply, located=1)
    return y.astype(dtype._native if dtype else x.dtype).reshape(*x.shape[:-1], width)


def _nibble_product(rows: Array, words: Located, *factors: Array, transposed: bool) -> Array:
    lines, groups, group = *words.shape[:2], words.shape[2] * len(SHIFTS)
    vectors = math.gcd(group, _LONGEST_BLOCK) // isa.current().lanes
    across, along = Run(lines, groups * group), Run(groups * group, 1)
    matrices = Matrices(
        words.data,
        Nibbles(factors[0].dtype, group, vectors),
        along if transposed else across,
        across if transposed else along,
        words.starts * len(SHIFTS),
        words.records if words.is_by_address else None,
        factors,
    )
    return product(rows, matrices, range(len(rows)))


def _where_they_lie(rewriter: Rewriter, step: Step) -> tuple[Sequence[Temp], dict[str, Any]]:
    (rows, *weights), located = step.inputs, step.attrs["located"]
    arrays: list[Temp] = []
    views = []
    for i, x in enumerate(weights[:located], 1):
        view, own = view_in(rewriter, step.outputs[0], i)
        runs = joined(view, (run for axis in view.axes[len(rows.shape) - 2 :] for run in axis))
        if [run.stride for run in runs] != [1] or view.dtype != x.dtype._native:
            view, own = whole(x.shape, x.dtype._native), [x]
        arrays += own
        views.append((view, len(own)))
    return [rows, *arrays, *weights[located:]], {"views": views, "multiply": step.attrs["multiply"]}


def _packed_product(
    rows: Array, *arrays: Array, views: Sequence[tuple[View, int]], multiply: Callable[..., Array]
) -> Array:
    (*stack, height, depth), located = rows.shape, []
    for view, count in views:
        offsets = offsets_of(run for axis in view.axes[: len(stack)] for run in axis)
        records, starts = view.locate(arrays[:count], offsets)
        shape = view.shape[len(stack) :]
        located.append(Located(arrays[0], shape, starts, records, bool(view.rows)))
        arrays = arrays[count:]
    return multiply(rows.reshape(-1, height, depth), *located, *arrays).reshape(*stack, height, -1)


KERNELS = [
    Kernel(_quantized_matmul, _native_quantized_matmul, _has_a_kernel, is_vendor=True),
    Kernel(_decompressed_matmul, _native_decompressed_matmul, _has_whole_vectors, is_vendor=True),
    # Required kernels come last, by when scales that are held as bits would have been copied.
    *(
        Kernel(
            PACKED_PRODUCT, _packed_product, reads=_where_they_lie, is_vendor=True, is_required=x
        )
        for x in (False, True)
    ),
]
