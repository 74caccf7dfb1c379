"""Moving the elements of bfloat16 and float8 arrays as integers.

XLA has no code for most ops on those types, even for the ones that only move elements. It widens
the whole operand, applies the op and narrows the whole result. So such ops are given the bits.
Reinterpreting an array takes a pass over it too, unless that cancels with the opposite. So what is
stored or patched as bits stays so, through views, choices, calls and iterations:

    loop(cache: bfloat16)                loop(bits: uint16)
      return update(cache, row)    ->      return update(bits, encode(row))
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from jax import Array, lax

from popxl import dtypes
from popxl.lowering.kernel import Kernel, with_primitive
from popxl.lowering.storage_plan import BITS
from popxl.ssa.flow import reached
from popxl.ssa.ir import Function, Step, Temp, callees_first
from popxl.ssa.rewrite import Rewriter
from popxl.targets.cpu.tuning import TUNING
from popxl.xla.control_flow import is_own_site
from popxl.xla.primitives import (
    BARRIER,
    BITCAST,
    DYNAMIC_SLICE,
    GATHER,
    READS,
    SELECT,
    VIEWS,
    is_a_patch,
)
from popxl.xla.tracing import apply

_EMULATED = {dtype._native: bits._native for dtype, bits in BITS.items()}


def as_bits(x: Array) -> Array:
    """Return `x` as unsigned integers, if XLA would widen it to move its elements."""
    return lax.bitcast_convert_type(x, _EMULATED[x.dtype]) if x.dtype in _EMULATED else x


def bits_behind(rewriter: Rewriter, x: Temp) -> Temp | None:
    """Return the integers that `x` was decoded from, if it was."""
    step = rewriter.made_by(x, BITCAST)
    return step.inputs[0] if step and step.inputs[0].dtype is BITS.get(x.dtype) else None


def hold_as_bits(main: Function) -> Function:
    """Keep the arrays that are decoded from bits, or patched, as bits wherever they go."""
    if not (held := reached(main, _passing)):
        return main
    converted: dict[Function, Function] = {}
    for function in callees_first(main, is_own_site):
        converted[function] = _converted(function, held, converted, is_main=function is main)
    return converted[main]


def _passing(step: Step) -> Iterator[tuple[Temp | None, Temp]]:
    if step.op == BARRIER:
        yield from zip(step.inputs, step.outputs, strict=True)
    elif step.outputs and (result := step.outputs[0]).dtype in BITS:
        is_decoded = step.op == BITCAST and step.inputs[0].dtype is BITS[result.dtype]
        if is_decoded or is_a_patch(step):
            yield None, result
        elif step.op in VIEWS or step.op in READS:
            yield step.inputs[0], result
        elif step.op == SELECT:
            yield from ((case, result) for case in step.inputs[1:])


def _converted(
    function: Function, held: set[Hashable], callees: dict[Function, Function], is_main: bool
) -> Function:
    rewriter = Rewriter(function)

    def like(temp: Temp, dtype: dtypes.dtype) -> Temp:
        if temp.dtype is dtype:
            return temp
        source = bits_behind(rewriter, temp) if dtype is BITS.get(temp.dtype) else None
        return source or apply(rewriter, lax.bitcast_convert_type, temp, new_dtype=dtype._native)[0]

    def held_type(temp: Temp, key: Hashable) -> Temp:
        return Temp(temp.shape, BITS[temp.dtype]) if key in held else temp

    def on_bits(step: Step, inputs: Sequence[Temp]) -> Sequence[Temp]:
        types, attrs, wanted = [held_type(y, y) for y in step.outputs], step.attrs, list(inputs)
        functions = step.functions and tuple(callees[callee] for callee in step.functions)
        if functions:
            wanted[len(inputs) - len(functions[0].params) :] = functions[0].params
        elif step.op == BARRIER:
            wanted = types
        else:
            wanted = [Temp(x.shape, BITS.get(x.dtype, x.dtype)) for x in inputs]
            attrs = _for_bits(attrs, step.outputs[0].dtype._native)
        operands = [like(x, typed.dtype) for x, typed in zip(inputs, wanted, strict=True)]
        return rewriter.emit_all(step.op, operands, types, attrs, functions)

    params = [held_type(temp, temp) for temp in function.params]
    rewriter.substitute(function.params, map(like, params, [x.dtype for x in function.params]))
    for step in function.steps:
        rewriter.node, inputs = step.node, rewriter.current(step.inputs)
        if step.op == BITCAST and step.inputs[0] in held:
            outputs: Sequence[Temp] = inputs  # It may be no more than the way back.
            if step.outputs[0].dtype is not BITS[inputs[0].dtype]:
                outputs = rewriter.copy(step, inputs)
        elif step.op == BITCAST or is_own_site(step):
            outputs = rewriter.copy(step, inputs)
        elif step.functions or not held.isdisjoint(step.outputs):
            outputs = on_bits(step, inputs)
        else:
            rewriter.append(Step(step.op, inputs, step.outputs, step.attrs, step.node))
            continue
        rewriter.substitute(step.outputs, map(like, outputs, [y.dtype for y in step.outputs]))
    results = list(rewriter.current(function.results))
    if not is_main:
        results = [like(y, held_type(y, (function, i)).dtype) for i, y in enumerate(results)]
    return rewriter.finish(function.name, params, results)


def _for_bits(attrs: dict[str, Any], dtype: np.dtype) -> dict[str, Any]:
    if "fill_value" not in attrs:
        return attrs
    fill = np.array(np.nan if attrs["fill_value"] is None else attrs["fill_value"], dtype)
    return attrs | {"fill_value": fill.view(_EMULATED[dtype]).item()}


def _read_as_bits(x: Array, *indices: Array, primitive: Any, attrs: dict[str, Any]) -> Array:
    # Tied to the indices, the table does not look constant, so no loop copies its bits.
    x, indices = lax.optimization_barrier((x, indices))
    (bits,) = primitive.bind(as_bits(x), *indices, **_for_bits(attrs, x.dtype))
    return lax.bitcast_convert_type(bits, x.dtype)


KERNELS = [
    Kernel(
        read,
        _read_as_bits,
        applies=lambda x, *indices, **attrs: x.dtype in _EMULATED and x.size >= TUNING.large_array,
        reads=with_primitive,
    )
    for read in (GATHER, DYNAMIC_SLICE)
]
