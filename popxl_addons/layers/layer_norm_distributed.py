"""Layer normalisation of features that are spread over replicas."""

import popxl
from popxl import ReplicaGrouping, Tensor
from popxl_addons.layers._variables import add_norm_variables
from popxl_addons.module import Module
from popxl_addons.ops.layer_norm_distributed import layer_norm_distributed

__all__ = ["LayerNormDistributed"]


class LayerNormDistributed(Module):
    """`LayerNorm` over the features that the members of a group hold between them.

    Unlike in other layers, `replica_grouping` names the replicas that **communicate**: by default,
    all. The variables are grouped by its transpose.
    """

    def __init__(self, replica_grouping: ReplicaGrouping | None = None) -> None:
        super().__init__()
        self.replica_grouping = replica_grouping

    def build(self, x: Tensor, eps: float = 1e-5) -> Tensor:
        """Normalise each row, of which the matrix `x` has this replica's block."""
        group = self.replica_grouping or popxl.gir().replica_grouping()
        weight, bias = add_norm_variables(self, x.shape[-1], x.dtype, group.transpose())
        return layer_norm_distributed(x, weight, bias, eps, group)
