"""Running functions on JAX's tracers."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from popxl.core.op import ops_in
from popxl.errors import PopartError, PopartInternalError, PopxlError
from popxl.ssa.ir import BRANCH, CALL, CONSTANT, LOOP, FoldOp, Function, Step, Temp, varying_in
from popxl.targets.cpu.primitives import evaluate_rewritten


class Tracer:
    """Traces one program. Each shared callee, and each distinct use of an op, is traced once."""

    def __init__(self, main: Function, fold: int, for_cpu: bool) -> None:
        self._fold, self._for_cpu = fold, for_cpu
        self._sites = Counter(
            function for step in all_steps(main) if step.op is CALL for function in step.functions
        )
        self._jitted: dict[Function, Callable[..., Any]] = {}
        self._jaxprs: dict[object, core.ClosedJaxpr] = {}

    def run(self, function: Function, *arrays: Array) -> list[Array]:
        """Return the results of `function`."""
        known: dict[Temp, Array] = dict(zip(function.params, arrays, strict=True))
        for step in function.steps:
            node = step.node
            with jax.named_scope(f"{node.origin.scope}{node.name}" if node else step.op.name):
                results = self._step(step, [known[var] for var in step.inputs])
            known.update(zip(step.outputs, results, strict=True))
        return [known[var] for var in function.results]

    def _step(self, step: Step, arrays: Sequence[Array]) -> Sequence[Array]:
        if step.op is CONSTANT:
            value = step.attrs["value"]
            return [jnp.asarray(value.data.view(value.dtype._native))]
        if step.op is CALL:
            return self._callable(step.functions[0])(*arrays)
        if step.op is LOOP:
            return self._loop(step.functions[0], step.attrs["count"], arrays)
        if step.op is BRANCH:
            then, otherwise = (functools.partial(self.run, side) for side in step.functions)
            return lax.cond(arrays[0].reshape(()), then, otherwise, *arrays[1:])
        closed = self._jaxpr(step, arrays)
        if self._for_cpu:
            return evaluate_rewritten(closed, *arrays)
        return core.jaxpr_as_fun(closed)(*arrays)

    def _callable(self, function: Function) -> Callable[..., Any]:
        if self._sites[function] == 1:
            return functools.partial(self.run, function)
        if function not in self._jitted:

            def callee(*arrays: Array) -> list[Array]:
                return self.run(function, *arrays)

            callee.__name__ = "".join(
                c if c.isascii() and c.isalnum() else "_" for c in function.name
            )
            self._jitted[function] = jax.jit(callee)
        return self._jitted[function]

    def _loop(self, body: Function, count: int, arrays: Sequence[Array]) -> Sequence[Array]:
        carried, fixed = list(arrays[: len(body.results)]), arrays[len(body.results) :]
        if count == 1:
            return self.run(body, *arrays)
        return lax.fori_loop(0, count, lambda _, carry: self.run(body, *carry, *fixed), carried)

    def _jaxpr(self, step: Step, arrays: Sequence[Array]) -> core.ClosedJaxpr:
        types = tuple([(var.shape, var.dtype, var.varying) for var in step.inputs])
        key = step.op, types, repr(step.attrs), *ops_in(step.attrs)
        if key not in self._jaxprs:
            try:
                self._jaxprs[key] = jax.make_jaxpr(functools.partial(_apply, step))(*arrays)
            except PopxlError as error:
                raise type(error)(f"{step.node}: {error}") from None
            except Exception as error:
                operands = step.node.inputs if step.node else ()
                problem = f"it cannot be compiled for the operands {list(operands)}: {error}"
                raise PopartError(f"{step.node}: {problem}") from None
        self._check_types(step, self._jaxprs[key].out_avals)
        return self._jaxprs[key]

    def _check_types(self, step: Step, traced: Sequence[Any]) -> None:
        """The declared type is law: programs have already built on it."""
        declared = [((self._fold,) * v.varying + v.shape, v.dtype._native) for v in step.outputs]
        found = [(aval.shape, aval.dtype) for aval in traced]
        if found != declared:
            raise PopartInternalError(
                f"{step.node}: `{step.op.name}` was declared to give {declared}, but gave {found}."
            )


def _apply(step: Step, *arrays: Array) -> Any:
    varying = varying_in(step.inputs)
    if isinstance(step.op, FoldOp):
        return step.op.compute(varying, *arrays, **step.attrs)
    compute = functools.partial(step.op.compute, **step.attrs)
    if any(varying):
        compute = jax.vmap(compute, [0 if flag else None for flag in varying])
    return compute(*arrays)


def all_steps(main: Function) -> list[Step]:
    """Return the steps of `main` and of every function below it, each once."""
    functions, seen = [main], {main}
    for function in functions:
        for step in function.steps:
            unseen = [inner for inner in step.functions if inner not in seen]
            seen.update(unseen)
            functions.extend(unseen)
    return [step for function in functions for step in function.steps]
