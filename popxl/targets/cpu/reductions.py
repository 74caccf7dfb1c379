"""Reductions in the forms for which XLA generates vector code.

| Reduction | XLA's own code | Here |
|---|---|---|
| over neighbouring axes | walks each result's terms with a stride | the axes are merged |
| an extremum along rows | takes one element at a time, for the sake of NaN | lane by lane |
| a sum along short rows | stores the terms, and then reads them again | lane by lane |
| over a short first axis | is up to 100 times slower than adding its halves | by halves |
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from popxl.lowering.equations import Equation, Operand, PrimitiveRule, plain
from popxl.lowering.replicas import primitives, sum_hoisting
from popxl.ssa.ir import AnyOp
from popxl.targets.cpu.layouts import is_image, remaining_order, transposed

_SHORT = 64
_LANES = 16
_LARGE = 4096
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
    if list(axes) == [0] and len(x) <= _SHORT and x.ndim > 1:
        return _by_halves(x, kind="add")
    for lanes in (_LANES, 2 * _LANES):
        if x.shape[-1] in range(4 * lanes, _FUSED_TERMS * lanes + 1, lanes):
            return _by_lanes(x, axes, lax.reduce_sum, lanes)
    return lax.reduce_sum(x, axes)


def _by_lanes(
    x: Array, axes: Sequence[int], reduce: Callable[..., Array], lanes: int = _LANES
) -> Array:
    last, length = x.ndim - 1, x.shape[-1]
    if last in axes and length >= 2 * lanes and x.size >= _LARGE and x.dtype.kind not in "biu":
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
        x = reduce(_kept_apart(x) if are_merged and x.size >= _LARGE else x, merged)
    return x.reshape(shape)


def _rule_for(reduce: Callable[..., Array]) -> PrimitiveRule:
    def reductions(equation: Equation, operand: Operand) -> Operand | None:
        x, axes = plain(operand), equation.params["axes"]
        if x.size == 0:
            return None
        if not is_image(operand):
            return _in_fewest_axes(x, axes, reduce)
        reduced = _in_fewest_axes(operand.source, [operand.permutation[a] for a in axes], reduce)
        return transposed(reduced, remaining_order(operand, axes))

    return reductions


RULES = {
    "reduce_sum": (_rule_for(_sum),),
    "reduce_max": (_rule_for(functools.partial(_by_lanes, reduce=lax.reduce_max)),),
    "reduce_min": (_rule_for(functools.partial(_by_lanes, reduce=lax.reduce_min)),),
}


def _reducing_by_halves(op: Any) -> AnyOp:
    return replace(op, compute=functools.partial(op.compute, reduce=_by_halves))


REPLACEMENTS: dict[AnyOp, AnyOp] = {
    op: _reducing_by_halves(op)
    for op in (primitives.REDUCE_STACK, primitives.REDUCE_IN_FOLD, sum_hoisting.SUM_OF_RESULTS)
}
