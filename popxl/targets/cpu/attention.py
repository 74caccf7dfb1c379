"""Attention one tile of scores at a time, so that they stay in the cache and are never stored.

The forward pass keeps a running maximum and sum for each query, and rescales its result as the
maximum grows. The backward pass computes each tile again from those two. This is the algorithm of
FlashAttention (Dao et al., 2022). Everything is computed in float32.

The tiles that a causal mask hides are skipped, but only if that changes nothing. A mask of -1e4
does not hide a score of 2e4, nor one in a row that another mask pushes just as low, and 0 times NaN
is NaN. So each run bounds the hidden scores, and visits them after all if they could count.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from popxl import dtypes
from popxl.core.op import Shape, Spec
from popxl.ssa.rewrite import NoMatch
from popxl.targets.attention.form import ATTENTION, AttentionKernel, Causal, Form, Stage
from popxl.targets.cpu.attention_tiles import KEYS, QUERIES, VECTOR, Tile, Tiling, flat
from popxl.targets.cpu.tuning import TUNING

# The `exp` of anything lower is subnormal in float32, which XLA flushes to 0.
_UNDERFLOW = -87.4

_State = tuple[Array, Array, Array]


def _over_keys(reduce: Callable[..., Array], x: Array) -> Array:
    """Reduce a tile in two short stages, so that XLA does not store `x` for the first."""
    groups = reduce(x.reshape(*x.shape[:-2], -1, VECTOR, x.shape[-1]), -2)
    return reduce(lax.optimization_barrier(groups), -2, keepdims=True)


def _exp(x: Array) -> Array:
    """Return `exp(x)` for `x <= 0`, in half the time of XLA's own and to within a rounding.

    It is `2**n * exp(r)`, where `n` is the whole number nearest to `x / ln 2`.
    """
    # Adding 1.5 * 2**23 rounds to a whole number, and leaves it in the lowest bits.
    biased = lax.bitcast_convert_type(x * math.log2(math.e) + (1.5 * 2**23 + 127), np.int32)
    n = ((biased & 255) - 127).astype(np.float32)
    high = 355 / 512  # This much of ln 2 has so few digits that its multiples are exact.
    r = x - n * high - n * (math.log(2) - high)
    series = jnp.full_like(r, 1 / math.factorial(7))
    for k in reversed(range(7)):
        series = series * r + 1 / math.factorial(k)
    power = series * lax.bitcast_convert_type(biased << 23, np.float32)
    # XLA takes all of this to be cheap, and would repeat it for each reader.
    return lax.optimization_barrier(jnp.where(x < _UNDERFLOW, 0, power))


def _staged(stages: Sequence[Stage], tile: Tile, x: Array) -> Array:
    for stage in stages:
        x = stage(x, tile)
    return x


def _reduced(
    combine: Callable[..., Array], x: Array, start: Any, axes: Sequence[int] | None = None
) -> Array:
    """Reduce in one kernel. XLA would compile a kernel for each factor of 32, and store `x` first.

    It does that only to a reduction with one result, so this has a second one that does no work.
    """
    start = np.array(start, x.dtype)
    result, unchanged = lax.reduce(
        (x, jnp.full_like(x, start)),
        (start, start),
        lambda a, b: (combine(a[0], b[0]), a[1]),
        range(x.ndim) if axes is None else axes,
    )
    return combine(result, unchanged)


class _Extremes(NamedTuple):
    """Stands in for a tile, in which a side has one of its extreme values."""

    reduce: Callable[..., Array]
    sides: Sequence[Array]

    def side(self, position: int) -> Array:
        return self.reduce(self.sides[position])

    def indices(self, axis: int) -> Array:
        raise AssertionError("Only causal masks and dropout ask where a score is.")


def _highest_hidden_score(
    form: Form, query: Array, key: Array, value: Array, sides: Sequence[Array]
) -> Array:
    """Bound the scores behind the first causal mask. If a factor is not finite, return NaN.

    Each stage is monotonic in the score and in its side, so it is extreme where they are.
    """
    if (causal := _causal(form)) is None:
        return jnp.float32(np.nan)
    squares = [_reduced(lax.add, jnp.square(x), 0, [x.ndim - 1]) for x in (query, key, value)]
    longest_query, longest_key, longest_value = (jnp.sqrt(_reduced(lax.max, x, 0)) for x in squares)
    largest = longest_query * longest_key
    bounds = largest * jnp.array([-1.01, 1.01], np.float32)
    for stage in form.on_scores:
        if stage is causal:
            ends = causal.hidden(bounds)
        elif isinstance(stage, Causal):
            ends = jnp.append(bounds, stage.hidden(bounds))
        else:
            ends = jnp.stack([stage(bounds, _Extremes(f, sides)) for f in (jnp.min, jnp.max)])
        bounds = jnp.stack([ends.min(), ends.max()])
    return jnp.where(jnp.isfinite(largest + longest_value), bounds[1], np.nan)


def _causal(form: Form) -> Causal | None:
    return next((stage for stage in form.on_scores if isinstance(stage, Causal)), None)


def _is_visible(form: Form, tile: Tile) -> Array:
    """Whether the causal mask leaves any of the keys that `tile` is the first to cover."""
    if (causal := _causal(form)) is None:
        return jnp.bool_(True)
    queries, keys = tile.tiling.sizes[QUERIES:]
    return tile.numbers[KEYS] * keys < tile.start(QUERIES) + (queries + causal.offset)


def _is_near(hidden: Array, maxima: Array, axes: Sequence[int] | None = None) -> Array:
    """Whether a score of `hidden` would have a probability above 0 for some query, or is NaN."""
    return _reduced(lax.bitwise_or, ~(hidden - maxima < _UNDERFLOW), False, axes)


def _one_replica_at_a_time(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Mapped over a fold, a loop whose length is not known would copy its state at every turn."""

    @functools.wraps(kernel)
    def compute(*arrays: Array, form: Form, **attrs: Any) -> Any:
        return jax.custom_batching.sequential_vmap(lambda *xs: kernel(form, *xs))(*arrays)

    return compute


@_one_replica_at_a_time
def _blockwise_attention(form: Form, *operands: Array) -> tuple[Array, ...]:
    """Return the result, and then the residuals.

    They are the flat result in float32, each query's maximum and reciprocal sum, and the bound on
    the hidden scores.
    """
    (query, key, value), sides = (x.astype(np.float32) for x in operands[:3]), operands[3:]
    tiling, depth = Tiling(form.shape), value.shape[-1]
    hidden = _highest_hidden_score(form, query, key, value, sides)
    query, key, value_t = flat(query), flat(key), tiling.transposed_blocks(value, KEYS)

    def strip(number: Array, results: tuple[Array, ...]) -> tuple[Array, ...]:
        first = tiling.first_tile(number, KEYS, sides)
        q = first.block(query, QUERIES)

        def is_due(state: _State) -> Array:
            column, maxima, _ = state
            is_inside = column < tiling.counts[KEYS]
            if _causal(form) is None:
                return is_inside
            tile = first.at(KEYS, column)
            return is_inside & (_is_visible(form, tile) | _is_near(hidden, maxima))

        def visit(state: _State) -> _State:
            column, earlier, totals = state
            tile = first.at(KEYS, column)
            scores = _staged(form.on_scores, tile, tile.block(key, KEYS) @ q.mT)
            maxima = jnp.maximum(earlier, _over_keys(jnp.max, scores))
            powers = tile.without_overlap(_exp(scores - maxima), KEYS)
            v_t = tile.block(value_t, KEYS, transposed=True)
            if form.on_probabilities:
                weights = _staged(form.on_probabilities, tile, powers)
                added = jnp.concatenate([v_t @ weights, _over_keys(jnp.sum, powers)], -2)
            else:  # A row of ones makes the product sum the powers too, which saves a pass.
                added = jnp.concatenate([v_t, jnp.ones_like(v_t[..., :1, :])], -2) @ powers
            return column + 1, maxima, totals * jnp.exp(earlier - maxima) + added

        # The maxima start finite, so that a tile whose scores are all -inf adds zeros.
        rows = tiling.sizes[QUERIES]
        lowest = jnp.full(first.shape(1, rows), np.finfo(np.float32).min)
        start = jnp.int32(0), lowest, jnp.zeros(first.shape(depth + 1, rows), np.float32)
        _, maxima, totals = lax.while_loop(is_due, visit, start)
        mixed, sums = jnp.split(totals, [depth], -2)
        reciprocals = jnp.where(sums == 0, form.empty_rows, 1 / sums)
        blocks = lax.optimization_barrier(mixed * reciprocals).mT, maxima, reciprocals
        return tuple(first.with_block(x, QUERIES, b) for x, b in zip(results, blocks, strict=True))

    empty = [jnp.zeros(shape, np.float32) for shape in _flat_shapes(form, depth)]
    result, maxima, reciprocals = lax.fori_loop(0, tiling.strips(KEYS), strip, tuple(empty))
    output = result.reshape(*form.shape[:KEYS], depth).astype(form.dtype._native)
    return output, result, maxima, reciprocals, hidden


@_one_replica_at_a_time
def _blockwise_attention_grad(form: Form, grad: Array, *saved: Array) -> tuple[Array, ...]:
    """A strip keeps its keys here. So only one gradient, the query's, is added to in memory."""
    result, maxima, reciprocals, hidden, *operands = saved
    tiling, sides = Tiling(form.shape), operands[3:]
    grad, query, key, value = (flat(x.astype(np.float32)) for x in (grad, *operands[:3]))
    # This is the softmax gradient's sum over the keys, with the two products swapped.
    terms = grad.reshape(*maxima.shape, -1) * reciprocals[..., None]
    means = _reduced(lax.add, terms * result.reshape(terms.shape), 0, [maxima.ndim])
    tiles = tiling.counts[QUERIES]  # In a strip.
    positions = jnp.arange(tiles, dtype=np.int32)
    # A gradient that is not finite spreads behind the mask as well.
    peaks = jnp.where(jnp.isfinite(means), maxima, np.nan)
    peaks = tiling.transposed_blocks(peaks[..., None], QUERIES)
    is_near = _is_near(hidden, peaks.reshape(*peaks.shape[:-1], tiles, -1), [peaks.ndim])

    def strip(number: Array, grads: tuple[Array, ...]) -> tuple[Array, ...]:
        first = tiling.first_tile(number, QUERIES, sides)
        # Copying blocks out while they are transposed would be slower than doing it first.
        k, v = lax.optimization_barrier([first.block(x, KEYS) for x in (key, value)])
        k_t = k.mT
        are_due = _is_visible(form, first.at(QUERIES, positions)) | first.of_its_heads(is_near)

        def next_due(row: Array | int) -> Array:
            later = jnp.where(are_due & (positions > row), positions, tiles)
            return _reduced(lax.min, later, tiles)

        def visit(state: tuple[Array, ...]) -> tuple[Array, ...]:
            row, dq_t, dk, dv = state
            tile = first.at(QUERIES, row)
            on_scores = functools.partial(_staged, form.on_scores, tile)
            on_powers = functools.partial(_staged, form.on_probabilities, tile)
            # Dividing the gradient by the sums saves dividing every power.
            g = tile.block(grad, QUERIES) * tile.block(reciprocals, QUERIES)
            q, g = lax.optimization_barrier((tile.block(query, QUERIES), g))
            highest, mean = (tile.block(x, QUERIES).mT for x in (maxima, means))
            scores, to_products = jax.vjp(on_scores, k @ q.mT)
            powers = tile.without_overlap(_exp(scores - highest), QUERIES, KEYS)
            weights, to_powers = jax.vjp(on_powers, powers)
            (d_powers,) = to_powers(v @ g.mT)
            (d_products,) = to_products(powers * (d_powers - mean))
            dq_t = tile.plus_block(dq_t, QUERIES, k_t @ d_products, transposed=True)
            return next_due(row), dq_t, dk + d_products @ q, dv + weights @ g

        start: tuple[Array, ...] = next_due(-1), grads[0], jnp.zeros_like(k), jnp.zeros_like(v)
        _, dq_t, dk, dv = lax.while_loop(lambda state: state[0] < tiles, visit, start)
        return dq_t, first.plus_block(grads[1], KEYS, dk), first.plus_block(grads[2], KEYS, dv)

    query_t = tiling.transposed_blocks(operands[0], QUERIES)
    zeros = tuple(jnp.zeros(x.shape, np.float32) for x in (query_t, key, value))
    dq_t, dk, dv = lax.fori_loop(0, tiling.strips(QUERIES), strip, zeros)
    grads = tiling.joined(dq_t, QUERIES), dk, dv
    return tuple(g.reshape(x.shape).astype(x.dtype) for g, x in zip(grads, operands, strict=False))


def _flat_shapes(form: Form, depth: int) -> list[Shape]:
    """Return the shapes of the flat result, the maxima and the reciprocal sums."""
    *batch, queries, _ = form.shape
    return [(*batch, queries * size) for size in (depth, 1, 1)]


def _pays(form: Form, depth: int) -> bool:
    """Whether storing the scores would cost more than computing them twice, as measured."""
    return form.shape[KEYS] >= max(TUNING.tile_side, depth * (4 if _causal(form) else 8))


def _applies(*operands: Array, form: Form, has_gradient: bool) -> bool:
    keys, depth = form.shape[KEYS], max(x.shape[-1] for x in operands[:3])
    if not all(x.size for x in operands[:3]):
        raise NoMatch("its heads are empty")
    if not _pays(form, depth):
        raise NoMatch(f"with {keys} keys of depth {depth}, storing the scores is as fast")
    return True


def _residuals(*operands: Array, form: Form) -> list[Spec]:
    shapes = _flat_shapes(form, operands[2].shape[-1])
    return [Spec(shape, dtypes.float32) for shape in (*shapes, ())]


KERNEL = AttentionKernel(
    ATTENTION,
    _blockwise_attention,
    _applies,
    gradient=_blockwise_attention_grad,
    residuals=_residuals,
    fewest_tokens=TUNING.fewest_tokens,
    fewest_scores=TUNING.fewest_scores,
)
