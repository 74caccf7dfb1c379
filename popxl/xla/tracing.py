"""From JAX functions to steps of primitives.

Ops, kernels and rewrites are all written as ordinary JAX code. Each is traced once for each
signature, and its steps are then copied to every use.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from popxl.ssa.ir import Builder, Function, Step, Temp
from popxl.ssa.rewrite import Rewriter
from popxl.xla import control_flow
from popxl.xla.jaxprs import consts_of, opened
from popxl.xla.primitives import LITERAL, Bindable, names
from popxl.xla.types import aval_of, temp_for

# Primitives that only wrap a jaxpr, and the parameter that holds it. Nothing differentiates or maps
# the steps, so custom rules for that can go.
_WRAPPERS = dict(
    zip(
        names("jit custom_jvp_call custom_vjp_call custom_vmap_call"),
        ("jaxpr", "call_jaxpr", "call_jaxpr", "call"),
        strict=True,
    )
)
(_CHECKPOINT,) = names("remat2")


def traced(compute: Callable[..., Any], types: Sequence[Temp]) -> Function:
    """Return the steps that `compute` takes for operands like `types`."""
    return _function(jax.make_jaxpr(compute)(*map(aval_of, types)))


def apply(rewriter: Rewriter, compute: Callable[..., Any], *inputs: Temp, **attrs: Any) -> Any:
    """Emit the steps of `compute(*inputs, **attrs)`, and return its list of results."""
    # A repr tells 1 from 1.0, which equality does not.
    key = compute, repr(attrs), *[(temp.shape, temp.dtype) for temp in inputs]
    if key not in rewriter.memo:
        rewriter.memo[key] = traced(functools.partial(compute, **attrs), inputs)
    return inlined(rewriter, rewriter.memo[key], inputs)


def inlined(builder: Builder, function: Function, inputs: Sequence[Temp]) -> list[Temp]:
    """Emit copies of the steps of `function`, and return its results."""
    copies, node = dict(zip(function.params, inputs, strict=True)), builder.node
    for step in function.steps:
        outputs = tuple([Temp(temp.shape, temp.dtype) for temp in step.outputs])
        operands = tuple([copies[temp] for temp in step.inputs])
        builder.append(Step(step.op, operands, outputs, step.attrs, node, step.functions))
        copies.update(zip(step.outputs, outputs, strict=True))
    return [copies[temp] for temp in function.results]


def _function(jaxpr: Any) -> Function:
    builder, params = Builder(), [temp_for(variable.aval) for variable in opened(jaxpr).invars]
    return builder.finish("formula", params, _read(builder, jaxpr, params))


def _read(builder: Builder, closed: Any, operands: Sequence[Temp]) -> list[Temp]:
    """Emit the equations of a jaxpr, and return its results."""
    jaxpr = opened(closed)
    known = dict(zip(jaxpr.invars, operands, strict=True))
    for variable, data in zip(jaxpr.constvars, consts_of(closed), strict=True):
        known[variable] = _literal(builder, data, variable.aval)

    def read(atom: Any) -> Temp:
        is_literal = isinstance(atom, core.Literal)
        return _literal(builder, atom.val, atom.aval) if is_literal else known[atom]

    for equation in jaxpr.eqns:
        outputs = _equation(builder, equation, [*map(read, equation.invars)])
        known.update(zip(equation.outvars, outputs, strict=True))
    return [*map(read, jaxpr.outvars)]


def _literal(builder: Builder, data: Any, aval: Any) -> Temp:
    if not isinstance(data, jax.Array | jax.Ref):
        # A Python number would take another dtype in 64-bit mode than it was traced with.
        data = np.asarray(data, aval.dtype)
    return builder.emit(LITERAL, out=temp_for(aval), data=data)


def _equation(builder: Builder, equation: Any, inputs: list[Temp]) -> Sequence[Temp]:
    name, params = equation.primitive.name, equation.params
    if name in _WRAPPERS:
        return _read(builder, params[_WRAPPERS[name]], inputs)
    if name == _CHECKPOINT:
        if params["differentiated"] and params["prevent_cse"]:
            # Otherwise XLA would keep the forward results, and not compute them again.
            barrier = traced(lambda *arrays: jax.lax.optimization_barrier(arrays), inputs)
            inputs = inlined(builder, barrier, inputs)
        return _read(builder, params["jaxpr"], inputs)
    outputs = tuple([temp_for(variable.aval) for variable in equation.outvars])
    step = Step(Bindable.of(equation), tuple(inputs), outputs, dict(params))
    builder.append(control_flow.as_site(step, _function) or step)
    return outputs
