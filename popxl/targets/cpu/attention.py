"""Attention one tile of scores at a time, so that they stay in the cache and are never stored.

The forward pass keeps a running maximum and sum for each query, and rescales its result as the
maximum grows. The backward pass computes each tile again from those two. This is the algorithm of
FlashAttention (Dao et al., 2022). Everything is computed in float32.

A tile is `(heads, keys, queries)`, since XLA reduces over the last axis several times slower.

The tiles that a causal mask hides are skipped, but only if that changes nothing. A mask of -1e4
does not hide a score of 2e4, nor one in a row that another mask pushes just as low, and 0 times NaN
is NaN. So each run bounds the hidden scores, and visits them after all if they could count.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from popxl import dtypes
from popxl.core.op import Shape, Spec
from popxl.lowering.fences import Fences
from popxl.ssa.ir import primitive
from popxl.ssa.rewrite import NoMatch
from popxl.targets.attention.form import Causal, Form, Kernel, Stage

_HEADS, _QUERIES, _KEYS = -3, -2, -1
# The most queries, and keys, in a tile. XLA shares each op between its threads, and for a smaller
# tile that can cost more than it gains.
_BLOCK = 512
_TILE = _BLOCK**2  # The most scores in a tile.
# The keys of a tile are a multiple of this, since `_pays` asks for at least a whole block of them.
_VECTOR = 16
# The `exp` of anything lower is subnormal in float32, which XLA flushes to 0.
_UNDERFLOW = -87.4


class _Tiling:
    """Cuts the scores into equal tiles. The last along an axis overlaps the one before, if need be.

    A *strip* is all the tiles of some heads and queries.
    """

    def __init__(self, shape: Shape) -> None:
        *batch, queries, keys = self.shape = shape
        rows, columns = (_even_part(size, _BLOCK) for size in (queries, keys))
        most = max(_TILE // (rows * columns), 1)
        heads = max(n for n in range(1, most + 1) if batch[-1] % n == 0)
        self.sizes = (*[1] * (len(batch) - 1), heads, rows, columns)
        self.counts = [-(-size // part) for size, part in zip(shape, self.sizes, strict=True)]
        self.strips, self.tiles_in_a_strip = math.prod(self.counts[:-1]), self.counts[-1]

    def tile(self, strip: Array, column: Array | int, sides: Sequence[Array]) -> "_Tile":
        numbers = [*jnp.unravel_index(strip, self.counts[:-1]), column]
        due = [jnp.int32(n) * size for n, size in zip(numbers, self.sizes, strict=True)]
        return _Tile(self.shape, self.sizes, due, sides)


def _even_part(size: int, most: int) -> int:
    """Return the length of the fewest equal parts that cover `size`, in whole vectors."""
    parts = -(-size // most)
    return min(-(-size // (_VECTOR * parts)) * _VECTOR, size)


@dataclass(frozen=True)
class _Tile:
    """One tile. `due` is where it would start, if it did not have to fit within `shape`."""

    shape: Shape
    sizes: Shape
    due: Sequence[Array]
    sides: Sequence[Array]

    def side(self, position: int) -> Array:
        side = self.sides[position]
        if side.ndim < len(self.shape):  # It is a seed.
            return side
        starts, sizes = self._window(side.shape)
        part = lax.dynamic_slice(side, starts, sizes, allow_negative_indices=False)
        return part.reshape(sizes[-3:]).mT

    def indices(self, axis: int) -> Array:
        axis -= len(self.shape) if axis >= 0 else 0
        if axis < _HEADS:
            return self.start(axis)
        shape = [self.sizes[axis] if a == axis else 1 for a in (_HEADS, _KEYS, _QUERIES)]
        return self.start(axis) + lax.iota(np.int32, self.sizes[axis]).reshape(shape)

    def start(self, axis: int) -> Array:
        """Return where the tile starts along an axis of the scores."""
        return jnp.minimum(self.due[axis], self.shape[axis] - self.sizes[axis])

    def without_overlap(self, x: Array, *axes: int) -> Array:
        """Return `x` with zeros for the scores that an earlier tile along `axes` has covered."""
        for axis in axes:
            if self.shape[axis] % self.sizes[axis]:
                x = jnp.where(self.indices(axis) >= self.due[axis], x, 0)
        return x

    def rows(self, flat: Array, axis: int) -> Array:
        """Return `(heads, tokens, depth)` from a `_flat` array whose tokens lie along `axis`."""
        rows = self._stored_rows(flat, axis)
        return jnp.broadcast_to(rows, (self.sizes[_HEADS], *rows.shape[1:]))

    def with_rows(self, flat: Array, axis: int, rows: Array) -> Array:
        """Return `flat` with `rows` in place of this tile's part."""
        starts, sizes = self._window_of_rows(flat, axis)
        rows = rows.reshape(sizes)
        return lax.dynamic_update_slice(flat, rows, starts, allow_negative_indices=False)

    def plus_rows(self, flat: Array, axis: int, rows: Array) -> Array:
        """Return `flat` with `rows` added to this tile's part. Heads that share a part all add."""
        old = self._stored_rows(flat, axis)
        return self.with_rows(flat, axis, sum(rows, old) if len(old) < len(rows) else old + rows)

    def _window(self, shape: Shape) -> tuple[list[Any], list[int]]:
        """Return the starts and sizes in an array that broadcasts against the first axes."""
        starts = [self.start(a) if size > 1 else np.int32(0) for a, size in enumerate(shape)]
        return starts, [self.sizes[a] if size > 1 else 1 for a, size in enumerate(shape)]

    def _window_of_rows(self, flat: Array, axis: int) -> tuple[list[Any], list[int]]:
        (starts, sizes), depth = self._window(flat.shape[:-1]), flat.shape[-1] // self.shape[axis]
        return [*starts, self.start(axis) * depth], [*sizes, self.sizes[axis] * depth]

    def _stored_rows(self, flat: Array, axis: int) -> Array:
        starts, sizes = self._window_of_rows(flat, axis)
        part = lax.dynamic_slice(flat, starts, sizes, allow_negative_indices=False)
        return part.reshape(sizes[-2], self.sizes[axis], -1)


def _flat(x: Array) -> Array:
    """Merge the tokens with the depth. XLA would transpose all of `x` to suit a transposed tile."""
    return x.astype(np.float32).reshape(*x.shape[:-2], -1)


def _copied_out(rows: Array) -> Array:
    """Copy a tile's rows out before they are transposed. Doing both at once is slower."""
    return lax.optimization_barrier(rows)


def _over_keys(reduce: Callable[..., Array], x: Array) -> Array:
    """Reduce a tile in two short stages, so that XLA does not store `x` for the first."""
    heads, _, queries = x.shape
    groups = reduce(x.reshape(heads, -1, _VECTOR, queries), 2)
    return reduce(lax.optimization_barrier(groups), 1, keepdims=True)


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


def _staged(stages: Sequence[Stage], tile: _Tile, fences: Fences, x: Array) -> Array:
    """Apply `stages`. The fences give every reader of a score, in both passes, the same bits."""
    for stage in stages:
        x = fences.hidden(stage(x, tile))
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


def _along_strip(
    form: Form,
    tiling: _Tiling,
    first: _Tile,
    could_count: Callable[[Any], Array],
    visit: Callable[[Array, Any], Any],
    state: Any,
) -> Any:
    """Return `state` after `visit(column, state)` for each tile that matters in `first`'s strip."""
    count, causal = tiling.tiles_in_a_strip, _causal(form)
    if causal is None:
        return lax.fori_loop(np.int32(0), np.int32(count), visit, state)
    last_key = first.start(_QUERIES) + (tiling.sizes[_QUERIES] - 1 + causal.offset)

    def is_due(carry: tuple[Array, Any]) -> Array:
        column, state = carry
        return (column < count) & ((column * tiling.sizes[_KEYS] <= last_key) | could_count(state))

    return lax.while_loop(is_due, lambda c: (c[0] + 1, visit(*c)), (jnp.int32(0), state))[1]


def _is_near(hidden: Array, maxima: Array) -> Array:
    """Whether a score of `hidden` would have a probability above 0 for some query, or is NaN."""
    return _reduced(lax.bitwise_or, ~(hidden - maxima < _UNDERFLOW), False)


def _one_replica_at_a_time(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Mapped over a fold, a loop whose length is not known would copy its state at every turn."""

    @functools.wraps(kernel)
    def compute(*arrays: Array, form: Form, **attrs: Any) -> Any:
        return jax.custom_batching.sequential_vmap(lambda *xs: kernel(form, *xs))(*arrays)

    return compute


@primitive
@_one_replica_at_a_time
def _blockwise_attention(form: Form, *operands: Array) -> tuple[Array, ...]:
    """Return the result, and then the residuals.

    They are the result in float32, each query's maximum and reciprocal sum, and the bound on the
    hidden scores.
    """
    (query, key, value), sides = (x.astype(np.float32) for x in operands[:3]), operands[3:]
    tiling, fences = _Tiling(form.shape), Fences.make()
    hidden = _highest_hidden_score(form, query, key, value, sides)
    (heads, rows, _), depth = tiling.sizes[-3:], value.shape[-1]
    query, key, value = map(_flat, (query, key, value))

    def strip(number: Array, results: tuple[Array, ...]) -> tuple[Array, ...]:
        first = tiling.tile(number, 0, sides)
        queries = first.rows(query, _QUERIES).mT

        def visit(column: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            tile, (earlier, sums, mixed) = tiling.tile(number, column, sides), state
            scores = _staged(form.on_scores, tile, fences, tile.rows(key, _KEYS) @ queries)
            maxima = jnp.maximum(earlier, _over_keys(jnp.max, scores))
            powers = tile.without_overlap(_exp(scores - maxima), _KEYS)
            weights = _staged(form.on_probabilities, tile, fences, powers)
            decay = jnp.exp(earlier - maxima)
            sums = sums * decay + _over_keys(jnp.sum, powers)
            return maxima, sums, mixed * decay + _copied_out(tile.rows(value, _KEYS)).mT @ weights

        # The maxima start finite, so that a tile whose scores are all -inf adds zeros.
        lowest = jnp.full((heads, 1, rows), np.finfo(np.float32).min)
        start = lowest, jnp.zeros_like(lowest), jnp.zeros((heads, depth, rows), np.float32)
        maxima, sums, mixed = _along_strip(
            form, tiling, first, lambda state: _is_near(hidden, state[0]), visit, start
        )
        reciprocals = jnp.where(sums == 0, form.empty_rows, 1 / sums)
        parts = mixed * reciprocals, jnp.concatenate([maxima, reciprocals], 1)
        return tuple(
            first.with_rows(x, _QUERIES, part.mT) for x, part in zip(results, parts, strict=True)
        )

    empty = tuple(_flat(jnp.zeros((*form.shape[:-1], size))) for size in (depth, 2))
    result, statistics = lax.fori_loop(0, tiling.strips, strip, empty)
    return (
        result.reshape(*form.shape[:-1], depth).astype(form.dtype._native),
        result,
        statistics,
        hidden,
    )


@primitive
@_one_replica_at_a_time
def _blockwise_attention_grad(
    form: Form, grad: Array, result: Array, statistics: Array, hidden: Array, *operands: Array
) -> tuple[Array, ...]:
    grad, query, key, value = map(_flat, (grad, *operands[:3]))
    tiling, fences, sides = _Tiling(form.shape), Fences.make(), operands[3:]

    def strip(number: Array, grads: tuple[Array, ...]) -> tuple[Array, ...]:
        first = tiling.tile(number, 0, sides)
        maxima, reciprocals = jnp.split(first.rows(statistics, _QUERIES).mT, 2, axis=1)
        # Dividing the gradient by the sums saves dividing every power.
        q, g = first.rows(query, _QUERIES), first.rows(grad, _QUERIES) * reciprocals.mT
        # This is the softmax gradient's sum over the keys, with the two products swapped.
        means = _reduced(lax.add, g * first.rows(result, _QUERIES), 0, [2])[:, None]
        q_t, g_t = q.mT, g.mT
        is_near = _is_near(hidden, jnp.where(jnp.isfinite(means), maxima, np.nan))

        def visit(column: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            tile, (dq_t, dk, dv) = tiling.tile(number, column, sides), state
            on_scores = functools.partial(_staged, form.on_scores, tile, fences)
            on_powers = functools.partial(_staged, form.on_probabilities, tile, fences)
            keys = _copied_out(tile.rows(key, _KEYS))
            scores, to_products = jax.vjp(on_scores, keys @ q_t)
            powers = tile.without_overlap(_exp(scores - maxima), _QUERIES, _KEYS)
            weights, to_powers = jax.vjp(on_powers, powers)
            (d_powers,) = to_powers(tile.rows(value, _KEYS) @ g_t)
            (d_products,) = to_products(powers * (d_powers - means))
            return (
                dq_t + keys.mT @ d_products,
                tile.plus_rows(dk, _KEYS, d_products @ q),
                tile.plus_rows(dv, _KEYS, weights @ g),
            )

        start = jnp.zeros_like(q_t), *grads[1:]
        dq_t, dk, dv = _along_strip(form, tiling, first, lambda state: is_near, visit, start)
        return first.plus_rows(grads[0], _QUERIES, dq_t.mT), dk, dv

    grads = lax.fori_loop(0, tiling.strips, strip, tuple(map(jnp.zeros_like, (query, key, value))))
    return tuple(g.reshape(x.shape).astype(x.dtype) for g, x in zip(grads, operands, strict=False))


def _pays(form: Form, depth: int) -> bool:
    """Whether storing the scores would cost more than computing them twice, as measured."""
    return form.shape[_KEYS] >= max(_BLOCK, depth * (4 if _causal(form) else 8))


def _prepare(form: Form, operands: Sequence[Spec], has_gradient: bool) -> list[Spec]:
    *batch, queries, keys = form.shape
    depth = max(spec.shape[-1] for spec in operands[:3])
    if not all(math.prod(spec.shape) for spec in operands[:3]):
        raise NoMatch("its heads are empty")
    if not _pays(form, depth):
        raise NoMatch(f"with {keys} keys of depth {depth}, storing the scores is as fast")
    shapes = [(*batch, queries * size) for size in (operands[2].shape[-1], 2)]
    return [Spec(shape, dtypes.float32) for shape in (*shapes, ())]


KERNEL = Kernel(
    _blockwise_attention,
    _blockwise_attention_grad,
    _prepare,
    fewest_tokens=128,
    fewest_scores=2**20,
)
