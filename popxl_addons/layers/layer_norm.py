"""Layer normalisation."""

from typing import Any

import popxl
from popxl import Tensor, ops
from popxl.utils import to_numpy
from popxl_addons.layers._variables import add_norm_variables, with_bias
from popxl_addons.module import Module
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.utils import WeightsDict

__all__ = ["LayerNorm"]


class LayerNorm(Module):
    """`popxl.ops.layer_norm` with a `weight` of ones and a `bias` of zeros."""

    def build(self, x: Tensor, eps: float = 1e-5) -> Tensor:
        """Normalise each row of the matrix `x`."""
        if x.rank != 2:
            raise ValueError(
                f"`LayerNorm` takes a matrix, but got {x._value}. Reshape it to (-1, features)."
            )
        return ops.layer_norm(x, *add_norm_variables(self, x.shape[-1], x.dtype, None), eps)

    @staticmethod
    def torch_mapping(
        variables: NamedTensors, nn_layer: Any, dtype: popxl.dtype = popxl.float32
    ) -> WeightsDict:
        """Return the flattened values of a `torch.nn.LayerNorm`, as `dtype`, for `variables`."""
        weight = to_numpy(nn_layer.weight, dtype).ravel()
        return with_bias({variables.weight: weight}, variables, nn_layer, dtype)
