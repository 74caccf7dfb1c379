"""Evaluates a program one op at a time, and holds what popxl gave against the bounds.

Once an output has passed, its bounds shrink to the bits that the host saw. So bounds stay tight in
a long program, and every other reader of that tensor must have seen the same bits.
"""

import collections
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from tests.random_programs.arithmetic import bounds as b
from tests.random_programs.arithmetic.data import data_of
from tests.random_programs.arithmetic.joining import kept_apart
from tests.random_programs.arithmetic.operations import ATTENTION, ELEMENTWISE, OPERATIONS, UPDATES
from tests.random_programs.arithmetic.operations.reductions import summed
from tests.random_programs.arithmetic.operations.row import only
from tests.random_programs.arithmetic.program import SOURCES, names_read


class Mismatch(Exception):
    pass


@dataclass(eq=False)
class Value:
    """A tensor, and how to pass its gradient on to its operands.

    Attributes:
        precise: What an arithmetic op may be handed, if it is the only reader.
    """

    bounds: b.Bounds
    dtype: str
    precise: b.Bounds | None = None
    operands: tuple["Value", ...] = ()
    gradients: Callable | None = None


def compare(program, outputs):
    """Raise `Mismatch` unless the arrays are right. Return how sharply they were compared."""
    oracle = _Oracle(program)
    with np.errstate(all="ignore"):
        for statement in program.statements:
            value = oracle.define(statement)
            for output, array in zip(program.outputs, outputs, strict=True):
                if output.name == statement.name:
                    oracle.observe(output, value, array.astype(float))
    return oracle.counts


class _Oracle:
    def __init__(self, program):
        self.replicas, self.values, self.tape = program.replicas, {}, []
        self.counts, self.kept_apart = collections.Counter(), kept_apart(program)
        names = names_read(program.statements)
        self.readers = collections.Counter(names + [output.name for output in program.outputs])

    def observe(self, output, value, array):
        low, high, nan = bounds = value.bounds
        if len(wrong := np.argwhere(~b.contains(bounds, array))):
            at = tuple(wrong[0].tolist())
            raise Mismatch(
                f"{output.name} ({output.route}) is wrong in {len(wrong)} of {array.size} places. "
                f"At replica and index {at} it is {array[at]}, and not from {low[at]} to "
                f"{high[at]}{' or NaN' * bool(nan[at])}."
            )
        is_exact = bounds.is_known | np.isnan(low)
        is_close = ~is_exact & (high - low < 0.02 * abs(low))
        for kind, mask in {
            "exact": is_exact,
            "close": is_close,
            "loose": ~is_exact & ~is_close,
        }.items():
            self.counts[f"{kind} elements"] += int(mask.sum())
        # A zero may be a subnormal number that was flushed on its way to the host.
        near_zero = b.Bounds(low.clip(-b.TINY), high.clip(None, b.TINY), np.isnan(array))
        seen = b.pick((array == 0) & (value.dtype in b.ALL_FLOATS), near_zero, b.exactly(array))
        value.bounds = b.rounded(seen, value.dtype)

    def define(self, statement):
        operands = [self.values[name] for name in statement.operands]
        if statement.op in SOURCES:
            value = self._source(statement)
        elif statement.op == "gradient":
            value = self._gradient(statement, *operands)
        elif statement.op == "conditional":
            value = self._conditional(statement, *operands)
        elif statement.body:
            value = operands[0]
            for _ in range(statement.attrs.get("count", 1)):
                value = self._run(statement, statement.body, value)
        else:
            value = self._apply(statement, operands)
        assert value.bounds.shape == (self.replicas, *statement.shape), statement
        return self._bind(statement.name, value)

    def _bind(self, name, value):
        if self.readers[name] > 1:
            value.precise = None
        self.values[name] = value
        return value

    def _run(self, site, body, argument):
        return [self._bind(site.parameter, argument), *map(self.define, body)][-1]

    def _conditional(self, statement, argument, condition):
        """Run both branches on all replicas, and keep of each only what its own replicas made."""
        outer, results, taken = self.values, [], condition.bounds.map(np.ravel)
        for body, runs in (statement.body, taken), (statement.otherwise, b.sub(b.ONE, taken)):
            read = outer.keys() & names_read(body)
            self.values = outer | {name: self._entering(outer[name], runs) for name in read}
            results.append(self._run(statement, body, self._entering(argument, runs)))
        self.values, taken = outer, _with_rank(taken, len(statement.shape) + 1)
        chosen = b.where(taken, *(result.bounds for result in results))
        value = Value(chosen, statement.dtype, None, tuple(results), lambda grad: [grad, grad])
        self.tape.append(value)
        return value

    def _entering(self, value, runs):
        """Return `value` as a branch sees it. Its gradient leaves only where the branch `runs`."""
        runs = _with_rank(runs, len(value.bounds.shape))
        inner = replace(value, operands=(value,), gradients=lambda grad: [only(runs, grad)])
        self.tape.append(inner)
        return inner

    def _source(self, statement):
        data = data_of(statement, self.replicas)
        if statement.op != "input":
            data = data[list(statement.attrs.get("group", [0] * self.replicas))]
        return Value(b.flushed(b.exactly(data)), statement.dtype)

    def _apply(self, statement, operands):
        operation, attrs, dtype = OPERATIONS[statement.op], statement.attrs, statement.dtype

        def aligned(arrays):
            if statement.op in (*ELEMENTWISE, *UPDATES, *ATTENTION, "matmul"):
                return [_with_rank(x, len(statement.shape) + 1) for x in arrays]
            return arrays

        plain = aligned([x.bounds for x in operands])
        if dtype not in b.ALL_FLOATS and operation.integers:
            return Value(_on_integers(statement, operation, plain), dtype)
        attrs = attrs | ({"dtype": _computed_in(dtype)} if operation.is_a_sum else {})
        precise = aligned([x.precise or x.bounds for x in operands])
        bounds = functools.partial(operation.bounds, **attrs)
        if statement.name in self.kept_apart:
            bounds = functools.partial(_one_replica_at_a_time, bounds)
        result = bounds(*(precise if operation.is_arithmetic else plain))
        value = Value(b.rounded(result, dtype), dtype, None, tuple(operands))
        if operation.is_arithmetic:
            # A fused multiply-add does not round its product. All else is at best in float32.
            extra = result if statement.op == "mul" else b.rounded(result, _computed_in(dtype))
            value.precise = b.either(value.bounds, extra)
        if dtype in b.ALL_FLOATS and operation.gradients:
            value.gradients = lambda grad: operation.gradients(grad, value.bounds, *plain, **attrs)
            self.tape.append(value)
        return value

    def _gradient(self, statement, argument, passed_back=None):
        self.tape, argument = [], replace(argument)
        result = self._run(statement, statement.body, argument)
        terms = collections.defaultdict(list, {result: [(passed_back or result).bounds]})
        for value in reversed(self.tape):
            if value in terms:
                grads = value.gradients(_sum_of(terms.pop(value), value.dtype))
                for operand, grad in zip(value.operands, grads, strict=True):
                    if operand.dtype in b.ALL_FLOATS:
                        terms[operand].append(_term(grad, operand))
        return Value(_sum_of(terms[argument], argument.dtype), argument.dtype)


def _computed_in(dtype):
    return "float64" if dtype == "float64" else "float32"


def _one_replica_at_a_time(function, *operands):
    replicas = range(len(operands[0].low))
    results = [function(*(x.map(lambda a, r=r: a[r : r + 1]) for x in operands)) for r in replicas]
    return b.Bounds(*map(np.concatenate, zip(*results, strict=True)))


def _with_rank(x, rank):
    return x.map(lambda a: a.reshape(len(a), *[1] * (rank - a.ndim), *a.shape[1:]))


def _on_integers(statement, operation, operands):
    """Compute modulo 2**64, where all that an element depends on is known."""
    result = operation.integers(*(x.low.astype(np.int64) for x in operands), **statement.attrs)
    unknown = [1 * ~x.is_known for x in operands]
    if statement.op in (*ELEMENTWISE, *UPDATES):
        is_unknown = sum(unknown) + np.isnan(result) > 0
    elif statement.op == "matmul":
        is_unknown = unknown[0].any(-1, keepdims=True) | unknown[1].any(-2, keepdims=True)
    else:
        is_unknown = operation.integers(*unknown, **statement.attrs) > 0
    wrapped = b.exactly(result.astype(np.int64).astype(statement.dtype))
    return b.rounded(b.pick(is_unknown, b.ANYTHING, wrapped), statement.dtype)


def _term(grad, operand):
    """Sum `grad` over the axes along which `operand` was broadcast, and round it."""
    own = _with_rank(operand.bounds, len(grad.shape)).shape
    shape = np.broadcast_shapes(own, grad.shape)
    grad = grad.map(lambda array: np.broadcast_to(array, shape))
    if axes := [axis - 1 for axis, size in enumerate(own) if size != shape[axis]]:
        grad = summed(grad, axes, _computed_in(operand.dtype))
    return _perhaps_rounded(grad.map(lambda a: a.reshape(operand.bounds.shape)), operand.dtype)


def _sum_of(terms, dtype):
    """The terms from a tensor's readers are added by ops, each of which rounds to `dtype`."""
    if len(terms) == 1:
        return terms[0]
    stack = b.Bounds(*map(np.stack, zip(*terms, strict=True)))
    return _perhaps_rounded(b.total(stack, lambda array: array.sum(0), dtype), dtype)


def _perhaps_rounded(x, dtype):
    return b.with_either_zero(b.either(x, b.rounded(x, dtype)))
