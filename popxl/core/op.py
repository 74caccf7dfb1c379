"""What an op is: everything that the builder, autodiff and the lowering need to know about it."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from types import FunctionType
from typing import Any, NamedTuple

from popxl import dtypes
from popxl.core.gradient import STOP, GradRule

Shape = tuple[int, ...]


class Spec(NamedTuple):
    """The type of one result."""

    shape: Shape
    dtype: dtypes.dtype
    meta_shape: Shape = ()


class Receives(enum.Enum):
    """What a collective's `compute` is given in place of its operand."""

    REDUCED = "the reduction over the group"
    SCATTERED = "this member's piece of the flattened, padded reduction"
    GATHERED = "the members' operands, stacked"
    RANK = "the operand itself, then this member's position in the group"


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
        patch: The operand that replaces, or is combined with, a part of a larger one.
        ignores_target: Only the type of the first operand matters, so its content can be dropped.
        is_var_update: The ambiguity check sees only the target, which must not be a constant.
        log2_scale: The operand that is a float8 scale, whose range is checked during a run.
        any_place: The operands may be on different IPUs or tile sets.
        show: `(array, **attrs)`, called on the host with each replica's first operand.
        receives: Set for a collective, which has the attributes `group` and perhaps `reduction`.
        linear: Sets of operands in which the op is jointly linear while the others stay fixed.
            A sum over replicas can then be taken before the op instead of after it.
        summed: `(varying, *operands)` to the sum of the results of several replicas, or None if
            it has no shortcut. Operands flagged in `varying` have the replicas as a leading axis.
    """

    name: str
    compute: Callable[..., Any]
    infer: Callable[..., Any]
    check: Callable[..., None] | None = None
    grad: GradRule | tuple[GradRule, ...] = STOP
    write_back: Callable[..., tuple[Any, ...]] | None = None
    updates: int | None = None
    patch: int | None = None
    ignores_target: bool = False
    is_var_update: bool = False
    log2_scale: int | None = None
    any_place: bool = False
    show: Callable[..., None] | None = None
    receives: Receives | None = None
    linear: tuple[tuple[int, ...], ...] = ()
    summed: Callable[..., Any] | None = None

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
        # Part of the cache key. A `compute` that is an object says in its repr what it computes.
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
