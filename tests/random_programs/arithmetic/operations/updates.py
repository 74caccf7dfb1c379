"""Ops that overwrite their first operand. They have no gradient.

`factors` lists an op's factors. None stands for a tensor, which is one more operand.
"""

import operator

import numpy as np

from popxl import ops
from popxl.ops import var_updates
from tests.random_programs.arithmetic import bounds as b
from tests.random_programs.arithmetic.bounds import ONE, ZERO, exactly, roughly
from tests.random_programs.arithmetic.operations.row import arithmetic, product, quotient, scaled


def _kept(factor, old):
    """A factor of 0 restarts an accumulation, whatever the old value was."""
    return b.where(b.equal(factor, ZERO), b.with_either_zero(ZERO), scaled(factor, old))


def _plus(x, y):
    return roughly(b.add(x, y))


def _mean(old, new, step):
    count = b.add(step, ONE)
    return _plus(_kept(quotient(step, count), old), quotient(new, count))


def _rest(factor):
    return roughly(b.sub(ONE, factor), 1)


def _update(function, formula, ignores_number_zero=False):
    """`function` and `formula` take the tensors, and then the factors."""

    def arguments(operands, factors, convert):
        count = len(operands) - factors.count(None)
        tensors = iter(operands[count:])
        return *operands[:count], *(next(tensors) if f is None else convert(f) for f in factors)

    def bounds(*operands, factors):
        if ignores_number_zero and factors == (0,):
            return operands[0]
        return formula(*arguments(operands, factors, lambda f: exactly(np.float32(f))))

    return arithmetic(lambda *ts, factors: function(*arguments(ts, factors, float)), bounds)


UPDATES = {
    "add_": arithmetic(operator.iadd, b.add, None, np.add),
    "scaled_add_": _update(
        ops.scaled_add_, lambda old, new, p, q: _plus(_kept(p, old), scaled(q, new))
    ),
    "accumulate_": _update(
        var_updates.accumulate_,
        lambda old, new, f: _plus(old, scaled(f, new)),
        ignores_number_zero=True,
    ),
    "accumulate_square_": _update(
        var_updates.accumulate_square_,
        lambda old, new, f: _plus(old, product(f, new, new)),
        ignores_number_zero=True,
    ),
    "accumulate_mean_": _update(var_updates.accumulate_mean_, _mean),
    "accumulate_moving_average_": _update(
        var_updates.accumulate_moving_average_,
        lambda old, new, f: _plus(_kept(f, old), product(_rest(f), new)),
    ),
    "accumulate_moving_average_square_": _update(
        var_updates.accumulate_moving_average_square_,
        lambda old, new, f: _plus(_kept(f, old), product(_rest(f), new, new)),
    ),
    "accumulator_scale_": _update(var_updates.accumulator_scale_, lambda old, f: _kept(f, old)),
}
