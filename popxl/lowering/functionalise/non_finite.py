"""Telling whether an op made a NaN or an infinity, or only passed one on.

Numbers have a *severity*: finite, then infinite, then NaN. An op is at fault if its result is more
severe than all of its operands. So `-inf + 1` and `nan * 2` are not faults, but `inf - inf` is.

An elementwise op is judged element by element, so a mask hides no overflow next to it. Any other op
is judged by the worst element of each tensor.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from popxl import dtypes
from popxl.core.op import Op, Spec
from popxl.ssa.ir import internal_op
from popxl.xla.formulas import Formula, is_inexact

FINITE, INFINITE, NAN = range(3)
SEVERITY = Spec((), dtypes.uint8)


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


@internal_op
def severity(x: Array) -> Array:
    """Return the severity of the worst element."""
    return _worst(_severities(x))


@internal_op
def severity_beyond(x: Array, excuse: Array) -> Array:
    """Return the severity of `x`, if that is worse than `excuse`."""
    return _beyond(severity.compute(x), [excuse])


@internal_op
def judge(*arrays: Array, op: Op, attrs: dict[str, Any], operands: int) -> tuple[Array, ...]:
    """Return the severity of what `op` made, and its results. `arrays` starts with its operands."""
    given, results = arrays[:operands], arrays[operands:]
    formula = Formula(functools.partial(op.compute, **attrs), given)
    worst = jnp.uint8(FINITE)
    if not formula.arithmetic:
        return worst, *results

    floats = formula.floats
    for result, is_spelled in zip(results, formula.spells_infinity, strict=True):
        if is_inexact(result):
            found = _severities(result, FINITE if is_spelled else INFINITE)
            if formula.lines_up(result):
                made = _worst(_beyond(found, [_severities(x) for x in floats]))
            else:
                made = _beyond(_worst(found), [severity.compute(x) for x in floats])
            worst = jnp.maximum(worst, made)
    # Unless the readers wait for the verdict, XLA puts it off and keeps every tensor until then.
    return lax.optimization_barrier((worst, *results))
