"""Elementwise ops, whose operands have one rank, and casts."""

import functools
import math

import numpy as np

import popxl
from popxl import ops
from tests.random_programs.arithmetic import bounds as b
from tests.random_programs.arithmetic.bounds import ONE, ZERO, exactly, roughly
from tests.random_programs.arithmetic.operations.row import (
    Operation,
    arithmetic,
    only,
    product,
    quotient,
    scaled,
)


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
    terms = [scaled(exactly(np.float32(c)), t) for t, c in zip((x, y), factors, strict=True)]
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
    if to in b.ALL_FLOATS or source not in b.ALL_FLOATS:
        return x
    info = np.iinfo(to)
    whole = b.monotonic(lambda end: np.trunc(end).clip(info.min, info.max), x)
    return b.where(b.isnan(x), ZERO, whole)


CAST = Operation(
    lambda x, source, to: ops.cast(x, getattr(popxl, to)), _cast, lambda g, y, x, **_: [g]
)
