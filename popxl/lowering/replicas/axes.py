"""The array that holds a value which varies along some axes of the fold.

It has one extra first axis, with a row for each combination of those axes' digits. With 8 data x 2
tensor replicas, a weight has 2 rows, an all-reduced activation 8, and an input 16. Rows follow the
axes' `order`, so they need not be in the order of the replicas.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from popxl.core.op import OpTable
from popxl.ssa.ir import Axes, FoldAxis, Temp, Varying, union

LOOPED = OpTable[bool]()
# Declares that an op is to be `looped` over the fold, and not `mapped`.
one_replica_at_a_time = LOOPED.declare(True)


def rows(axes: Axes) -> int:
    """Return the number of distinct values."""
    return math.prod(axis.size for axis in axes)


def leading_shape(axes: Axes) -> tuple[int, ...]:
    """Return what an array's shape has before one replica's."""
    return (rows(axes),) if axes else ()


def array_shape(temp: Temp) -> tuple[int, ...]:
    """Return the shape of the array that holds `temp` on one device."""
    return leading_shape(temp.varying) + temp.shape


def holders(axes: Axes) -> list[int]:
    """Return, for each row, the position in the fold of the first replica that holds it."""
    offsets = (range(0, axis.size * axis.stride, axis.stride) for axis in sorted(axes))
    return list(map(sum, itertools.product(*offsets)))


def row_of(axes: Axes, replica: int) -> int:
    """Return the row that a replica holds."""
    return row_among(sorted(axes), replica)


def row_among(order: Sequence[FoldAxis], replica: int) -> int:
    """Like `row_of`, for rows that follow another order of the axes."""
    row = 0
    for axis in order:
        row = row * axis.size + replica // axis.stride % axis.size
    return row


def by_stride(axes: Axes) -> list[FoldAxis]:
    """Return the order of `axes` that puts rows in the order of the replicas."""
    return sorted(axes, key=lambda axis: -axis.stride)


def regrouped(x: Array, old: Sequence[FoldAxis], *new: Sequence[FoldAxis]) -> Array:
    """Replace the rows of `x`, which follow `old`, by an array axis for each part of `new`.

    Empty parts give no axis. Along an axis that is only in `new`, the value is repeated.
    """
    shape, wanted = x.shape[bool(old) :], [axis for part in new for axis in part]
    if wanted != list(old):
        missing = [axis for axis in wanted if axis not in old]
        x = x.reshape(_sizes(old) + shape)
        x = jnp.broadcast_to(x, _sizes(missing) + x.shape)
        order = [[*missing, *old].index(axis) for axis in wanted]
        x = x.transpose(*order, *range(len(order), x.ndim))
    return x.reshape(tuple(math.prod(_sizes(part)) for part in new if part) + shape)


def repeated(x: Array, old: Axes, new: Axes) -> Array:
    """Return the array of the same value for more axes."""
    return regrouped(x, sorted(old), sorted(new))


def mapped(function: Callable[..., Any], varying: Varying, arrays: Sequence[Array]) -> Any:
    """Apply a function of one replica's arrays once to each distinct combination of rows."""
    if not any(varying):
        return function(*arrays)
    # Neighbouring axes that the same operands vary along need only one `vmap`.
    runs = itertools.groupby(sorted(union(varying)), lambda axis: [axis in own for own in varying])
    levels = [(flags, list(run)) for flags, run in runs]
    for flags, _ in reversed(levels):
        function = jax.vmap(function, [0 if flag else None for flag in flags])
    operands = [
        regrouped(x, sorted(own), *(run for flags, run in levels if flags[i]))
        for i, (x, own) in enumerate(zip(arrays, varying, strict=True))
    ]
    merge = functools.partial(jax.lax.collapse, start_dimension=0, stop_dimension=len(levels))
    return jax.tree.map(merge, function(*operands))


def looped(function: Callable[..., Any], varying: Varying, arrays: Sequence[Array]) -> Any:
    """Like `mapped`, but in a loop over the rows."""

    def for_one_row(own: dict[int, Array]) -> Any:
        return function(*(own.get(i, shared) for i, shared in enumerate(arrays)))

    stacks = {
        i: repeated(x, varying[i], union(varying)) for i, x in enumerate(arrays) if varying[i]
    }
    return jax.lax.map(for_one_row, stacks) if stacks else for_one_row({})


def _sizes(axes: Sequence[FoldAxis]) -> tuple[int, ...]:
    return tuple(axis.size for axis in axes)
