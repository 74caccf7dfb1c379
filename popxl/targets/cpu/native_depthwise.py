"""Giving depthwise convolutions, and both of their gradients, to their native kernel.

The gradient of the kernel has its groups in the batch, and sums over the features: the images.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from popxl.core.op import Shape
from popxl.lowering.preparation import prepared
from popxl.targets.cpu.native.depthwise import depthwise
from popxl.targets.cpu.native.epilogue import Epilogue
from popxl.targets.cpu.tuning import TUNING
from popxl.targets.cpu.windows import as_an_operand, axes_of, joined_offsets


def is_depthwise(lhs: Any, rhs: Any, params: Mapping[str, Any]) -> bool:
    """Whether there are enough groups for a vector, each with one channel in and one out."""
    (batch, feature, *_), (outputs, *_), _ = params["dimension_numbers"]
    groups = params["feature_group_count"] * params["batch_group_count"]
    channels = lhs.shape[batch if params["batch_group_count"] > 1 else feature]
    return channels == rhs.shape[outputs] == groups >= max(TUNING.fewest_outputs, 2)


def native_depthwise(
    lhs: Array,
    rhs: Array,
    *sides: Array,
    epilogue: Epilogue,
    flipped: Sequence[int],
    shape: Shape,
    dtype: np.dtype,
    is_prepared: bool = False,
    **params: Any,
) -> Array:
    """Return the result of such a primitive, whose kernel is `rhs` with some axes `flipped`."""
    (batch, feature, *spatial), (outputs, inputs, *entries), order = params["dimension_numbers"]
    axes, is_summed = axes_of(lhs, rhs, params), params["batch_group_count"] > 1
    first, last = (feature, batch) if is_summed else (batch, feature)
    x = lhs.transpose(first, *spatial, last)
    w = jnp.flip(rhs, flipped).transpose(inputs, *entries, outputs)
    w = w.reshape(len(w), -1, w.shape[-1])
    *across, along = (
        axis.offsets(axis.met(axis.result_length), math.prod(x.shape[i + 2 :]))
        for i, axis in enumerate(axes)
    )
    w = prepared(w) if is_prepared and not is_summed else w
    y = depthwise(as_an_operand(x), w, joined_offsets(across), along, epilogue, sides)
    if epilogue.instructions:
        return y.reshape(shape)
    y = y.reshape(len(x), *(axis.result_length for axis in axes), -1)
    y = y.sum(0, keepdims=True) if is_summed else y
    return y.astype(dtype).transpose(np.argsort([order[0], *order[2:], order[1]]))
