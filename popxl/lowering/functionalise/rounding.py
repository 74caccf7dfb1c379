"""The counter that gives each stochastically rounded update its own random bits.

It is state like a variable, and goes up by one at each such update. It has the same value on all
replicas, so equal updates stay equal. For that, it cannot come out of a branch or a `repeat_while`,
on which replicas may disagree: it leaps instead, to a value that depends only on its old one.
"""

import numpy as np
from jax import Array

from popxl import dtypes
from popxl.core.ir import Mode, Node
from popxl.core.op import Op, OpTable, Spec
from popxl.core.options import SessionOptions
from popxl.lowering.functionalise.scope import Register, Scope
from popxl.ssa.ir import Temp, internal_op

_TYPE = Spec((), dtypes.uint64)

# The op to use in place of an update. It takes the counter as one more, last operand.
STOCHASTIC_FORMS = OpTable[Op]()


def stochastic_form(node: Node, options: SessionOptions) -> Op | None:
    """Return the op to use for `node`, if that is to be rounded stochastically."""
    if not options.enableStochasticRounding or node.mode is not Mode.IN_PLACE:
        return None
    is_half = node.outputs[0].dtype in (dtypes.float16, dtypes.bfloat16)
    return STOCHASTIC_FORMS.get(node.op) if is_half else None


@internal_op
def _increment(counter: Array) -> Array:
    return counter + 1


@internal_op
def _leap(counter: Array) -> Array:
    return (counter + 1) * np.uint64(0xD1342543DE82EF95)


def take_count(scope: Scope) -> Temp:
    """Return the counter, and advance it."""
    counter = scope.read(Register.ROUNDINGS, _TYPE)
    scope.write(Register.ROUNDINGS, scope.emit(_increment, counter, out=counter))
    return counter


def leap_from(scope: Scope, counter: Temp) -> None:
    """Move the counter far from `counter`, and so from every value that a branch has used."""
    scope.write(Register.ROUNDINGS, scope.emit(_leap, counter, out=counter))
