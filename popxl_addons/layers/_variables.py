"""The first values of a layer's variables: drawn afresh, or taken from a PyTorch layer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

import popxl
from popxl import ReplicaGrouping, Tensor
from popxl.core.op import Shape
from popxl.utils import to_numpy
from popxl_addons.module import Module
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.utils import WeightsDict


def truncated_normal(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """Return normal values with a deviation of 0.02, cut off at two deviations.

    They are those that `scipy.stats.truncnorm` makes from NumPy's global generator, but faster.
    """
    quantiles = np.random.uniform(ndtr(-2), ndtr(2), shape)
    return (0.02 * ndtri(quantiles, out=quantiles)).astype(dtype)


def add_variable(
    layer: Module,
    name: str,
    initialiser: Callable[[Shape, np.dtype], np.ndarray],
    shape: Shape,
    dtype: popxl.dtype,
    replica_grouping: ReplicaGrouping | None,
) -> Tensor:
    """Give `layer` a variable whose values come from `initialiser`, and return its input."""
    draw = partial(initialiser, shape, dtype.as_numpy())
    return layer.add_variable_input(name, draw, dtype, replica_grouping=replica_grouping)


def add_norm_variables(
    layer: Module, size: int, dtype: popxl.dtype, replica_grouping: ReplicaGrouping | None
) -> tuple[Tensor, Tensor]:
    """Give a normalising `layer` its `weight` of ones and its `bias` of zeros."""
    return (
        add_variable(layer, "weight", np.ones, (size,), dtype, replica_grouping),
        add_variable(layer, "bias", np.zeros, (size,), dtype, replica_grouping),
    )


def with_bias(
    weights: dict[Tensor, np.ndarray], variables: NamedTensors, nn_layer: Any, dtype: popxl.dtype
) -> WeightsDict:
    """Return `weights` and, if there is a variable for it, the bias of the PyTorch layer."""
    mapping = WeightsDict(weights)
    if "bias" in variables:
        if nn_layer.bias is None:
            raise ValueError(
                f"{nn_layer} has no bias for '{variables.bias.name}'. Make the layer with "
                "`bias=False`."
            )
        bias = to_numpy(nn_layer.bias, dtype)
        fits = bias.size == variables.bias.nelms
        mapping[variables.bias] = bias.reshape(variables.bias.shape) if fits else bias
    return mapping


def torch_mapping(
    variables: NamedTensors, nn_layer: Any, dtype: popxl.dtype = popxl.float32
) -> WeightsDict:
    """Return the weight and the bias of a PyTorch layer, as `dtype`, for a layer's `variables`."""
    return with_bias(
        {variables.weight: to_numpy(nn_layer.weight, dtype)}, variables, nn_layer, dtype
    )
