"""Passing large bfloat16 and float8 buffers as integers, so that they can be patched in place.

On a CPU, XLA widens such a buffer as a whole to write one row of it. A target's rules can write the
row into the buffer's bits instead, but reinterpreting an array also takes a pass over it, unless
that cancels with the opposite. So the buffer is kept as bits between runs, calls and iterations:

    loop(cache: bfloat16)                loop(bits: uint16)
      return update(cache, row)    ->      return encode(update(decode(bits), row))

Buffers are told by their shape and dtype, so a site and its function always agree.
"""

from dataclasses import replace

from popxl import dtypes
from popxl.core.op import Shape
from popxl.lowering.functionalise.storage import PATCHES, write_back
from popxl.lowering.functionalise.tables import BITS, decode
from popxl.ssa.ir import Function, Temp, all_steps, callees_first
from popxl.ssa.rewrite import Rewriter

Types = frozenset[tuple[Shape, dtypes.dtype]]

_LARGE = 4096


def patched_types(main: Function) -> Types:
    """Return the types of the large bfloat16 and float8 arrays of which a part is overwritten."""
    found: set[tuple[Shape, dtypes.dtype]] = set()
    for step in all_steps(main):
        if step.op is write_back:
            view = step.inputs[0]
            is_part = view.nelms < sum(whole.nelms for whole in step.outputs)
            if not is_part and (view.shape, view.dtype) not in found:
                continue
        elif PATCHES.get(step.op) is None:
            continue
        found |= {(t.shape, t.dtype) for t in step.outputs if t.dtype in BITS and t.nelms >= _LARGE}
    return frozenset(found)


def as_held(temp: Temp, types: Types) -> Temp:
    """Return `temp`, or a temporary for its bits if it has one of `types`."""
    return replace(temp, dtype=BITS[temp.dtype]) if (temp.shape, temp.dtype) in types else temp


def pass_as_bits(main: Function, types: Types) -> Function:
    """Make all parameters and results that have one of `types` integers, those of `main` too."""
    converted: dict[Function, Function] = {}
    for function in callees_first(main):
        converted[function] = _converted(function, types, converted)
    return converted[main]


def _converted(function: Function, types: Types, callees: dict[Function, Function]) -> Function:
    rewriter = Rewriter(function)

    def like(wanted: Temp, temp: Temp) -> Temp:
        if temp.dtype is wanted.dtype:
            return temp
        step = rewriter.producer(temp)
        if step and step.op is decode and step.inputs[0].dtype is wanted.dtype:
            return step.inputs[0]
        return rewriter.emit(decode, temp, out=wanted, dtype=wanted.dtype)

    def held(temp: Temp) -> Temp:
        return like(as_held(temp, types), temp)

    params = [as_held(temp, types) for temp in function.params]
    rewriter.substitute(function.params, [*map(like, function.params, params)])
    for step in function.steps:
        rewriter.node, inputs = step.node, rewriter.current(step.inputs)
        if step.functions:
            results = [as_held(temp, types) for temp in step.outputs]
            functions = tuple(callees[callee] for callee in step.functions)
            outputs = rewriter.emit_all(step.op, map(held, inputs), results, step.attrs, functions)
        else:
            outputs = rewriter.copy(step, inputs)
        rewriter.substitute(step.outputs, [*map(like, step.outputs, outputs)])
    return rewriter.finish(function.name, params, [*map(held, rewriter.current(function.results))])
