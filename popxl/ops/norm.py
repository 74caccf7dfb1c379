"""Normalisation. Except for `rms_norm`, the channels and so the parameters are on axis 1."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from popxl._build.emit import check_operands, emit, emit_all
from popxl._build.surprises import warn_of_flattening
from popxl.core.gradient import STOP, by_hand, by_vjp
from popxl.core.ir import Value
from popxl.core.op import Shape, Spec, define_op
from popxl.core.options import Option
from popxl.errors import PopartError, PoplibsError
from popxl.lowering.saturation import Overflow, overflows
from popxl.ops._shared.numbers import as_int, as_number
from popxl.ops._shared.precision import approximates, widened
from popxl.ops._shared.rules import require_floats
from popxl.tensor import Tensor

__all__ = ["batch_norm_inference", "batch_norm_training", "group_norm", "layer_norm", "rms_norm"]


def _per_channel(parameter: Array, x: Array) -> Array:
    return parameter.astype(x.dtype).reshape(-1, *[1] * (x.ndim - 2))


def _normalised_and_statistics(
    t: Value, weight: Value, bias: Value, *, groups: int, **attrs: Any
) -> list[Spec]:
    statistic = Spec((math.prod(t.shape[:1]) * max(groups, 0),), t.dtype)
    return [Spec(t.shape, t.dtype), statistic, statistic]


def _check_group_norm(t: Value, weight: Value, bias: Value, *, groups: int, **attrs: Any) -> None:
    if t.rank < 2:
        raise PoplibsError(f"{t} needs a batch axis and a channel axis. Reshape it to (1, -1).")
    channels = t.shape[1]
    if groups < 1 or channels % groups:
        raise PoplibsError(f"the {channels} channels of {t} do not form {groups} equal groups.")
    require_floats(t, weight, bias)
    for parameter in (weight, bias):
        if parameter.nelms != channels:
            raise PopartError(
                f"{parameter} must have shape ({channels},), to match axis 1 of {t}. To normalise "
                "over the last axis, use `ops.layer_norm` with `flatten=False`."
            )


class _Groups(NamedTuple):
    """The groups of channels of each sample, for a tensor of some shape."""

    shape: Shape
    groups: int
    strided: bool

    def mean(self, x: Array) -> Array:
        # Only the channels' means are reshaped, so an image can stay in a convolution's layout.
        by_channel = x.mean(range(2, x.ndim)).reshape(self._by_group())
        return by_channel.mean(1 if self.strided else 2, keepdims=True)

    def broadcast(self, statistic: Array) -> Array:
        by_channel = jnp.broadcast_to(statistic, self._by_group())
        return by_channel.reshape(*self.shape[:2], *[1] * (len(self.shape) - 2))

    def _by_group(self) -> Shape:
        batch, members = self.shape[0], self.shape[1] // self.groups
        return (batch, members, self.groups) if self.strided else (batch, self.groups, members)


class _Channels(NamedTuple):
    """The channels of a whole batch, for a tensor of some rank."""

    rank: int

    @property
    def axes(self) -> tuple[int, ...]:
        return 0, *range(2, self.rank)

    def mean(self, x: Array) -> Array:
        return x.mean(self.axes)

    def broadcast(self, statistic: Array) -> Array:
        return statistic.reshape(-1, *[1] * (self.rank - 2))


def _standardised(x: Array, over: _Groups | _Channels, eps: float) -> tuple[Array, ...]:
    """Return `(x - mean) * inverse_std`, and then the mean, the variance and `inverse_std`."""
    mean = over.mean(x)
    centred = x - over.broadcast(mean)
    variance = over.mean(jnp.square(centred))
    inverse_std = lax.rsqrt(variance + eps)
    return centred * over.broadcast(inverse_std), mean, variance, inverse_std


def _standardised_grad(grad: Array, x: Array, over: _Groups | _Channels, eps: float) -> Array:
    """Return the gradient of `x`, in fewer passes over it than `jax.vjp` would take."""
    standard, _, _, inverse_std = _standardised(x, over, eps)
    offset, slope = (over.broadcast(over.mean(terms)) for terms in (grad, grad * standard))
    return (grad - offset - standard * slope) * over.broadcast(inverse_std)


def _group_norm_grad(
    grad: Array, t: Array, weight: Array, *unused: Array, groups: int, eps: float, strided: bool
) -> Array:
    x = widened(t)
    scaled = grad.astype(x.dtype) * _per_channel(weight, x)
    return _standardised_grad(scaled, x, _Groups(x.shape, groups, strided), eps)


@approximates
@overflows(Overflow.IN_ROUNDING)
@define_op(
    infer=_normalised_and_statistics,
    check=_check_group_norm,
    grad=(by_hand(_group_norm_grad, 0, 1, results=(1, 2)), *[by_vjp(0, 1, results=(1, 2))] * 2),
)
def _group_norm(
    t: Array, weight: Array, bias: Array, *, groups: int, eps: float, strided: bool
) -> tuple[Array, Array, Array]:
    x = widened(t)
    standard, mean, _, inverse_std = _standardised(x, _Groups(x.shape, groups, strided), eps)
    y = standard * _per_channel(weight, x) + _per_channel(bias, x)
    return y.astype(t.dtype), mean.ravel().astype(t.dtype), inverse_std.ravel().astype(t.dtype)


_layer_norm = dataclasses.replace(_group_norm, name="layer_norm")
approximates(overflows(Overflow.IN_ROUNDING)(_layer_norm))


def group_norm(
    t: Tensor, weight: Tensor, bias: Tensor, num_groups: int, eps: float = 1e-5
) -> Tensor:
    """Return `(t - mean) / sqrt(var + eps) * weight + bias`, for `t` of shape `(N, C, ...)`.

    The mean and the biased variance are taken for each sample and each of `num_groups` blocks of
    channels. With the session option `groupNormStridedChannelGrouping`, channel `c` is in group
    `c % num_groups` instead. `weight` and `bias` have shape `(C,)`.
    """
    groups = as_int("num_groups", num_groups)
    strided = groups > 1 and Option("groupNormStridedChannelGrouping")
    return emit(
        _group_norm, t, weight, bias, groups=groups, eps=as_number("eps", eps), strided=strided
    )


def layer_norm(
    t: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5, *, flatten: bool | None = None
) -> Tensor:
    """Return `(t - mean) / sqrt(var + eps) * weight + bias`, for each row of a matrix.

    For more than two axes, `flatten=False` normalises over the last, as PyTorch does. True is
    PopXL's meaning, `group_norm` with one group: it normalises over **every axis but the first**,
    and `weight` and `bias` apply along axis 1. Left out, it is True, with a warning.
    """
    check_operands(t=t)
    if flatten is None and t.rank > 2 and math.prod(t.shape[1:]) > 1:
        warn_of_flattening("layer_norm", t._value, "all axes but the first", "the last axis")
    elif flatten is not None and not flatten and t.rank not in (0, 2):
        rows = t.reshape((math.prod(t.shape[:-1]), t.shape[-1]))
        return layer_norm(rows, weight, bias, eps).reshape(t.shape)
    return emit(_layer_norm, t, weight, bias, groups=1, eps=as_number("eps", eps), strided=False)


def _infer_rms_norm(t: Value, weight: Value, *, eps: float) -> Spec:
    if not weight.rank or t.shape[-weight.rank :] != weight.shape:
        raise PopartError(f"{weight} must have the shape of the last axis, or axes, of {t}.")
    return Spec(t.shape, t.dtype)


@approximates
@overflows(Overflow.IN_ROUNDING)
@define_op(infer=_infer_rms_norm, check=require_floats, grad=(by_vjp(0, 1), by_vjp(0)))
def _rms_norm(t: Array, weight: Array, *, eps: float) -> Array:
    x = widened(t)
    mean_square = jnp.square(x).mean(range(-weight.ndim, 0), keepdims=True)
    return (x * lax.rsqrt(mean_square + eps) * weight.astype(x.dtype)).astype(t.dtype)


def rms_norm(t: Tensor, weight: Tensor, eps: float = 1e-5) -> Tensor:
    """Return `t / sqrt(mean(t**2) + eps) * weight`, in the dtype of `t` and rounded once.

    The mean is over the **last** axis, or over as many last axes as `weight` has.
    """
    return emit(_rms_norm, t, weight, eps=as_number("eps", eps))


def _infer_batch_norm(t: Value, *parameters: Value, epsilon: float) -> Spec:
    if t.rank < 2:
        raise PopartError(f"{t} needs a batch axis and a channel axis.")
    for parameter in parameters:
        if parameter.shape != t.shape[1:2]:
            raise PopartError(f"{parameter} must have shape {t.shape[1:2]}, like axis 1 of {t}.")
    return Spec(t.shape, t.dtype)


@approximates
@overflows(Overflow.IN_ROUNDING)
@define_op(infer=_infer_batch_norm, check=require_floats, grad=by_vjp(0, 1, 3, 4))
def _batch_norm_inference(
    t: Array, scale: Array, bias: Array, mean: Array, var: Array, *, epsilon: float
) -> Array:
    x = widened(t)
    scale, bias, mean, var = (_per_channel(p, x) for p in (scale, bias, mean, var))
    return ((x - mean) * (scale / jnp.sqrt(var + epsilon)) + bias).astype(t.dtype)


def batch_norm_inference(
    t: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    var: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
) -> Tensor:
    """Return `(t - mean) / sqrt(var + epsilon) * scale + bias`, with the parameters along axis 1.

    Nothing is updated, so `momentum` has no effect.
    """
    return emit(
        _batch_norm_inference, t, scale, bias, mean, var, epsilon=as_number("epsilon", epsilon)
    )


def _infer_batch_norm_training(
    t: Value, scale: Value, bias: Value, mean: Value, var: Value, *, epsilon: float, momentum: float
) -> list[Spec]:
    result = _infer_batch_norm(t, scale, bias, mean, var, epsilon=epsilon)
    if t.shape[0] * math.prod(t.shape[2:]) < 2:
        raise PopartError(
            f"{t} needs at least two values in each channel to have a variance. Use a larger "
            "batch, or `ops.batch_norm_inference`."
        )
    if not 0 <= momentum <= 1:
        raise PopartError(f"`momentum` is {momentum}, but must be between 0 and 1.")
    return [result, Spec(mean.shape, mean.dtype), Spec(var.shape, var.dtype)]


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _scaled_by_batch(x: Array, scale: Array, eps: float) -> Array:
    """Standardise and scale `x`, with a gradient of our own.

    `by_hand` would save every operand once the running statistics are given gradients too, and a
    training step overwrites those statistics.
    """
    return _standardised(x, _Channels(x.ndim), eps)[0] * scale


def _scaled_by_batch_grad(eps: float, saved: tuple[Array, Array], grad: Array) -> tuple[Array, ...]:
    # The scale is applied last, so the two sums are those of the other gradients and are made once.
    (x, scale), over = saved, _Channels(grad.ndim)
    terms = grad * _standardised(x, over, eps)[0]
    return _standardised_grad(grad, x, over, eps) * scale, over.broadcast(terms.sum(over.axes))


_scaled_by_batch.defvjp(
    lambda x, scale, eps: (_scaled_by_batch(x, scale, eps), (x, scale)), _scaled_by_batch_grad
)


@approximates
@overflows(Overflow.IN_ROUNDING)
@define_op(
    infer=_infer_batch_norm_training,
    check=require_floats,
    grad=(by_vjp(0, 1), by_vjp(0), by_vjp(), STOP),
)
def _batch_norm_training(
    t: Array, scale: Array, bias: Array, mean: Array, var: Array, *, epsilon: float, momentum: float
) -> tuple[Array, Array, Array]:
    def moved(running: Array, observed: Array) -> Array:
        observed = lax.stop_gradient(observed)
        return (momentum * widened(running) + (1 - momentum) * observed).astype(running.dtype)

    x = widened(t)
    _, batch_mean, batch_var, _ = _standardised(x, _Channels(x.ndim), epsilon)
    y = _scaled_by_batch(x, _per_channel(scale, x), epsilon) + _per_channel(bias, x)
    count = t.shape[0] * math.prod(t.shape[2:])
    return y.astype(t.dtype), moved(mean, batch_mean), moved(var, batch_var * (count / (count - 1)))


def batch_norm_training(
    t: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    var: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
) -> tuple[Tensor, Tensor, Tensor]:
    """Normalise each channel of `t` by this replica's batch, and advance the running statistics.

    Nothing is written: keep the new statistics with `ops.var_updates.copy_var_update_`.

    Returns:
        `batch_norm_inference` with the mean and the biased variance of `t` over all axes but 1.
        Then the new `mean` and `var`, each `momentum * old + (1 - momentum) * observed`, with the
        unbiased variance. No gradient flows through those two. PyTorch's momentum is 1 minus this.
    """
    attrs = {"epsilon": as_number("epsilon", epsilon), "momentum": as_number("momentum", momentum)}
    y, new_mean, new_var = emit_all(_batch_norm_training, t, scale, bias, mean, var, **attrs)
    return y, new_mean, new_var
