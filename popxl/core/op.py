"""What an op is.

An `Op` says what the op means. What only one pass needs to know is in that pass's `OpTable`, which
a decorator fills beside the op's definition.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from types import FunctionType
from typing import Any, Generic, NamedTuple, TypeVar

from popxl import dtypes
from popxl.core.gradient import STOP, GradRule

Shape = tuple[int, ...]
T = TypeVar("T")


class Spec(NamedTuple):
    """The type of one result."""

    shape: Shape
    dtype: dtypes.dtype
    meta_shape: Shape = ()


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """One kind of node. Operands are positional and static attributes are keywords, everywhere.

    Attributes:
        compute: A pure JAX function of one replica's arrays. Several results come as a tuple.
            It is traced in 64-bit mode, so it spells out the dtype of each array that it makes.
        infer: The shape rule. Takes the operands' `Value`s and returns a `Spec` (or a `Value`,
            for its type), or a list of them. Its errors surface while the graph is built.
        check: Like `infer`, for the errors that PopXL raises only when a Session is made.
        grad: One rule for every operand, or a tuple with a rule for each. The last one repeats.
        write_back: For an op that can be a view: `(new, *operands)` to the tuple of new operands.
            The `compute` of such an op takes NumPy arrays too, which is how overlap is found.
        updates: An operand that is overwritten by an extra, last result of `compute`.
        is_var_update: The op updates a variable, so its target must be writable. The ambiguity
            check ignores its other operands, as PopXL's does.
    """

    name: str
    compute: Callable[..., Any]
    infer: Callable[..., Any]
    check: Callable[..., None] | None = None
    grad: GradRule | tuple[GradRule, ...] = STOP
    write_back: Callable[..., tuple[Any, ...]] | None = None
    updates: int | None = None
    is_var_update: bool = False

    def grad_rule(self, operand: int) -> GradRule:
        """Return the rule for the gradient of one operand."""
        rules = self.grad if isinstance(self.grad, tuple) else (self.grad,)
        return rules[min(operand, len(rules) - 1)]

    def operand_name(self, operand: int) -> str:
        """Return what error messages call an operand: its parameter in `compute`."""
        names = self._parameters
        return names[operand] if operand < len(names) else f"input {operand}"

    @cached_property
    def _parameters(self) -> tuple[str, ...]:
        code = getattr(self.compute, "__code__", None)
        return code.co_varnames[: code.co_argcount] if code else ()

    def __repr__(self) -> str:
        # The cache key includes this text. A custom op's `compute` has a digest as its repr.
        is_function = isinstance(self.compute, FunctionType)
        return f"{self.name}[{self.compute.__module__ if is_function else repr(self.compute)}]"


def define_op(
    *, infer: Callable[..., Any], grad: GradRule | tuple[GradRule, ...], **traits: Any
) -> Callable[[Callable[..., Any]], Op]:
    """Turn a JAX function into an `Op` of the same name, less leading underscores.

    `grad` has no default, so that no op drops a gradient by omission.
    """

    def define(compute: Callable[..., Any]) -> Op:
        return Op(compute.__name__.lstrip("_"), compute, infer, grad=grad, **traits)

    return define


class OpTable(Generic[T]):
    """What one pass knows about ops. An op that is not listed gets the pass's default treatment."""

    def __init__(self) -> None:
        # Custom ops come and go, and their entries go with them.
        self._entries: weakref.WeakKeyDictionary[Op, T] = weakref.WeakKeyDictionary()
        self.get: Callable[[Any], T | None] = self._entries.get

    def declare(self, entry: T) -> Callable[[Op], Op]:
        """Return the decorator that lists an op with `entry`."""

        def add(op: Op) -> Op:
            self._entries[op] = entry
            return op

        return add

    def __contains__(self, op: object) -> bool:
        return op in self._entries


@dataclass(frozen=True)
class Forward:
    """The attribute `forward` of a gradient node: the use of an op that it is the gradient of."""

    op: Op
    attrs: tuple[tuple[str, Any], ...]
    types: tuple[Spec, ...]  # Of the operands.


def display_name(op: Op, attrs: Mapping[str, Any]) -> str:
    """Return the op's name or, for a gradient, a name like `matmul_grad`."""
    forward = attrs.get("forward")
    if isinstance(forward, Forward):
        return f"{display_name(forward.op, dict(forward.attrs))}_grad"
    return op.name


def ops_in(attrs: Mapping[str, Any]) -> Iterator[Op]:
    """Yield the ops that attributes refer to, as those of a gradient do."""
    for attribute in attrs.values():
        if isinstance(attribute, Op):
            yield attribute
        elif isinstance(attribute, Forward):
            yield attribute.op
            yield from ops_in(dict(attribute.attrs))
        elif isinstance(attribute, dict):
            yield from ops_in(attribute)
