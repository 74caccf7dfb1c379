"""Reductions in the forms for which XLA generates vector code.

| Reduction | XLA's own code | Here |
|---|---|---|
| over neighbouring axes | walks each result's terms with a stride | the axes are merged |
| an extremum along rows | takes one element at a time, for the sake of NaN | lane by lane |
| a sum along short rows | stores the terms, and then reads them again | lane by lane |
| a running sum | has one sum for each element | by blocks |
| over a short first axis | is up to 100 times slower than adding its halves | by halves |
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from popxl.lowering.kernel import Kernel
from popxl.lowering.replicas import exchanges, sum_hoisting
from popxl.targets.cpu.tuning import TUNING
from popxl.xla.primitives import REDUCE_MAX, REDUCE_MIN, REDUCE_SUM, names

# XLA computes up to this many terms in the kernel that adds them.
_FUSED_TERMS = 32
_COMBINE = {"add": jnp.add, "mul": jnp.multiply, "min": jnp.minimum, "max": jnp.maximum}


def _by_halves(x: Array, *, kind: str) -> Array:
    """Combine the two halves of the first axis until one row is left. XLA fuses all of that."""
    while len(x) > 1:
        half = len(x) // 2
        combined = _COMBINE[kind](x[:half], x[half : 2 * half])
        x = jnp.concatenate([combined, x[-1:]]) if len(x) % 2 else combined
    return x[0]


def _kept_apart(x: Array) -> Array:
    """XLA would merge the reshape or the reduction that made `x` with the next reduction."""
    return lax.optimization_barrier(x)


def _sum(x: Array, axes: Sequence[int]) -> Array:
    if x.dtype != jnp.float32:
        return lax.reduce_sum(x, axes)
    if list(axes) == [0] and len(x) <= TUNING.short_axis and x.ndim > 1:
        return _by_halves(x, kind="add")
    for lanes in (TUNING.lanes, 2 * TUNING.lanes):
        if x.shape[-1] in range(4 * lanes, _FUSED_TERMS * lanes + 1, lanes):
            return _by_lanes(x, axes, lax.reduce_sum, lanes)
    return lax.reduce_sum(x, axes)


def _by_lanes(
    x: Array, axes: Sequence[int], reduce: Callable[..., Array], lanes: int = TUNING.lanes
) -> Array:
    last, length = x.ndim - 1, x.shape[-1]
    if (
        last in axes
        and length >= 2 * lanes
        and x.size >= TUNING.large_array
        and x.dtype.kind not in "biu"
    ):
        whole = length - length % lanes
        partial = reduce(x[..., :whole].reshape(*x.shape[:-1], -1, lanes), [last])
        x = jnp.concatenate([_kept_apart(partial), x[..., whole:]], last)
    return reduce(x, axes)


def _in_fewest_axes(x: Array, axes: Sequence[int], reduce: Callable[..., Array]) -> Array:
    """Reduce `x`, having merged each run of axes that are all reduced, or all kept."""
    sized = [(axis in axes, size) for axis, size in enumerate(x.shape) if size > 1]
    runs = [
        (is_reduced, math.prod(size for _, size in run))
        for is_reduced, run in itertools.groupby(sized, key=lambda pair: pair[0])
    ]
    shape = [size for axis, size in enumerate(x.shape) if axis not in axes]
    if merged := [axis for axis, (is_reduced, _) in enumerate(runs) if is_reduced]:
        x = x.reshape([size for _, size in runs])
        are_merged = sum(is_reduced for is_reduced, _ in sized) > len(merged)
        x = reduce(_kept_apart(x) if are_merged and x.size >= TUNING.large_array else x, merged)
    return x.reshape(shape)


def _reduction(x: Array, *, axes: Sequence[int], reduce: Callable[..., Array], **_: Any) -> Array:
    return _in_fewest_axes(x, axes, reduce)


def _running_sums(x: Array, axis: int, **_: Any) -> Array:
    """Sum within short blocks, and add to each block the running sum of those before it."""
    length, size = x.shape[axis], 8
    if length < TUNING.long_running_sum:
        return lax.cumsum(x, axis)
    x = jnp.moveaxis(x, axis, -1)
    # The barriers keep other work from being fused into the sums, which would make them scalar.
    rows, whole = lax.optimization_barrier(x.reshape(-1, length)), length - length % size
    blocks, place = rows[:, :whole].reshape(len(rows), -1, size), lax.iota(jnp.int32, size)
    # With a 0 in front, each block gets the sum of those before it, and the rest gets that of all.
    totals = jnp.pad(blocks.sum(2, x.dtype), [(0, 0), (1, 0)])
    before = lax.optimization_barrier(_running_sums(totals, 1))
    terms = [jnp.where(place >= i, blocks[:, :, i, None], 0) for i in range(size)]
    sums = lax.optimization_barrier(functools.reduce(jnp.add, terms) + before[:, :-1, None])
    rest = lax.optimization_barrier(lax.cumsum(rows[:, whole:], 1) + before[:, -1:])
    return jnp.moveaxis(jnp.hstack([sums.reshape(-1, whole), rest]).reshape(x.shape), -1, axis)


_REDUCE: dict[str, Callable[..., Array]] = {
    REDUCE_SUM: _sum,
    REDUCE_MAX: functools.partial(_by_lanes, reduce=lax.reduce_max),
    REDUCE_MIN: functools.partial(_by_lanes, reduce=lax.reduce_min),
}
KERNELS = [
    *(
        Kernel(name, functools.partial(_reduction, reduce=reduce), lambda x, **attrs: x.size > 0)
        for name, reduce in _REDUCE.items()
    ),
    Kernel(names("cumsum")[0], _running_sums, lambda x, axis, reverse: x.size and not reverse),
    *(
        Kernel(op, functools.partial(op.compute, reduce=_by_halves))
        for op in (exchanges.REDUCE_STACK, exchanges.REDUCE_IN_FOLD, sum_hoisting.SUM_OF_RESULTS)
    ),
]
