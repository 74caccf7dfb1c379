"""Letting a product see what its operands were made from, so that it reads those where they lie.

w_t = transpose(w)                       call(layer, x, w)
call(layer, x, w_t)              ->
                                         layer(x, w):
layer(x, w_t):                             return dot(x, transpose(w))
  return dot(x, w_t)
"""

import functools
from collections.abc import Sequence
from dataclasses import replace

from popxl import dtypes
from popxl.ssa.ir import BRANCH, CALL, LOOP, Builder, Function, Step, Temp, arguments_of
from popxl.ssa.rewrite import Rewriter, pattern, rewrite
from popxl.xla.control_flow import is_own_site
from popxl.xla.primitives import BITCAST, CONVERT, DOT, TRANSPOSE, VIEWS

# The casts that lose nothing, and whose source a product can read.
_WIDENINGS = {
    (dtypes.float16, dtypes.float32),
    (dtypes.bfloat16, dtypes.float32),
    *((dtypes.int8, wide) for wide in (dtypes.int16, dtypes.int32, dtypes.int64)),
}


def _is_widening(step: Step) -> bool:
    return step.op == CONVERT and (step.inputs[0].dtype, step.outputs[0].dtype) in _WIDENINGS


def _views_behind(rewriter: Rewriter, x: Temp) -> list[Step]:
    """Return the views and widenings that lead to `x`, in the order in which they run."""
    steps = []
    while (step := rewriter.producer(x)) and len(step.inputs) == 1:
        if not (step.op in VIEWS or _is_widening(step)):
            break
        steps.append(step)
        (x,) = step.inputs
    return steps[::-1]


def narrowest(rewriter: Rewriter, x: Temp) -> Temp:
    """Return the values of `x` in the type that they were widened from, if they were."""
    steps = _views_behind(rewriter, x)
    if (first := next((i for i, step in enumerate(steps) if _is_widening(step)), None)) is None:
        return x
    (x,) = steps[first].inputs
    for step in steps[first:]:
        if not _is_widening(step):
            x = rewriter.emit(step.op, x, out=Temp(step.outputs[0].shape, x.dtype), **step.attrs)
    return x


def sink_views(main: Function) -> Function:
    """Move the transposes and widenings of arguments into the functions that multiply by them."""
    versions: dict[object, Function] = {}

    @functools.cache
    def factors(function: Function) -> set[Temp]:
        found: set[Temp] = set()
        for step in reversed(function.steps):
            is_view = step.op in VIEWS or step.op == BITCAST or _is_widening(step)
            if step.op == DOT or (is_view and step.outputs[0] in found):
                found.update(step.inputs)
            elif step.functions and not is_own_site(step):
                found.update(arguments_of(step)[i] for i in multiplied(step))
        return found

    def multiplied(site: Step) -> list[int]:
        positions = range(len(site.outputs) if site.op is LOOP else 0, len(arguments_of(site)))
        return [i for i in positions if any(f.params[i] in factors(f) for f in site.functions)]

    def version(function: Function, chains: dict[int, list[Step]]) -> Function:
        key = function, *[(i, *map(_signature, chain)) for i, chain in chains.items()]
        if key not in versions:
            builder, params = Builder(), list(function.params)
            for i, chain in chains.items():
                x = params[i] = replace(chain[0].inputs[0])
                for step in chain:
                    builder.node = step.node
                    x = builder.emit(step.op, x, out=step.outputs[0], **step.attrs)
                builder.steps[-1].outputs = (function.params[i],)
            sunk = Function(
                function.name, params, [*builder.steps, *function.steps], function.results
            )
            versions[key] = rewrite(sunk, sink, skips=lambda site: True)
        return versions[key]

    @pattern(CALL, LOOP, BRANCH, is_for_speed=True)
    def sink(rewriter: Rewriter, site: Step) -> Sequence[Temp] | None:
        inputs, arguments, chains = list(site.inputs), arguments_of(site), {}
        for i in multiplied(site):
            chain = _views_behind(rewriter, arguments[i])
            while chain and not (chain[0].op == TRANSPOSE or _is_widening(chain[0])):
                del chain[0]
            if chain:
                chains[i], inputs[i - len(arguments)] = chain, chain[0].inputs[0]
        if not chains:
            return None
        functions = tuple(version(function, chains) for function in site.functions)
        return rewriter.emit_all(site.op, inputs, site.outputs, site.attrs, functions)

    return rewrite(main, sink, skips=is_own_site)


def _signature(step: Step) -> object:
    return step.op, step.inputs[0].shape, step.inputs[0].dtype, repr(step.attrs)
