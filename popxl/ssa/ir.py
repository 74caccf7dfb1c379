"""The form that a program has once mutation is gone: pure steps over single-assignment variables.

Three steps run other functions:

| Op | Inputs | Outputs |
|---|---|---|
| `CALL` | the function's parameters | its results |
| `LOOP` | the function's parameters, of which the first are carried `count` times | those |
| `BRANCH` | a predicate, then both functions' parameters | their results |

The parameters of a branch start with the mask `ACTIVE` and `threaded` pieces of state. Its results
start with that state.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from popxl import dtypes
from popxl.core.ir import Node, Value
from popxl.core.op import Op, Shape, Spec


@dataclass(eq=False, slots=True)
class Temp:
    """One replica's value. If it is `varying`, its array has an extra first axis for the fold."""

    shape: Shape
    dtype: dtypes.dtype
    varying: bool = False


@dataclass(frozen=True, eq=False)
class FoldOp:
    """An op that works on all of a device's replicas at once, instead of being mapped over them.

    Both functions first take the tuple that says which inputs are varying.

    Attributes:
        compute: `(varying, *arrays, **attrs)` to the results.
        varies: `(varying, **attrs)` to the tuple that says which results are varying.
    """

    name: str
    compute: Callable[..., Any]
    varies: Callable[..., tuple[bool, ...]]


@dataclass(eq=False, slots=True)
class Step:
    """One use of an op. `node` is the one it stands for, for errors and profiles."""

    op: Op | FoldOp
    inputs: tuple[Temp, ...]
    outputs: tuple[Temp, ...]
    attrs: dict[str, Any]
    node: Node | None = None
    functions: tuple[Function, ...] = ()


@dataclass(eq=False)
class Function:
    """A list of steps that reads nothing but its parameters."""

    name: str
    params: Sequence[Temp]
    steps: Sequence[Step]
    results: Sequence[Temp]


def primitive(compute: Callable[..., Any]) -> Op:
    """Turn a JAX function into an op for the lowering's own use. Its steps state their types."""
    return Op(compute.__name__.lstrip("_"), compute, infer=NotImplemented)


CALL, LOOP, BRANCH, CONSTANT = (
    Op(name, NotImplemented, NotImplemented) for name in ("call", "loop", "branch", "constant")
)

Typed = Temp | Value | Spec


@dataclass
class Builder:
    """Collects the steps of a function."""

    steps: list[Step] = field(default_factory=list)
    node: Node | None = None

    def emit_all(
        self,
        op: Op | FoldOp,
        inputs: Iterable[Temp],
        types: Iterable[Typed],
        attrs: dict[str, Any],
        functions: tuple[Function, ...] = (),
    ) -> tuple[Temp, ...]:
        """Append a step and return its outputs, which have the given `types`."""
        inputs = tuple(inputs)
        outputs = tuple([Temp(typed.shape, typed.dtype) for typed in types])
        varying = tuple([var.varying for var in inputs])
        if isinstance(op, FoldOp):
            flags = op.varies(varying, **attrs)
        elif functions:
            flags = varying_in(functions[0].results)
        else:
            flags = (any(varying),) * len(outputs)
        for var, flag in zip(outputs, flags, strict=True):
            var.varying = flag
        self.steps.append(Step(op, inputs, outputs, attrs, self.node, functions))
        return outputs

    def emit(self, op: Op | FoldOp, *inputs: Temp, out: Typed, **attrs: Any) -> Temp:
        """Append a step with one output, of type `out`."""
        return self.emit_all(op, inputs, (out,), attrs)[0]

    def finish(self, name: str, params: Sequence[Temp], results: Sequence[Temp]) -> Function:
        """Return the function of the steps that `results` need. Effects are results by now."""
        needed, kept = set(results), []
        for step in reversed(self.steps):
            if not needed.isdisjoint(step.outputs):
                needed.update(step.inputs)
                kept.append(step)
        return Function(name, params, kept[::-1], results)


def varying_in(variables: Iterable[Temp]) -> tuple[bool, ...]:
    """Return which of `variables` are varying."""
    return tuple([var.varying for var in variables])
