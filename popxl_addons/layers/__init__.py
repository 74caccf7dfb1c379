"""Layers: modules that make their own variables.

Sizes are those on one replica. A layer's `replica_grouping` names the replicas that share a value
of its variables, so each group has weights of its own.
"""

from popxl_addons.layers.conv import Conv2D
from popxl_addons.layers.embedding import Embedding
from popxl_addons.layers.group_norm import GroupNorm
from popxl_addons.layers.layer_norm import LayerNorm
from popxl_addons.layers.linear import Linear

__all__ = ["Conv2D", "Embedding", "GroupNorm", "LayerNorm", "Linear"]
