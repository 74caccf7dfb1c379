"""Giving ±65504 for a float16 result that is too large, as an IPU does.

An infinity among the operands stays one, so it must be told from one that the op made. The op's
formula decides how, and the first three ways take no pass of their own over any tensor:

| Formula | A result stays infinite |
|---|---|
| Only products | Never |
| Arithmetic that cannot overflow float32 | If it is infinite before it is rounded |
| Other elementwise | Where an operand is |
| Any other | If it is before it is rounded, and an operand has an infinity anywhere |
"""

import enum
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from popxl import dtypes
from popxl.core.op import Op, OpTable, ops_in
from popxl.ssa.ir import Step, Temp, all_steps
from popxl.ssa.rewrite import Rewriter, pattern, rewrite
from popxl.xla.emit import emit
from popxl.xla.formulas import Formula
from popxl.xla.primitives import CONVERT, DIV, LITERAL, PRODUCTS, REDUCE_SUM, names
from popxl.xla.tracing import apply

_LARGEST = np.finfo(np.float16).max

_BASIC = names("add add_any mul sub")
# In float32, these stay finite for operands that float16 can hold.
_TAME = PRODUCTS + names("cumsum erf logistic reduce_sum reduce_window_sum scatter-add sqrt square")


class Overflow(enum.Enum):
    """What is known about an op and its gradients, beyond what their formulas show."""

    NEVER_SATURATES = enum.auto()
    IN_A_PRODUCT = enum.auto()  # It ends in a product, which may saturate any infinity.
    IN_ROUNDING = enum.auto()  # For finite operands, it is finite until it is rounded.


_OVERFLOWS = OpTable[Overflow]()
overflows = _OVERFLOWS.declare


def saturating(op: Op, declared_as: Op | None = None) -> Op:
    """Return `op` with float16 results that saturate. It may stand in for `declared_as`."""

    def compute(*operands: Array, **attrs: Any) -> Any:
        known = next(filter(None, map(_OVERFLOWS.get, (declared_as or op, *ops_in(attrs)))), None)
        return _saturated(functools.partial(op.compute, **attrs), operands, known)

    return replace(op, compute=compute)


def _saturated(
    compute: Callable[..., Any], operands: tuple[Array, ...], known: Overflow | None
) -> Any:
    if known is Overflow.NEVER_SATURATES:
        return compute(*operands)
    formula = Formula(compute, operands)
    function, floats, ops = formula.function, formula.floats, {s.op for s in formula.arithmetic}
    is_product = not ops.isdisjoint(PRODUCTS) and ops <= {*PRODUCTS, CONVERT, REDUCE_SUM}
    is_narrow = ops == {CONVERT} or all(x.dtype == np.float16 for x in floats)
    is_tame = known is Overflow.IN_ROUNDING or (is_narrow and _is_tame(formula))

    def rounded() -> list[Array]:
        return emit(rewrite(function, _rounding, _basic_arithmetic), *operands)

    if is_product or known is Overflow.IN_A_PRODUCT:
        return [_limited(x) for x in emit(function, *operands)]
    if is_tame:
        return rounded()
    if all(map(formula.lines_up, function.results)) and not any(formula.spells_infinity):
        is_given = _any_of(map(jnp.isinf, floats))
        return [_limited(x, is_given) for x in emit(function, *operands)]
    is_given = _any_of(jnp.isinf(x).any() for x in floats)
    pairs = zip(rounded(), formula.spells_infinity, strict=True)
    return [x if is_spelled else _limited(x, is_given) for x, is_spelled in pairs]


def _is_tame(formula: Formula) -> bool:
    steps = all_steps(formula.function)
    numbers = {
        step.outputs[0] for step in steps if step.op is LITERAL and not step.outputs[0].shape
    }

    def is_tame(step: Step) -> bool:
        by_a_number = step.op == DIV and step.inputs[1] in numbers
        is_wide = step.outputs[0].dtype is not dtypes.float16
        return step.op in (CONVERT, *_BASIC) or (is_wide and (step.op in _TAME or by_a_number))

    return all(map(is_tame, formula.arithmetic))


def _any_of(flags: Iterable[Any]) -> Any:
    return functools.reduce(operator.or_, flags, np.False_)


def _clamped(x: Array) -> Array:
    """A CPU has one instruction for each of these choices, but not for XLA's own `clamp`."""
    x = jnp.where(x > _LARGEST, _LARGEST, x)
    return jnp.where(x < -_LARGEST, -_LARGEST, x)


def _limited(x: Array, is_given: Any = None) -> Array:
    """Return `x` without the infinities that were not given."""
    if x.dtype != np.float16:
        return x
    wide = x.astype(np.float32)
    limited = _clamped(wide) if is_given is None else jnp.where(is_given, wide, _clamped(wide))
    return limited.astype(np.float16)


def _rounded(x: Array) -> Array:
    """Return `x` as float16. The second term is lost in rounding, unless `x` is infinite."""
    x = x if x.dtype == np.float64 else x.real.astype(np.float32)
    return (_clamped(x) + x * jnp.finfo(x.dtype).tiny).astype(np.float16)


@pattern(CONVERT)
def _rounding(rewriter: Rewriter, step: Step) -> Sequence[Temp] | None:
    if step.outputs[0].dtype is not dtypes.float16 or step.inputs[0].dtype._native.itemsize == 1:
        return None
    return apply(rewriter, _rounded, *step.inputs)


@pattern(*_BASIC)
def _basic_arithmetic(rewriter: Rewriter, step: Step) -> Sequence[Temp] | None:
    if step.inputs[0].dtype is not dtypes.float16:
        return None
    wide = [
        apply(rewriter, lax.convert_element_type, x, new_dtype=np.float32)[0] for x in step.inputs
    ]
    result = Temp(step.outputs[0].shape, dtypes.float32)
    return apply(rewriter, _rounded, rewriter.emit(step.op, *wide, out=result, **step.attrs))
