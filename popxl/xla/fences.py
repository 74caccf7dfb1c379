"""Identities that XLA cannot see through, which keep it from changing what arithmetic gives.

The main one is `x - z`, where `z` is 0.0 but the compiler does not know it. Adding -0.0 would not
do: where XLA works out that `x` is 0.0, it drops `x` from a sum. The fence stops two things.

**Contraction.** XLA copies cheap ops into every kernel that needs their result. There LLVM may or
may not contract a product and a following sum into a fused multiply-add, which skips a rounding. So
two readers of one tensor can see different bits, and `x == max(x)` finds nothing. But `a * b - z`
is the rounded product whether it is contracted or not, and it is no slower than `a * b`.

**Regrouping.** The algebraic simplifier turns `(1 - p) + 1e-8` into `1 - p`, `a / b / c` into
`a / (b * c)`, and `x / 41` into `x * (1 / 41)`. It cannot be switched off, because it also removes
the copies of whole arrays that partitioning leaves. But each such pattern must see that an operand
is a constant, a broadcast divisor, or the result of a product, a quotient or a function. So those
are hidden.

Fences slow compiling and loading down, so two exact rewrites of the numbers in an op's formula save
some: a division by a power of two becomes a product, and a product with 1 is left out.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray

from popxl import dtypes
from popxl.core.op import Shape
from popxl.ssa.ir import CONSTANT, Builder, Function, Step, Temp, callees_first
from popxl.ssa.rewrite import Rewriter, pattern, rewrite
from popxl.xla.control_flow import SCAN, WHILE
from popxl.xla.primitives import (
    ADD,
    CONVERT,
    DIV,
    DOT,
    GATHER,
    LITERAL,
    LOOSE,
    MUL,
    POW,
    SUB,
    names,
)
from popxl.xla.tracing import apply, inlined, traced
from popxl.xla.types import reinterpreted, temp_for

# The primitives whose results are hidden. XLA expands several into code that ends in a product.
_HIDDEN = LOOSE + names(
    """cbrt cos cosh erf erf_inv erfc exp exp2 expm1 integer_pow log log1p logistic mul pow
    reduce_prod rsqrt sin sinh sqrt square tan tanh"""
)
# XLA takes the results of these never to be negative, but integers wrap.
_HIDDEN_INTEGERS = names("abs integer_pow mul square")
# A larger constant is hidden by a barrier, which takes no pass over it.
_SMALL_CONSTANT = 64


def simplify_numbers(main: Function) -> Function:
    """Apply the exact rewrites, which leave fewer quotients and products."""
    return rewrite(main, _exact_division, _product_with_one)


def add_fences(main: Function) -> Function:
    """Fence all arithmetic. Run it after every pass that emits any."""
    main = rewrite(main, _exact_division, _product_with_one, _constant_exponent)
    patterns = _hide_constant, _hide_tables, _hide_quotient, _hide_terms, _hide_mask, _hide_result
    fenced = rewrite(_given_zero(main), *patterns, _hide_outer_product)
    # It is made outside all loops, since a barrier slows a small loop down.
    *params, zero = fenced.params
    builder = Builder()
    inlined(builder, traced(lambda: lax.optimization_barrier(np.float32(0)), []), [])
    builder.steps[-1].outputs = (zero,)
    builder.steps += fenced.steps
    return builder.finish(main.name, params, fenced.results)


def _given_zero(main: Function) -> Function:
    """Give every function `z` as its last parameter."""
    new: dict[Function, Function] = {}
    for function in callees_first(main):
        zero = Temp((), dtypes.float32)
        steps = [
            replace(s, inputs=(*s.inputs, zero), functions=tuple(new[f] for f in s.functions))
            if s.functions
            else s
            for s in function.steps
        ]
        new[function] = Function(function.name, [*function.params, zero], steps, function.results)
    return new[main]


def _number(rewriter: Rewriter, temp: Temp) -> float | None:
    """Return the value of `temp` if it is a real number written in an op's formula."""
    step = rewriter.producer(temp)
    is_number = step and step.op is LITERAL and not temp.shape and temp.dtype.is_floating_point
    return float(step.attrs["data"]) if step and is_number else None


@pattern(DIV)
def _exact_division(rewriter: Rewriter, step: Step) -> Sequence[Temp] | None:
    """The divisor is a power of two, as the count in a mean often is."""
    dividend, divisor = step.inputs
    value, dtype = _number(rewriter, divisor), divisor.dtype._native
    if (
        not value
        or math.frexp(value)[0] != 0.5
        or not 1 <= value <= 1 / float(jnp.finfo(dtype).tiny)
    ):
        return None
    if value == 1:
        return [dividend]
    reciprocal = rewriter.emit(LITERAL, out=divisor, data=np.array(1 / value, dtype))
    return apply(rewriter, lax.mul, dividend, reciprocal)


@pattern(MUL)
def _product_with_one(rewriter: Rewriter, step: Step) -> Sequence[Temp] | None:
    """XLA would drop the product, but not its fence."""
    for one, other in step.inputs, step.inputs[::-1]:
        if _number(rewriter, one) == 1 and other.dtype is step.outputs[0].dtype:
            return [other]
    return None


@pattern(POW)
def _constant_exponent(rewriter: Rewriter, step: Step) -> Sequence[Temp] | None:
    """It stays in sight, since XLA turns a small whole power into products."""
    base, exponent = step.inputs
    cast = rewriter.made_by(exponent, CONVERT)
    is_widened = cast and cast.inputs[0].dtype in (dtypes.float16, dtypes.bfloat16)
    given = cast.inputs[0] if cast and is_widened and exponent.dtype is dtypes.float32 else exponent
    if not (source := rewriter.made_by(given, CONSTANT)):
        return None
    data = source.attrs["data"].astype(exponent.dtype._native)
    return rewriter.copy(step, [base, rewriter.emit(LITERAL, out=exponent, data=data)])


@pattern(CONSTANT)
def _hide_constant(rewriter: Rewriter, step: Step) -> Sequence[Temp]:
    return [_hidden_data(rewriter, step)]


@pattern(GATHER, SCAN, WHILE)
def _hide_tables(rewriter: Rewriter, step: Step) -> Sequence[Temp] | None:
    """XLA would make a gather at constant indices while compiling, however large its result."""

    def table(temp: Temp) -> Temp:
        literal = rewriter.made_by(temp, LITERAL)
        is_table = literal and temp.nelms > 1 and isinstance(literal.attrs["data"], np.ndarray)
        return _hidden_data(rewriter, literal) if literal and is_table else temp

    count = 1 if step.op == GATHER else len(step.inputs)
    inputs = (*map(table, step.inputs[:count]), *step.inputs[count:])
    return None if inputs == step.inputs else rewriter.copy(step, inputs)


def _hidden_data(rewriter: Rewriter, step: Step) -> Temp:
    """Return a constant that XLA neither combines with others nor evaluates ops on."""
    data, (like,) = step.attrs["data"], step.outputs
    if data.size > _SMALL_CONSTANT:
        literal = rewriter.emit(LITERAL, out=like, data=data)
        return apply(rewriter, lax.optimization_barrier, literal)[0]
    if data.dtype.kind == "c":
        parts = (_hidden_bits(rewriter, np.array(part)) for part in (data.real, data.imag))
        return apply(rewriter, lax.complex, *parts)[0]
    return _hidden_bits(rewriter, np.asarray(data))


def _hidden_bits(rewriter: Rewriter, data: np.ndarray) -> Temp:
    """A sum would flush subnormal numbers to zero, and LLVM would see through a choice."""
    bits = data if data.dtype.kind in "biu" else data.view(f"u{data.itemsize}")
    literal = rewriter.emit(LITERAL, out=temp_for(ShapedArray(bits.shape, bits.dtype)), data=bits)
    zero = _from_zero(rewriter, _no_bits, dtype=bits.dtype)
    return apply(rewriter, _unchanged, literal, zero, dtype=data.dtype)[0]


def _unchanged(bits: Array, zero: Array, *, dtype: np.dtype) -> Array:
    return reinterpreted(lax.bitwise_xor(bits, zero), dtype)


@pattern(DIV)
def _hide_quotient(rewriter: Rewriter, step: Step) -> Sequence[Temp] | None:
    (dividend, divisor), shape = step.inputs, step.outputs[0].shape
    if not _is_inexact(divisor):
        return None
    bit = _from_zero(rewriter, _varying_bit, shape=shape)
    (divisor,) = apply(rewriter, _picked, bit, divisor)
    return [_hidden(rewriter, *rewriter.copy(step, [dividend, divisor]))]


@pattern(ADD, SUB)
def _hide_terms(rewriter: Rewriter, step: Step) -> Sequence[Temp] | None:
    def term(temp: Temp) -> Temp:
        source = temp
        while converted := rewriter.made_by(source, CONVERT):
            (source,) = converted.inputs
        return _hidden(rewriter, temp) if rewriter.made_by(source, LITERAL) else temp

    terms = tuple(map(term, step.inputs))
    return None if terms == step.inputs else rewriter.copy(step, terms)


@pattern(CONVERT)
def _hide_mask(rewriter: Rewriter, step: Step) -> Sequence[Temp] | None:
    """A product with a converted mask would become a `select`, where infinity times 0 is 0."""
    if step.inputs[0].dtype is not dtypes.bool:
        return None
    return [_hidden(rewriter, *rewriter.copy(step))]


@pattern(*_HIDDEN, *_HIDDEN_INTEGERS)
def _hide_result(rewriter: Rewriter, step: Step) -> Sequence[Temp]:
    (result,) = rewriter.copy(step)
    if step.op in _HIDDEN_INTEGERS and result.dtype._native.kind == "i":
        zero = _from_zero(rewriter, _converted, dtype=result.dtype._native)
        return apply(rewriter, lax.add, result, zero)
    return [_hidden(rewriter, result) if step.op in _HIDDEN else result]


@pattern(DOT)
def _hide_outer_product(rewriter: Rewriter, step: Step) -> Sequence[Temp] | None:
    """XLA makes a plain product of a matmul whose sums have one term."""
    (contracted, _), _ = step.attrs["dimension_numbers"]
    if math.prod(step.inputs[0].shape[axis] for axis in contracted) != 1:
        return None
    if step.outputs[0].dtype is not step.inputs[0].dtype:
        return None  # A product of narrower types is exact.
    return [_hidden(rewriter, *rewriter.copy(step))]


def _hidden(rewriter: Rewriter, x: Temp) -> Temp:
    """Return `x - z`, if `x` is of a type that needs it. The float8 types have no arithmetic."""
    if not _is_inexact(x) or x.dtype._native.itemsize == 1:
        return x
    return apply(rewriter, lax.sub, x, _from_zero(rewriter, _converted, dtype=x.dtype._native))[0]


def _from_zero(rewriter: Rewriter, compute: Any, **attrs: Any) -> Temp:
    """Return `compute(z)`, which each function computes once."""
    key = rewriter.original, compute, *attrs.values()
    if key not in rewriter.memo:
        (rewriter.memo[key],) = apply(rewriter, compute, rewriter.original.params[-1], **attrs)
    return rewriter.memo[key]


def _no_bits(zero: Array, *, dtype: np.dtype) -> Array:
    """Converting the float itself would take code that clamps it."""
    return lax.convert_element_type(reinterpreted(zero, np.uint32), dtype)


def _converted(zero: Array, *, dtype: np.dtype) -> Array:
    return lax.convert_element_type(lax.complex(zero, zero) if dtype.kind == "c" else zero, dtype)


def _varying_bit(zero: Array, *, shape: Shape) -> Array:
    """Return values of 0 or 1 that seem to differ along every axis."""
    indices = [lax.broadcasted_iota(np.float32, shape, axis) for axis in range(len(shape))]
    position = functools.reduce(lax.add, indices) if indices else np.float32(0)
    return lax.convert_element_type(lax.le(zero, position), np.float32)


def _picked(bit: Array, divisor: Array) -> Array:
    """Return `divisor`, in which XLA then finds no broadcast along any axis.

    LLVM sees that the condition always holds, so it costs nothing.
    """
    divisor = jnp.broadcast_to(divisor, bit.shape)
    return lax.select(lax.is_finite(bit), divisor, bit.astype(divisor.dtype))


def _is_inexact(temp: Temp) -> bool:
    return jnp.issubdtype(temp.dtype._native, jnp.inexact)
