"""Merging an all-reduce over the fold into the op that feeds it.

    dw = x.T @ dy          # one matrix for each replica
    all_reduce(dw * 0.1)   ->   (x.T @ dy over all the fold's rows at once) * 0.1

Where only the sum of a varying temporary is ever used, the sum moves up: through linear ops, into
callees and around loops, until it reaches an op that can make it without making its terms.
`linearity.py` says how far it may go.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
from jax import Array

from popxl.core.op import Op
from popxl.lowering.replicas.linearity import (
    SUMMED,
    WIDE,
    Joinability,
    is_a_sum_of_products,
    terms_of,
)
from popxl.lowering.replicas.primitives import (
    REDUCE_IN_FOLD,
    REPEAT_OVER_FOLD,
    Reduce,
    reduce_first_axis,
)
from popxl.ssa.ir import CALL, LOOP, Builder, Flags, FoldOp, Function, Step, Temp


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


class _Callee(NamedTuple):
    """A function, and which of its parameters are joinable at some site."""

    function: Function
    joinable: Flags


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
        return tuple(v.varying and v.dtype in WIDE and v not in self.whole for v in temps)


def _none(temps: Sequence[Temp]) -> Flags:
    return (False,) * len(temps)


class _Hoister:
    def __init__(self, fold: int) -> None:
        self._fold = fold
        self._joinability = Joinability()
        self._demands: dict[tuple[_Callee, Flags], _Demand] = {}
        self._functions: dict[tuple[_Callee, Flags, Flags], Function] = {}

    def unchanged_signature(self, function: Function) -> Function:
        params = _none(function.params)
        return self._rewritten(_Callee(function, params), params, _none(function.results))

    def _demand(self, callee: _Callee, results: Flags) -> _Demand:
        """Sweep backwards, given which results are wanted only as sums."""
        if (callee, results) not in self._demands:
            demand = self._demands[callee, results] = _Demand()
            function, joinable = callee.function, self._joinability.within(*callee)
            demand.add(function.results, results)
            for step in reversed(function.steps):
                rewrite = self._rewrite(step, demand, joinable)
                demand.add(step.inputs, rewrite.inputs)
                demand.rewrites.append(rewrite)
        return self._demands[callee, results]

    def _rewrite(self, step: Step, demand: _Demand, joinable: set[Temp]) -> _Rewrite:
        if _is_sum_over_fold(step):
            return _Rewrite(replace(step, op=_PASS_ON, attrs={}), (True,), (False,))
        outputs = demand.sum_suffices(step.outputs)
        is_wanted = not demand.summed.isdisjoint(itertools.compress(step.outputs, outputs))
        if step.op is CALL or step.op is LOOP:
            # Even if no result is a sum, the callee may only sum what it is given.
            callee = _Callee(step.functions[0], self._joinability.passed(step, joinable))
            return self._rewrite_site(step, callee, outputs if is_wanted else _none(step.outputs))
        if is_wanted:
            if step.op is REPEAT_OVER_FOLD:
                return _Rewrite(replace(step, op=_PASS_ON, attrs={}), (True,), outputs)
            if inputs := terms_of(step, joinable):
                return _Rewrite(step, inputs, outputs)
            if is_a_sum_of_products(step):
                attrs = {"op": step.op, "attrs": step.attrs}
                merged = replace(step, op=SUM_OF_RESULTS, attrs=attrs)
                return _Rewrite(merged, _none(step.inputs), outputs)
        if step.functions:
            step = replace(step, functions=tuple(map(self.unchanged_signature, step.functions)))
        return _Rewrite(step, _none(step.inputs), _none(step.outputs))

    def _rewrite_site(self, step: Step, callee: _Callee, outputs: Flags) -> _Rewrite:
        while True:
            demand = self._demand(callee, outputs)
            inputs = demand.sum_suffices(callee.function.params)
            if step.op is CALL:
                break
            # A loop can carry a sum only if the next iteration needs no more than that.
            carried = tuple(a and b for a, b in zip(outputs, inputs, strict=False))
            if carried == outputs:
                inputs = carried + inputs[len(carried) :]
                break
            outputs = carried
        function = self._rewritten(callee, inputs, outputs)
        return _Rewrite(replace(step, functions=(function,)), inputs, outputs)

    def _rewritten(self, callee: _Callee, params: Flags, results: Flags) -> Function:
        """Sweep forwards. A temporary that became a sum is replaced by a shared one."""
        function, key = callee.function, (callee, params, results)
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
        for rewrite in reversed(self._demand(callee, results).rewrites):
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
        and step.inputs[0].dtype in WIDE
    )
