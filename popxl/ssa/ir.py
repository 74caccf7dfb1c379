"""The form that a program has once mutation is gone: pure steps over temporaries.

Each temporary is assigned once. Nothing here is changed after it is made, so a pass returns a new
function, which may share steps and temporaries with the old one.

Three ops run other functions:

| Op | Inputs | Outputs |
|---|---|---|
| `CALL` | the function's parameters | its results |
| `LOOP` | the function's parameters, of which the first are carried `count` times | those |
| `BRANCH` | a predicate, then the parameters that both functions have | their results |

A loop whose `count` is None runs for as long as the first value that it carries is true. That is
one bool, which all replicas of a device share.

The parameters of a branch start with the mask `ACTIVE` and `threaded` pieces of state. Its results
start with that state. If it `is_one_way`, its second function only passes that state on.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from popxl import dtypes
from popxl.core.ir import Node, Value
from popxl.core.op import Op, Shape, Spec

Flags = tuple[bool, ...]


class FoldAxis(NamedTuple):
    """One digit of a replica's position `p` among those of its device: `p // stride % size`.

    Attributes:
        order: Where the axis lies in arrays. The lowest is outermost.
    """

    order: int
    stride: int
    size: int


Axes = frozenset[FoldAxis]
Varying = tuple[Axes, ...]  # For several temporaries.
SHARED: Axes = frozenset()


@dataclass(eq=False, slots=True)
class Temp:
    """One replica's value.

    Attributes:
        varying: The axes along which the replicas of a device may hold different values. If there
            are any, the array has an extra first axis, with a row for each distinct value.
    """

    shape: Shape
    dtype: dtypes.dtype
    varying: Axes = SHARED

    @property
    def nelms(self) -> int:
        """The number of elements on one replica."""
        return math.prod(self.shape)


@dataclass(frozen=True, eq=False)
class FoldOp:
    """An op that works on all of a device's replicas at once, instead of being mapped over them.

    Both functions first take the axes that each input varies along.

    Attributes:
        compute: `(varying, *arrays, **attrs)` to the results.
        varies: `(varying, **attrs)` to the axes that each result varies along.
    """

    name: str
    compute: Callable[..., Any]
    varies: Callable[..., Varying]


class Primitive(str):
    """One of JAX's primitives, which ops are expanded into. It equals its name.

    Attributes:
        has_effect: Its step is kept even if nothing reads its outputs.
    """

    has_effect = False

    @property
    def name(self) -> str:
        """JAX's name for it."""
        return str(self)


AnyOp = Op | FoldOp | Primitive


@dataclass(eq=False, slots=True)
class Step:
    """One use of an op. `node` is the user's node that it stands for, for errors and profiles."""

    op: AnyOp
    inputs: tuple[Temp, ...]
    outputs: tuple[Temp, ...]
    attrs: dict[str, Any]
    node: Node | None = None
    functions: tuple[Function, ...] = ()


@dataclass(frozen=True, eq=False)
class Function:
    """A list of steps that reads nothing but its parameters."""

    name: str
    params: Sequence[Temp]
    steps: Sequence[Step]
    results: Sequence[Temp]

    @cached_property
    def producers(self) -> dict[Temp, Step]:
        """The step that makes each temporary. Parameters have none."""
        return {temp: step for step in self.steps for temp in step.outputs}

    @cached_property
    def users(self) -> dict[Temp, list[Step | None]]:
        """The steps that read each temporary, once for each read. None stands for a result."""
        users: dict[Temp, list[Step | None]] = {
            temp: [] for temp in (*self.params, *self.producers)
        }
        for step in self.steps:
            for temp in step.inputs:
                users[temp].append(step)
        for temp in self.results:
            users[temp].append(None)
        return users


Pass = Callable[[Function], Function]


def internal_op(compute: Callable[..., Any]) -> Op:
    """Turn a JAX function into an op for the passes' own use. Its steps state their types."""
    return Op(compute.__name__.lstrip("_"), compute, infer=NotImplemented)


CALL, LOOP, BRANCH, CONSTANT = (
    Op(name, NotImplemented, NotImplemented) for name in ("call", "loop", "branch", "constant")
)

Typed = Temp | Value | Spec


@dataclass
class Builder:
    """Collects the steps of a function. New steps stand for `node`."""

    steps: list[Step] = field(default_factory=list)
    node: Node | None = None

    def append(self, step: Step) -> None:
        """Append a step that is already made."""
        self.steps.append(step)

    def emit_all(
        self,
        op: AnyOp,
        inputs: Iterable[Temp],
        types: Iterable[Typed],
        attrs: dict[str, Any],
        functions: tuple[Function, ...] = (),
    ) -> tuple[Temp, ...]:
        """Append a step and return its outputs, which have the given `types`."""
        step = Step(op, tuple(inputs), (), attrs, self.node, functions)
        types = tuple(types)
        varying = varying_outputs(step, len(types))
        step.outputs = tuple(
            [
                Temp(typed.shape, typed.dtype, axes)
                for typed, axes in zip(types, varying, strict=True)
            ]
        )
        self.append(step)
        return step.outputs

    def emit(self, op: AnyOp, *inputs: Temp, out: Typed, **attrs: Any) -> Temp:
        """Append a step with one output, of type `out`."""
        return self.emit_all(op, inputs, (out,), attrs)[0]

    def finish(self, name: str, params: Sequence[Temp], results: Sequence[Temp]) -> Function:
        """Return the function of the steps that `results` need, or that have an effect."""
        needed, kept = set(results), []
        for step in reversed(self.steps):
            if not needed.isdisjoint(step.outputs) or getattr(step.op, "has_effect", False):
                needed.update(step.inputs)
                kept.append(step)
        return Function(name, params, kept[::-1], results)


def varying_in(temps: Iterable[Temp]) -> Varying:
    """Return the axes that each of `temps` varies along."""
    return tuple([temp.varying for temp in temps])


def arguments_of(site: Step) -> tuple[Temp, ...]:
    """Return the inputs that a call, a loop or a branch passes to its functions."""
    return site.inputs[1:] if site.op is BRANCH else site.inputs


def union(varying: Iterable[Axes]) -> Axes:
    """Return the axes that a function of such values varies along."""
    return SHARED.union(*varying) or SHARED  # Most are empty, and need no set of their own.


def varying_outputs(step: Step, count: int) -> Varying:
    """Return the axes that each of the `count` outputs varies along, as the op and inputs imply."""
    if isinstance(step.op, Primitive):
        return (SHARED,) * count
    if isinstance(step.op, FoldOp):
        return step.op.varies(varying_in(step.inputs), **step.attrs)
    if step.functions:
        return varying_in(step.functions[0].results)
    return (union(varying_in(step.inputs)),) * count


def callees_first(main: Function, skips: Callable[[Step], bool] | None = None) -> list[Function]:
    """Return `main` and every function below it, each once and after all that it runs.

    It leaves out what only the sites that it `skips` run.
    """
    order: dict[Function, None] = {}

    def visit(function: Function) -> None:
        for step in function.steps:
            for callee in step.functions:
                if callee not in order and not (skips and skips(step)):
                    visit(callee)
        order[function] = None

    visit(main)
    return list(order)


def all_steps(main: Function) -> list[Step]:
    """Return the steps of `main` and of every function below it, each once."""
    return [step for function in callees_first(main) for step in function.steps]
