"""Collectives. `group` gives the number of each replica's group."""

import functools

import numpy as np

import popxl
from popxl.ops import collectives
from tests.random_programs.arithmetic import bounds as b
from tests.random_programs.arithmetic.bounds import exactly
from tests.random_programs.arithmetic.operations.movements import moved
from tests.random_programs.arithmetic.operations.reductions import greatest
from tests.random_programs.arithmetic.operations.row import (
    Operation,
    quotient,
    summation,
)


def _members(array, group):
    """Return for each replica the arrays of its group's members, along a new second axis."""
    return array[[np.flatnonzero(np.equal(group, own)) for own in group], ...]


def _own(array, group):
    """Return each replica's entry along the second axis."""
    ranks = [group[:replica].count(own) for replica, own in enumerate(group)]
    return array[np.arange(len(group)), ranks]


def _all_reduce(x, *, reduction, group, dtype):
    stack = x.map(functools.partial(_members, group=group))
    if reduction == "max":
        return greatest(stack, (0,)).map(lambda array: array[:, 0])
    total = b.total(stack, lambda array: array.sum(1), dtype, may_be_scaled=True)
    return total if reduction == "add" else quotient(total, exactly(group.count(0)), dtype)


def _all_reduce_integers(x, *, reduction, group):
    return {"add": np.sum, "max": np.max}[reduction](_members(x, group), 1)


def _own_piece(array, group):
    rows, members = array.reshape(len(array), -1), group.count(0)
    padded = np.pad(rows, [(0, 0), (0, -rows.shape[1] % members)])
    return _own(padded.reshape(len(array), members, -1), group)


def _all_gather_gradients(g, y, x, *, group, grad):
    if grad == "sum":
        g = _all_reduce(g, reduction="add", group=group, dtype="float32")
    return [g.map(functools.partial(_own, group=group))]


def _grouped(function, **fixed):
    def build(x, *, group, reduction=None, **attrs):
        grouping = popxl.gir().replica_grouping_from_assignments(group)
        attrs |= {"op": reduction} if reduction else {}
        return function(x, group=grouping, **fixed, **attrs)

    return build


COLLECTIVES = {
    "all_reduce": summation(
        _grouped(collectives.replicated_all_reduce),
        _all_reduce,
        lambda g, y, x, **attrs: [_all_reduce(g, **attrs)],
        _all_reduce_integers,
    ),
    "reduce_scatter": summation(
        _grouped(collectives.replicated_reduce_scatter),
        lambda x, group, **attrs: moved(
            _all_reduce(x, group=group, **attrs), lambda a: _own_piece(a, group)
        ),
        None,
        lambda x, reduction, group: _own_piece(
            _all_reduce_integers(x, reduction=reduction, group=group), group
        ),
    ),
    "all_gather": Operation(
        _grouped(collectives.replicated_all_gather, output_shape="new_axis"),
        lambda x, group, grad: x.map(functools.partial(_members, group=group)),
        _all_gather_gradients,
    ),
}
