"""Telling whether an op made a NaN or an infinity, or only passed one on.

Numbers have a *severity*: finite, then infinite, then NaN. An op is at fault if its result is more
severe than all of its operands. So `-inf + 1` and `nan * 2` are not faults, but `inf - inf` is.

An elementwise op is judged element by element, so a mask hides no overflow next to it. Any other op
is judged by the worst element of each tensor. Which kind an op is can be read off its jaxpr, and so
gradients and custom ops need no declaration.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from popxl import dtypes
from popxl.core.op import Op, Spec
from popxl.lowering.equations import WRAPPERS
from popxl.ssa.ir import primitive

FINITE, INFINITE, NAN = range(3)
SEVERITY = Spec((), dtypes.uint8)


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The JAX primitives that choose the greater or the lesser. An infinite bound does not get through.
_BOUNDING = _names("clamp max min")
# Those whose results hold only numbers that their operands held, or finite ones.
_HARMLESS = _BOUNDING | _names(
    """broadcast_in_dim concatenate copy dynamic_slice dynamic_update_slice gather iota neg pad
    reduce_max reduce_min reduce_window_max reshape rev scatter select_n slice sort split squeeze
    transpose"""
)
_ELEMENTWISE = _BOUNDING | _names(
    """abs add add_any and ceil convert_element_type copy cos div eq erf exp exp2 expm1 floor ge gt
    integer_pow is_finite le log log1p logistic lt mul ne neg not or pow rem round rsqrt select_n
    sign sin sqrt square sub tanh"""
)


def _is_inexact(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def _severities(x: Array, infinite: int = INFINITE) -> Array:
    if x.dtype.itemsize < 4:
        x = x.astype(jnp.float32)
    unless_nan = jnp.where(jnp.isinf(x), np.uint8(infinite), np.uint8(FINITE))
    return jnp.where(jnp.isnan(x), np.uint8(NAN), unless_nan)


def _worst(severities: Array) -> Array:
    # XLA makes one kernel of a reduction of two arrays, and a chain of them for a single array.
    flags, axes = (severities >= INFINITE, severities >= NAN), tuple(range(severities.ndim))
    found = lax.reduce(flags, (False, False), lambda a, b: (a[0] | b[0], a[1] | b[1]), axes)
    return found[0].astype(jnp.uint8) + found[1]


def _beyond(found: Array, excuses: Sequence[Array]) -> Array:
    """Return `found`, with `FINITE` wherever one of the `excuses` is as severe."""
    excused = functools.reduce(jnp.maximum, excuses, jnp.uint8(FINITE))
    return jnp.where(found > excused, found, np.uint8(FINITE))


@primitive
def severity(x: Array) -> Array:
    """Return the severity of the worst element."""
    return _worst(_severities(x))


@primitive
def severity_beyond(x: Array, excuse: Array) -> Array:
    """Return the severity of `x`, if that is worse than `excuse`."""
    return _beyond(severity.compute(x), [excuse])


@primitive
def judge(*arrays: Array, op: Op, attrs: dict[str, Any], operands: int) -> tuple[Array, ...]:
    """Return the severity of what `op` made, and its results. `arrays` starts with its operands."""
    given, results = arrays[:operands], arrays[operands:]
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in given]
    closed = jax.make_jaxpr(functools.partial(op.compute, **attrs))(*types)
    equations = [e for e in _equations(closed.jaxpr) if e.primitive.name not in WRAPPERS]
    worst = jnp.uint8(FINITE)
    if all(map(_is_harmless, equations)):
        return worst, *results

    floats, is_elementwise = [x for x in given if _is_inexact(x)], all(map(_lines_up, equations))
    for result, is_written in zip(results, _written(closed, [False] * operands), strict=True):
        if _is_inexact(result):
            found = _severities(result, FINITE if is_written else INFINITE)
            if is_elementwise and all(_broadcasts_to(x, result) for x in floats):
                made = _worst(_beyond(found, [_severities(x) for x in floats]))
            else:
                made = _beyond(_worst(found), [severity.compute(x) for x in floats])
            worst = jnp.maximum(worst, made)
    # Unless the readers wait for the verdict, XLA puts it off and keeps every tensor until then.
    return lax.optimization_barrier((worst, *results))


def _equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from _equations(inner)


def _is_harmless(equation: core.JaxprEqn) -> bool:
    gives_floats = any(_is_inexact(v.aval) for v in equation.outvars if hasattr(v.aval, "dtype"))
    return equation.primitive.name in _HARMLESS or not gives_floats


def _lines_up(equation: core.JaxprEqn) -> bool:
    """Whether each element of the result comes from those that NumPy would broadcast to it."""
    if all(getattr(v.aval, "size", 1) == 1 for v in equation.invars):
        return True
    if equation.primitive.name == "broadcast_in_dim":
        axes, rank = equation.params["broadcast_dimensions"], len(equation.params["shape"])
        return tuple(axes) == tuple(range(rank - len(axes), rank))
    return equation.primitive.name in _ELEMENTWISE


def _broadcasts_to(x: Array, result: Array) -> bool:
    sizes = zip(reversed(x.shape), reversed(result.shape), strict=False)
    return x.ndim <= result.ndim and all(size in (1, wanted) for size, wanted in sizes)


def _written(closed: Any, operands: Sequence[bool]) -> list[bool]:
    """Return which results may hold an infinity that is spelled out in the op, as in a mask."""
    jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
    known = dict(zip(jaxpr.constvars, map(_has_infinity, constants), strict=False))
    known.update(zip(jaxpr.invars, operands, strict=True))

    def read(atom: Any) -> bool:
        return _has_infinity(atom.val) if isinstance(atom, core.Literal) else known.get(atom, False)

    for equation in jaxpr.eqns:
        name, given = equation.primitive.name, [read(atom) for atom in equation.invars]
        if name in WRAPPERS:
            flags = _written(equation.params[WRAPPERS[name]], given)
        else:
            for inner in core.jaxprs_in_params(equation.params):
                given += _written(inner, [False] * len(inner.invars))
            flags = [any(given) and name not in _BOUNDING] * len(equation.outvars)
        for variable, flag in zip(equation.outvars, flags, strict=True):
            known[variable] = flag and _is_inexact(variable.aval)
    return [read(atom) for atom in jaxpr.outvars]


def _has_infinity(constant: Any) -> bool:
    is_inexact = jnp.issubdtype(jnp.result_type(constant), jnp.inexact)
    return is_inexact and bool(np.isinf(np.asarray(constant)).any())
