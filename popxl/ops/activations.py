"""Activation functions. Half-precision tensors are computed in float32 and rounded once."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from popxl._build.emit import check_operands, emit, emit_inplace
from popxl._build.surprises import warn_of_flattening
from popxl.core.gradient import by_hand, by_vjp, from_output
from popxl.core.ir import Value
from popxl.core.op import Op, define_op
from popxl.lowering.saturation import Overflow, overflows
from popxl.ops._shared.numbers import as_int
from popxl.ops._shared.precision import approximates, widened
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
    "silu",
    "softmax",
    "softplus",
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


silu = swish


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


@define_op(
    infer=same_as_input,
    check=require_floats,
    grad=by_hand(lambda grad, t: grad * lax.logistic(widened(t)), 0),
)
def _softplus(t: Array) -> Array:
    x = widened(t)
    return (_relu.compute(x) + jnp.log1p(jnp.exp(-jnp.abs(x)))).astype(t.dtype)


def softplus(t: Tensor) -> Tensor:
    """Return `log(1 + exp(t))`, without overflow."""
    return emit(_softplus, t)


def _check_softmax(t: Value, *, axis: int, flatten: bool) -> None:
    require_floats(t)
    resolve_axis(axis, t.rank, t)


def _row_axes(x: Array, axis: int, flatten: bool) -> tuple[int, ...]:
    return tuple(range(x.ndim)[axis:]) if flatten else (axis,)


def _row_sums(x: Array, **rows: Any) -> Array:
    return x.sum(_row_axes(x, **rows), keepdims=True)


def _less_row_maxima(x: Array, **rows: Any) -> Array:
    return x - x.max(_row_axes(x, **rows), keepdims=True, initial=-math.inf)


def _emit_softmax(op: Op, t: Tensor, axis: int, flatten: bool | None) -> Tensor:
    check_operands(t=t)
    axis = as_int("axis", axis)
    if flatten is None and -t.rank <= axis < t.rank and math.prod(t.shape[axis:][1:]) > 1:
        warn_of_flattening(op.name, t._value, f"axis {axis} and all later ones", "that axis")
    return emit(op, t, axis=axis, flatten=flatten is None or bool(flatten))


def _softmax_grad(grad: Array, out: Array, **rows: Any) -> Array:
    grad, out = widened(grad), widened(out)
    return out * (grad - _row_sums(grad * out, **rows))


@approximates
@overflows(Overflow.IN_ROUNDING)
@define_op(infer=same_as_input, check=_check_softmax, grad=from_output(_softmax_grad))
def _softmax(t: Array, **rows: Any) -> Array:
    powers = jnp.exp(_less_row_maxima(widened(t), **rows))
    return (powers / _row_sums(powers, **rows)).astype(t.dtype)


def softmax(t: Tensor, axis: int, *, flatten: bool | None = None) -> Tensor:
    """Return `exp(t)`, scaled to sum to 1 over `axis`.

    Args:
        t: The scores.
        axis: The axis of the classes.
        flatten: True takes `axis` and all later axes together, as PopXL does. False takes it alone,
            as NumPy and PyTorch do. Left out, it is True, with a warning if that matters.
    """
    return _emit_softmax(_softmax, t, axis, flatten)


def _log_softmax_grad(grad: Array, out: Array, **rows: Any) -> Array:
    grad = widened(grad)
    return grad - jnp.exp(widened(out)) * _row_sums(grad, **rows)


@approximates
@overflows(Overflow.IN_ROUNDING)
@define_op(infer=same_as_input, check=_check_softmax, grad=from_output(_log_softmax_grad))
def _log_softmax(t: Array, **rows: Any) -> Array:
    shifted = _less_row_maxima(widened(t), **rows)
    return (shifted - jnp.log(_row_sums(jnp.exp(shifted), **rows))).astype(t.dtype)


def log_softmax(t: Tensor, axis: int, *, flatten: bool | None = None) -> Tensor:
    """Return `log(softmax(t, axis, flatten=flatten))`, without underflow."""
    return _emit_softmax(_log_softmax, t, axis, flatten)
