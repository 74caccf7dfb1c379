"""Ops for large models: sharded losses and norms, rotary embedding, float8 and four-bit weights."""

import importlib
import sys

from popxl_addons.ops.cross_entropy import cross_entropy, cross_entropy_with_grad
from popxl_addons.ops.fp8_amax_scale import fp8_amax_scale
from popxl_addons.ops.streams import host_load, host_store

__all__ = ["cross_entropy", "cross_entropy_with_grad", "fp8_amax_scale", "host_load", "host_store"]

# In Graphcore's package each of these modules is a folder, and programs import the files inside.
_INNER_PATHS = (
    "cross_entropy_sharded_loss.cross_entropy_sharded_loss",
    "cross_entropy_sharded_wr_loss.cross_entropy_sharded_wr_loss",
    "fp8_mse_scale.fp8_mse_scale",
    "grad_reduce_square_add.grad_reduce_square_add",
    "group_quantize_decompress.group_quantize_decompress",
    "layer_norm_distributed.layer_norm_distributed",
    "linear_layout.linear_layout",
    "replicated_all_reduce_TP.replicated_all_reduce_TP",
    "replicated_strided_collectives.replicated_all_gather_strided",
    "replicated_strided_collectives.replicated_all_reduce_strided",
    "replicated_strided_collectives.replicated_reduce_scatter_strided",
    "rotary_pos_embed.rotary_pos_embed",
    "static_sparse_ops.dense_sparse_matmul",
)


def _alias_inner_paths() -> None:
    for path in _INNER_PATHS:
        outer, inner = path.split(".")
        module = sys.modules[f"{__name__}.{path}"] = importlib.import_module(f"{__name__}.{outer}")
        vars(module).setdefault(inner, module)


_alias_inner_paths()
