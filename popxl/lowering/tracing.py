"""Running functions on JAX's tracers."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax import Array, lax
from jax.extend import core

from popxl import dtypes
from popxl.core.op import Op, ops_in
from popxl.errors import PopartError, PopartInternalError, PopxlError
from popxl.lowering.equations import Constant, Environment, Evaluator, Operand, plain
from popxl.lowering.fences import Fences
from popxl.lowering.functionalise.guards import GUARDED
from popxl.lowering.replicas.axes import LOOPED, array_shape, looped, mapped
from popxl.lowering.saturation import saturating
from popxl.lowering.target import Target
from popxl.ssa.ir import (
    BRANCH,
    CALL,
    CONSTANT,
    LOOP,
    AnyOp,
    FoldOp,
    Function,
    Step,
    varying_in,
)
from popxl.ssa.listing import step_name


class Tracer:
    """Traces one program. Each called function, and each distinct use of an op, is traced once."""

    def __init__(self, target: Target, saturates: bool) -> None:
        self._target, self._saturates = target, saturates
        self._jitted: dict[Function, Callable[..., Any]] = {}
        self._jaxprs: dict[object, core.ClosedJaxpr] = {}

    def run(self, main: Function, *arrays: Array) -> list[Array]:
        """Return the results of `main`."""
        return self._run(main, Fences.make() if self._target.is_fenced else Fences(None), *arrays)

    def _run(self, function: Function, fences: Fences, *operands: Operand) -> list[Array]:
        uses = [*function.results, *(temp for step in function.steps for temp in step.inputs)]
        known = Environment(uses)
        known.define(function.params, operands)
        for step in function.steps:
            node = step.node
            with jax.named_scope(f"{node.origin.scope}{node.name}" if node else step.op.name):
                results = self._step(step, fences, [known[temp] for temp in step.inputs])
            known.define(step.outputs, results)
        return [plain(known[temp]) for temp in function.results]

    def _step(self, step: Step, fences: Fences, operands: Sequence[Operand]) -> Sequence[Operand]:
        if step.op is CONSTANT:
            value = step.attrs["value"]
            data = value.data.view(value.dtype._native)
            return [Constant(fences.constant(data), data)]
        if step.op is LOOP:
            return self._loop(step.functions[0], step.attrs["count"], fences, operands)
        arrays = list(map(plain, operands))
        if step.op is CALL:
            return self._callable(step.functions[0])(fences, *arrays)
        if step.op is BRANCH:
            then, otherwise = (
                functools.partial(self._run, side, fences) for side in step.functions
            )
            return lax.cond(arrays[0].reshape(()), then, otherwise, *arrays[1:])
        evaluator = Evaluator(self._target.primitive_rules, fences, self._target.value_rules)
        return evaluator.evaluate(self._jaxpr(step, arrays), operands)

    def _callable(self, function: Function) -> Callable[..., Any]:
        if function not in self._jitted:

            def callee(fences: Fences, *arrays: Array) -> list[Array]:
                return self._run(function, fences, *arrays)

            callee.__name__ = "".join(
                c if c.isascii() and c.isalnum() else "_" for c in function.name
            )
            self._jitted[function] = jax.jit(callee)
        return self._jitted[function]

    def _loop(
        self, body: Function, count: int | None, fences: Fences, operands: Sequence[Operand]
    ) -> Sequence[Array]:
        carried = list(map(plain, operands[: len(body.results)]))
        fixed = operands[len(body.results) :]

        def iterate(carry: list[Array]) -> list[Array]:
            return self._run(body, fences, *carry, *fixed)

        if count is None:
            return lax.while_loop(lambda carry: carry[0], iterate, carried)
        return lax.fori_loop(0, count, lambda _, carry: iterate(carry), carried)

    def _jaxpr(self, step: Step, arrays: Sequence[Array]) -> core.ClosedJaxpr:
        op = self._target.replacements.get(step.op, step.op)
        types = tuple([(temp.shape, temp.dtype, temp.varying) for temp in step.inputs])
        # A repr tells 1 from 1.0, which equality does not, but two ops can have the same one.
        key = op, types, repr(step.attrs), *ops_in(step.attrs)
        if key not in self._jaxprs:
            if self._saturates and any(temp.dtype is dtypes.float16 for temp in step.outputs):
                if op is GUARDED:
                    step = replace(step, attrs={**step.attrs, "op": saturating(step.attrs["op"])})
                elif isinstance(op, Op) and isinstance(step.op, Op):
                    op = saturating(op, declared_as=step.op)
            try:
                self._jaxprs[key] = jax.make_jaxpr(functools.partial(_apply, op, step))(*arrays)
            except PopxlError as error:
                raise type(error)(f"{step.node}: {error}") from None
            except Exception as error:
                operands = step.node.inputs if step.node else ()
                problem = f"it cannot be compiled for the operands {list(operands)}: {error}"
                raise PopartError(f"{step.node}: {problem}") from None
        self._check_types(step, self._jaxprs[key].out_avals)
        return self._jaxprs[key]

    def _check_types(self, step: Step, traced: Sequence[Any]) -> None:
        """The rest of the program was built on the declared types, so the op must give those."""
        declared = [(array_shape(temp), temp.dtype._native) for temp in step.outputs]
        found = [(aval.shape, aval.dtype) for aval in traced]
        if found != declared:
            raise PopartInternalError(
                f"{step.node}: `{step_name(step)}` was declared to give {declared}, "
                f"but gave {found}."
            )


def _apply(op: AnyOp, step: Step, *arrays: Array) -> Any:
    varying = varying_in(step.inputs)
    if isinstance(op, FoldOp):
        return op.compute(varying, *arrays, **step.attrs)
    over_the_fold = looped if step.op in LOOPED else mapped
    return over_the_fold(functools.partial(op.compute, **step.attrs), varying, arrays)
