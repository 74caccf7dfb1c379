"""Attention to a cache, at a cost that follows how full it is rather than how large.

A mask that is made at run time says which keys are filled. So the keys are visited a block at a
time, with a running maximum and sum for each query, up to the last one that any query may see.
"""

import math
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from popxl.ops._shared.masked_products import product, visible_sums
from popxl.ops._shared.precision import widened
from popxl.ops.attention import _attention, grouped
from popxl.ssa.ir import AnyOp
from popxl.targets.cpu.narrow_types import as_bits

# For a few queries the cost is in reading keys, so a short block wastes least on empty ones. For
# many, a longer one rescales the results less often.
_SHORT_BLOCK, _BLOCK, _FEW_QUERIES = 64, 128, 64
_FEWEST_KEYS = 2 * _BLOCK

_State = tuple[Array, Array, Array]


def _attend(*operands: Array, is_causal: bool, scale: float) -> Array:
    query, key, value, *masks = operands
    block = _SHORT_BLOCK if query.shape[-2] <= _FEW_QUERIES else _BLOCK
    selects_keys = masks and masks[0].dtype == bool and masks[0].shape[-1:] == key.shape[-2:-1]
    is_large = key.shape[-2] >= _FEWEST_KEYS and query.size and value.size
    if selects_keys and is_large and not is_causal:
        return _by_blocks(query, key, value, masks[0], scale, block)
    return _attention.compute(*operands, is_causal=is_causal, scale=scale)


def _by_blocks(
    query: Array, key: Array, value: Array, mask: Array, scale: float, block: int
) -> Array:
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


REPLACEMENTS: dict[AnyOp, AnyOp] = {_attention: replace(_attention, compute=_attend)}
