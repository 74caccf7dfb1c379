"""Which temporaries a sum over replicas may move past, without changing more than its rounding.

The sum may join the sum inside a matrix product or a convolution, since the terms of one sum can be
added in any order. It gets there through linear ops. Anywhere else it must stay: `sum(x - w)` is
far more accurate than `sum(x) - sum(w)`, and `sum(x) * 0.25` overflows sooner than `sum(x * 0.25)`.

So a temporary is *joinable* if it is such a product, or zero, or linear in joinable ones.
"""

from collections.abc import Callable, Sequence
from typing import Any

from jax import Array

from popxl import dtypes
from popxl.core.ir import Mode
from popxl.core.op import Op, OpTable
from popxl.lowering.replicas.primitives import REPEAT_OVER_FOLD
from popxl.ssa.ir import CALL, CONSTANT, LOOP, Axes, Flags, Function, Step, Temp

OperandSets = Sequence[tuple[int, ...]]

# A sum of these types is carried in float32, where taking it earlier neither overflows nor shows.
HALVES = (dtypes.float16, dtypes.bfloat16)
SUMMABLE = (*HALVES, dtypes.float32, dtypes.float64, dtypes.complex64, dtypes.complex128)

# From the number of operands and the attributes to the sets of operands that the op is linear in.
LINEAR = OpTable[Callable[[int, dict[str, Any]], OperandSets]]("linear operands")
# `(varying, *operands, **attrs)` to the sum of the results of a group's replicas, or None if there
# is no shortcut for these operands. Those flagged in `varying` have the group as their first axis.
SUMMED = OpTable[Callable[..., Array | None]]("sums over the fold")
# For an op in `SUMMED` whose result is not always a sum of products: `(varying, **attrs)` to
# whether it is one.
IS_A_SUM = OpTable[Callable[..., bool]]("sums of products")


def linear_in(*operand_sets: tuple[int, ...]) -> Callable[[Op], Op]:
    """Declare sets of operands in which an op is jointly linear while the others stay fixed.

    A sum over replicas may then be taken before the op, so a wrong declaration changes values. An
    op that subtracts should not be declared, because two sums would cancel. The empty set says that
    the result is zero.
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


def terms_of(step: Step, axes: Axes, joinable: set[Temp]) -> Flags | None:
    """Return the inputs whose sums give the sum of the output, if the sum may and should move."""
    if not isinstance(step.op, Op) or len(step.outputs) != 1:
        return None
    varying = {i for i, flag in enumerate(varying_along(axes, step.inputs)) if flag}
    for operands in linear_operands(step.op, len(step.inputs), step.attrs):
        terms = [step.inputs[i] for i in operands]
        factors = [temp for i, temp in enumerate(step.inputs) if i not in operands]
        # Factors in half precision would have to be widened too.
        is_no_more_work = all(t.nelms <= step.outputs[0].nelms for t in terms) and all(
            t.nelms == 1 for t in factors if t.dtype in HALVES
        )
        # What an accumulator held before is one more term of the sum that it accumulates.
        is_accumulator = (
            len(terms) > 1 and step.node is not None and step.node.mode is Mode.IN_PLACE
        )
        is_joinable = joinable.issuperset(terms[1:] if is_accumulator else terms)
        is_linear = varying.issubset(operands) and _keeps_precision(step, terms)
        if is_linear and is_joinable and is_no_more_work:
            return tuple(i in operands for i in range(len(step.inputs)))
    return None


def _keeps_precision(step: Step, inputs: Sequence[Temp]) -> bool:
    """A cast that loses bits must happen to each replica's own term."""
    result = step.outputs[0].dtype
    return result in SUMMABLE and all(
        t.dtype in SUMMABLE
        and (t.dtype is result or t.dtype._native.itemsize < result._native.itemsize)
        for t in inputs
    )


class Joinability:
    """Finds the joinable temporaries of functions, given which of their parameters are."""

    def __init__(self, axes: Axes) -> None:
        self._axes = axes
        self._found: dict[tuple[Function, Flags], set[Temp]] = {}

    def within(self, function: Function, params: Flags) -> set[Temp]:
        """Return the joinable temporaries of `function`."""
        if (function, params) not in self._found:
            joinable = {temp for temp, flag in zip(function.params, params, strict=True) if flag}
            for step in function.steps:
                flags = self._outputs(step, joinable)
                joinable.update(t for t, flag in zip(step.outputs, flags, strict=False) if flag)
            self._found[function, params] = joinable
        return self._found[function, params]

    def passed(self, site: Step, joinable: set[Temp]) -> Flags:
        """Return the parameters that a call, or every iteration of a loop, is given joinable."""
        params = tuple(temp in joinable for temp in site.inputs)
        while site.op is LOOP:
            results = self._results(site.functions[0], params)
            carried = tuple(a and b for a, b in zip(params, results, strict=False))
            if carried == params[: len(carried)]:
                break
            params = carried + params[len(carried) :]
        return params

    def _results(self, function: Function, params: Flags) -> Flags:
        joinable = self.within(function, params)
        return tuple(temp in joinable for temp in function.results)

    def _outputs(self, step: Step, joinable: set[Temp]) -> Flags:
        if step.op is CALL or step.op is LOOP:
            return self._results(step.functions[0], self.passed(step, joinable))
        if step.op is CONSTANT:
            return (not step.attrs["value"].data.reshape(-1).view("u1").any(),)
        if step.op is REPEAT_OVER_FOLD:
            return (step.inputs[0] in joinable,)
        axes = self._axes
        return (is_a_sum_of_products(step, axes) or terms_of(step, axes, joinable) is not None,)
