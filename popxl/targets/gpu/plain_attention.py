"""`ops.attention` where cuDNN does not take it, as in decoding.

The op divides by the softmax's sum last. Here that comes first, because `formulas.py` rounds the
operands of each product, and in float16 a gradient that is divided by that sum would underflow.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jax import Array

from popxl.core.op import Forward
from popxl.lowering.kernel import Kernel
from popxl.ops._shared.masked_products import redone_if_nan
from popxl.ops.attention import _attention, mixed, softmax_terms
from popxl.transforms.autodiff._gradient_ops import gradient

# With fewer elements, a copy takes about as long as starting the kernels that would avoid it.
_LARGE_CACHE = 2**22


def plain_attention(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None = None,
    *,
    is_causal: bool,
    scale: float,
    mix: Callable[..., Array] = mixed,
) -> Array:
    """Return what the op does."""
    powers, total, visible = softmax_terms(query, key, mask, is_causal, scale)
    result = mix(powers / total, value, visible).astype(query.dtype)
    return result.reshape(*query.shape[:-1], value.shape[-1])


def _mixed_without_a_copy(weights: Array, value: Array, visible: Array | None) -> Array:
    """Where all rows hide the same keys, `mixed` clears their values, and so copies the cache.

    XLA merges that with the product only for one row. A test for NaN is cheaper, and its branch
    holds no loop, so the host does not wait for it.
    """
    is_copied = visible is not None and visible.shape[-2] == 1 < weights.shape[-2]
    if not is_copied or value.size < _LARGE_CACHE:
        return mixed(weights, value, visible)

    def mix(visible: Array | None) -> Array:
        return mixed(narrow, value, visible).astype(value.dtype)

    narrow = weights.astype(value.dtype)
    return redone_if_nan(mix(None), lambda: mix(visible))


def _plain_attention_grad(*arrays: Array, forward: Forward, **attrs: Any) -> Array:
    plain = replace(forward, op=replace(_attention, compute=plain_attention))
    return gradient.compute(*arrays, forward=plain, **attrs)


KERNELS = [
    Kernel(_attention, functools.partial(plain_attention, mix=_mixed_without_a_copy)),
    Kernel(
        gradient, _plain_attention_grad, lambda *types, forward, **attrs: forward.op is _attention
    ),
]
