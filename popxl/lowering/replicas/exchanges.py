"""The ops through which replicas meet: within a device's fold, and across devices.

Within a fold, a group is all the replicas along some `axes`. Across devices, `groups` says which
group each device is in.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from popxl.lowering.replicas.axes import by_stride, holders, regrouped, repeated, rows
from popxl.lowering.replicas.placement import AXIS, Placement
from popxl.replica_grouping import Assignment, members_of
from popxl.ssa.ir import SHARED, Axes, FoldOp, Varying, internal_op, union
from popxl.xla.types import reinterpreted

Reduce = Callable[..., Array]
Pairs = tuple[tuple[int, int], ...]  # Each is a source and a destination.

_REDUCE = {
    "add": lax.reduce_sum,
    "mul": lax.reduce_prod,
    "min": lax.reduce_min,
    "max": lax.reduce_max,
}


def reduce_first_axis(x: Array, *, kind: str) -> Array:
    """Combine the rows of `x`. The ops that do so take a target's own way as `reduce`."""
    return _REDUCE[kind](x, (0,))


def _reduce_stack(x: Array, *, kind: str, reduce: Reduce = reduce_first_axis) -> Array:
    return reduce(x, kind=kind)


REDUCE_STACK = internal_op(_reduce_stack)


def _rows(x: Array, table: Any) -> Array:
    return x.at[np.asarray(table, np.int32)].get(mode="promise_in_bounds")


TAKE_ROWS = internal_op(_rows)


def _without_axes(varying: Varying, *, axes: Axes, **attrs: Any) -> Varying:
    return (varying[0] - axes,)


def _reduce_in_fold(
    varying: Varying, x: Array, *, axes: Axes, kind: str, reduce: Reduce = reduce_first_axis
) -> Array:
    (own,) = varying
    # Equal terms need not be added one by one.
    stacked = own & axes if kind == "add" else axes
    if stacked:
        x = reduce(regrouped(x, sorted(own), sorted(stacked), sorted(own - axes)), kind=kind)
    return x if stacked == axes else x * np.array(rows(axes - stacked)).astype(x.dtype)


def _gather_in_fold(varying: Varying, x: Array, *, axes: Axes) -> Array:
    (own,) = varying
    return regrouped(x, sorted(own), sorted(own - axes), by_stride(axes))


def _transpose_in_fold(varying: Varying, blocks: Array, rank: Array) -> Array:
    """Swap each replica's position in its group with the second axis of its `blocks`.

    The axes of the group are those that `rank` varies along, and so the result does too.
    """
    own, axes = varying
    members, others = by_stride(axes), sorted(own - axes)
    senders = 1 if others else 0
    x = regrouped(blocks, sorted(own), others, members).swapaxes(senders, senders + 2)
    x = x.reshape(rows(own | axes), *blocks.shape[bool(own) :])
    return regrouped(x, [*others, *members], sorted(own | axes))


REDUCE_IN_FOLD = FoldOp("reduce_in_fold", _reduce_in_fold, _without_axes)
GATHER_IN_FOLD = FoldOp("gather_in_fold", _gather_in_fold, _without_axes)
TRANSPOSE_IN_FOLD = FoldOp(
    "transpose_in_fold", _transpose_in_fold, lambda varying: (union(varying),)
)
REPEAT_OVER_FOLD = FoldOp(
    "repeat_over_fold",
    lambda varying, x, *, axes: repeated(x, varying[0], axes),
    lambda varying, axes: (axes,),
)


def _axis_index_groups(groups: Assignment) -> list[list[int]] | None:
    return [list(members) for members in members_of(groups)] if any(groups) else None


def _sum_across(varying: Varying, x: Array, *, groups: Assignment) -> Array:
    return lax.psum(x, AXIS, axis_index_groups=_axis_index_groups(groups))


def _gather_across(varying: Varying, x: Array, *, groups: Assignment) -> Array:
    return lax.all_gather(
        x, AXIS, axis_index_groups=_axis_index_groups(groups), axis=1 if varying[0] else 0
    )


def _scatter_sum_across(varying: Varying, pieces: Array, *, groups: Assignment) -> Array:
    return lax.psum_scatter(
        pieces,
        AXIS,
        axis_index_groups=_axis_index_groups(groups),
        scatter_dimension=1 if varying[0] else 0,
    )


def _transpose_across(varying: Varying, blocks: Array, *, groups: Assignment) -> Array:
    axis, members = 1 if varying[0] else 0, _axis_index_groups(groups)
    return _moved(blocks, lambda x: lax.all_to_all(x, AXIS, axis, axis, axis_index_groups=members))


def _send_across(varying: Varying, x: Array, *, pairs: Pairs) -> Array:
    return _moved(x, lambda x: lax.ppermute(x, AXIS, pairs))


def _moved(x: Array, move: Callable[[Array], Array]) -> Array:
    """Narrow floats travel as bits: a CPU would widen them, and NCCL has no type for float8."""
    is_narrow = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4
    sent = reinterpreted(x, f"u{x.dtype.itemsize}") if is_narrow else x
    return reinterpreted(move(sent), x.dtype) if x.size else x


def _like_inputs(varying: Varying, **attrs: Any) -> Varying:
    return varying


SUM_ACROSS = FoldOp("sum_across", _sum_across, _like_inputs)
GATHER_ACROSS = FoldOp("gather_across", _gather_across, _like_inputs)
SCATTER_SUM_ACROSS = FoldOp("scatter_sum_across", _scatter_sum_across, _like_inputs)
TRANSPOSE_ACROSS = FoldOp("transpose_across", _transpose_across, _like_inputs)
SEND_ACROSS = FoldOp("send_across", _send_across, _like_inputs)
ACROSS_DEVICES = frozenset(
    {SUM_ACROSS, GATHER_ACROSS, SCATTER_SUM_ACROSS, TRANSPOSE_ACROSS, SEND_ACROSS}
)


def _own_rows(
    varying: Varying, *, table: tuple[Any, ...], placement: Placement, axes: Axes
) -> Array:
    by_replica = np.asarray(table, np.int32)
    by_device = by_replica.reshape(placement.devices, placement.fold, *by_replica.shape[1:])
    device = lax.axis_index(AXIS) if placement.devices > 1 else 0
    return jnp.asarray(by_device[:, holders(axes)])[device]


def _own_row(*, table: tuple[Any, ...], placement: Placement) -> Array:
    return _own_rows((), table=table, placement=placement, axes=SHARED)[0]


# Each replica's row of a table. Folding swaps in the second if a device's replicas' rows differ.
OWN_ROW = internal_op(_own_row)
OWN_ROWS = FoldOp("own_rows", _own_rows, lambda varying, *, axes, **attrs: (axes,))
