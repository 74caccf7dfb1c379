"""Merging an all-reduce within the fold into the op that feeds it.

    dw = x.T @ dy          # one matrix for each replica
    all_reduce(dw * 0.1)   ->   (x.T @ dy over all the group's rows at once) * 0.1

Where only the sum of a varying temporary is ever used, the sum moves up: through linear ops, into
callees and around loops, until it reaches an op that can make it without making its terms.
`linearity.py` says how far it may go. A half-precision sum travels as float32.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from popxl.core.op import Op, Spec
from popxl.lowering.replicas.axes import mapped, regrouped, rows
from popxl.lowering.replicas.exchanges import (
    REDUCE_IN_FOLD,
    REPEAT_OVER_FOLD,
    Reduce,
    reduce_first_axis,
)
from popxl.lowering.replicas.linearity import (
    HALVES,
    NOTHING_KNOWN,
    SUMMABLE,
    SUMMED,
    Analysis,
    Fact,
    Facts,
    Joinability,
    is_a_sum_of_products,
    varying_along,
)
from popxl.lowering.replicas.widening import convert, is_half, unrounded, widened
from popxl.ssa.ir import (
    CALL,
    LOOP,
    Axes,
    Builder,
    Flags,
    FoldOp,
    Function,
    Step,
    Temp,
    Varying,
    all_steps,
    union,
)


def hoist_sums(main: Function) -> Function:
    """Return `main`, which is already folded, with its sums moved up, one grouping at a time."""
    for axes in dict.fromkeys(filter(None, map(_summed_axes, all_steps(main)))):
        main = _Hoister(axes).unchanged_signature(main, Fact.UNSIGNED)
    return main


def _sum_of_results(
    varying: Varying,
    *arrays: Array,
    op: Op,
    attrs: dict[str, Any],
    axes: Axes,
    reduce: Reduce = reduce_first_axis,
) -> Array:
    stacked = union(varying) & axes
    flags = [bool(own & axes) for own in varying]

    def for_one_group(attrs: dict[str, Any], *operands: Array) -> Array:
        shortcut = SUMMED.get(op)
        assert shortcut is not None
        total = shortcut(flags, *operands, **attrs)
        if total is None:
            compute = functools.partial(op.compute, **attrs)
            terms = jax.vmap(compute, [0 if flag else None for flag in flags])(*operands)
            total = reduce(_full_precision(terms), kind="add")
        return total

    def in_float32(*operands: Array) -> Array:
        as_written = functools.partial(for_one_group, attrs)
        if not is_half(jax.eval_shape(as_written, *operands).dtype):
            return as_written(*operands)
        total = unrounded(as_written, operands)
        if total is None:
            total = for_one_group(widened(attrs), *map(_full_precision, operands))
        return total

    groups = [
        regrouped(x, sorted(own), sorted(own - axes), sorted(stacked) if flag else ())
        for x, own, flag in zip(arrays, varying, flags, strict=True)
    ]
    total = mapped(in_float32, tuple(own - axes for own in varying), groups)
    return total if stacked == axes else total * rows(axes - stacked)


def _full_precision(x: Array) -> Array:
    return x.astype(jnp.float32) if is_half(x.dtype) else x


SUM_OF_RESULTS = FoldOp(
    "sum_of_results", _sum_of_results, lambda varying, *, axes, **attrs: (union(varying) - axes,)
)
_PASS_ON = Op("pass_on", lambda total: total, NotImplemented)


class _Callee(NamedTuple):
    """A function, and what is known about its parameters at some site."""

    function: Function
    facts: Facts


@dataclass
class _Rewrite:
    """A step to put in the original's place, and which of its inputs and outputs are sums."""

    step: Step
    inputs: Flags
    outputs: Flags
    widens_factors: bool = False


@dataclass
class _Demand:
    """What a function uses of each temporary, and how its steps change as a result."""

    axes: Axes
    whole: set[Temp] = field(default_factory=set)
    summed: set[Temp] = field(default_factory=set)
    rewrites: list[_Rewrite] = field(default_factory=list)

    def add(self, temps: Sequence[Temp], as_sums: Flags) -> None:
        for temp, as_sum in zip(temps, as_sums, strict=True):
            (self.summed if as_sum else self.whole).add(temp)

    def sum_suffices(self, temps: Sequence[Temp]) -> Flags:
        pairs = zip(temps, varying_along(self.axes, temps), strict=True)
        return tuple(flag and t.dtype in SUMMABLE and t not in self.whole for t, flag in pairs)


def _none(temps: Sequence[Temp]) -> Flags:
    return (False,) * len(temps)


class _Hoister:
    def __init__(self, axes: Axes) -> None:
        self._axes = axes
        self._analysis = Analysis(axes)
        self._demands: dict[tuple[_Callee, Flags], _Demand] = {}
        self._functions: dict[tuple[_Callee, Flags, Flags], Function] = {}

    def unchanged_signature(self, function: Function, known: Fact = NOTHING_KNOWN) -> Function:
        callee = _Callee(function, (known,) * len(function.params))
        return self._rewritten(callee, _none(function.params), _none(function.results))

    def _demand(self, callee: _Callee, results: Flags) -> _Demand:
        """Find what each step must provide, given the results of which only the sum is used."""
        if (callee, results) not in self._demands:
            demand = self._demands[callee, results] = _Demand(self._axes)
            function, joinable = callee.function, self._analysis.of(*callee)
            demand.add(function.results, results)
            for step in reversed(function.steps):
                rewrite = self._rewrite(step, demand, joinable)
                demand.add(step.inputs, rewrite.inputs)
                demand.rewrites.append(rewrite)
        return self._demands[callee, results]

    def _rewrite(self, step: Step, demand: _Demand, joinable: Joinability) -> _Rewrite:
        if _summed_axes(step) == self._axes:
            return _Rewrite(replace(step, op=_PASS_ON, attrs={}), (True,), (False,))
        outputs = demand.sum_suffices(step.outputs)
        is_wanted = not demand.summed.isdisjoint(itertools.compress(step.outputs, outputs))
        if step.op is CALL or step.op is LOOP:
            # Even if no result is a sum, the callee may need only the sum of an argument.
            callee = _Callee(step.functions[0], joinable.passed(step))
            return self._rewrite_site(step, callee, outputs if is_wanted else _none(step.outputs))
        if is_wanted:
            if step.op is REPEAT_OVER_FOLD:
                attrs = {"axes": step.attrs["axes"] - self._axes}
                return _Rewrite(replace(step, attrs=attrs), (True,), outputs)
            if inputs := joinable.terms_of(step):
                return _Rewrite(
                    replace(step, attrs=widened(step.attrs)), inputs, outputs, widens_factors=True
                )
            if is_a_sum_of_products(step, self._axes):
                attrs = {"op": step.op, "attrs": step.attrs, "axes": self._axes}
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
            # A loop can carry a sum in place of its terms only if no iteration needs the terms.
            carried = tuple(a and b for a, b in zip(outputs, inputs, strict=False))
            if carried == outputs:
                inputs = carried + inputs[len(carried) :]
                break
            outputs = carried
        function = self._rewritten(callee, inputs, outputs)
        return _Rewrite(replace(step, functions=(function,)), inputs, outputs)

    def _rewritten(self, callee: _Callee, params: Flags, results: Flags) -> Function:
        """Return the callee with a sum in place of each temporary of which no more is used."""
        function, key = callee.function, (callee, params, results)
        if key in self._functions:
            return self._functions[key]
        builder, totals = Builder(), dict[Temp, Temp]()

        def define(temps: Sequence[Temp], as_sums: Flags) -> tuple[Temp, ...]:
            for temp in itertools.compress(temps, as_sums):
                totals[temp] = Temp(temp.shape, widened(temp.dtype), temp.varying - self._axes)
            return tuple(totals.get(temp, temp) for temp in temps)

        def use(temps: Sequence[Temp], as_sums: Flags) -> tuple[Temp, ...]:
            pairs = list(zip(temps, as_sums, strict=True))
            for temp, as_sum in pairs:
                if as_sum and temp not in totals:
                    terms = _in_full_precision(builder, temp)
                    totals[temp] = builder.emit(
                        REDUCE_IN_FOLD, terms, axes=self._axes, kind="add", out=terms
                    )
            return tuple(totals[temp] if as_sum else temp for temp, as_sum in pairs)

        new_params = define(function.params, params)
        for rewrite in reversed(self._demand(callee, results).rewrites):
            step = rewrite.step
            builder.node = step.node
            inputs = use(step.inputs, rewrite.inputs)
            if rewrite.widens_factors:
                inputs = tuple(_in_full_precision(builder, temp) for temp in inputs)
            outputs = define(step.outputs, rewrite.outputs)
            builder.steps.append(replace(step, inputs=inputs, outputs=outputs))
        self._functions[key] = builder.finish(
            function.name, new_params, use(function.results, results)
        )
        return self._functions[key]


def _in_full_precision(builder: Builder, temp: Temp) -> Temp:
    if temp.dtype not in HALVES:
        return temp
    dtype = widened(temp.dtype)
    return builder.emit(convert, temp, dtype=dtype, out=Spec(temp.shape, dtype))


def _summed_axes(step: Step) -> Axes | None:
    is_sum = step.op is REDUCE_IN_FOLD and step.attrs["kind"] == "add"
    return step.attrs["axes"] if is_sum and step.inputs[0].dtype in SUMMABLE else None
