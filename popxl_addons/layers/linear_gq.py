"""The fully connected layer with weights in four bits."""

from typing import Any

import numpy as np

import popxl
from popxl import ReplicaGrouping, Tensor
from popxl_addons.layers._variables import add_variable, with_bias
from popxl_addons.layers.linear import Linear
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.ops.group_quantize_decompress import (
    count_groups,
    group_quantize_compress_numpy,
    group_quantize_decompress,
)
from popxl_addons.utils import WeightsDict

__all__ = ["LinearGQ", "group_quantize_compress_numpy"]


class LinearGQ(Linear):
    """`Linear` with a weight that is stored compressed, and decompressed at each use.

    Its variables are `weight_compressed`, `weight_decompression_scale`,
    `weight_decompression_bias` and `bias`. They start as zeros: fill them with `torch_mapping`.

    Args:
        group_size: How many values share a scale and a bias. It must be given, as a multiple of 4.
        dim: The axis of the `(in, out)` weight that the groups run along: 0, or 1 or -1.
    """

    def __init__(
        self,
        out_features: int,
        bias: bool = True,
        replica_grouping: ReplicaGrouping | None = None,
        group_size: int = 0,
        dim: int = -1,
    ) -> None:
        super().__init__(out_features, bias, replica_grouping)
        self.group_size = group_size
        self.dim = dim

    def _product(self, x: Tensor) -> Tensor:
        if self.dim not in (-1, 0, 1):
            raise ValueError(f"`dim` must be 0, 1 or -1, but is {self.dim!r}.")
        sizes = x.shape[-1], self.out_features
        rows, length = sizes[::-1] if self.dim == 0 else sizes
        groups = count_groups(length, self.group_size)

        def add(name: str, width: int, dtype: popxl.dtype) -> Tensor:
            shape = rows, groups, width
            return add_variable(self, name, np.zeros, shape, dtype, self.replica_grouping)

        packed = add("weight_compressed", self.group_size // 4, popxl.uint16)
        scale = add("weight_decompression_scale", 1, x.dtype)
        bias = add("weight_decompression_bias", 1, x.dtype)
        return x @ group_quantize_decompress(packed, scale, bias, self.dim)

    @staticmethod
    def torch_mapping(
        variables: NamedTensors,
        nn_layer: Any,
        dtype: popxl.dtype = popxl.float32,
        group_size: int = 64,
        dim: int = -1,
    ) -> WeightsDict:
        """Return the compressed values of a `torch.nn.Linear` for this layer's `variables`.

        `dtype` is that of the bias. `group_size` and `dim` must be those of the layer.
        """
        packed, *factors = group_quantize_compress_numpy(nn_layer.weight.T, group_size, dim)
        weights = {variables.weight_compressed: packed}
        targets = variables.weight_decompression_scale, variables.weight_decompression_bias
        for variable, factor in zip(targets, factors, strict=True):
            weights[variable] = factor.astype(variable.dtype.as_numpy())
        return with_bias(weights, variables, nn_layer, dtype)
