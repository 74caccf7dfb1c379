"""Finds the matmuls whose sums a sum over replicas may not join.

    all_reduce(x @ y * 0.1)              may be one sum, of the terms of all replicas
    all_reduce(x @ y + -(z @ w))         may not, since two large sums would cancel
    all_reduce(cast(x @ y, float64))     may not, since it would be taken in float32

The bounds of any other matmul have room for the errors of the longer sum.
"""

import collections
import math

from tests.random_programs.arithmetic.program import names_read, walk

_MOVEMENTS = ("reshape", "transpose")


def kept_apart(program):
    """Return the names of those that only a difference or a cast to float64 reads."""
    statements = {statement.name: statement for statement in walk(program.statements)}
    readers = collections.Counter(names_read(program.statements))

    def number(name):
        return statements[name].attrs.get("value") if name in statements else None

    def unscaled(name):
        """Return the matmul that only this tensor is a multiple of, and the sign of the factor."""
        statement = statements.get(name)
        op, operands = (statement.op, statement.operands) if statement else ("parameter", ())
        factors = [n for n in map(number, operands) if n is not None]
        if op in (*_MOVEMENTS, "negate"):
            matmul, sign = unscaled(operands[0])
            sign *= -1 if op == "negate" else 1
        elif len(factors) == 1 and (op == "mul" or (op == "div" and number(operands[1]))):
            matmul, sign = unscaled(operands[number(operands[0]) is not None])
            sign *= math.copysign(1, factors[0])
        else:
            matmul, sign = name if op == "matmul" else None, 1
        return matmul if readers[name] == 1 else None, sign

    def relative_sign(statement):
        """Return a number with the sign of the product of the two terms' factors, or 0."""
        if statement.op in ("scaled_add", "scaled_add_", "accumulate_"):
            tensors = map(number, statement.operands[2:])
            factors = [next(tensors) if f is None else f for f in statement.attrs["factors"]]
            return math.prod(f or 0 for f in factors)
        return {"add": 1, "add_": 1, "sub": -1}.get(statement.op, 0)

    names = set()
    for statement in statements.values():
        if statement.op == "cast" and statement.dtype == "float64":
            names.add(unscaled(statement.operands[0])[0])
        elif sign := relative_sign(statement):
            matmuls, signs = zip(*map(unscaled, statement.operands[:2]), strict=True)
            names.update(matmuls if sign * math.prod(signs) < 0 else ())
    return names - {None}
