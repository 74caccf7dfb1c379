"""The one form that every attention is brought into, and that kernels are written for.

    probabilities = softmax(on_scores(query @ key.T))
    result = on_probabilities(probabilities) @ value

The operands are `query`, `key` and `value`, each `(*batch, tokens, depth)`, and then the *sides*:
masks, biases and seeds. All but seeds have the same rank, and a size of 1 on the axes along which
they are broadcast. So grouped heads are a batch axis that only the query has.

A *stage* is an elementwise function of the scores. It refers to a side by its position.
"""

# The docstring of each stage says what calling it does.
# ruff: noqa: D102
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from popxl import dtypes
from popxl.core.op import Op, Shape, Spec
from popxl.lowering.kernel import Kernel
from popxl.ops._shared.random_bits import random_bits_at
from popxl.ops.random import dropped


class Tile(Protocol):
    """Some of the scores, as a stage sees them. Its arrays broadcast against those scores."""

    def side(self, position: int) -> Array:
        """Return the elements of a side that go with these scores."""

    def indices(self, axis: int) -> Array:
        """Return where each score lies along an axis of `(*batch, queries, keys)`."""


@dataclass(frozen=True)
class Scale:
    """Multiplies by a constant."""

    factor: float

    def __call__(self, x: Array, tile: Tile) -> Array:
        return x * self.factor


@dataclass(frozen=True)
class Combine:
    """Applies `add`, `sub`, `mul` or `div`, with a side on the right."""

    operation: str
    side: int

    def __call__(self, x: Array, tile: Tile) -> Array:
        side = jnp.broadcast_to(tile.side(self.side).astype(x.dtype), x.shape)
        return getattr(lax, self.operation)(x, side)


@dataclass(frozen=True)
class Select:
    """Keeps the scores where a side equals `keeps`, and replaces the others by `fill`."""

    side: int
    keeps: bool
    fill: float

    def __call__(self, x: Array, tile: Tile) -> Array:
        return jnp.where(tile.side(self.side) == self.keeps, x, self.fill)


@dataclass(frozen=True)
class Causal:
    """Hides from query `i` the keys after `i + offset`: `fill` is added there, or put in place."""

    offset: int
    fill: float
    is_added: bool

    def hidden(self, x: Array) -> Array:
        """Return what becomes of scores that are hidden."""
        return x + self.fill if self.is_added else jnp.full_like(x, self.fill)

    def __call__(self, x: Array, tile: Tile) -> Array:
        return jnp.where(tile.indices(-1) <= tile.indices(-2) + self.offset, x, self.hidden(x))


@dataclass(frozen=True)
class Round:
    """A cast to a narrower type, which the program asked for and so must happen."""

    dtype: dtypes.dtype

    def __call__(self, x: Array, tile: Tile) -> Array:
        return x.astype(self.dtype._native).astype(x.dtype)


@dataclass(frozen=True)
class Tanh:
    """The function with which some models cap their scores."""

    def __call__(self, x: Array, tile: Tile) -> Array:
        return jnp.tanh(x)


@dataclass(frozen=True)
class Dropout:
    """`ops.dropout`. `strides` lead to each score's place in the mask that the program draws."""

    seed: int
    p: float
    strides: Shape

    def __call__(self, x: Array, tile: Tile) -> Array:
        places = sum(
            (tile.indices(axis).astype(np.uint64) * np.uint64(stride))
            for axis, stride in enumerate(self.strides)
        )
        return dropped(x, random_bits_at(tile.side(self.seed), jnp.asarray(places)), self.p)


Stage = Scale | Combine | Select | Causal | Round | Tanh | Dropout


@dataclass(frozen=True)
class Form:
    """All that is static about one attention.

    Attributes:
        shape: That of the scores, `(*batch, queries, keys)`.
        on_probabilities: These stages are linear.
        dtype: That of the result.
        is_one_op: Whether it is `ops.attention`, whose stages are its scale and then its masks.
    """

    shape: Shape
    on_scores: tuple[Stage, ...]
    on_probabilities: tuple[Stage, ...]
    dtype: dtypes.dtype
    is_one_op: bool

    @property
    def empty_rows(self) -> float:
        """The result for a query whose scores are all -inf."""
        return 0.0 if self.is_one_op else math.nan


# What an `AttentionKernel` implements: a group of ops that `fusion.py` finds.
ATTENTION = Op("attention", NotImplemented, NotImplemented)


@dataclass(frozen=True, kw_only=True)
class AttentionKernel(Kernel):
    """A kernel for an attention in this form, however the program wrote it, and for its gradient.

    Attributes:
        compute: `(*operands, form, has_gradient)` to `(result, *residuals)`.
        applies: Raises `NoMatch` to say why an attention stays as it was written.
        gradient: `(grad, *residuals, *operands, form)` to the gradients of query, key and value.
        residuals: `(*types, form)` to the types of the residuals.
        fewest_tokens, fewest_scores: An attention with fewer queries or keys, or with fewer scores
            on one device, is left as it was written.
        keeps_hidden_nan: Whether it may give a NaN that the program removes. See `redo.py`.
    """

    gradient: Callable[..., Any]
    residuals: Callable[..., Sequence[Spec]] = lambda *types, form: ()
    fewest_tokens: int
    fewest_scores: int
    keeps_hidden_nan: bool = True
