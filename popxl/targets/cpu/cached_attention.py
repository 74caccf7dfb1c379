"""Attention to a cache, at a cost that follows how full it is rather than how large.

A mask that is made at run time says which keys are filled. So the keys are visited a block at a
time, with a running maximum and sum for each query, up to the last one that any query may see.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from popxl.lowering.kernel import Kernel
from popxl.ops._shared.masked_products import product, visible_sums
from popxl.ops._shared.precision import widened
from popxl.ops.attention import _attention, grouped
from popxl.targets.cpu.bits import as_bits
from popxl.targets.cpu.tuning import TUNING

_State = tuple[Array, Array, Array]


def _applies(
    query: Array, key: Array, value: Array, *masks: Array, is_causal: bool, scale: float
) -> bool:
    selects_keys = masks and masks[0].dtype == bool and masks[0].shape[-1:] == key.shape[-2:-1]
    is_large = key.shape[-2] >= 2 * TUNING.long_block and query.size and value.size
    return bool(selects_keys and is_large and not is_causal)


def _cached_attention(
    query: Array, key: Array, value: Array, mask: Array, *, is_causal: bool, scale: float
) -> Array:
    block = TUNING.short_block if query.shape[-2] <= TUNING.few_queries else TUNING.long_block
    keys, rows = key.shape[-2], grouped(widened(query), query, key)
    needed = jnp.where(mask, lax.iota(np.int32, keys) + 1, 0).max()
    # XLA would widen a whole cache of bfloat16 to slice it, so its bits are sliced instead.
    key, value = as_bits(key), as_bits(value)

    def visit(number: Array, state: _State) -> _State:
        # The last block may overlap the one before, and then leaves out what they share.
        start = jnp.minimum(number * block, keys - block)
        is_new = start + lax.iota(np.int32, block) >= number * block

        def part(x: Array, axis: int) -> Array:
            return lax.dynamic_slice_in_dim(x, start, block, axis, allow_negative_indices=False)

        earlier, total, mixed = state
        visible = grouped(part(mask, -1) & is_new, query, key)
        scores = product(rows, part(key, -2).view(query.dtype), -1, -1) * scale
        scores = jnp.where(visible, scores, -math.inf)
        highest = jnp.maximum(earlier, scores.max(-1, keepdims=True))
        powers, decay = jnp.exp(scores - highest), jnp.exp(earlier - highest)
        added = visible_sums(powers, part(value, -2).view(query.dtype), visible, -1)
        return highest, total * decay + powers.sum(-1, keepdims=True), mixed * decay + added

    # The maximum starts finite, so that a block which a query cannot see adds zeros.
    lowest = jnp.full((*rows.shape[:-1], 1), jnp.finfo(rows.dtype).min, rows.dtype)
    empty = (
        lowest,
        jnp.zeros_like(lowest),
        jnp.zeros((*rows.shape[:-1], value.shape[-1]), rows.dtype),
    )
    _, total, mixed = lax.fori_loop(np.int32(0), (needed + block - 1) // block, visit, empty)
    result = (mixed / jnp.where(total == 0, 1, total)).astype(query.dtype)
    return result.reshape(*query.shape[:-1], value.shape[-1])


KERNEL = Kernel(_attention, _cached_attention, _applies)
