"""From steps of primitives back to JAX. Nothing is decided here: each step is bound as it is."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from popxl.ssa.ir import BRANCH, CALL, CONSTANT, LOOP, Function, Step
from popxl.xla import control_flow
from popxl.xla.primitives import LITERAL, Bindable


def emit(main: Function, *arrays: Any) -> list[Array]:
    """Return the results of `main` for JAX's `arrays`."""
    return _Emitter().run(main, *arrays)


class _Emitter:
    """A called function is bound once, however many sites it has."""

    def __init__(self) -> None:
        self._jitted: dict[Function, Callable[..., Any]] = {}

    def run(self, function: Function, *arrays: Any) -> list[Array]:
        known = dict(zip(function.params, arrays, strict=True))
        for node, steps in itertools.groupby(function.steps, lambda step: step.node):
            name = node and f"{node.origin.scope}{node.name}"
            with jax.named_scope(name) if name else contextlib.nullcontext():
                for step in steps:
                    results = self._step(step, [known[temp] for temp in step.inputs])
                    known.update(zip(step.outputs, results, strict=True))
        results = [known[temp] for temp in function.results]
        return [jnp.asarray(x) if isinstance(x, np.ndarray) else x for x in results]

    def _step(self, step: Step, arrays: list[Any]) -> Sequence[Any]:
        op = step.op
        if isinstance(op, Bindable):
            if step.functions:
                return control_flow.EMITTERS[op](step, self.run, arrays)
            return op.bind(*arrays, **step.attrs)
        if op is LITERAL or op is CONSTANT:
            return [step.attrs["data"]]
        if op is CALL:
            return self._callable(step.functions[0])(*arrays)
        if op is LOOP:
            return self._loop(step.functions[0], step.attrs["count"], arrays)
        assert op is BRANCH, f"`{op.name}` has not been expanded."
        then, otherwise = (functools.partial(self.run, side) for side in step.functions)
        return lax.cond(arrays[0].reshape(()), then, otherwise, *arrays[1:])

    def _callable(self, function: Function) -> Callable[..., Any]:
        if function not in self._jitted:

            def callee(*arrays: Array) -> list[Array]:
                return self.run(function, *arrays)

            callee.__name__ = "".join(
                c if c.isascii() and c.isalnum() else "_" for c in function.name
            )
            self._jitted[function] = jax.jit(callee)
        return self._jitted[function]

    def _loop(self, body: Function, count: int | None, arrays: list[Array]) -> Sequence[Array]:
        carried, fixed = arrays[: len(body.results)], arrays[len(body.results) :]

        def iterate(carry: list[Array]) -> list[Array]:
            return self.run(body, *carry, *fixed)

        if count is None:
            return lax.while_loop(lambda carry: carry[0], iterate, carried)
        return lax.fori_loop(0, count, lambda _, carry: iterate(carry), carried)
