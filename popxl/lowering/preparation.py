"""Moving work on weights out of the run, into a *preparation* that runs when they change.

    run(x, w):                          prepare(w):            run(x, w, p):
      p = prepared(pack(2 * w))   ->      return pack(2 * w)     return product(x, p)
      return product(x, p)

A temporary is *fixed* if it follows from constants, and from variables that no root writes. A
kernel marks those that it wants `prepared`. Each then costs memory, so nothing else is moved.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from jax import Array
from jax.extend import core

from popxl.ssa.ir import CALL, CONSTANT, LOOP, Builder, Function, Step, Temp, callees_first
from popxl.ssa.rewrite import Rewriter
from popxl.xla.primitives import (
    BARRIER,
    BITCAST,
    DOT,
    ELEMENTWISE,
    LITERAL,
    REDUCTIONS,
    VIEWS,
    names,
)

_prepared = core.Primitive(_PREPARED := "prepared")
_prepared.def_abstract_eval(lambda x: x)
_prepared.def_impl(lambda x: x)

_PURE = {CONSTANT, LITERAL, *ELEMENTWISE, *VIEWS, *REDUCTIONS, BARRIER, BITCAST, DOT}
_PURE.update(names("concatenate pad rev split"))

Fixed = dict[Function, set[Temp]]


def prepared(x: Array) -> Array:
    """Return `x`, which must follow from fixed operands alone, and have it made before the run."""
    return _prepared.bind(x)


def is_fixed(rewriter: Rewriter, x: Temp) -> bool:
    """Whether a temporary of the original function is, while kernels are selected."""
    return x in rewriter.memo.get(fixed_temps, {}).get(rewriter.original, ())


def fixed_temps(main: Function, positions: Collection[int]) -> Fixed:
    """Return those of each function, given the fixed parameters of `main`.

    A parameter is fixed if it is so at every site. Only calls and loops take further operands
    freely, so nothing is fixed below any other site.
    """
    params, closed, found = {main: set(positions)}, set[Function](), Fixed()
    for function in reversed(callees_first(main)):
        if function in closed:
            closed.update(callee for step in function.steps for callee in step.functions)
            continue
        fixed = found[function] = {function.params[i] for i in params[function]}
        for step in function.steps:
            if step.op in _PURE and fixed.issuperset(step.inputs):
                fixed.update(step.outputs)
            elif step.op in (CALL, LOOP):
                (callee,), carried = step.functions, len(step.outputs) * (step.op is LOOP)
                here = {i for i, x in enumerate(step.inputs) if i >= carried and x in fixed}
                params[callee] = here & params.get(callee, here)
            else:
                closed.update(step.functions)
    return found


def split(main: Function) -> tuple[Function, Function]:
    """Return the run and the preparation. Both take the parameters of `main`.

    The run takes the preparation's results too. A callee is split likewise, and its preparation is
    inlined for each site.
    """
    halves: dict[Function, tuple[Function, Function]] = {}
    for function in callees_first(main):
        halves[function] = _Splitter(function).split(halves)
    return halves[main]


class _Splitter:
    """Equal steps are prepared once, so a weight that is used many times has one copy."""

    def __init__(self, function: Function) -> None:
        self._function, self._early = function, Builder()
        self._copies = {x: x for x in function.params}
        self._made: dict[object, Sequence[Temp]] = {}
        self._params: dict[Temp, Temp] = {}  # For each result of the preparation.

    def split(self, halves: dict[Function, tuple[Function, Function]]) -> tuple[Function, Function]:
        function, late = self._function, Rewriter(self._function)
        for step in function.steps:
            inputs, callees = late.current(step.inputs), [halves[f] for f in step.functions]
            if step.op == _PREPARED:
                late.substitute(step.outputs, self._passed(map(self._copy, step.inputs)))
                continue
            if callees and callees[0][1].results:
                inputs += self._passed(self._inlined(callees[0][1], step.inputs))
            functions = tuple(run for run, _ in callees)
            is_same = (inputs, functions) == (step.inputs, step.functions)
            late.append(step if is_same else replace(step, inputs=inputs, functions=functions))
        name, params = function.name, function.params
        preparation = self._early.finish("prepare", params, [*self._params])
        if not self._params:
            return function, preparation
        run = late.finish(name, [*params, *self._params.values()], late.current(function.results))
        return run, preparation

    def _passed(self, results: Iterable[Temp]) -> tuple[Temp, ...]:
        return tuple(self._params.setdefault(x, replace(x)) for x in results)

    def _copy(self, x: Temp) -> Temp:
        """Return the preparation's own copy of a fixed temporary."""
        pending, copies = [x], self._copies
        while x not in copies:
            step = self._function.producers[pending[-1]]
            if missing := [each for each in step.inputs if each not in copies]:
                pending += missing
            else:
                outputs = self._emit(step, [copies[each] for each in step.inputs])
                copies.update(zip(step.outputs, outputs, strict=True))
                pending.pop()
        return copies[x]

    def _inlined(self, callee: Function, arguments: Sequence[Temp]) -> list[Temp]:
        pairs = zip(callee.params, arguments, strict=True)
        known = {param: self._copy(x) for param, x in pairs if callee.users[param]}
        for step in callee.steps:
            outputs = self._emit(step, [known[x] for x in step.inputs])
            known.update(zip(step.outputs, outputs, strict=True))
        return [known[x] for x in callee.results]

    def _emit(self, step: Step, inputs: Sequence[Temp]) -> Sequence[Temp]:
        is_data = step.op in (CONSTANT, LITERAL)  # Whose repr leaves elements out.
        attrs = step.attrs["data"].tobytes() if is_data else repr(step.attrs)
        key = step.op, attrs, *inputs, *step.functions, *[(y.shape, y.dtype) for y in step.outputs]
        if key not in self._made:
            self._early.node = step.node
            self._made[key] = self._early.emit_all(
                step.op, inputs, step.outputs, step.attrs, step.functions
            )
        return self._made[key]
