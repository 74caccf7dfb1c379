"""Giving the gradients of convolutions' kernels, or *correlations*, to their native kernel.

In such a primitive the kernel is the gradient of a layer's result, and the result has a place for
each of that layer's taps. A dense layer's `x.T @ grads` is the case of one tap. It is taken in
bfloat16, where XLA's transpose of `x` costs as much as the product.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array

from popxl.lowering.kernel import Kernel
from popxl.ssa.ir import Step, Temp
from popxl.ssa.rewrite import NoMatch, Rewriter
from popxl.targets.cpu.layouts import Transposed
from popxl.targets.cpu.native import isa
from popxl.targets.cpu.native.builder import FLOAT
from popxl.targets.cpu.native.correlation import MOST_TAPS, correlation
from popxl.targets.cpu.native.product import Windows, multiplies_pairs
from popxl.targets.cpu.native.vectors import BFLOAT16, READABLE
from popxl.targets.cpu.tuning import TUNING
from popxl.targets.cpu.views import narrowest
from popxl.targets.cpu.windows import (
    Axis,
    as_an_operand,
    axes_of,
    groups_last,
    has_few_offsets,
    is_a_correlation,
    is_better_commuted,
    joined_offsets,
    padded,
)
from popxl.xla.primitives import CONVOLUTION, DOT


def _planned(rewriter: Rewriter, step: Step) -> tuple[Sequence[Temp], dict[str, Any]]:
    (x, grads), (result,), attrs = step.inputs, step.outputs, step.attrs
    (batch, *_), (outputs, *_), _ = attrs["dimension_numbers"]
    axes, groups = (
        axes_of(x, grads, attrs),
        attrs["feature_group_count"] * attrs["batch_group_count"],
    )
    if not (
        isa.current().lanes and x.nelms and grads.nelms and result.nelms and is_a_correlation(axes)
    ):
        raise NoMatch("it is no correlation")
    width = grads.shape[outputs] // groups
    if is_better_commuted(axes):
        width = x.shape[batch] // attrs["batch_group_count"]
    if not (
        {t.dtype._native for t in (x, grads, result)} <= set(READABLE)
        and math.prod(axis.result_length for axis in axes) <= MOST_TAPS
        and has_few_offsets(axes, max(x.nelms, grads.nelms))
        and width >= TUNING.fewest_outputs
        and result.nelms * grads.nelms // grads.shape[outputs] >= TUNING.native_convolution
    ):
        raise NoMatch("its types or its sizes do not suit the native kernel")
    operands = [narrowest(rewriter, t) for t in step.inputs]
    if not all(t.dtype._native in READABLE for t in operands):
        operands = [x, grads]
    return operands, {"dtype": result.dtype._native, **attrs}


def _native_correlation(lhs: Array, rhs: Array, *, dtype: np.dtype, **params: Any) -> Array:
    (batch, feature, *spatial), (outputs, inputs, *entries), order = params["dimension_numbers"]
    axes, groups = (
        axes_of(lhs, rhs, params),
        params["feature_group_count"] * params["batch_group_count"],
    )
    x = groups_last(lhs.transpose(feature, *spatial, batch), params["feature_group_count"])
    grads = rhs.transpose(inputs, *entries, outputs)
    if is_better_commuted(axes):
        y = _correlated(grads, x, [axis.commuted() for axis in axes], groups, dtype, -1)
        y = (
            y.reshape(groups, -1, *y.shape[1:])
            .swapaxes(1, 2)
            .reshape(rhs.shape[outputs], -1, *y.shape[2:])
        )
    else:
        y = _correlated(x, grads, axes, groups, dtype, 1)
    return y.transpose(np.argsort([order[1], order[0], *order[2:]]))


def _correlated(
    x: Array, grads: Array, axes: Sequence[Axis], groups: int, dtype: np.dtype, direction: int
) -> Array:
    """Turn `(N, spatial..., G * C)` and `(N, kernel..., G * O)` into `(G * O, C, result...)`."""
    *others, last = axes
    channels, taps = x.shape[-1] // groups, [axis.result_length for axis in axes]
    joins_taps = channels < TUNING.shortest_tap and groups == last.stride == direction == 1
    if joins_taps:
        # The pixels that a line of taps meets lie side by side, and so make one long tap.
        x = padded(x, [*(a._replace(padding=(0, 0), input_dilation=1) for a in others), last])
        length = x.shape[-2] - last.result_length + 1
        last = last._replace(padding=(0, 0), input_dilation=1, input_length=length)
    *across, along = (
        axis.offsets(axis.met(axis.result_length), math.prod(x.shape[i + 2 :]))[::direction].T
        for i, axis in enumerate([*others, last])
    )
    windows = Windows(joined_offsets(across), along, np.arange(groups) * channels)
    images, matrix = as_an_operand(x), grads.reshape(-1, grads.shape[-1])
    if not joins_taps:
        return correlation(images, matrix, windows, channels, dtype).reshape(-1, channels, *taps)
    y = correlation(images, matrix, windows, taps[-1] * channels, dtype)
    return y.reshape(-1, taps[-1], channels, *taps[:-1]).transpose(0, *range(2, x.ndim), 1)


def _over_rows(rewriter: Rewriter, step: Step) -> tuple[Sequence[Temp], dict[str, Any]]:
    (contracted, batch), (result,) = step.attrs["dimension_numbers"], step.outputs
    if batch[0] or len(result.shape) != 2 or min(result.shape) < TUNING.several_rows:
        raise NoMatch("its result is no large matrix")
    views = [Transposed.of(rewriter, narrowest(rewriter, x)) for x in step.inputs]
    for (x, order), axes in zip(views, contracted, strict=True):
        if x.dtype._native != BFLOAT16 or [order[a] for a in axes] != [*range(len(x.shape) - 1)]:
            raise NoMatch("it does not sum over the rows of two arrays of bfloat16")
    rows, dtype = step.inputs[0].nelms // result.shape[0], result.dtype._native
    is_paired = multiplies_pairs() and rows % 2 == 0
    if not (is_paired and rows > TUNING.several_rows and dtype in (BFLOAT16, FLOAT)):
        raise NoMatch("XLA is as fast")
    return [view.source for view in views], {"dtype": dtype}


def _native_weight_gradient(x: Array, grads: Array, *, dtype: np.dtype) -> Array:
    """Each row is an image of one pixel."""
    x, grads = (each.reshape(-1, each.shape[-1]) for each in (x, grads))
    at_0 = np.zeros((1, 1), np.int64)
    return correlation(grads, x, Windows(at_0, at_0, at_0[0]), grads.shape[1], dtype)[..., 0]


KERNELS: list[Kernel] = [
    Kernel(CONVOLUTION, _native_correlation, reads=_planned, is_vendor=True),
    Kernel(DOT, _native_weight_gradient, reads=_over_rows, is_vendor=True),
]
