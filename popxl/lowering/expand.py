"""Replacing each op by the primitives of its formula, mapped over the axes that it varies along.

    %2: float32[3] x8 = sigmoid_grad(%0, %1)   ->   %2: float32[8, 3] = sub(1, %1)
                                                    %3: float32[8, 3] = mul(%1, %2)
                                                    %4: float32[8, 3] = mul(%0, %3)

`xla/primitives.py` describes what is left.
"""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jax import Array

from popxl import dtypes
from popxl._base import fallback
from popxl.core.op import Op, ops_in
from popxl.errors import PopartError, PopxlError
from popxl.lowering.functionalise.guards import GUARDED
from popxl.lowering.kernel import Kernel, require_types
from popxl.lowering.replicas.axes import LOOPED, array_shape, looped, mapped
from popxl.lowering.saturation import saturating
from popxl.lowering.target import Target
from popxl.ssa.ir import CONSTANT, Builder, FoldOp, Function, Step, Temp, arguments_of, varying_in
from popxl.xla.tracing import inlined, traced
from popxl.xla.types import aval_of, reinterpreted


def expand(
    main: Function,
    params: Sequence[Temp],
    stored: Sequence[dtypes.dtype],
    target: Target,
    saturates: bool,
) -> Function:
    """Return `main` in primitives, with an op's kernel in its place where one applies.

    `params` are typed as the arrays lie between runs: perhaps as bits, or in the host's memory.
    The first results are given such types too, which are those in `stored`.
    """
    expander, builder = _Expander(target, saturates), Builder()
    decoded = [_as(builder, x, like.dtype) for x, like in zip(params, main.params, strict=True)]
    results = expander.run(builder, main, decoded)
    results[: len(stored)] = [
        _as(builder, y, dtype) for y, dtype in zip(results, stored, strict=False)
    ]
    return builder.finish(main.name, params, results)


def _whole(temp: Temp) -> Temp:
    return Temp(array_shape(temp), temp.dtype)


def _as(builder: Builder, temp: Temp, dtype: dtypes.dtype) -> Temp:
    if temp.dtype._native == dtype._native:
        return temp
    cast = traced(functools.partial(reinterpreted, dtype=dtype._native), [temp])
    return inlined(builder, cast, [temp])[0]


class _Expander:
    """Each function, and each distinct use of an op, is expanded once."""

    def __init__(self, target: Target, saturates: bool) -> None:
        self._target, self._saturates = target, saturates
        self._expanded: dict[object, Function] = {}

    def run(self, builder: Builder, function: Function, operands: Sequence[Temp]) -> list[Temp]:
        """Emit the primitives of `function`, and return its results."""
        known = dict(zip(function.params, operands, strict=True))
        for step in function.steps:
            builder.node = step.node
            outputs = self._step(builder, step, [known[temp] for temp in step.inputs])
            known.update(zip(step.outputs, outputs, strict=True))
        return [known[temp] for temp in function.results]

    def _step(self, builder: Builder, step: Step, inputs: list[Temp]) -> Sequence[Temp]:
        if step.op is CONSTANT:
            value = step.attrs["value"]
            return [builder.emit(CONSTANT, out=value, data=value.data.view(value.dtype._native))]
        if step.functions:
            arguments = inputs[len(inputs) - len(arguments_of(step)) :]
            functions = tuple(self._function(each, arguments) for each in step.functions)
            return builder.emit_all(step.op, inputs, functions[0].results, step.attrs, functions)
        types = [(x.shape, x.dtype, t.varying) for x, t in zip(inputs, step.inputs, strict=True)]
        # A repr tells 1 from 1.0, which equality does not, but two ops can have the same one.
        key = step.op, *types, repr(step.attrs), *ops_in(step.attrs)
        if key not in self._expanded:
            formula = self._by_a_kernel(step, inputs) or self._formula(step, inputs)
            self._expanded[key] = self._target.amend(step, formula)
        outputs = inlined(builder, self._expanded[key], inputs)
        require_types(step, outputs, [*map(_whole, step.outputs)])
        return outputs

    def _function(self, function: Function, arguments: Sequence[Temp]) -> Function:
        key = function, *[temp.dtype for temp in arguments]
        if key not in self._expanded:
            builder, params = Builder(), [Temp(temp.shape, temp.dtype) for temp in arguments]
            results = self.run(builder, function, params)
            self._expanded[key] = builder.finish(function.name, params, results)
        return self._expanded[key]

    def _by_a_kernel(self, step: Step, inputs: Sequence[Temp]) -> Function | None:
        def expanded(kernel: Kernel) -> Function | None:
            if not kernel.applies(*map(aval_of, step.inputs), **step.attrs):
                return None
            return self._formula(step, inputs, kernel)

        for kernel in self._target.kernels:
            if kernel.implements is step.op:
                attempt = functools.partial(fallback.attempt, kernel.name, expanded)
                if function := expanded(kernel) if kernel.is_required else attempt(kernel):
                    return function
        return None

    def _formula(
        self, step: Step, inputs: Sequence[Temp], kernel: Kernel | None = None
    ) -> Function:
        op, attrs = step.op, step.attrs
        assert isinstance(op, Op | FoldOp)
        if kernel:
            op = replace(op, compute=kernel.compute)
        if self._saturates and any(temp.dtype is dtypes.float16 for temp in step.outputs):
            if op is GUARDED:
                attrs = attrs | {"op": saturating(attrs["op"])}
            elif isinstance(op, Op) and isinstance(step.op, Op):
                op = saturating(op, declared_as=step.op)

        def compute(*arrays: Array) -> Any:
            varying = varying_in(step.inputs)
            if isinstance(op, FoldOp) or (kernel and kernel.takes_the_fold):
                return op.compute(varying, *arrays, **attrs)
            for_one_replica = functools.partial(op.compute, **attrs)
            if step.op not in LOOPED:
                with contextlib.suppress(NotImplementedError):  # JAX cannot map everything.
                    return mapped(for_one_replica, varying, arrays)
            return looped(for_one_replica, varying, arrays)

        try:
            return traced(compute, inputs)
        except PopxlError as error:
            raise type(error)(f"{step.node}: {error}") from None
        except Exception as error:
            operands = step.node.inputs if step.node else ()
            problem = f"it cannot be compiled for the operands {list(operands)}: {error}"
            raise PopartError(f"{step.node}: {problem}") from None
