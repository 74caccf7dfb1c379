"""The two products of an attention, without the terms that a mask hides.

A weight of 0 is not enough to hide a term, since 0 times NaN is NaN. Each product's gradient is
made of the two products, so a hidden NaN stays out of gradients too.

The operands are stacks of matrices. `visible` has their rank, and broadcasts to the scores.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from popxl.ops._shared.precision import widened

T = TypeVar("T")


@jax.custom_batching.custom_vmap
def _for_any_replica(flag: Array) -> Array:
    """Under `vmap`, a branch on each replica's own flag would always run both of its sides."""
    return flag


_for_any_replica.def_vmap(lambda size, is_mapped, flags: (_for_any_replica(flags.any()), False))


def redone_if_nan(results: T, redo: Callable[[], T]) -> T:
    """Return `results`, or what the slower `redo` gives if they hold a NaN."""
    has_nan = functools.reduce(
        lax.bitwise_or, [jnp.isnan(x).any() for x in jax.tree.leaves(results)]
    )
    return lax.cond(_for_any_replica(has_nan), redo, lambda: results)


def product(lhs: Array, rhs: Array, lhs_axis: int, rhs_axis: int) -> Array:
    """Contract one of the last two axes of each operand, in at least float32."""
    stack = tuple(range(lhs.ndim - 2))
    axes = ((lhs.ndim + lhs_axis,), (rhs.ndim + rhs_axis,)), (stack, stack)
    return lax.dot_general(widened(lhs), widened(rhs), axes)


@jax.custom_vjp
def visible_scores(query: Array, key: Array, visible: Array) -> Array:
    """Return `query @ key.T`, with 0 for each hidden score."""
    return jnp.where(visible, product(query, key, -1, -1), 0)


def _scores_grad(saved: tuple[Array, ...], grad: Array) -> tuple[Any, ...]:
    query, key, visible = saved
    grad = jnp.where(visible, grad, 0)
    return (
        visible_sums(grad, key, visible, -1).astype(query.dtype),
        visible_sums(grad, query, visible, -2).astype(key.dtype),
        None,
    )


visible_scores.defvjp(lambda *operands: (visible_scores(*operands), operands), _scores_grad)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def visible_sums(weights: Array, rows: Array, visible: Array, axis: int) -> Array:
    """Return the sums of `rows` over an `axis` of `weights`, whose hidden ones are 0 or NaN."""
    over_terms = visible if axis == -2 else visible.mT
    if over_terms.shape[-1] == 1:  # Every sum hides the same rows.
        return product(jnp.where(visible, weights, 0), jnp.where(over_terms, rows, 0), axis, -2)
    sums = product(weights, rows, axis, -2)
    if over_terms.shape[-2] == 1:  # A sum hides all rows or none.
        return jnp.where(over_terms.mT, sums, 0)
    return redone_if_nan(sums, lambda: _sums_term_by_term(weights, rows, visible, axis))


def _sums_term_by_term(weights: Array, rows: Array, visible: Array, axis: int) -> Array:
    """This is slow, but compiles to one small kernel."""
    if axis == -2:
        weights, visible = weights.mT, visible.mT
    products = widened(weights)[..., None] * widened(rows)[..., None, :, :]
    terms, zero = jnp.where(visible[..., None], products, 0), np.zeros((), products.dtype)
    # With a second result, XLA sums the terms as it makes them, and does not store them first.
    operands = terms, jnp.zeros_like(terms)
    sums = lax.reduce(operands, (zero, zero), lambda a, b: (a[0] + b[0], a[1]), [terms.ndim - 2])
    return sums[0] + sums[1]


def _sums_grad(axis: int, saved: tuple[Array, ...], grad: Array) -> tuple[Any, ...]:
    weights, rows, visible = saved
    query, key = (grad, rows) if axis == -1 else (rows, grad)
    other_axis = -2 if axis == -1 else -1
    return (
        visible_scores(query, key, visible),
        visible_sums(weights, grad, visible, other_axis).astype(rows.dtype),
        None,
    )


visible_sums.defvjp(lambda *operands: (visible_sums(*operands), operands[:3]), _sums_grad)
