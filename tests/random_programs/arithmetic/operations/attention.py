"""Attention: `ops.attention`, and the same written out in ops.

The operands are `(..., heads, tokens, head size)`. The two differ behind the mask. For the op, a
query and a key that it hides add no term to any sum. Written out, they add 0 times the other
factor, which may be NaN.

The written form is one row, because a fused kernel may leave out any of the roundings between its
ops, in the gradient too.
"""

import numpy as np

import popxl
from popxl import ops
from tests.random_programs.arithmetic import bounds as b
from tests.random_programs.arithmetic.bounds import (
    ANYTHING,
    NAN,
    TINY,
    UNIT,
    ZERO,
    exactly,
    roughly,
)
from tests.random_programs.arithmetic.operations.reductions import transposed
from tests.random_programs.arithmetic.operations.row import arithmetic, product

# `exp` turns the rounding of an exponent, which is above -88, into a relative error.
_UNITS_OF_EXP = 128


def _softmax(x):
    """Along the last axis. It stays sharp where scores are -inf, or far apart."""

    def over_keys(reduce, array):
        return reduce(array, -1, keepdims=True)

    def share(own, others):
        top = over_keys(np.max, others)
        return np.exp(own - top) / over_keys(np.sum, np.exp(others - top))

    error = (x.shape[-1] + 2 * _UNITS_OF_EXP) * UNIT
    low = np.maximum(share(x.low, x.high) * (1 - error) - TINY, 0)
    high = np.minimum(share(x.high, x.low), 1) * (1 + error) + TINY * (x.high > -np.inf)
    is_wild = over_keys(np.any, x.nan | (x.high == np.inf)) | over_keys(np.all, x.low == -np.inf)
    is_nan = over_keys(np.any, np.isnan(x.low)) | over_keys(np.all, x.high == -np.inf)
    result = b.Bounds(low, high, np.zeros(x.shape, bool))
    return b.pick(is_nan, NAN, b.pick(is_wild, ANYTHING, result))


def _mixed(weights, values, pairs):
    """Multiply matrices. Only the weights in `pairs` count, and the others must be 0."""

    def reached(rows, columns):
        return rows.any(-1, keepdims=True) | (pairs * 1.0 @ columns > 0)

    return b.sums_of_products(np.matmul, weights, values, pairs.shape[-1], reached)


def _only(pairs, x):
    return b.pick(~pairs, ZERO, x)


class _Attention:
    """One use of either form. The heads of a group are laid out as more rows of one matrix.

    Args:
        selects: The mask is bool. Otherwise it is added.
        written: Empty for the op. `held_in` is the dtype of the tensors between the ops, `hidden`
            is the score that a bool mask leaves, and `cleans` applies it to the probabilities too.
    """

    def __init__(self, q, k, v, mask=None, *, selects, scale, is_causal=False, **written):
        self.is_written, self.dtype = bool(written), written.get("held_in", "float32")
        self.shape, self.scale = (*q.shape[:-1], k.shape[-2]), exactly(np.float32(scale))
        self.q, self.k, self.v = self._grouped(q, k), k, v
        visible, bias = np.tri(*self.shape[-2:], dtype=bool) | (not is_causal), None
        if mask is not None:
            mask = mask.map(lambda array: np.broadcast_to(array, self.shape))
            if selects:
                visible = visible & (mask.low == 1)
            else:
                bias = self._grouped(mask, k)
                visible = visible & (self.is_written | (mask.high != -np.inf))
        self.visible = self._grouped(exactly(np.broadcast_to(visible, self.shape)), k).low == 1
        everywhere = np.ones_like(self.visible)
        self.summed = everywhere if self.is_written else self.visible
        self.weighted = self.visible if written.get("cleans", True) else everywhere

        if self.is_written:
            self.scale = b.rounded(self.scale, self.dtype)
        scores = self._held(b.matmul(self.q, transposed(k)))
        scores = self._held(product(scores, self.scale))
        if bias is not None:
            scores = self._held(roughly(b.add(scores, bias), 1))
        hidden = b.rounded(exactly(written.get("hidden", -np.inf)), self.dtype)
        probabilities = self._held(_softmax(b.pick(~self.visible, hidden, scores)))
        self.probabilities = _only(self.summed, probabilities)
        self.weights = _only(self.weighted, probabilities)

    def result(self):
        mixed = _mixed(self.weights, self.v, self.summed)
        return mixed.map(lambda array: array.reshape(*self.shape[:-1], -1))

    def gradients(self, grad):
        grad, p, columns = self._grouped(grad, self.k), self.probabilities, self.summed.mT
        of_weights = _only(self.weighted, self._held(b.matmul(grad, transposed(self.v))))
        mean = b.total(product(of_weights, p), lambda array: array.sum(-1, keepdims=True))
        # That sum may be taken as `grad` times the result, whose terms cancel in another order.
        sizes = _size(self.weights) @ _size(self.v) * _size(grad)
        count = self.shape[-1] + grad.shape[-1]
        mean = roughly(mean, absolute=count * (UNIT * sizes.sum(-1, keepdims=True) + TINY))
        of_scores = self._held(product(p, roughly(b.sub(of_weights, mean))))
        of_scores = _only(self.visible, of_scores)
        of_products = self._held(product(of_scores, self.scale))
        of_queries = _mixed(of_products, self.k, self.summed)
        return [
            of_queries.map(lambda array: array.reshape(*self.shape[:-1], -1)),
            _mixed(transposed(of_products), self.q, columns),
            _mixed(transposed(self.weights), grad, columns),
            of_scores.map(lambda array: array.reshape(self.shape)),
        ]

    def _held(self, x):
        return b.either(x, b.rounded(x, self.dtype))

    @staticmethod
    def _grouped(x, k):
        return x.map(lambda array: array.reshape(*k.shape[:-2], -1, array.shape[-1]))


def _size(x):
    return np.nan_to_num(np.maximum(abs(x.low), abs(x.high)), posinf=0)


def _the_op(q, k, v, mask=None, *, selects, **attrs):
    return ops.attention(q, k, v, mask, **attrs)


def _written_out(q, k, v, mask, *, selects, scale, held_in, hidden, cleans):
    scores = q @ ops.transpose(k, (*range(k.rank - 2), k.rank - 1, k.rank - 2))
    if scale != 1:
        scores = scores * popxl.constant(scale, q.dtype)
    scores = ops.where(mask, scores, popxl.constant(hidden, q.dtype)) if selects else scores + mask
    weights = ops.softmax(scores, -1)
    return (ops.where(mask, weights, popxl.constant(0, q.dtype)) if cleans else weights) @ v


def _row(build):
    return arithmetic(
        build,
        lambda *operands, **attrs: _Attention(*operands, **attrs).result(),
        lambda g, y, *operands, **attrs: _Attention(*operands, **attrs).gradients(g)[
            : len(operands)
        ],
    )


ATTENTION = {"attention": _row(_the_op), "written_attention": _row(_written_out)}
