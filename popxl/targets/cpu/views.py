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

from popxl.lowering.addresses import LOAD
from popxl.ssa.ir import BRANCH, CALL, LOOP, Builder, Function, Step, Temp, arguments_of
from popxl.ssa.rewrite import Rewriter, pattern, rewrite
from popxl.targets.cpu.attention import NATIVE_ATTENTION
from popxl.targets.cpu.packed import PACKED_PRODUCT
from popxl.targets.cpu.strides import is_a_view, is_widening
from popxl.targets.cpu.tuning import TUNING
from popxl.xla.control_flow import is_own_site
from popxl.xla.primitives import DYNAMIC_SLICE, PRODUCTS, READS, SLICE, TRANSPOSE, VIEWS


def _views_behind(rewriter: Rewriter, x: Temp) -> list[Step]:
    """Return the views and widenings that lead to `x`, in the order in which they run."""
    steps = []
    while (step := rewriter.producer(x)) and len(step.inputs) == 1:
        if not (step.op in VIEWS or is_widening(step)):
            break
        steps.append(step)
        (x,) = step.inputs
    return steps[::-1]


def narrowest(rewriter: Rewriter, x: Temp) -> Temp:
    """Return the values of `x` in the type that they were widened from, if they were."""
    steps = _views_behind(rewriter, x)
    if (first := next((i for i, step in enumerate(steps) if is_widening(step)), None)) is None:
        return x
    (x,) = steps[first].inputs
    for step in steps[first:]:
        if not is_widening(step):
            x = rewriter.emit(step.op, x, out=Temp(step.outputs[0].shape, x.dtype), **step.attrs)
    return x


def _steps_to_sink(rewriter: Rewriter, x: Temp) -> list[Step]:
    """Return those that lead to `x` from a load, or else from the first that XLA would store."""
    steps: list[Step] = []
    while (step := rewriter.producer(x)) and (is_a_view(step) or step.op == DYNAMIC_SLICE):
        steps.insert(0, step)
        x = step.inputs[0]
    if step and step.op == LOAD and x.nelms >= TUNING.large_array:
        return [step, *steps]
    while steps and not (steps[0].op in (TRANSPOSE, DYNAMIC_SLICE) or is_widening(steps[0])):
        del steps[0]
    return steps


def sink_views(main: Function) -> Function:
    """Move the loads, transposes and widenings of arguments into the functions that use them."""
    versions: dict[object, Function] = {}

    @functools.cache
    def factors(function: Function) -> set[Temp]:
        found: set[Temp] = set()
        for step in reversed(function.steps):
            if step.op in (*PRODUCTS, NATIVE_ATTENTION, PACKED_PRODUCT) or (
                is_a_view(step) and step.outputs[0] in found
            ):
                found.update(step.inputs)
            elif step.op in (*READS, SLICE):
                found.add(step.inputs[0])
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
                    builder.node, indices = step.node, [*map(replace, step.inputs[1:])]
                    x = builder.emit(step.op, x, *indices, out=step.outputs[0], **step.attrs)
                    params += indices
                builder.steps[-1].outputs = (function.params[i],)
            sunk = Function(
                function.name, params, [*builder.steps, *function.steps], function.results
            )
            versions[key] = rewrite(sunk, sink, skips=lambda site: True)
        return versions[key]

    @pattern(CALL, LOOP, BRANCH, is_for_speed=True)
    def sink(rewriter: Rewriter, site: Step) -> Sequence[Temp] | None:
        inputs, arguments = list(site.inputs), arguments_of(site)
        chains = {
            i: chain for i in multiplied(site) if (chain := _steps_to_sink(rewriter, arguments[i]))
        }
        if not chains:
            return None
        for i, chain in chains.items():
            inputs[len(site.inputs) - len(arguments) + i] = chain[0].inputs[0]
            inputs += (index for step in chain for index in step.inputs[1:])
        functions = tuple(version(function, chains) for function in site.functions)
        return rewriter.emit_all(site.op, inputs, site.outputs, site.attrs, functions)

    return rewrite(main, sink, skips=is_own_site)


def _signature(step: Step) -> object:
    return step.op, *[(x.shape, x.dtype) for x in step.inputs], repr(step.attrs)
