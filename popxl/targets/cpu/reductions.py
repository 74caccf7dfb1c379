"""Reductions in the forms for which XLA generates vector code.

XLA stores all the terms of a long reduction, as float32, and then combines them one at a time.
Here each stage is a kernel that computes its own terms, and leaves few for the next:

| Reduced axis | One stage |
|---|---|
| the last, if it is long | a loop over each row, or over each block of a very long one |
| any other | a few rows at a time, written out, in a loop along those rows |
| a short first one | its two halves |
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from popxl.lowering.kernel import Kernel
from popxl.lowering.replicas import exchanges, sum_hoisting
from popxl.ops._shared.precision import extreme, widened
from popxl.targets.cpu.halves import disguised
from popxl.targets.cpu.tuning import TUNING
from popxl.xla.primitives import REDUCE_MAX, REDUCE_MIN, REDUCE_SUM, names

# XLA computes up to this many terms in the kernel that combines them.
_FUSED_TERMS = 32


class _Kind(NamedTuple):
    """A way to combine terms. `identity` takes their dtype."""

    reduce: Callable[[Array, Sequence[int]], Array]
    combine: Callable[[Array, Array], Array]
    identity: Callable[[np.dtype], np.ndarray]


_KINDS = {
    "add": _Kind(lax.reduce_sum, jnp.add, functools.partial(np.zeros, ())),
    "mul": _Kind(lax.reduce_prod, jnp.multiply, functools.partial(np.ones, ())),
    "min": _Kind(lax.reduce_min, jnp.minimum, functools.partial(extreme, lowest=False)),
    "max": _Kind(lax.reduce_max, jnp.maximum, functools.partial(extreme, lowest=True)),
}


def _by_halves(x: Array, *, kind: str) -> Array:
    """Combine the two halves of the first axis until one row is left. XLA fuses all of that."""
    while len(x) > 1:
        half = len(x) // 2
        combined = _KINDS[kind].combine(x[:half], x[half : 2 * half])
        x = jnp.concatenate([combined, x[-1:]]) if len(x) % 2 else combined
    return x[0]


def _in_one_loop(x: Array, kind: _Kind) -> Array:
    """Reduce the last axis. XLA leaves a reduction in one piece if it has a second result."""
    start = kind.identity(x.dtype)
    result, unchanged = lax.reduce(
        (x, jnp.full_like(x, start)),
        (start, start),
        lambda a, b: (kind.combine(a[0], b[0]), a[1]),
        [x.ndim - 1],
    )
    return kind.combine(result, unchanged)


def _by_blocks(x: Array, kind: _Kind) -> Array:
    """Reduce each block of the last axis. Short blocks keep the error of a sum small."""
    length, longest = x.shape[-1], TUNING.longest_loop
    size = next((n for n in range(longest, longest // 8, -1) if length % n == 0), longest)
    if length <= longest:
        return _in_one_loop(x, kind)[..., None]
    whole, rest = jnp.split(x, [length - length % size], -1)
    blocks = _in_one_loop(whole.reshape(*x.shape[:-1], -1, size), kind)
    return jnp.concatenate([blocks, _by_blocks(rest, kind)], -1) if rest.size else blocks


def _by_rows(x: Array, axis: int, kind: _Kind, terms: int) -> Array:
    """Shorten an axis by a factor of about `terms`, taking enough rows as one to fill a vector."""
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    together = min(-(-TUNING.lanes // math.prod(after)), length // 2)
    terms = min(terms, length // together)
    whole, rest = jnp.split(x, [length - length % (terms * together)], axis)
    groups = whole.reshape(*before, -1, terms, together * math.prod(after))
    partial = kind.reduce(groups, [axis + 1]).reshape(*before, -1, *after)
    return jnp.concatenate([lax.optimization_barrier(partial), rest], axis)


def _in_stages(x: Array, axes: Sequence[int], kind: str, terms: int) -> Array:
    """Reduce `x`, in which no two neighbouring axes are both reduced or both kept."""
    last, how = x.ndim - 1, _KINDS[kind]
    if kind == "add" and list(axes) == [0] and last and len(x) <= TUNING.short_axis:
        return _by_halves(x, kind=kind)
    if x.size < TUNING.large_array or (len(axes) == 1 and x.shape[axes[0]] <= _FUSED_TERMS):
        return how.reduce(x, axes)
    if last in axes and x.shape[last] >= TUNING.shortest_loop:
        x = lax.optimization_barrier(_by_blocks(x, how))
    else:
        x = _by_rows(x, axes[0], how, terms)
    return _in_fewest_axes(x, axes, kind, _FUSED_TERMS)


def _in_fewest_axes(x: Array, axes: Sequence[int], kind: str, terms: int) -> Array:
    """Reduce `x`, having merged each run of axes that are all reduced, or all kept."""
    sized = [(axis in axes, size) for axis, size in enumerate(x.shape) if size > 1]
    runs = [
        (is_reduced, math.prod(size for _, size in run))
        for is_reduced, run in itertools.groupby(sized, key=lambda pair: pair[0])
    ]
    shape = [size for axis, size in enumerate(x.shape) if axis not in axes]
    if merged := [axis for axis, (is_reduced, _) in enumerate(runs) if is_reduced]:
        x = _in_stages(x.reshape([size for _, size in runs]), merged, kind, terms)
    return x.reshape(shape)


def reduced(x: Array, *, axes: Sequence[int], kind: str, **_: Any) -> Array:
    """Return `x`, combined along `axes` by "add", "mul", "min" or "max"."""
    terms = widened(x)
    if kind in ("min", "max") and terms.dtype == np.float32 and x.size >= TUNING.large_array:
        terms = disguised(terms)
    return _in_fewest_axes(terms, axes, kind, TUNING.unrolled_terms).astype(x.dtype)


def _is_of_reals(x: Array, **attrs: Any) -> bool:
    return x.size > 0 and x.dtype.kind not in "bc"


def _running_sums(x: Array, axis: int, **_: Any) -> Array:
    """Sum within short blocks, and add to each block the running sum of those before it."""
    length, size, width = x.shape[axis], 8, math.prod(x.shape[axis + 1 :])
    if width < TUNING.lanes and width > 1:
        return jnp.moveaxis(_running_sums(jnp.moveaxis(x, axis, -1), x.ndim - 1), -1, axis)
    is_short = length < (TUNING.long_running_sum if width == 1 else size)
    if is_short or x.size < TUNING.long_running_sum:
        return lax.cumsum(x, axis)
    # The barriers keep other work from being fused into the sums, which would make them scalar.
    rows, whole = lax.optimization_barrier(x.reshape(-1, length, width)), length - length % size
    blocks = rows[:, :whole].reshape(len(rows), -1, size, width)
    # With a 0 in front, each block gets the sum of those before it, and the rest gets that of all.
    totals = jnp.pad(blocks.sum(2, x.dtype), [(0, 0), (1, 0), (0, 0)])
    before, place = lax.optimization_barrier(_running_sums(totals, 1)), lax.iota(jnp.int32, size)
    terms = [jnp.where(place[:, None] >= i, blocks[:, :, i, None], 0) for i in range(size)]
    sums = lax.optimization_barrier(functools.reduce(jnp.add, terms) + before[:, :-1, None])
    rest = lax.optimization_barrier(lax.cumsum(rows[:, whole:], 1) + before[:, -1:])
    return jnp.hstack([sums.reshape(-1, whole, width), rest]).reshape(x.shape)


_PRIMITIVES = {
    REDUCE_SUM: "add",
    names("reduce_prod")[0]: "mul",
    REDUCE_MAX: "max",
    REDUCE_MIN: "min",
}
KERNELS = [
    *(
        Kernel(name, functools.partial(reduced, kind=kind), _is_of_reals)
        for name, kind in _PRIMITIVES.items()
    ),
    Kernel(names("cumsum")[0], _running_sums, lambda x, axis, reverse: x.size and not reverse),
    *(
        Kernel(op, functools.partial(op.compute, reduce=_by_halves))
        for op in (exchanges.REDUCE_STACK, exchanges.REDUCE_IN_FOLD, sum_hoisting.SUM_OF_RESULTS)
    ),
]
