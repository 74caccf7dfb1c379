"""Ops that move elements. Each is a NumPy function, which is applied to the elements' numbers."""

import functools

import numpy as np

import popxl
from popxl import ops
from tests.random_programs.arithmetic import bounds as b
from tests.random_programs.arithmetic.bounds import ZERO
from tests.random_programs.arithmetic.operations.row import (
    Operation,
)


def _numbers(x, move):
    """The elements are numbered from 1, and 0 stands for padding."""
    return move(np.arange(1, x.low.size + 1).reshape(x.shape))


def moved(x, move, padding=ZERO):
    numbers = _numbers(x, move)
    return b.Bounds(*(np.append(*pair)[numbers] for pair in zip(padding, x, strict=True)))


def moved_back(grad, x, move):
    numbers = _numbers(x, move)

    def summing(array):
        weights = np.broadcast_to(array, numbers.shape).ravel()
        return np.bincount(numbers.ravel(), weights, x.low.size + 1)[1:].reshape(x.shape)

    return b.total(grad, summing)


def movement(build, move):
    return Operation(
        build,
        lambda x, **attrs: moved(x, functools.partial(move, **attrs)),
        lambda g, y, x, **attrs: [moved_back(g, x, functools.partial(move, **attrs))],
    )


def _along(axis, index):
    return (*[slice(None)] * (axis + 1), index)


def _concat(x, y, *, axis):
    return b.Bounds(*(np.concatenate(pair, axis + 1) for pair in zip(x, y, strict=True)))


def _concat_gradients(g, y, p, q, *, axis):
    parts = slice(p.shape[axis + 1]), slice(p.shape[axis + 1], None)
    return [g.map(lambda a, part=part: a[_along(axis, part)]) for part in parts]


def _indices(count, below):
    return (np.arange(count, dtype=np.int64) ** 2 % below).astype(np.int32)


MOVEMENTS = {
    "reshape": movement(ops.reshape, lambda a, shape: a.reshape(len(a), *shape)),
    "transpose": movement(
        ops.transpose, lambda a, permutation: a.transpose(0, *(i + 1 for i in permutation))
    ),
    "slice": movement(
        ops.slice, lambda a, axis, start, step: a[_along(axis, slice(start, None, step))]
    ),
    "pad": movement(ops.pad, lambda a, pad_width: np.pad(a, [(0, 0), *pad_width])),
    "gather": movement(
        lambda x, axis, count: ops.gather(x, popxl.constant(_indices(count, x.shape[axis])), axis),
        lambda a, axis, count: a.take(_indices(count, a.shape[axis + 1]), axis + 1),
    ),
    "concat": Operation(lambda x, y, axis: ops.concat([x, y], axis), _concat, _concat_gradients),
}
