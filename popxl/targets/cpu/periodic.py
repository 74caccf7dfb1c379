"""`sin`, `cos` and remainders as vector code. XLA calls the C library for each element.

Each takes a whole number of periods off its operand. For a float32 or a narrower type, float64 has
room to do that exactly, unless the number is huge. Only such elements are left to the library.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from popxl.lowering.kernel import Kernel
from popxl.ops._shared.precision import widened
from popxl.targets.cpu.reductions import reduced
from popxl.targets.cpu.storing import stored
from popxl.targets.cpu.tuning import TUNING
from popxl.xla.primitives import names

# 1 / pi, in two parts. The first has 29 bits, so its product with a float32 is exact in float64.
_HIGH = math.floor(2**30 / math.pi) / 2**30
_LOW = (1 / math.pi - _HIGH) - 1.9678676675182486e-17
# Up to here, the error of those is lost in rounding, even for the float32 nearest to a zero.
_LARGEST_ANGLE = 2.0**22
# The Taylor series of `sin(pi * x) / x` in `x * x`. At 0.5 it is off by 1% of a float32's ulp.
_SINE = [(-1) ** n * math.pi ** (2 * n + 1) / math.factorial(2 * n + 1) for n in range(7)]
# Up to here, float64 has the whole part of a quotient of float32s, and its product with either.
_LARGEST_QUOTIENT = 2.0**26

_Function = Callable[..., Array]


def _mostly(fast: _Function, is_rare: _Function, exact: _Function, *operands: Array) -> Array:
    """Return `fast` of the operands, but `exact` of the rare elements that it does not cover."""

    def mended(*operands: Array) -> Array:
        return jnp.where(is_rare(*operands), exact(*operands), fast(*operands))

    flags = is_rare(*operands).astype(np.int32)
    return lax.cond(reduced(flags, axes=range(flags.ndim), kind="max") > 0, mended, fast, *operands)


def _sine(x: Array, *, lead: float) -> Array:
    """Return `sin(x + lead * pi)`, from the distance to the nearest multiple of pi."""
    wide = widened(x).astype(np.float64)
    turns = wide * _HIGH
    nearest = jnp.rint(turns + lead if lead else turns)
    rest = turns - (nearest - lead if lead else nearest) + wide * _LOW
    # The series is summed in the next wider type.
    rest, terms = (rest, _SINE) if x.dtype == np.float32 else (rest.astype(np.float32), _SINE[:-1])
    square = rest * rest
    series = functools.reduce(lambda total, term: total * square + term, reversed(terms))
    sine, pairs = (rest * series).astype(np.float32), nearest.astype(np.float32) * 0.5
    sine = jnp.where(jnp.floor(pairs) == pairs, sine, -sine)
    return (sine if lead else jnp.where(widened(x) == 0, widened(x), sine)).astype(x.dtype)


def _wave(x: Array, *, exact: _Function, lead: float, **_: Any) -> Array:
    """The result is stored, or XLA would compute a rotary table again in each layer and head."""
    fast = functools.partial(_sine, lead=lead)
    if not _is_large_and_narrow(x):
        return stored(exact(x))
    if x.dtype == jnp.float16:
        return stored(fast(x))
    return _mostly(fast, lambda x: abs(widened(x)) > _LARGEST_ANGLE, exact, x)


def _remainder(x: Array, y: Array) -> Array:
    def fast(x: Array, y: Array) -> Array:
        dividend, divisor = (abs(widened(each)).astype(np.float64) for each in (x, y))
        whole = jnp.floor(dividend / divisor)
        rest = jnp.copysign((dividend - whole * divisor).astype(np.float32), widened(x))
        return jnp.where(whole == 0, x, rest.astype(x.dtype))

    def is_rare(x: Array, y: Array) -> Array:
        return abs(widened(x)) >= abs(widened(y)) * _LARGEST_QUOTIENT

    return _mostly(fast, is_rare, lax.rem, x, y)


def _is_large_and_narrow(*operands: Array) -> bool:
    is_narrow = operands[0].dtype in (jnp.float16, jnp.bfloat16, jnp.float32)
    return is_narrow and max(x.size for x in operands) >= TUNING.large_array


_SIN, _COS, _REM = names("sin cos rem")
KERNELS = [
    *(
        Kernel(
            name,
            functools.partial(_wave, exact=exact, lead=lead),
            lambda x, **attrs: x.size >= TUNING.smallest_stored,
        )
        for name, exact, lead in ((_SIN, lax.sin, 0), (_COS, lax.cos, 0.5))
    ),
    Kernel(_REM, _remainder, _is_large_and_narrow),
]
