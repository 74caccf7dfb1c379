"""Each op as popxl builds it, and as the oracle computes it and its gradient.

The oracle's arrays have the replicas as their first axis, and the operands of an elementwise op
have one rank. Attributes number the axes as popxl does.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import popxl
from popxl import ops
from popxl.ops import collectives
from tests.random_programs.arithmetic import bounds as b
from tests.random_programs.arithmetic.bounds import ONE, TWO, ZERO, exactly, roughly


class Operation(NamedTuple):
    """One row of the table.

    Attributes:
        build: From tensors and attributes to a tensor.
        bounds: From the operands' bounds and the attributes to the result, not yet rounded.
        gradients: From `(grad, result, *operands, **attrs)` to a term for each operand, or None.
        integers: The op on int64 arrays, if `bounds` does not serve for integers.
        is_arithmetic: It may take and give more precision than its dtype has.
    """

    build: Callable
    bounds: Callable
    gradients: Callable | None = None
    integers: Callable | None = None
    is_arithmetic: bool = False


def arithmetic(*fields):
    return Operation(*fields, is_arithmetic=True)


def product(*factors):
    return functools.reduce(lambda x, y: roughly(b.mul(x, y)), factors)


def quotient(x, y):
    return roughly(b.div(x, y))


def only(condition, grad):
    return b.where(condition, grad, ZERO)


# Elementwise ops


def exp(x):
    return roughly(b.monotonic(np.exp, x), 8)


def log(x):
    return roughly(b.of_positive(np.log, x), 8)


def sign(x):
    return b.with_either_zero(b.sub(b.greater(x, ZERO), b.greater(ZERO, x)))


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _gelu(x):
    return x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))


def smooth_op(build, function):
    def slope(x):
        return (function(x + 1e-5) - function(x - 1e-5)) / 2e-5

    def gradients(g, y, x):
        # The gradient has several terms, any of which may leave the range of float32.
        term = roughly(b.mul(g, b.smooth(slope, x)), absolute=1e-30)
        return [b.pick(b.magnitude(g).high > 1e25, b.ANYTHING, term)]

    return arithmetic(build, functools.partial(b.smooth, function), gradients)


def _truncating_div(x, y):
    return np.where(y == 0, np.nan, np.trunc(x / y))


def _scaled_add(x, y, *, factors):
    terms = [product(t, exactly(np.float32(c))) for t, c in zip((x, y), factors, strict=True)]
    return roughly(b.add(*terms))


ELEMENTWISE = {
    "add": arithmetic(ops.add, b.add, lambda g, y, p, q: [g, g], np.add),
    "sub": arithmetic(ops.sub, b.sub, lambda g, y, p, q: [g, b.negate(g)], np.subtract),
    "mul": arithmetic(
        ops.mul, b.mul, lambda g, y, p, q: [product(g, q), product(g, p)], np.multiply
    ),
    "div": arithmetic(
        ops.div,
        b.div,
        lambda g, y, p, q: [quotient(g, q), b.negate(product(quotient(g, q), quotient(p, q)))],
        _truncating_div,
    ),
    "scaled_add": arithmetic(
        lambda x, y, factors: ops.scaled_add(x, y, *factors),
        _scaled_add,
        lambda g, y, p, q, factors: [product(g, exactly(np.float32(c))) for c in factors],
    ),
    "maximum": Operation(
        ops.maximum,
        b.maximum,
        lambda g, y, p, q: [only(b.at_least(p, q), g), only(b.at_least(q, p), g)],
    ),
    "minimum": Operation(
        ops.minimum,
        b.minimum,
        lambda g, y, p, q: [only(b.at_least(q, p), g), only(b.at_least(p, q), g)],
    ),
    "negate": Operation(ops.negate, b.negate, lambda g, y, x: [b.negate(g)]),
    "abs": Operation(
        ops.abs, b.magnitude, lambda g, y, x: [b.mul(g, b.where(b.isnan(x), x, sign(x)))]
    ),
    "relu": Operation(
        ops.relu, lambda x: b.maximum(x, ZERO), lambda g, y, x: [only(b.greater(y, ZERO), g)]
    ),
    "clip": Operation(
        lambda x: ops.clip(x, 1, 6),
        lambda x: b.minimum(b.maximum(x, ONE), exactly(6)),
        lambda g, y, x: [b.where(b.equal(y, ONE), ZERO, b.where(b.equal(y, exactly(6)), ZERO, g))],
    ),
    "sign": Operation(ops.sign, sign),
    "floor": Operation(ops.floor, functools.partial(b.monotonic, np.floor)),
    "exp": arithmetic(ops.exp, exp, lambda g, y, x: [product(g, y)]),
    "log": arithmetic(ops.log, log, lambda g, y, x: [quotient(g, x)]),
    "sqrt": arithmetic(
        ops.sqrt,
        functools.partial(b.of_positive, np.sqrt),
        lambda g, y, x: [quotient(g, b.add(y, y))],
    ),
    "rsqrt": arithmetic(
        ops.rsqrt,
        lambda x: roughly(b.div(ONE, b.of_positive(np.sqrt, x)), 8),
        lambda g, y, x: [product(product(exactly(-0.5), g), product(y, y, y))],
    ),
    "tanh": arithmetic(
        ops.tanh,
        lambda x: roughly(b.monotonic(np.tanh, x), 16),
        lambda g, y, x: [product(g, b.sub(ONE, product(y, y)))],
    ),
    "sigmoid": arithmetic(
        ops.sigmoid,
        lambda x: roughly(b.monotonic(_sigmoid, x), 16),
        lambda g, y, x: [product(g, y, b.sub(ONE, y))],
    ),
    "gelu": smooth_op(ops.gelu, _gelu),
    "swish": smooth_op(ops.swish, lambda x: x * _sigmoid(x)),
    "greater": Operation(ops.greater, b.greater),
    "equal": Operation(ops.equal, b.equal),
    "isnan": Operation(ops.isnan, b.isnan),
    "where": Operation(
        ops.where, b.where, lambda g, y, c, p, q: [None, only(c, g), b.where(c, ZERO, g)]
    ),
}


def _cast(x, *, source, to):
    if to == "bool":
        return b.sub(ONE, b.equal(x, ZERO))
    if to in b.FLOATS or source not in b.FLOATS:
        return x
    info = np.iinfo(to)
    whole = b.monotonic(lambda end: np.trunc(end).clip(info.min, info.max), x)
    return b.where(b.isnan(x), ZERO, whole)


# Ops that move elements. Each is a NumPy function, which is applied to the elements' numbers.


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


# Reductions, which keep their axes. The generator removes those with a `reshape`.


def _shifted(axes):
    return tuple(axis + 1 for axis in axes)


def _adding(array, axes):
    return array.sum(_shifted(axes), keepdims=True)


def summed(x, axes):
    return b.total(x, functools.partial(_adding, axes=axes))


def _count(x, axes):
    return exactly(math.prod(x.shape[axis] for axis in _shifted(axes)))


def _max(x, axes):
    return b.largest(x, _shifted(axes))


def _softmax(x, axes):
    powers = exp(roughly(b.sub(x, _max(x, axes)), 1))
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


def _transposed(x):
    return x.map(lambda array: array.swapaxes(-1, -2))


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
    "sum": arithmetic(_keeping(ops.sum), summed, lambda g, y, x, axes: [g], _adding),
    "mean": arithmetic(
        _keeping(ops.mean),
        lambda x, axes: quotient(summed(x, axes), _count(x, axes)),
        lambda g, y, x, axes: [quotient(g, _count(x, axes))],
    ),
    "sumsquare": arithmetic(
        _keeping(ops.sumsquare),
        lambda x, axes: summed(product(x, x), axes),
        lambda g, y, x, axes: [b.either(product(g, product(x, TWO)), product(g, x, TWO))],
        lambda x, axes: _adding(x * x, axes),
    ),
    "max": Operation(
        _keeping(ops.max), _max, lambda g, y, x, axes: [only(b.is_largest(x, _shifted(axes)), g)]
    ),
    "min": Operation(
        _keeping(ops.min),
        lambda x, axes: b.negate(_max(b.negate(x), axes)),
        lambda g, y, x, axes: [only(b.is_largest(b.negate(x), _shifted(axes)), g)],
    ),
    "has_its_max": Operation(_has_its_max, lambda x, axes: b.sub(ONE, b.isnan(_max(x, axes)))),
    "softmax": arithmetic(
        lambda x, axes: ops.softmax(x, axes[0]),
        _softmax,
        lambda g, y, x, axes: [product(y, roughly(b.sub(g, summed(product(g, y), axes))))],
    ),
    "cumsum": arithmetic(
        lambda x, axis: ops.cumsum(x, axis),
        lambda x, axis: b.total(x, functools.partial(_running, axis=axis)),
        lambda g, y, x, axis: [b.total(g, functools.partial(_running_backwards, axis=axis))],
        _running,
    ),
    "matmul": arithmetic(
        ops.matmul,
        b.matmul,
        lambda g, y, p, q: [b.matmul(g, _transposed(q)), b.matmul(_transposed(p), g)],
        np.matmul,
    ),
    "max_pool": pooling(
        ops.max_pool,
        lambda x, count: _max(x, (4, 5)),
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


# Collectives. `group` gives the number of each replica's group.


def _members(array, group):
    """Return for each replica the arrays of its group's members, along a new second axis."""
    return array[[np.flatnonzero(np.equal(group, own)) for own in group], ...]


def _own(array, group):
    """Return each replica's entry along the second axis."""
    ranks = [group[:replica].count(own) for replica, own in enumerate(group)]
    return array[np.arange(len(group)), ranks]


def _all_reduce(x, *, reduction, group):
    stack = x.map(functools.partial(_members, group=group))
    if reduction == "max":
        return _max(stack, (0,)).map(lambda array: array[:, 0])
    total = b.total(stack, lambda array: array.sum(1), may_be_scaled=True)
    return total if reduction == "add" else quotient(total, exactly(group.count(0)))


def _all_reduce_integers(x, *, reduction, group):
    return {"add": np.sum, "max": np.max}[reduction](_members(x, group), 1)


def _own_piece(array, group):
    rows, members = array.reshape(len(array), -1), group.count(0)
    padded = np.pad(rows, [(0, 0), (0, -rows.shape[1] % members)])
    return _own(padded.reshape(len(array), members, -1), group)


def _grouped(function, **fixed):
    def build(x, *, group, reduction=None):
        grouping = popxl.gir().replica_grouping_from_assignments(group)
        return function(x, group=grouping, **fixed, **({"op": reduction} if reduction else {}))

    return build


COLLECTIVES = {
    "all_reduce": arithmetic(
        _grouped(collectives.replicated_all_reduce),
        _all_reduce,
        lambda g, y, x, **attrs: [_all_reduce(g, **attrs)],
        _all_reduce_integers,
    ),
    "reduce_scatter": arithmetic(
        _grouped(collectives.replicated_reduce_scatter),
        lambda x, reduction, group: moved(
            _all_reduce(x, reduction=reduction, group=group), lambda a: _own_piece(a, group)
        ),
        None,
        lambda x, reduction, group: _own_piece(
            _all_reduce_integers(x, reduction=reduction, group=group), group
        ),
    ),
    "all_gather": Operation(
        _grouped(collectives.replicated_all_gather, output_shape="new_axis"),
        lambda x, group: x.map(functools.partial(_members, group=group)),
        lambda g, y, x, group: [g.map(functools.partial(_own, group=group))],
    ),
}

OPERATIONS = {
    **ELEMENTWISE,
    **MOVEMENTS,
    **REDUCTIONS,
    **COLLECTIVES,
    "cast": Operation(
        lambda x, source, to: ops.cast(x, getattr(popxl, to)), _cast, lambda g, y, x, **_: [g]
    ),
}
