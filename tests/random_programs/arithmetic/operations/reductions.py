"""Reductions, which keep their axes. The generator removes those with a `reshape`."""

import functools
import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from popxl import ops
from tests.random_programs.arithmetic import bounds as b
from tests.random_programs.arithmetic.bounds import ONE, TWO, ZERO, exactly, roughly
from tests.random_programs.arithmetic.operations.elementwise import exp
from tests.random_programs.arithmetic.operations.movements import moved, moved_back
from tests.random_programs.arithmetic.operations.row import (
    Operation,
    arithmetic,
    only,
    product,
    quotient,
    summation,
)


def _shifted(axes):
    return tuple(axis + 1 for axis in axes)


def _adding(array, axes):
    return array.sum(_shifted(axes), keepdims=True)


def summed(x, axes, dtype="float32"):
    return b.total(x, functools.partial(_adding, axes=axes), dtype)


def _count(x, axes):
    return exactly(math.prod(x.shape[axis] for axis in _shifted(axes)))


def greatest(x, axes):
    return b.largest(x, _shifted(axes))


def _softmax(x, axes):
    powers = exp(roughly(b.sub(x, greatest(x, axes)), 1))
    return quotient(powers, summed(powers, axes))


def _has_its_max(t, axes):
    """Two kernels read `t`, and find a match only if they see the same bits."""
    matches = ops.equal(t, ops.max(t, axes, keepdims=True))
    return ops.max(ops.cast(matches, t.dtype), axes, keepdims=True)


def _keeping(function):
    return lambda x, axes: function(x, axes, keepdims=True)


def _running(array, axis):
    return array.cumsum(axis + 1)


def _running_backwards(array, axis):
    return np.flip(_running(np.flip(array, axis + 1), axis), axis + 1)


def transposed(x):
    return x.map(lambda array: array.swapaxes(-1, -2))


def _matmul_gradients(g, y, p, q, dtype):
    return [b.matmul(g, transposed(q), dtype), b.matmul(transposed(p), g, dtype)]


def _windows(array, *, kernel_size, stride, padding):
    padded = np.pad(array, [(0, 0)] * 3 + list(zip(padding[:2], padding[2:], strict=True)))
    return sliding_window_view(padded, kernel_size, (3, 4))[..., :: stride[0], :: stride[1], :, :]


def pooling(build, reduce, gradient, padding):
    """`reduce` and `gradient` get each window as the last two axes, with its number of elements."""

    def windows(x, attrs):
        move = functools.partial(_windows, **attrs)
        count = exactly(_adding(move(np.ones(x.shape)), (4, 5)))
        return move, moved(x, move, padding), count

    def bounds(x, **attrs):
        return reduce(*windows(x, attrs)[1:]).map(lambda array: array[..., 0, 0])

    def gradients(g, y, x, **attrs):
        move, *window = windows(x, attrs)
        return [moved_back(gradient(g.map(lambda a: a[..., None, None]), *window), x, move)]

    return Operation(build, bounds, gradients)


REDUCTIONS = {
    "sum": summation(_keeping(ops.sum), summed, lambda g, y, x, axes, dtype: [g], _adding),
    "mean": summation(
        _keeping(ops.mean),
        lambda x, axes, dtype: quotient(summed(x, axes, dtype), _count(x, axes), dtype),
        lambda g, y, x, axes, dtype: [quotient(g, _count(x, axes), dtype)],
    ),
    "sumsquare": arithmetic(
        _keeping(ops.sumsquare),
        lambda x, axes: summed(product(x, x), axes),
        lambda g, y, x, axes: [b.either(product(g, product(x, TWO)), product(g, x, TWO))],
        lambda x, axes: _adding(x * x, axes),
    ),
    "max": Operation(
        _keeping(ops.max),
        greatest,
        lambda g, y, x, axes: [only(b.is_largest(x, _shifted(axes)), g)],
    ),
    "min": Operation(
        _keeping(ops.min),
        lambda x, axes: b.negate(greatest(b.negate(x), axes)),
        lambda g, y, x, axes: [only(b.is_largest(b.negate(x), _shifted(axes)), g)],
    ),
    "has_its_max": Operation(_has_its_max, lambda x, axes: b.sub(ONE, b.isnan(greatest(x, axes)))),
    "softmax": arithmetic(
        lambda x, axes: ops.softmax(x, axes[0], flatten=len(axes) > 1),
        _softmax,
        lambda g, y, x, axes: [product(y, roughly(b.sub(g, summed(product(g, y), axes))))],
    ),
    "cumsum": summation(
        lambda x, axis: ops.cumsum(x, axis),
        lambda x, axis, dtype: b.total(x, functools.partial(_running, axis=axis), dtype),
        lambda g, y, x, axis, dtype: [
            b.total(g, functools.partial(_running_backwards, axis=axis), dtype)
        ],
        _running,
    ),
    "matmul": summation(ops.matmul, b.matmul, _matmul_gradients, np.matmul),
    "max_pool": pooling(
        ops.max_pool,
        lambda x, count: greatest(x, (4, 5)),
        lambda g, x, count: only(b.is_largest(x, (5, 6)), g),
        exactly(-np.inf),
    ),
    "average_pool": pooling(
        ops.average_pool,
        lambda x, count: quotient(summed(x, (4, 5)), count),
        lambda g, x, count: quotient(g, count),
        ZERO,
    ),
}
