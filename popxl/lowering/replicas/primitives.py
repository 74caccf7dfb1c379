"""The primitives through which replicas meet: within a device's fold, and across devices.

`groups` is always an `Assignment`: of the fold's positions, or of the devices.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from popxl.lowering.replicas.placement import AXIS, Placement
from popxl.replica_grouping import Assignment, members_of
from popxl.ssa.ir import Flags, FoldOp, primitive

Reduce = Callable[..., Array]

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


REDUCE_STACK = primitive(_reduce_stack)


def _repeated(x: Array, times: int) -> Array:
    return jnp.broadcast_to(x, (times, *x.shape))


def _rows(x: Array, table: Any) -> Array:
    return x.at[np.asarray(table, np.int32)].get(mode="promise_in_bounds")


TAKE_ROWS = primitive(_rows)


def _size(groups: Assignment) -> int:
    return groups.count(0)


def _varies_between_groups(varying: Flags, *, groups: Assignment, **attrs: Any) -> Flags:
    return (varying[0] and any(groups),)


def _reduce_in_fold(
    varying: Flags, x: Array, *, groups: Assignment, kind: str, reduce: Reduce = reduce_first_axis
) -> Array:
    if not varying[0]:
        if kind == "add":
            return x * np.array(_size(groups)).astype(x.dtype)
        return reduce(_repeated(x, _size(groups)), kind=kind)
    if not any(groups):
        return reduce(x, kind=kind)
    by_rank = _rows(x, np.transpose(members_of(groups)))
    return _rows(reduce(by_rank, kind=kind), groups)


def _gather_in_fold(varying: Flags, x: Array, *, groups: Assignment) -> Array:
    if not varying[0]:
        return _repeated(x, _size(groups))
    members = members_of(groups)
    return _rows(x, [members[group] for group in groups]) if any(groups) else x


REDUCE_IN_FOLD = FoldOp("reduce_in_fold", _reduce_in_fold, _varies_between_groups)
GATHER_IN_FOLD = FoldOp("gather_in_fold", _gather_in_fold, _varies_between_groups)
REPEAT_OVER_FOLD = FoldOp(
    "repeat_over_fold",
    lambda varying, x, *, fold: _repeated(x, fold),
    lambda varying, fold: (True,),
)


def _axis_index_groups(groups: Assignment) -> list[list[int]] | None:
    return [list(members) for members in members_of(groups)] if any(groups) else None


def _sum_across(varying: Flags, x: Array, *, groups: Assignment) -> Array:
    return lax.psum(x, AXIS, axis_index_groups=_axis_index_groups(groups))


def _gather_across(varying: Flags, x: Array, *, groups: Assignment) -> Array:
    return lax.all_gather(
        x, AXIS, axis_index_groups=_axis_index_groups(groups), axis=int(varying[0])
    )


def _scatter_sum_across(varying: Flags, pieces: Array, *, groups: Assignment) -> Array:
    return lax.psum_scatter(
        pieces,
        AXIS,
        axis_index_groups=_axis_index_groups(groups),
        scatter_dimension=int(varying[0]),
    )


def _like_inputs(varying: Flags, **attrs: Any) -> Flags:
    return varying


SUM_ACROSS = FoldOp("sum_across", _sum_across, _like_inputs)
GATHER_ACROSS = FoldOp("gather_across", _gather_across, _like_inputs)
SCATTER_SUM_ACROSS = FoldOp("scatter_sum_across", _scatter_sum_across, _like_inputs)
ACROSS_DEVICES = frozenset({SUM_ACROSS, GATHER_ACROSS, SCATTER_SUM_ACROSS})


def _own_rows(varying: Flags, *, table: tuple[Any, ...], placement: Placement) -> Array:
    rows = np.asarray(table, np.int32)
    by_device = jnp.asarray(rows.reshape(placement.devices, placement.fold, *rows.shape[1:]))
    return by_device[lax.axis_index(AXIS) if placement.devices > 1 else 0]


def _own_row(*, table: tuple[Any, ...], placement: Placement) -> Array:
    return _own_rows((), table=table, placement=placement)[0]


# Each replica's row of a table. Folding swaps in the second if a device's replicas' rows differ.
OWN_ROW = primitive(_own_row)
OWN_ROWS = FoldOp("own_rows", _own_rows, lambda varying, **attrs: (True,))
