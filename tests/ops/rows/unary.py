import math

import numpy as np

from popxl import ops
from tests.ops.table import (
    BFLOAT16,
    COMPLEX,
    FLOATS,
    INTS,
    Case,
    Gradient,
    Row,
    in_place,
    sample,
    unary_cases,
)

INEXACT = FLOATS + COMPLEX[:1]
EDGES = np.float32([-np.inf, -1.5, -0.0, 0, 2, np.inf, np.nan])
AT_EDGES = Case(EDGES).values_only()
AT_ZERO = Case(np.float32([-1, 0, 1]))


def zeros(g, t):
    return np.zeros_like(t)


def sigmoid(t):
    return 1 / (1 + np.exp(-t))


def gelu(t):
    return 0.5 * t * (1 + np.tanh(math.sqrt(2 / math.pi) * (t + 0.044715 * t**3)))


def geluerf(t):
    return 0.5 * t * (1 + np.vectorize(math.erf)(t / math.sqrt(2)))


def log_softmax(t, axis, flatten=True):
    if not flatten:
        return t - np.logaddexp.reduce(t, axis, keepdims=True)
    rows = t.reshape(math.prod(t.shape[:axis]), -1)
    return (rows - np.logaddexp.reduce(rows, 1, keepdims=True)).reshape(t.shape)


def clip(t, min=-np.inf, max=np.inf):
    return np.minimum(np.maximum(t.astype(float), min), max)


SOFTMAX = [
    Case(sample((2, 5)), 1),
    Case(sample((2, 3, 2)), 1, flatten=True),
    Case(sample((2, 3, 2)), -2, flatten=False),
    Case(sample((2, 3), np.float16), 0, flatten=True),
    Case(sample((2, 2, 3), BFLOAT16), -1),
    Case(sample((2, 2, 2), np.float64), axis=-2, flatten=True),
    Case(np.float32([1000, 1001, -1000, -np.inf]), 0).values_only(),
]

WITH_IN_PLACE_FORM = {
    ops.exp_: Row(ops.exp, np.exp, unary_cases(FLOATS + COMPLEX), saves=["result"]),
    ops.relu_: Row(
        ops.relu,
        lambda t: np.maximum(t, 0),
        [*unary_cases(FLOATS + INTS), AT_EDGES, AT_ZERO],
        gradient=lambda g, t: g * (t > 0),
        saves=["result"],
    ),
    ops.gelu_: Row(ops.gelu, gelu, unary_cases(FLOATS, low=-1), saves=[0]),
    ops.geluerf_: Row(ops.geluerf, geluerf, unary_cases(FLOATS, low=-1), saves=[0]),
    ops.swish_: Row(ops.swish, lambda t: t * sigmoid(t), unary_cases(INEXACT), saves=[0]),
    ops.increment_mod_: Row(
        ops.increment_mod,
        lambda t, increment, modulus: np.fmod(t + t.dtype.type(increment), t.dtype.type(modulus)),
        [
            *unary_cases(FLOATS + INTS, increment=1.5, modulus=2.5),
            Case(np.int32([-9, 0, 6]), 2, 4),
            Case(np.uint32([0, 1, 2]), np.int64(1), np.float32(3)),
        ],
        gradient=Gradient.STOPS,
    ),
}

ROWS = [
    *WITH_IN_PLACE_FORM.values(),
    *(in_place(op, row) for op, row in WITH_IN_PLACE_FORM.items()),
    Row(ops.negate, np.negative, unary_cases(INEXACT + INTS)),
    Row(ops.abs, np.abs, [*unary_cases(INEXACT + INTS), AT_ZERO], saves=[0]),
    Row(
        ops.sign,
        lambda t: np.nan_to_num(np.sign(t)),
        [*unary_cases(INEXACT + INTS), AT_EDGES],
        gradient=zeros,
    ),
    Row(ops.floor, np.floor, [*unary_cases(FLOATS + INTS[:1]), AT_EDGES], gradient=zeros),
    Row(ops.ceil, np.ceil, [*unary_cases(FLOATS + INTS[:1]), AT_EDGES], gradient=zeros),
    Row(ops.log, np.log, [*unary_cases(INEXACT, 0.1, 9), AT_EDGES], saves=[0]),
    Row(
        ops.round,
        np.round,
        [
            *unary_cases(FLOATS + INTS),
            Case(np.float32([-2.5, -0.5, 0.5, 1.5, 2**23 + 1, 0.49999997])),
            Case(np.float32([1.25, 1.375, -7.777, 3e38]), 2).values_only(),
            Case(np.float16([1234, -150, 250]), decimals=-2).values_only(),
            AT_EDGES,
        ],
        gradient=zeros,
    ),
    Row(
        ops.log1p,
        np.log1p,
        [*unary_cases(INEXACT, -0.5, 9), Case(np.float32([1e-20, -1e-20])), AT_EDGES],
        saves=[0],
    ),
    Row(ops.erf, np.vectorize(math.erf), [*unary_cases(FLOATS), AT_EDGES], saves=[0]),
    Row(ops.silu, lambda t: t * sigmoid(t), unary_cases(FLOATS[:1]), saves=[0]),
    Row(
        ops.softplus,
        lambda t: np.logaddexp(t, 0),
        [*unary_cases(FLOATS), AT_ZERO, AT_EDGES, Case(np.float32([200])), Case(np.float32([-50]))],
        saves=[0],
    ),
    Row(ops.log2, np.log2, unary_cases(INEXACT, 2, 9), saves=[0, "other", "other", "result"]),
    Row(ops.sqrt, np.sqrt, unary_cases(INEXACT + INTS, 0.1, 99), saves=["result"]),
    Row(ops.rsqrt, lambda t: t**-0.5, unary_cases(INEXACT, 0.1, 9), saves=["result"]),
    Row(ops.sin, np.sin, unary_cases(INEXACT), saves=[0]),
    Row(ops.cos, np.cos, unary_cases(INEXACT), saves=[0]),
    Row(ops.tanh, np.tanh, unary_cases(INEXACT, -1, 1), saves=["result"]),
    Row(ops.sigmoid, sigmoid, [*unary_cases(INEXACT, -2, 1), AT_EDGES], saves=["result"]),
    Row(
        ops.clip,
        clip,
        [
            *unary_cases(FLOATS + INTS, min=-1, max=2),
            Case(np.float32([-2, -1, 0, 1, 2]), -1, 1),
            Case(np.float32([-2, 0, 2]), 1, -1),
            Case(np.int32([-(2**31), 0, 2**31 - 1])),
            Case(np.int8([-100, 0, 100]), -1000, 2.7),
            AT_EDGES,
        ],
        gradient=lambda g, t, min, max: g * ((t > min) & (t < max)),
        saves=["result"],
    ),
    Row(ops.softmax, lambda *a, **k: np.exp(log_softmax(*a, **k)), SOFTMAX, saves=["result"]),
    Row(ops.log_softmax, log_softmax, SOFTMAX, saves=["result"]),
]
