"""Group normalisation."""

from popxl import ReplicaGrouping, Tensor, ops
from popxl_addons.layers._variables import add_norm_variables, torch_mapping
from popxl_addons.module import Module

__all__ = ["GroupNorm"]


class GroupNorm(Module):
    """`popxl.ops.group_norm` with a `weight` of ones and a `bias` of zeros for each channel."""

    def __init__(
        self,
        num_groups: int,
        replica_grouping: ReplicaGrouping | None = None,
        eps: float = 1e-5,
        cache: bool = False,
    ) -> None:
        super().__init__(cache)
        self.num_groups = num_groups
        self.replica_grouping = replica_grouping
        self.eps = eps

    def build(self, x: Tensor) -> Tensor:
        """Normalise `x`, of shape `(N, C, ...)`. The inputs are kept as `weight` and `bias`."""
        if x.rank < 2:
            raise ValueError(f"`GroupNorm` needs a batch and a channel axis, but got {x._value}.")
        self.weight, self.bias = add_norm_variables(
            self, x.shape[1], x.dtype, self.replica_grouping
        )
        return ops.group_norm(x, self.weight, self.bias, self.num_groups, self.eps)

    torch_mapping = staticmethod(torch_mapping)
