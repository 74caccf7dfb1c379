"""The fully connected layer."""

from typing import Any

import numpy as np

import popxl
from popxl import ReplicaGrouping, Tensor
from popxl.utils import to_numpy
from popxl_addons.layers._variables import add_variable, truncated_normal, with_bias
from popxl_addons.module import Module
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.utils import WeightsDict

__all__ = ["Linear"]


class Linear(Module):
    """`x @ weight + bias`, with a random `weight` of shape `(x.shape[-1], out_features)`."""

    def __init__(
        self, out_features: int, bias: bool = True, replica_grouping: ReplicaGrouping | None = None
    ) -> None:
        super().__init__()
        self.out_features = out_features
        self.bias = bias
        self.replica_grouping = replica_grouping

    def build(self, x: Tensor) -> Tensor:
        """Apply the layer along the last axis of `x`. The variables get `x`'s dtype."""
        if not x.rank:
            raise ValueError(f"A linear layer needs an axis of features, but {x._value} has none.")
        y = self._product(x)
        if not self.bias:
            return y
        shape = (self.out_features,)
        return y + add_variable(self, "bias", np.zeros, shape, x.dtype, self.replica_grouping)

    def _product(self, x: Tensor) -> Tensor:
        """Add the variables that hold the weight, and multiply by it. Quantised layers differ."""
        return x @ self._add_weight(x)

    def _add_weight(self, x: Tensor) -> Tensor:
        shape = x.shape[-1], self.out_features
        return add_variable(self, "weight", truncated_normal, shape, x.dtype, self.replica_grouping)

    @staticmethod
    def torch_mapping(
        variables: NamedTensors, nn_layer: Any, dtype: popxl.dtype = popxl.float32
    ) -> WeightsDict:
        """Return the values of a `torch.nn.Linear`, as `dtype`, for this layer's `variables`."""
        weight = to_numpy(nn_layer.weight.T, dtype)
        return with_bias({variables.weight: weight}, variables, nn_layer, dtype)
