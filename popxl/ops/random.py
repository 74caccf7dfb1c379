"""Random ops. A result depends only on the seed's value, and nothing advances the seed."""

import functools
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtri

from popxl import dtypes
from popxl._build.emit import check_operands, emit
from popxl._build.surprises import warn_unless_held
from popxl._build.tensor_spec import as_shape, as_spec
from popxl.core.gradient import STOP, by_vjp
from popxl.core.ir import Value
from popxl.core.op import Shape, Spec, define_op
from popxl.errors import PopartError
from popxl.ops._shared.numbers import as_int, as_number, scalar
from popxl.ops._shared.precision import approximates, widened
from popxl.ops._shared.random_bits import is_seed, random_bits, random_bits_at
from popxl.ops._shared.ranking import highest
from popxl.ops._shared.reduced_axes import reduced_shape, require_candidates
from popxl.ops._shared.rules import broadcast_shapes, require_floats, resolve_axis
from popxl.tensor import Tensor

__all__ = ["dropout", "random_categorical", "random_normal", "random_uniform", "shaped_dropout"]


def _require_seed(seed_tensor: Value) -> None:
    if not is_seed(seed_tensor):
        raise PopartError(
            f"the seed is {seed_tensor}, but must be uint32 of shape (2,). Make one with "
            "`popxl.create_seeds`."
        )


def _requested(seed_tensor: Value, *, spec: Spec, **attrs: Any) -> Spec:
    return spec


def _check_floats(seed_tensor: Value, *, spec: Spec, **attrs: Any) -> None:
    _require_seed(seed_tensor)
    if not spec.dtype.is_floating_point or spec.dtype._is_float8:
        raise PopartError(f"cannot draw values of {spec.dtype}. Draw float32 and convert them.")


def _fractions(seed: Array, spec: Spec) -> Array:
    """Return values spread evenly over the open interval (0, 1), in at least float32."""
    dtype = jnp.promote_types(spec.dtype._native, jnp.float32)
    digits = jnp.finfo(dtype).nmant
    steps = random_bits(seed, spec.shape) >> (64 - digits)
    return (steps.astype(f"i{dtype.itemsize}").astype(dtype) + 0.5) * 2.0**-digits


def _small_fractions(bits: Array, dtype: np.dtype) -> Array:
    """Return `bits / 2**64` inside (0, 1). All the bits count, so a tail near 0 is not cut off."""
    high, low = (bits >> 40).astype(np.int32), ((bits >> 9) & 0x7FFFFFFF).astype(np.int32)
    fractions = (high.astype(dtype) + (low.astype(dtype) + 0.5) * 2.0**-31) * 2.0**-24
    return jnp.minimum(fractions, 1 - jnp.finfo(dtype).epsneg)


def _below(count: int, seed: Array, shape: Shape) -> Array:
    """Return uint64 values spread evenly over `range(count)`."""
    bits = random_bits(seed, shape)
    if count == 2**64:
        return bits
    # The last, partial run of `count` values would favour small results, so it is drawn again.
    strays, draws = 2**64 % count, 1
    while (strays / 2**64) ** draws > 2**-32:
        places = jnp.arange(bits.size, dtype=np.uint64).reshape(shape) + draws * bits.size
        bits = jnp.where(bits < np.uint64(2**64 - strays), bits, random_bits_at(seed, places))
        draws += 1
    return bits % np.uint64(count)


def _check_uniform(seed_tensor: Value, *, spec: Spec, low: float, high: float) -> None:
    if not spec.dtype.is_int:
        return _check_floats(seed_tensor, spec=spec)
    _require_seed(seed_tensor)
    info = np.iinfo(spec.dtype._native)
    if not info.min <= low <= high <= info.max:
        raise PopartError(
            f"`low` ({low}) and `high` ({high}) must be in order and fit {spec.dtype}."
        )


@define_op(infer=_requested, check=_check_uniform, grad=STOP)
def _random_uniform(seed_tensor: Array, *, spec: Spec, low: float, high: float) -> Array:
    dtype = spec.dtype._native
    if not spec.dtype.is_int:
        drawn = (float(low) + float(high - low) * _fractions(seed_tensor, spec)).astype(dtype)
        # A draw that is close to `high` would round to it.
        last = np.nextafter(scalar(high, dtype), scalar(low, dtype))
        return jnp.minimum(drawn, last) if low <= high else jnp.maximum(drawn, last)
    offsets = _below(int(high) - int(low) + 1, seed_tensor, spec.shape)
    return offsets.astype(dtype) + scalar(low, dtype)


def random_uniform(
    seed_tensor: Tensor,
    shape: Iterable[int],
    low: float = 0.0,
    high: float = 1.0,
    dtype: dtypes.dtype = dtypes.float32,
) -> Tensor:
    """Return values drawn evenly from `low` to `high`. Only integers include `high`.

    Equal seeds give equal values, also on different replicas and in different runs.
    """
    low, high = as_number("low", low), as_number("high", high)
    result = emit(_random_uniform, seed_tensor, spec=as_spec(shape, dtype), low=low, high=high)
    warn_unless_held(low, result.dtype, "`low` =")
    warn_unless_held(high, result.dtype, "`high` =")
    return result


def _lower_quantile(p: Array) -> Array:
    """Return the normal quantile of `p <= 0.5`. In float32, Wichura's PPND7 is enough (AS 241)."""
    if p.dtype == np.float64:
        return ndtri(p)
    q, r = p - 0.5, jnp.sqrt(-jnp.log(p))
    is_central, is_near = q >= -0.425, r <= 5
    x = jnp.where(is_central, 0.180625 - q * q, r - jnp.where(is_near, np.float32(1.6), 5))

    def polynomial(*coefficients: Iterable[float]) -> Array:
        terms = (
            jnp.where(is_central, central, jnp.where(is_near, near, far))
            for central, near, far in np.array(coefficients, np.float32).T
        )
        return functools.reduce(lambda total, term: total * x + term, terms)

    numerator = polynomial(
        (59.109374720, 159.29113202, 50.434271938, 3.3871327179),
        (0.17023821103, 1.3067284816, 2.7568153900, 1.4234372777),
        (0.017337203997, 0.42869294337, 3.0812263860, 6.6579051150),
    )
    denominator = polynomial(
        (67.187563600, 78.757757664, 17.895169469, 1),
        (0, 0.12021132975, 0.73700164250, 1),
        (0, 0.012258202635, 0.24197894225, 1),
    )
    return jnp.where(is_central, q, -1) * numerator / denominator


@approximates
@define_op(infer=_requested, check=_check_floats, grad=STOP)
def _random_normal(seed_tensor: Array, *, spec: Spec, mean: float, std: float) -> Array:
    bits = random_bits(seed_tensor, spec.shape)
    is_upper, dtype = bits >> 63 == 1, jnp.promote_types(spec.dtype._native, jnp.float32)
    lower = _lower_quantile(_small_fractions(jnp.where(is_upper, ~bits, bits), dtype))
    standard = jnp.where(is_upper, -lower, lower)
    return (float(mean) + float(std) * standard).astype(spec.dtype._native)


def random_normal(
    seed_tensor: Tensor,
    shape: Iterable[int],
    mean: float = 0.0,
    std: float = 1.0,
    dtype: dtypes.dtype = dtypes.float32,
) -> Tensor:
    """Return values drawn from a normal distribution. Equal seeds give equal values."""
    mean, std = as_number("mean", mean), as_number("std", std)
    return emit(_random_normal, seed_tensor, spec=as_spec(shape, dtype), mean=mean, std=std)


def _drawn_classes(seed_tensor: Value, logits: Value, *, axis: int) -> Spec:
    _require_seed(seed_tensor)
    require_floats(logits)
    axes = (resolve_axis(axis, logits.rank, logits),)
    require_candidates(logits, axes=axes)
    return Spec(reduced_shape(logits.shape, axes, keepdims=False), dtypes.int32)


@define_op(infer=_drawn_classes, grad=STOP)
def _random_categorical(seed_tensor: Array, logits: Array, *, axis: int) -> Array:
    # This is the Gumbel-max trick. The maximum goes first, since it could absorb the noise.
    x = jnp.moveaxis(widened(logits), axis, -1)
    exponentials = -jnp.log1p(-_small_fractions(~random_bits(seed_tensor, x.shape), x.dtype))
    highest_logit = x.max(-1, keepdims=True)
    scores = jnp.where(x == highest_logit, 0, x - highest_logit) - jnp.log(exponentials)
    return highest(scores.reshape(-1, x.shape[-1]), 1).reshape(x.shape[:-1])


def random_categorical(seed_tensor: Tensor, logits: Tensor, axis: int = -1) -> Tensor:
    """Return int32 positions along `axis`, each drawn with the probabilities `softmax(logits)`.

    The result lacks that axis. A logit of minus infinity is never drawn, unless all are. Equal
    seeds give equal draws.
    """
    return emit(_random_categorical, seed_tensor, logits, axis=as_int("axis", axis))


def _masked(t: Value, seed_tensor: Value, *, shape: Shape, p: float) -> Value:
    if broadcast_shapes(t.shape, shape) != t.shape:
        raise PopartError(f"a mask of shape {shape} cannot be broadcast over {t}.")
    return t


def _check_dropout(t: Value, seed_tensor: Value, *, shape: Shape, p: float) -> None:
    require_floats(t)
    _require_seed(seed_tensor)
    if not 0 <= p <= 1:
        raise PopartError(f"the probability of dropping is {p}, but must be between 0 and 1.")


def dropped(t: Array, bits: Array, p: float) -> Array:
    """Return `t` after dropout, given the random bits of its elements."""
    if p == 1:
        return jnp.zeros_like(t)
    is_kept = bits >= np.uint64(int(p * 2**64))
    return jnp.where(is_kept, widened(t) * (1 / (1 - p)), 0).astype(t.dtype)


@define_op(infer=_masked, check=_check_dropout, grad=(by_vjp(1), STOP))
def _dropout(t: Array, seed_tensor: Array, *, shape: Shape, p: float) -> Array:
    return dropped(t, random_bits(seed_tensor, shape), p)


_shaped_dropout = replace(_dropout, name="shaped_dropout")


def dropout(t: Tensor, seed_tensor: Tensor, p: float) -> Tensor:
    """Zero each element with probability `p`, and multiply the others by `1 / (1 - p)`.

    It is always active. Equal seeds give equal masks, so give each use its own seed.
    """
    check_operands(t=t)
    return emit(_dropout, t, seed_tensor, shape=t.shape, p=as_number("p", p))


def shaped_dropout(t: Tensor, seed_tensor: Tensor, shape: Iterable[int], ratio: float) -> Tensor:
    """Like `dropout` with probability `ratio`, but with a mask of `shape` broadcast over `t`."""
    return emit(_shaped_dropout, t, seed_tensor, shape=as_shape(shape), p=as_number("ratio", ratio))
