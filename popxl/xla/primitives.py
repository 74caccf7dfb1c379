"""JAX's primitives as ops of the SSA, and the names that passes know them by.

Once a program is expanded, each step is one of these:

| Op | Attributes | Meaning |
|---|---|---|
| A `Primitive` | its parameters | One equation of a jaxpr |
| `LITERAL` | `data` | A number or a table that is written in an op's formula |
| `CONSTANT` | `data` | One of the program's constants |
| `CALL`, `LOOP`, `BRANCH` | | The program's own sites, as before |
| `SCAN`, `WHILE`, `SWITCH` | | An op's own loops and branches. See `control_flow.py` |

A temporary then has the whole shape of its array, and varies along no axis.
"""

from typing import Any, Self

from popxl.core.op import Op
from popxl.ssa.ir import Primitive, Step

LITERAL = Op("literal", NotImplemented, NotImplemented)

# Every name that a pass looks for. A test checks that the installed JAX still has each.
NAMES: set[str] = set()


def names(text: str) -> tuple[str, ...]:
    """Return the words of `text`, which are names of primitives. An op equals its name."""
    NAMES.update(text.split())
    return tuple(text.split())


class Bindable(Primitive):
    """A primitive as one equation used it."""

    _primitive: Any
    _context: Any

    @classmethod
    def of(cls, equation: Any) -> Self:
        """Return the op of `equation`."""
        op = cls(equation.primitive.name)
        op._primitive, op._context = equation.primitive, equation.ctx
        op.has_effect = bool(equation.effects)
        return op

    def loose(self) -> Self:
        """Return the op that binds the same primitive, under one of the names in `LOOSE`."""
        op = type(self)(f"loose_{self}")
        vars(op).update(vars(self))
        return op

    def bind(self, *arrays: Any, **params: Any) -> list[Any]:
        """Apply it to JAX's arrays."""
        with self._context.manager:
            results = self._primitive.bind(*arrays, **self._primitive.get_bind_params(params))
        return results if self._primitive.multiple_results else [results]


ADD, SUB, MUL, DIV, POW = names("add sub mul div pow")
# These end in a division or a root, which a device may only approximate.
INEXACT = names("div sqrt integer_pow")
# The same, where that will do. No kernel replaces them, and XLA may use a divisor's reciprocal.
LOOSE = tuple(f"loose_{name}" for name in INEXACT)
CONVERT, BITCAST, BARRIER = names("convert_element_type bitcast_convert_type optimization_barrier")
(SELECT,) = names("select_n")
DOT, CONVOLUTION = PRODUCTS = names("dot_general conv_general_dilated")
# These only pick or arrange the elements of their one operand.
TRANSPOSE, RESHAPE, SQUEEZE, SLICE, BROADCAST = VIEWS = names(
    "transpose reshape squeeze slice broadcast_in_dim"
)
GATHER, DYNAMIC_SLICE = READS = names("gather dynamic_slice")
REDUCE_SUM, REDUCE_MAX, REDUCE_MIN = REDUCTIONS = names("reduce_sum reduce_max reduce_min")
ELEMENTWISE = names(
    """abs add add_any and ceil clamp convert_element_type copy cos div eq erf erfc exp exp2 expm1
    floor ge gt integer_pow is_finite le log log1p logistic lt max min mul ne neg not or pow rem
    round rsqrt select_n sign sin sqrt square sub tanh"""
)
DYNAMIC_UPDATE_SLICE, SCATTER = names("dynamic_update_slice scatter")


def is_a_patch(step: Step) -> bool:
    """Whether `step` gives its first operand with some elements replaced."""
    return step.op in (DYNAMIC_UPDATE_SLICE, SCATTER) and step.attrs.get("update_jaxpr") is None
