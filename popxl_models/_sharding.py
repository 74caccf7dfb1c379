"""Tensor parallelism: which weights the replicas share out, and along which axis.

A matrix has the axes (outputs, inputs). A block's first matrices are split by outputs and its last
by inputs, so that one sum over the replicas ends the block.
"""

from popxl_models._config import Config

OUTPUTS, INPUTS = 0, 1


def split_axes(config: Config, replicas: int) -> dict[str, int]:
    """Return the axis of each layer that is split. A block that does not divide stays whole."""
    heads = {"q_proj": OUTPUTS, "k_proj": OUTPUTS, "v_proj": OUTPUTS, "o_proj": INPUTS}
    units = {"gate_proj": OUTPUTS, "up_proj": OUTPUTS, "down_proj": INPUTS}
    words = {"embed_tokens": OUTPUTS, "lm_head": OUTPUTS}
    sizes = config.num_key_value_heads, config.intermediate_size, config.vocab_size
    blocks = zip(sizes, (heads, units, words), strict=True)
    divided = [axes for size, axes in blocks if replicas > 1 and size % replicas == 0]
    return {layer: axis for axes in divided for layer, axis in axes.items()}
