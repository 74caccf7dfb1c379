"""Scaled dot-product attention, as one op. The targets give large ones a fused kernel."""

import functools
import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from popxl import dtypes
from popxl._build.emit import check_operands, emit
from popxl.core.gradient import STOP, Chosen, Computed, GradRule
from popxl.core.ir import Node, Value
from popxl.core.op import Spec, define_op
from popxl.errors import PopartError
from popxl.lowering.saturation import Overflow, overflows
from popxl.ops._shared.masked_products import product, visible_scores, visible_sums
from popxl.ops._shared.numbers import as_number
from popxl.ops._shared.precision import approximates, widened
from popxl.ops._shared.rules import broadcast_shapes, listed, require_floats, require_same_dtype
from popxl.tensor import Tensor

__all__ = ["attention"]


def _infer(query: Value, key: Value, value: Value, mask: Value | None = None, **attrs: Any) -> Spec:
    operands = listed(query, key, value)
    if not 3 <= query.rank == key.rank == value.rank:
        raise PopartError(f"{operands} must each have the axes (..., heads, tokens, head size).")
    require_floats(query)
    require_same_dtype(query, key, value)
    if key.shape[:-1] != value.shape[:-1]:
        raise PopartError(f"{listed(key, value)} may differ only in their last axis.")
    if query.shape[:-3] != key.shape[:-3] or query.shape[-1] != key.shape[-1]:
        raise PopartError(f"{listed(query, key)} may differ only in their heads and tokens.")
    if not key.shape[-3] or query.shape[-3] % key.shape[-3]:
        raise PopartError(
            f"the {query.shape[-3]} heads of {query} cannot be shared out evenly among the "
            f"{key.shape[-3]} heads of {key}. The axes are (..., heads, tokens, head size)."
        )
    if mask is not None:
        scores = (*query.shape[:-1], key.shape[-2])
        if broadcast_shapes(scores, mask.shape) != scores:
            raise PopartError(f"the mask {mask} does not broadcast to the scores' shape, {scores}.")
        if mask.dtype not in (dtypes.bool, dtypes.float32, query.dtype):
            raise PopartError(
                f"the mask {mask} must be bool to select keys, or float32 or of the query's dtype "
                "to be added to the scores. Convert it with `ops.cast`."
            )
    return Spec((*query.shape[:-1], value.shape[-1]), query.dtype)


def _gradient(node: Node, operand: int) -> GradRule:
    return STOP if node.inputs[operand].dtype is dtypes.bool else Computed(needs=None)


def grouped(x: Array, query: Array, key: Array) -> Array:
    """Make the heads of each group more rows of one matrix, so that its keys are read once.

    `x` broadcasts against the query or the scores. If all rows of a matrix are alike it has one.
    """
    *_, heads, queries, _ = query.shape
    x, groups = lax.broadcast_to_rank(x, query.ndim), key.shape[-3]
    *batch, own_heads, own_queries, last = x.shape
    if heads == groups or own_heads == own_queries == 1:
        return x
    if own_heads == 1:
        heads, groups = heads // groups, 1
    x = jnp.broadcast_to(x, (*batch, heads, queries, last))
    return x.reshape(*batch, groups, heads // groups * queries, last)


def softmax_terms(
    query: Array, key: Array, mask: Array | None, is_causal: bool, scale: float
) -> tuple[Array, Array, Array | None]:
    """Return the softmax's numerators and denominators, and which are visible if not all are."""
    rows, keys, visible = grouped(widened(query), query, key), widened(key), None
    masks = [] if mask is None else [mask if mask.dtype == bool else mask != -math.inf]
    if is_causal:
        masks.append(jnp.tri(query.shape[-2], key.shape[-2], 0, bool))
    if masks:
        visible = grouped(functools.reduce(jnp.logical_and, masks), query, key)
        scores = visible_scores(rows, keys, visible) * scale
        if mask is not None and mask.dtype != bool:
            scores += grouped(mask.astype(scores.dtype), query, key)
        scores = jnp.where(visible, scores, -math.inf)
    else:
        scores = product(rows, keys, -1, -1) * scale
    # The maximum is finite even if a query sees no key. Its powers, and so its result, are then 0.
    lowest = jnp.finfo(scores.dtype).min
    powers = jnp.exp(scores - lax.stop_gradient(scores).max(-1, keepdims=True, initial=lowest))
    total = powers.sum(-1, keepdims=True)
    return powers, jnp.where(total == 0, 1, total), visible


def mixed(weights: Array, value: Array, visible: Array | None) -> Array:
    """Return `weights @ value`, without the terms that are hidden."""
    if visible is None:
        return product(weights, value, -1, -2)
    return visible_sums(weights, value, visible, -1)


@approximates
@overflows(Overflow.IN_ROUNDING)
@define_op(infer=_infer, grad=Chosen(_gradient))
def _attention(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None = None,
    *,
    is_causal: bool,
    scale: float,
) -> Array:
    powers, total, visible = softmax_terms(query, key, mask, is_causal, scale)
    result = (mixed(powers, value, visible) / total).astype(query.dtype)
    return result.reshape(*query.shape[:-1], value.shape[-1])


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """Return `softmax(query @ key.T * scale + mask) @ value` for each head.

    Half precision is computed in float32, except that a GPU rounds the probabilities and the
    gradient of the scores. A query that may attend to no key gives zeros. On a CPU, the keys after
    the last one that a bool mask allows cost next to nothing, as in a long cache.
    What a query may not attend to has no effect on its result or its gradients, even if it is NaN.

    Args:
        query: Of shape `(..., heads, queries, head_size)`.
        key: Of shape `(..., groups, keys, head_size)`. `groups` divides `heads`, and each run of
            `heads // groups` query heads shares one key head and one value head.
        value: Of shape `(..., groups, keys, value_size)`.
        mask: Broadcasts to `(..., heads, queries, keys)`. If it is bool, it is true where a query
            may attend to a key. Otherwise it is added to the scores, and hides where it is -inf.
        is_causal: Query `i` attends only to keys `0` to `i`, within what `mask` allows. Queries
            that continue a cache need a `mask` instead.
        scale: The default is `1 / sqrt(head_size)`.
    """
    check_operands(query=query)
    if scale is None:
        scale = query.shape[-1] ** -0.5 if query.rank and query.nelms else 1.0
    masks = () if mask is None else (mask,)
    scale = float(as_number("scale", scale))
    return emit(_attention, query, key, value, *masks, is_causal=bool(is_causal), scale=scale)
