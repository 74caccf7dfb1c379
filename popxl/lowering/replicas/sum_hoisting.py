"""Merging an all-reduce over the fold into the op that feeds it.

    dw = x.T @ dy          # one matrix for each replica
    all_reduce(dw * 0.1)   ->   (x.T @ dy over all the fold's rows at once) * 0.1

Where only the sum of a varying temporary is ever used, the sum moves up: through linear ops, into
callees and around loops, until it reaches an op that can make it without making its terms.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
from jax import Array

from popxl import dtypes
from popxl.core.op import Op, OpTable
from popxl.lowering.replicas.primitives import (
    REDUCE_IN_FOLD,
    REPEAT_OVER_FOLD,
    Reduce,
    reduce_first_axis,
)
from popxl.ssa.ir import CALL, LOOP, Builder, Flags, FoldOp, Function, Step, Temp

# In a narrower type, a sum that is taken earlier could overflow or round visibly.
_WIDE = (dtypes.float32, dtypes.float64, dtypes.complex64, dtypes.complex128)

OperandSets = Sequence[tuple[int, ...]]

# From the number of operands and the attributes to the sets of operands that the op is linear in.
LINEAR = OpTable[Callable[[int, dict[str, Any]], OperandSets]]("linear operands")
# `(varying, *operands, **attrs)` to the sum of the results of a fold's replicas, or None if there
# is no shortcut for these operands. Those flagged in `varying` have the fold as their first axis.
SUMMED = OpTable[Callable[..., Array | None]]("sums over the fold")


def linear_in(*operand_sets: tuple[int, ...]) -> Callable[[Op], Op]:
    """Declare sets of operands in which an op is jointly linear while the others stay fixed.

    A sum over replicas may then be taken before the op, so a wrong declaration changes values.
    """
    return LINEAR.declare(lambda operands, attrs: operand_sets)


def linear_operands(op: Op, operands: int, attrs: dict[str, Any]) -> OperandSets:
    """Return the sets of operands that a use of `op` is declared to be linear in."""
    rule = LINEAR.get(op)
    return rule(operands, attrs) if rule else ()


def hoist_sums(main: Function, fold: int) -> Function:
    """Return `main`, which is already folded, with its sums over the whole fold moved up."""
    return _Hoister(fold).unchanged_signature(main)


def _summed(
    varying: Flags,
    *arrays: Array,
    op: Op,
    attrs: dict[str, Any],
    reduce: Reduce = reduce_first_axis,
) -> Array:
    shortcut = SUMMED.get(op)
    assert shortcut is not None
    total = shortcut(varying, *arrays, **attrs)
    if total is None:
        axes = [0 if flag else None for flag in varying]
        terms = jax.vmap(functools.partial(op.compute, **attrs), axes)(*arrays)
        total = reduce(terms, kind="add")
    return total


SUM_OF_RESULTS = FoldOp("sum_of_results", _summed, lambda varying, **attrs: (False,))
_PASS_ON = Op("pass_on", lambda total: total, NotImplemented)


@dataclass
class _Rewrite:
    """A step to put in the original's place, and which of its inputs and outputs are sums."""

    step: Step
    inputs: Flags
    outputs: Flags


@dataclass
class _Demand:
    """What a function uses of each temporary, and how its steps change as a result."""

    whole: set[Temp] = field(default_factory=set)
    summed: set[Temp] = field(default_factory=set)
    rewrites: list[_Rewrite] = field(default_factory=list)

    def add(self, temps: Sequence[Temp], as_sums: Flags) -> None:
        for temp, as_sum in zip(temps, as_sums, strict=True):
            (self.summed if as_sum else self.whole).add(temp)

    def sum_suffices(self, temps: Sequence[Temp]) -> Flags:
        return tuple(v.varying and v.dtype in _WIDE and v not in self.whole for v in temps)


def _none(temps: Sequence[Temp]) -> Flags:
    return (False,) * len(temps)


class _Hoister:
    def __init__(self, fold: int) -> None:
        self._fold = fold
        self._demands: dict[tuple[Function, Flags], _Demand] = {}
        self._functions: dict[tuple[Function, Flags, Flags], Function] = {}

    def unchanged_signature(self, function: Function) -> Function:
        return self._rewritten(function, _none(function.params), _none(function.results))

    def _demand(self, function: Function, results: Flags) -> _Demand:
        """Sweep backwards, given which results are wanted only as sums."""
        if (function, results) not in self._demands:
            demand = self._demands[function, results] = _Demand()
            demand.add(function.results, results)
            for step in reversed(function.steps):
                rewrite = self._rewrite(step, demand)
                demand.add(step.inputs, rewrite.inputs)
                demand.rewrites.append(rewrite)
        return self._demands[function, results]

    def _rewrite(self, step: Step, demand: _Demand) -> _Rewrite:
        if _is_sum_over_fold(step):
            return _Rewrite(replace(step, op=_PASS_ON, attrs={}), (True,), (False,))
        outputs = demand.sum_suffices(step.outputs)
        is_wanted = not demand.summed.isdisjoint(itertools.compress(step.outputs, outputs))
        if step.op is CALL or step.op is LOOP:
            # Even if no result is a sum, the callee may only sum what it is given.
            return self._rewrite_site(step, outputs if is_wanted else _none(step.outputs))
        if is_wanted:
            if step.op is REPEAT_OVER_FOLD:
                return _Rewrite(replace(step, op=_PASS_ON, attrs={}), (True,), outputs)
            if isinstance(step.op, Op) and len(outputs) == 1:
                if inputs := _linear_inputs(step, step.op):
                    return _Rewrite(step, inputs, outputs)
                if step.op in SUMMED:
                    merged = replace(
                        step, op=SUM_OF_RESULTS, attrs={"op": step.op, "attrs": step.attrs}
                    )
                    return _Rewrite(merged, _none(step.inputs), outputs)
        if step.functions:
            step = replace(step, functions=tuple(map(self.unchanged_signature, step.functions)))
        return _Rewrite(step, _none(step.inputs), _none(step.outputs))

    def _rewrite_site(self, step: Step, outputs: Flags) -> _Rewrite:
        (function,) = step.functions
        while True:
            demand = self._demand(function, outputs)
            inputs = demand.sum_suffices(function.params)
            if step.op is CALL:
                break
            # A loop can carry a sum only if the next iteration needs no more than that.
            carried = tuple(a and b for a, b in zip(outputs, inputs, strict=False))
            if carried == outputs:
                inputs = carried + inputs[len(carried) :]
                break
            outputs = carried
        function = self._rewritten(function, inputs, outputs)
        return _Rewrite(replace(step, functions=(function,)), inputs, outputs)

    def _rewritten(self, function: Function, params: Flags, results: Flags) -> Function:
        """Sweep forwards. A temporary that became a sum is replaced by a shared one."""
        key = function, params, results
        if key in self._functions:
            return self._functions[key]
        builder, totals = Builder(), dict[Temp, Temp]()

        def define(temps: Sequence[Temp], as_sums: Flags) -> tuple[Temp, ...]:
            pairs = zip(temps, as_sums, strict=True)
            totals.update((temp, Temp(temp.shape, temp.dtype)) for temp, as_sum in pairs if as_sum)
            return tuple(totals.get(temp, temp) for temp in temps)

        def use(temps: Sequence[Temp], as_sums: Flags) -> tuple[Temp, ...]:
            pairs = list(zip(temps, as_sums, strict=True))
            for temp, as_sum in pairs:
                if as_sum and temp not in totals:
                    groups = (0,) * self._fold
                    totals[temp] = builder.emit(
                        REDUCE_IN_FOLD, temp, groups=groups, kind="add", out=temp
                    )
            return tuple(totals[temp] if as_sum else temp for temp, as_sum in pairs)

        new_params = define(function.params, params)
        for rewrite in reversed(self._demand(function, results).rewrites):
            step = rewrite.step
            builder.node = step.node
            inputs, outputs = (
                use(step.inputs, rewrite.inputs),
                define(step.outputs, rewrite.outputs),
            )
            builder.steps.append(replace(step, inputs=inputs, outputs=outputs))
        self._functions[key] = builder.finish(
            function.name, new_params, use(function.results, results)
        )
        return self._functions[key]


def _is_sum_over_fold(step: Step) -> bool:
    return (
        step.op is REDUCE_IN_FOLD
        and step.attrs["kind"] == "add"
        and not any(step.attrs["groups"])
        and step.inputs[0].dtype in _WIDE
    )


def _linear_inputs(step: Step, op: Op) -> Flags | None:
    """Return the inputs whose sums give the sum of the output, if that is no more work."""
    varying = {i for i, temp in enumerate(step.inputs) if temp.varying}
    size = math.prod(step.outputs[0].shape)
    for operands in linear_operands(op, len(step.inputs), step.attrs):
        flags = tuple(i in operands for i in range(len(step.inputs)))
        terms = [temp for temp, flag in zip(step.inputs, flags, strict=True) if flag]
        if varying.issubset(operands) and all(
            temp.dtype in _WIDE and math.prod(temp.shape) <= size for temp in terms
        ):
            return flags
    return None
