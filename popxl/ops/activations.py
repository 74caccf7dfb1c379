"""Activation functions. Half-precision tensors are computed in float32 and rounded once."""

import math

import jax.numpy as jnp
from jax import Array, lax

from popxl._build.emit import emit, emit_inplace
from popxl.core.gradient import by_hand, by_vjp, from_output
from popxl.core.ir import Value
from popxl.core.op import define_op
from popxl.ops._shared.numbers import as_int
from popxl.ops._shared.precision import widened
from popxl.ops._shared.rules import (
    require_floats,
    require_inexact,
    require_reals,
    resolve_axis,
    same_as_input,
)
from popxl.tensor import Tensor

__all__ = [
    "gelu",
    "gelu_",
    "geluerf",
    "geluerf_",
    "log_softmax",
    "relu",
    "relu_",
    "sigmoid",
    "softmax",
    "swish",
    "swish_",
    "tanh",
]


@define_op(
    infer=same_as_input,
    check=require_reals,
    grad=from_output(lambda grad, out: jnp.where(out > 0, grad, 0)),
)
def _relu(t: Array) -> Array:
    return jnp.where(t <= 0, 0, t)


def relu(t: Tensor) -> Tensor:
    """Return `max(t, 0)`. NaN stays NaN."""
    return emit(_relu, t)


def relu_(t: Tensor) -> Tensor:
    """Overwrite `t` with `relu(t)` and return an alias of it."""
    return emit_inplace(_relu, t)


_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _gelu_gradient(grad: Array, t: Array) -> Array:
    # Grouped as in `_gelu`, this tanh would be shared with it. Storing costs more than redoing.
    x, scale = widened(t), _GELU_SCALE
    cubic = _GELU_CUBIC * scale * x * x
    tanh = jnp.tanh(x * (scale + cubic))
    return widened(grad) * (0.5 * (1 + tanh + (1 - tanh * tanh) * x * (scale + 3 * cubic)))


@define_op(infer=same_as_input, check=require_floats, grad=by_hand(_gelu_gradient, 0))
def _gelu(t: Array) -> Array:
    x = widened(t)
    inner = _GELU_SCALE * x * (1 + _GELU_CUBIC * x * x)
    return (0.5 * x * (1 + jnp.tanh(inner))).astype(t.dtype)


def gelu(t: Tensor) -> Tensor:
    """Return the tanh approximation of GELU. `geluerf` is the exact function."""
    return emit(_gelu, t)


def gelu_(t: Tensor) -> Tensor:
    """Overwrite `t` with `gelu(t)` and return an alias of it."""
    return emit_inplace(_gelu, t)


@define_op(infer=same_as_input, check=require_floats, grad=by_vjp(0))
def _geluerf(t: Array) -> Array:
    x = widened(t)
    return (0.5 * x * (1 + lax.erf(x * math.sqrt(0.5)))).astype(t.dtype)


def geluerf(t: Tensor) -> Tensor:
    """Return the exact GELU, `t * (1 + erf(t / sqrt(2))) / 2`."""
    return emit(_geluerf, t)


def geluerf_(t: Tensor) -> Tensor:
    """Overwrite `t` with `geluerf(t)` and return an alias of it."""
    return emit_inplace(_geluerf, t)


@define_op(infer=same_as_input, check=require_inexact, grad=by_vjp(0))
def _swish(t: Array) -> Array:
    x = widened(t)
    return (x * lax.logistic(x)).astype(t.dtype)


def swish(t: Tensor) -> Tensor:
    """Return `t * sigmoid(t)`."""
    return emit(_swish, t)


def swish_(t: Tensor) -> Tensor:
    """Overwrite `t` with `swish(t)` and return an alias of it."""
    return emit_inplace(_swish, t)


@define_op(
    infer=same_as_input,
    check=require_inexact,
    grad=from_output(lambda grad, out: grad * widened(out) * (1 - widened(out))),
)
def _sigmoid(t: Array) -> Array:
    return lax.logistic(widened(t)).astype(t.dtype)


def sigmoid(t: Tensor) -> Tensor:
    """Return `1 / (1 + exp(-t))`."""
    return emit(_sigmoid, t)


@define_op(
    infer=same_as_input,
    check=require_inexact,
    grad=from_output(lambda grad, out: grad * (1 - jnp.square(widened(out)))),
)
def _tanh(t: Array) -> Array:
    return jnp.tanh(t)


def tanh(t: Tensor) -> Tensor:
    """Return the hyperbolic tangent of each element."""
    return emit(_tanh, t)


def _check_softmax(t: Value, *, axis: int) -> None:
    require_floats(t)
    resolve_axis(axis, t.rank, t)


def _row_axes(x: Array, axis: int) -> tuple[int, ...]:
    return tuple(range(x.ndim)[axis:])


def _row_sums(x: Array, axis: int) -> Array:
    return x.sum(_row_axes(x, axis), keepdims=True)


def _less_row_maxima(x: Array, axis: int) -> Array:
    return x - x.max(_row_axes(x, axis), keepdims=True, initial=-math.inf)


def _softmax_grad(grad: Array, out: Array, *, axis: int) -> Array:
    grad, out = widened(grad), widened(out)
    return out * (grad - _row_sums(grad * out, axis))


@define_op(infer=same_as_input, check=_check_softmax, grad=from_output(_softmax_grad))
def _softmax(t: Array, *, axis: int) -> Array:
    powers = jnp.exp(_less_row_maxima(widened(t), axis))
    return (powers / _row_sums(powers, axis)).astype(t.dtype)


def softmax(t: Tensor, axis: int) -> Tensor:
    """Return `exp(t)`, scaled to sum to 1 over `axis` and all the later axes jointly.

    That is the usual softmax when `axis` is the last one. For another single axis, transpose.
    """
    return emit(_softmax, t, axis=as_int("axis", axis))


def _log_softmax_grad(grad: Array, out: Array, *, axis: int) -> Array:
    grad = widened(grad)
    return grad - jnp.exp(widened(out)) * _row_sums(grad, axis)


@define_op(infer=same_as_input, check=_check_softmax, grad=from_output(_log_softmax_grad))
def _log_softmax(t: Array, *, axis: int) -> Array:
    shifted = _less_row_maxima(widened(t), axis)
    return (shifted - jnp.log(_row_sums(jnp.exp(shifted), axis))).astype(t.dtype)


def log_softmax(t: Tensor, axis: int) -> Tensor:
    """Return `log(softmax(t, axis))` without underflow. The later axes count too, as there."""
    return emit(_log_softmax, t, axis=as_int("axis", axis))
