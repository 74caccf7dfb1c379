"""Elementwise functions of one tensor."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from popxl import dtypes
from popxl._build.emit import check_operands, emit, emit_inplace
from popxl._build.surprises import warn_unless_held
from popxl.core.gradient import STOP, by_hand, by_vjp, from_output
from popxl.core.ir import Value
from popxl.core.op import define_op
from popxl.errors import PopartError
from popxl.lowering.replicas.linearity import NEGATES, linear_in
from popxl.ops._shared.numbers import as_inexact, as_int, as_number, scalar
from popxl.ops._shared.precision import approximates, widened
from popxl.ops._shared.rules import (
    require_floats,
    require_inexact,
    require_numbers,
    require_reals,
    same_as_input,
)
from popxl.ops.arithmetic import div
from popxl.tensor import Tensor, constant

__all__ = [
    "abs",
    "ceil",
    "clamp",
    "clip",
    "cos",
    "erf",
    "exp",
    "exp_",
    "floor",
    "increment_mod",
    "increment_mod_",
    "log",
    "log1p",
    "log2",
    "negate",
    "round",
    "rsqrt",
    "sign",
    "sin",
    "sqrt",
]

_ZEROS = by_hand(lambda grad, t, **attrs: jnp.zeros_like(grad))


@NEGATES.declare(lambda attrs: True)
@linear_in((0,))
@define_op(infer=same_as_input, check=require_numbers, grad=by_hand(lambda grad, t: -grad))
def _negate(t: Array) -> Array:
    return -t


def negate(t: Tensor) -> Tensor:
    """Return `-t`. Integers wrap."""
    return emit(_negate, t)


@define_op(
    infer=same_as_input,
    check=require_numbers,
    grad=by_hand(lambda grad, t: grad.real * jnp.sign(t).conj(), 0),
)
def _abs(t: Array) -> Array:
    return jnp.abs(t).astype(t.dtype)


def abs(t: Tensor) -> Tensor:
    """Return the magnitude of each element, in the dtype of `t`. The gradient at 0 is 0."""
    return emit(_abs, t)


@define_op(infer=same_as_input, check=require_numbers, grad=_ZEROS)
def _sign(t: Array) -> Array:
    return jnp.where(jnp.isnan(t), 0, jnp.sign(t))


def sign(t: Tensor) -> Tensor:
    """Return -1, 0 or 1 for each element. NaN gives 0."""
    return emit(_sign, t)


@define_op(infer=same_as_input, check=require_reals, grad=_ZEROS)
def _floor(t: Array) -> Array:
    return jnp.floor(t)


def floor(t: Tensor) -> Tensor:
    """Round each element down, keeping the dtype."""
    return emit(_floor, t)


@define_op(infer=same_as_input, check=require_reals, grad=_ZEROS)
def _ceil(t: Array) -> Array:
    return jnp.ceil(t)


def ceil(t: Tensor) -> Tensor:
    """Round each element up, keeping the dtype."""
    return emit(_ceil, t)


def _check_round(t: Value, *, decimals: int) -> None:
    (require_floats if decimals < 0 else require_reals)(t)


@define_op(infer=same_as_input, check=_check_round, grad=_ZEROS)
def _round(t: Array, *, decimals: int) -> Array:
    if t.dtype.kind in "iu":
        return t
    if not decimals:
        return jnp.rint(t)
    x = widened(t)
    power = min(max(decimals, -decimals), int(math.log10(jnp.finfo(x.dtype).max)))
    scale = scalar(10.0**power, x.dtype)
    rounded = jnp.rint(x * scale) / scale if decimals > 0 else jnp.rint(x / scale) * scale
    # A number that overflows when it is scaled up has no such digits.
    return jnp.where(jnp.isinf(rounded), x, rounded).astype(t.dtype)


def round(t: Tensor, decimals: int = 0) -> Tensor:
    """Round each element to `decimals` places, with halves going to even. The gradient is 0.

    A negative `decimals` rounds to tens or hundreds, and needs floats.
    """
    return emit(_round, t, decimals=as_int("decimals", decimals))


@define_op(
    infer=same_as_input, check=require_inexact, grad=from_output(lambda grad, out: grad * out)
)
def _exp(t: Array) -> Array:
    return jnp.exp(t)


def exp(t: Tensor) -> Tensor:
    """Return e raised to each element."""
    return emit(_exp, t)


def exp_(t: Tensor) -> Tensor:
    """Overwrite `t` with `exp(t)` and return an alias of it."""
    return emit_inplace(_exp, t)


@approximates
@define_op(infer=same_as_input, check=require_inexact, grad=by_vjp(0))
def _log(t: Array) -> Array:
    return jnp.log(t)


def log(t: Tensor) -> Tensor:
    """Return the natural logarithm of each element."""
    return emit(_log, t)


@define_op(infer=same_as_input, check=require_inexact, grad=by_vjp(0))
def _log1p(t: Array) -> Array:
    return jnp.log1p(widened(t)).astype(t.dtype)


def log1p(t: Tensor) -> Tensor:
    """Return `log(1 + t)`, accurately near 0."""
    return emit(_log1p, t)


def log2(t: Tensor) -> Tensor:
    """Return `log(t) / log(2)`. A power of two need not give an exact integer."""
    return div(log(t), log(constant(2, t.dtype)))


@define_op(
    infer=same_as_input,
    check=require_numbers,
    grad=from_output(lambda grad, out: as_inexact(grad) / (2 * as_inexact(out))),
)
def _sqrt(t: Array) -> Array:
    return jnp.sqrt(as_inexact(t)).astype(t.dtype)


def sqrt(t: Tensor) -> Tensor:
    """Return the square root of each element. Integers truncate."""
    return emit(_sqrt, t)


@define_op(
    infer=same_as_input,
    check=require_inexact,
    grad=from_output(lambda grad, out: -0.5 * as_inexact(grad) * as_inexact(out) ** 3),
)
def _rsqrt(t: Array) -> Array:
    return lax.rsqrt(t)


def rsqrt(t: Tensor) -> Tensor:
    """Return `1 / sqrt(t)`."""
    return emit(_rsqrt, t)


@define_op(infer=same_as_input, check=require_inexact, grad=by_vjp(0))
def _sin(t: Array) -> Array:
    return jnp.sin(t)


def sin(t: Tensor) -> Tensor:
    """Return the sine of each element, an angle in radians."""
    return emit(_sin, t)


@define_op(infer=same_as_input, check=require_inexact, grad=by_vjp(0))
def _cos(t: Array) -> Array:
    return jnp.cos(t)


def cos(t: Tensor) -> Tensor:
    """Return the cosine of each element, an angle in radians."""
    return emit(_cos, t)


def _erf_grad(grad: Array, t: Array) -> Array:
    return widened(grad) * jnp.exp(-jnp.square(widened(t))) * (2 / math.sqrt(math.pi))


@define_op(infer=same_as_input, check=require_floats, grad=by_hand(_erf_grad, 0))
def _erf(t: Array) -> Array:
    # XLA's approximation can exceed 1, which would make a NaN of `sqrt(1 - erf(t))`.
    return jnp.clip(lax.erf(widened(t)), -1, 1).astype(t.dtype)


def erf(t: Tensor) -> Tensor:
    """Return the error function of each element."""
    return emit(_erf, t)


def _limited(number: float, dtype: np.dtype) -> float:
    """Return a bound of `clip`, which an integer type and float16 limit to their range."""
    if dtype.kind in "iu" or dtype == np.float16:
        info: Any = np.finfo(dtype) if dtype == np.float16 else np.iinfo(dtype)
        number = min(max(number, int(info.min)), int(info.max))
    return number


def _bound(number: float, dtype: np.dtype) -> np.ndarray:
    return scalar(_limited(number, dtype), dtype)


def _check_clip(t: Value, *, low: float, high: float) -> None:
    require_reals(t)
    if math.isnan(low) or math.isnan(high):
        raise PopartError(f"the bounds for {t} are {low} and {high}. Use infinity for no bound.")


def _clip_grad(grad: Array, out: Array, *, low: float, high: float) -> Array:
    for bound in (low, high):
        if not (out.dtype.kind in "iu" and math.isinf(bound)):
            grad = jnp.where(out == _bound(bound, out.dtype), 0, grad)
    return grad


@define_op(infer=same_as_input, check=_check_clip, grad=from_output(_clip_grad))
def _clip(t: Array, *, low: float, high: float) -> Array:
    return jnp.minimum(jnp.maximum(t, _bound(low, t.dtype)), _bound(high, t.dtype))


def clip(t: Tensor, min: float = -math.inf, max: float = math.inf) -> Tensor:
    """Limit each element to the numbers `min` and `max`, converted to the dtype of `t`.

    `max` wins if they cross. A float16 result is never infinite, even with no bounds. The
    gradient is 0 wherever the result equals a bound.
    """
    low, high = as_number("min", min), as_number("max", max)
    result = emit(_clip, t, low=low, high=high)
    if t.dtype is not dtypes.bool:  # A Session refuses that, with an error that says more.
        warn_unless_held(_limited(low, t.dtype._native), t.dtype, "`min` =")
        warn_unless_held(_limited(high, t.dtype._native), t.dtype, "`max` =")
    return result


clamp = clip


def _check_increment_mod(t: Value, *, increment: float, modulus: float) -> None:
    require_reals(t)
    finite = math.isfinite(increment) and math.isfinite(modulus)
    if t.dtype.is_int and not (finite and scalar(modulus, t.dtype._native)):
        raise PopartError(
            f"{t} needs a finite increment and a modulus that is not 0 in its dtype, but got "
            f"{increment} and {modulus}."
        )


@define_op(infer=same_as_input, check=_check_increment_mod, grad=STOP)
def _increment_mod(t: Array, *, increment: float, modulus: float) -> Array:
    return jnp.fmod(t + scalar(increment, t.dtype), scalar(modulus, t.dtype))


def _increment_attrs(t: Tensor, **numbers: float) -> dict[str, Any]:
    check_operands(t=t)
    attrs = {name: as_number(name, number) for name, number in numbers.items()}
    for name, number in attrs.items():
        warn_unless_held(number, t.dtype, f"`{name}` =")
    return attrs


def increment_mod(t: Tensor, increment: float, modulus: float) -> Tensor:
    """Return `fmod(t + increment, modulus)`, with both numbers converted to the dtype of `t`."""
    return emit(_increment_mod, t, **_increment_attrs(t, increment=increment, modulus=modulus))


def increment_mod_(t: Tensor, increment: float, modulus: float) -> Tensor:
    """Overwrite `t` with `increment_mod(t, increment, modulus)` and return an alias of it."""
    return emit_inplace(
        _increment_mod, t, **_increment_attrs(t, increment=increment, modulus=modulus)
    )
