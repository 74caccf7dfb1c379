"""Which temporaries a sum over replicas may move past, without changing more than its rounding.

The sum may join the sum inside a matrix product or a convolution, since the terms of one sum can be
added in any order. It gets there through linear ops. Anywhere else it must stay: `sum(x - w)` is
far more accurate than `sum(x) - sum(w)`, and `sum(x) * 0.25` overflows sooner than `sum(x * 0.25)`.

So a temporary is *joinable* if it is such a product, or zero, or linear in joinable ones.

The sum is never split over a difference, whose two sums could cancel. So terms that are added must
also be *unsigned*: no factor that they have been scaled by could be negative.
"""

import enum
from collections.abc import Callable, Sequence
from typing import Any

from jax import Array

from popxl import dtypes
from popxl.core.ir import Mode
from popxl.core.op import Op, OpTable, ops_in
from popxl.lowering.replicas.exchanges import REPEAT_OVER_FOLD
from popxl.ssa.ir import CALL, CONSTANT, LOOP, Axes, Flags, Function, Step, Temp

OperandSets = Sequence[tuple[int, ...]]

# A sum of these types is carried in float32, where taking it earlier neither overflows nor shows.
HALVES = (dtypes.float16, dtypes.bfloat16)
SUMMABLE = (*HALVES, dtypes.float32, dtypes.float64, dtypes.complex64, dtypes.complex128)

# From the number of operands and the attributes to the sets of operands that the op is linear in.
LINEAR = OpTable[Callable[[int, dict[str, Any]], OperandSets]]()
# `(varying, *operands, **attrs)` to the sum of the results of a group's replicas, or None if there
# is no shortcut for these operands. Those flagged in `varying` have the group as their first axis.
SUMMED = OpTable[Callable[..., Array | None]]()
# For an op in `SUMMED` whose result is not always a sum of products: `(varying, **attrs)` to
# whether it is one.
IS_A_SUM = OpTable[Callable[..., bool]]()

# For a linear op, from its attributes to whether it may scale a term by a negative number. By
# default that is so if it has a factor which is not known to be positive.
NEGATES = OpTable[Callable[[dict[str, Any]], bool]]()
_CONTRACTIONS = OpTable[bool]()
# Declares that a linear op adds elements with weights of any sign, so that no sum moves past it.
contracts = _CONTRACTIONS.declare(True)


class Fact(enum.Flag):
    """What is known about a temporary."""

    JOINABLE = enum.auto()
    UNSIGNED = enum.auto()


Facts = tuple[Fact, ...]  # For several temporaries.
NOTHING_KNOWN = Fact(0)
_TERM = Fact.JOINABLE | Fact.UNSIGNED


def linear_in(*operand_sets: tuple[int, ...]) -> Callable[[Op], Op]:
    """Declare sets of operands in which an op is jointly linear while the others stay fixed.

    A sum over replicas may then be taken before the op, so a wrong declaration changes values. The
    empty set says that the result is zero.
    """
    return LINEAR.declare(lambda operands, attrs: operand_sets)


def linear_operands(op: Op, operands: int, attrs: dict[str, Any]) -> OperandSets:
    """Return the sets of operands that a use of `op` is declared to be linear in."""
    rule = LINEAR.get(op)
    return rule(operands, attrs) if rule else ()


def varying_along(axes: Axes, temps: Sequence[Temp]) -> Flags:
    """Return which of `temps` may differ between the members of a group."""
    return tuple([not axes.isdisjoint(temp.varying) for temp in temps])


def is_a_sum_of_products(step: Step, axes: Axes) -> bool:
    """Whether a sum along `axes` can become part of `step` itself."""
    if step.op not in SUMMED or len(step.outputs) != 1:
        return False
    if not _keeps_precision(step, [t for t in step.inputs if not t.dtype.is_int]):
        return False
    condition = IS_A_SUM.get(step.op)
    return condition is None or condition(varying_along(axes, step.inputs), **step.attrs)


def _keeps_precision(step: Step, inputs: Sequence[Temp]) -> bool:
    """A cast must happen to each replica's own term, unless the sum is carried in its type."""
    result = step.outputs[0].dtype
    return result in SUMMABLE and all(
        t.dtype is result or (t.dtype in HALVES and result is dtypes.float32) for t in inputs
    )


class Joinability:
    """What is known about the temporaries of one function, given that about its parameters."""

    def __init__(self, analysis: "Analysis", function: Function, params: Facts) -> None:
        self._analysis, self._function, self._axes = analysis, function, analysis.axes
        self._facts = dict(zip(function.params, params, strict=True))
        for step in function.steps:
            self._facts.update(zip(step.outputs, self._outputs(step), strict=True))
        self.results = tuple(self._facts[temp] for temp in function.results)

    def passed(self, site: Step) -> Facts:
        """Return what holds for the parameters of a call, or of every iteration of a loop."""
        params = tuple(self._facts[temp] for temp in site.inputs)
        while site.op is LOOP:
            results = self._analysis.of(site.functions[0], params).results
            carried = tuple(a & b for a, b in zip(params, results, strict=False))
            if carried == params[: len(carried)]:
                break
            params = carried + params[len(carried) :]
        return params

    def terms_of(self, step: Step) -> Flags | None:
        """Return the inputs whose sums give the sum of the output, if the sum may move."""
        varying = {i for i, flag in enumerate(varying_along(self._axes, step.inputs)) if flag}
        for operands in _scaled_operands(step):
            terms, factors = _split(step, operands)
            # Factors in half precision would have to be widened too.
            is_no_more_work = all(t.nelms <= step.outputs[0].nelms for t in terms) and all(
                t.nelms == 1 for t in factors if t.dtype in HALVES
            )
            is_linear = varying.issubset(operands) and _keeps_precision(step, terms)
            if is_linear and is_no_more_work and self._can_join(step, operands):
                return tuple(i in operands for i in range(len(step.inputs)))
        return None

    def _can_join(self, step: Step, operands: tuple[int, ...]) -> bool:
        facts = [self._facts[step.inputs[i]] for i in operands]
        if len(facts) > 1 and step.node is not None and step.node.mode is Mode.IN_PLACE:
            # What an accumulator held before is one more term of the sum that it accumulates.
            facts[0] |= Fact.JOINABLE
        is_a_difference = len(facts) > 1 and not self._is_unsigned(step, operands)
        return all(Fact.JOINABLE in each for each in facts) and not is_a_difference

    def _is_unsigned(self, step: Step, operands: tuple[int, ...]) -> bool:
        terms, factors = _split(step, operands)
        if rule := _entry(NEGATES, step):
            negates = rule(step.attrs)
        else:
            negates = not all(t.dtype.is_int or self._is_positive(t) for t in factors)
        return not negates and all(Fact.UNSIGNED in self._facts[term] for term in terms)

    def _is_positive(self, temp: Temp) -> bool:
        step = self._function.producers.get(temp)
        if step is None or step.op is not CONSTANT:
            return False
        return bool((step.attrs["value"].data.view(temp.dtype._native).real >= 0).all())

    def _outputs(self, step: Step) -> Facts:
        if step.op is CALL or step.op is LOOP:
            return self._analysis.of(step.functions[0], self.passed(step)).results
        if step.op is CONSTANT:
            is_zero = not step.attrs["value"].data.reshape(-1).view("u1").any()
            return (_TERM if is_zero else Fact.UNSIGNED,)
        if step.op is REPEAT_OVER_FOLD:
            return (self._facts[step.inputs[0]],)
        if is_a_sum_of_products(step, self._axes):
            return (_TERM,)
        facts = NOTHING_KNOWN if self.terms_of(step) is None else Fact.JOINABLE
        scalings = _scaled_operands(step)
        if not scalings or any(self._is_unsigned(step, operands) for operands in scalings):
            facts |= Fact.UNSIGNED
        return (facts,) * len(step.outputs)


class Analysis:
    """The `Joinability` of each function that it is asked about, for sums along `axes`."""

    def __init__(self, axes: Axes) -> None:
        self.axes = axes
        self._found: dict[tuple[Function, Facts], Joinability] = {}

    def of(self, function: Function, params: Facts) -> Joinability:
        """Return that of `function`."""
        if (function, params) not in self._found:
            self._found[function, params] = Joinability(self, function, params)
        return self._found[function, params]


def _entry(table: OpTable[Any], step: Step) -> Any:
    """Return what `table` says about the op of `step`, or about the one whose gradient it is."""
    return next(filter(None, map(table.get, (step.op, *ops_in(step.attrs)))), None)


def _scaled_operands(step: Step) -> OperandSets:
    if not isinstance(step.op, Op) or len(step.outputs) != 1 or _entry(_CONTRACTIONS, step):
        return ()
    return linear_operands(step.op, len(step.inputs), step.attrs)


def _split(step: Step, operands: tuple[int, ...]) -> tuple[list[Temp], list[Temp]]:
    """Return the terms of a linear step, and its other inputs."""
    factors = [temp for i, temp in enumerate(step.inputs) if i not in operands]
    return [step.inputs[i] for i in operands], factors
