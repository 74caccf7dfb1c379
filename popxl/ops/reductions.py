"""Reductions. All but `any` and `all` keep the dtype, and accumulate half precision in float32.

`axis` is an int or a list, and None means every axis. An empty list reduces nothing.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from popxl import dtypes
from popxl._build.emit import check_operands, emit
from popxl.core.gradient import STOP, Computed, Refuse, by_hand, by_vjp
from popxl.core.ir import Value
from popxl.core.op import Shape, Spec, define_op
from popxl.ops._shared.numbers import as_inexact, as_int, as_number, quotient
from popxl.ops._shared.precision import widened
from popxl.ops._shared.reduced_axes import (
    Axes,
    emit_reduction,
    reduced,
    reduced_shape,
    require_candidates,
)
from popxl.ops._shared.rules import (
    require_floats,
    require_inexact,
    require_no_float8,
    require_numbers,
    require_reals,
    resolve_axis,
    same_as_input,
)
from popxl.tensor import Tensor, constant

__all__ = [
    "all",
    "any",
    "cumsum",
    "l1",
    "l2",
    "lamb_square",
    "logsum",
    "logsumexp",
    "max",
    "mean",
    "min",
    "prod",
    "sum",
    "sumsquare",
    "var",
]


def _spread(formula: Callable[..., Array], *needs: int, results: tuple[int, ...] = ()) -> Computed:
    """Return the rule `formula(grad, t, *results)`, whose arguments all broadcast against `t`."""

    def with_axes_kept(grad: Array, t: Array, *outs: Array, axes: Shape, keepdims: bool) -> Array:
        kept = reduced_shape(t.shape, axes, keepdims=True)
        return formula(grad.reshape(kept), t, *(out.reshape(kept) for out in outs))

    return by_hand(with_axes_kept, *needs, results=results)


def _total(x: Array, axes: Shape, keepdims: bool) -> Array:
    x = widened(x)
    return x.sum(axes, x.dtype, keepdims=keepdims)


@define_op(infer=reduced, check=require_numbers, grad=_spread(lambda grad, t: grad))
def _sum(t: Array, *, axes: Shape, keepdims: bool) -> Array:
    return _total(t, axes, keepdims).astype(t.dtype)


def sum(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return the sum over `axis`, by default over all axes. Integers wrap."""
    return emit_reduction(_sum, t, axis, keepdims)


@define_op(infer=reduced, check=require_numbers, grad=by_vjp())
def _mean(t: Array, *, axes: Shape, keepdims: bool) -> Array:
    total, count = _total(t, axes, keepdims), math.prod(t.shape[axis] for axis in axes)
    if t.dtype.kind not in "iu":
        return (total / count).astype(t.dtype)
    # The number of elements may be too large for the tensor's own dtype.
    total = total.astype(f"{t.dtype.kind}8")
    return quotient(total, jnp.full_like(total, count)).astype(t.dtype)


def mean(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return the mean over `axis`, by default over all axes. Integers truncate toward zero."""
    return emit_reduction(_mean, t, axis, keepdims)


@define_op(infer=reduced, check=require_floats, grad=by_vjp(0))
def _var(t: Array, *, axes: Shape, keepdims: bool, ddof: float) -> Array:
    x, count = widened(t), math.prod(t.shape[axis] for axis in axes)
    deviations = x - _total(x, axes, keepdims=True) / count
    freedom = count - ddof if count > ddof else 0
    return (_total(deviations * deviations, axes, keepdims) / freedom).astype(t.dtype)


def var(t: Tensor, axis: Axes = None, keepdims: bool = False, *, ddof: float = 0) -> Tensor:
    """Return the variance over `axis`: the sum of the squared deviations, over `count - ddof`.

    The default is NumPy's. PyTorch's is `ddof=1`.
    """
    return emit_reduction(_var, t, axis, keepdims, ddof=as_number("ddof", ddof))


def _times_the_others(grad: Array, x: Array, axes: Shape) -> Array:
    """Return `grad` times the product of all but each element, with no division to fail at a 0."""
    if not axes or not x.size:
        return jnp.broadcast_to(grad, x.shape)
    axis, length = axes[0], x.shape[axes[0]]
    if length == 1:
        return _times_the_others(grad, x, axes[1:])
    left, right, odd = jnp.split(x, [length // 2, length // 2 * 2], axis)
    inner = _times_the_others(grad, jnp.concatenate([left * right, odd], axis), axes)
    of_pairs, of_odd = jnp.split(inner, [length // 2], axis)
    return jnp.concatenate([of_pairs * right, of_pairs * left, of_odd], axis)


def _prod_grad(grad: Array, t: Array, *, axes: Shape, keepdims: bool) -> Array:
    kept = reduced_shape(t.shape, axes, keepdims=True)
    return _times_the_others(as_inexact(grad).reshape(kept), as_inexact(t), axes)


@define_op(infer=reduced, check=require_numbers, grad=by_hand(_prod_grad, 0))
def _prod(t: Array, *, axes: Shape, keepdims: bool) -> Array:
    x = widened(t)
    return x.prod(axes, x.dtype, keepdims=keepdims).astype(t.dtype)


def prod(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return the product over `axis`, by default over all axes. Integers wrap."""
    return emit_reduction(_prod, t, axis, keepdims)


_TO_EVERY_TIE = _spread(lambda grad, t, out: jnp.where(t == out, grad, 0), 0, results=(0,))


@define_op(infer=reduced, check=require_candidates, grad=_TO_EVERY_TIE)
def _max(t: Array, *, axes: Shape, keepdims: bool) -> Array:
    return t.max(axes, keepdims=keepdims)


def max(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return the largest value over `axis`. Every element equal to it gets the whole gradient."""
    return emit_reduction(_max, t, axis, keepdims)


@define_op(infer=reduced, check=require_candidates, grad=_TO_EVERY_TIE)
def _min(t: Array, *, axes: Shape, keepdims: bool) -> Array:
    return t.min(axes, keepdims=keepdims)


def min(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return the smallest value over `axis`. Every element equal to it gets the whole gradient."""
    return emit_reduction(_min, t, axis, keepdims)


def _verdict(t: Value, **attrs: Any) -> Spec:
    return Spec(reduced(t, **attrs).shape, dtypes.bool)


@define_op(infer=_verdict, check=require_no_float8, grad=STOP)
def _any(t: Array, *, axes: Shape, keepdims: bool) -> Array:
    return (t != 0).any(axes, keepdims=keepdims)


def any(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return whether any element over `axis` is non-zero, as a bool. Of none, that is false."""
    return emit_reduction(_any, t, axis, keepdims)


@define_op(infer=_verdict, check=require_no_float8, grad=STOP)
def _all(t: Array, *, axes: Shape, keepdims: bool) -> Array:
    return (t != 0).all(axes, keepdims=keepdims)


def all(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return whether every element over `axis` is non-zero, as a bool. Of none, that is true."""
    return emit_reduction(_all, t, axis, keepdims)


@define_op(
    infer=reduced,
    check=require_numbers,
    grad=_spread(lambda grad, t: grad.real * jnp.sign(t).conj(), 0),
)
def _l1(t: Array, *, axes: Shape, keepdims: bool) -> Array:
    return _total(jnp.abs(t), axes, keepdims).astype(t.dtype)


def l1(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return the sum of the magnitudes over `axis`, by default over all axes."""
    return emit_reduction(_l1, t, axis, keepdims)


@define_op(
    infer=reduced,
    check=require_numbers,
    grad=_spread(
        lambda grad, t, out: as_inexact(grad).real / out * as_inexact(t).conj(), 0, results=(0,)
    ),
)
def _l2(t: Array, *, axes: Shape, keepdims: bool) -> Array:
    x = as_inexact(t)
    return jnp.sqrt(_total((x * x.conj()).real, axes, keepdims)).astype(t.dtype)


def l2(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return the Euclidean norm over `axis`. Where it is 0, the gradient is NaN."""
    return emit_reduction(_l2, t, axis, keepdims)


@define_op(infer=reduced, check=require_numbers, grad=by_vjp(0))
def _sumsquare(t: Array, *, axes: Shape, keepdims: bool) -> Array:
    return _total(jnp.square(widened(t)), axes, keepdims).astype(t.dtype)


def sumsquare(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return the sum of the squares over `axis`, by default over all axes."""
    return emit_reduction(_sumsquare, t, axis, keepdims)


@define_op(
    infer=reduced,
    check=require_inexact,
    grad=_spread(lambda grad, t, out: grad * jnp.exp(-widened(out)), results=(0,)),
)
def _logsum(t: Array, *, axes: Shape, keepdims: bool) -> Array:
    return jnp.log(_total(t, axes, keepdims)).astype(t.dtype)


def logsum(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return the logarithm of the sum over `axis`, by default over all axes."""
    return emit_reduction(_logsum, t, axis, keepdims)


@define_op(
    infer=reduced,
    check=require_inexact,
    grad=_spread(lambda grad, t, out: grad * jnp.exp(widened(t) - out), 0, results=(0,)),
)
def _logsumexp(t: Array, *, axes: Shape, keepdims: bool) -> Array:
    return jax.nn.logsumexp(widened(t), axes, keepdims=keepdims).astype(t.dtype)


def logsumexp(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return `log(sum(exp(t)))` over `axis`, without overflow. A slice of `-inf` gives `-inf`."""
    return emit_reduction(_logsumexp, t, axis, keepdims)


@define_op(
    infer=lambda t: Spec((), dtypes.float32),
    check=require_reals,
    grad=Refuse("it is meant for optimizers. Use `ops.sumsquare` in a loss"),
)
def _lamb_square(t: Array) -> Array:
    return jnp.square(as_inexact(t)).sum().astype(jnp.float32)


def lamb_square(t: Tensor) -> Tensor:
    """Return the sum of all the squares as a float32 scalar, for `adam_var_update`.

    Autodiff refuses it. `sumsquare` has a gradient.
    """
    return emit(_lamb_square, t)


def _check_cumsum(t: Value, dim: Value, *, axis: int) -> None:
    require_numbers(t)
    resolve_axis(axis, t.rank, t)


def _cumsum_grad(grad: Array, t: Array, dim: Any, *, axis: int) -> Array:
    return jnp.flip(lax.cumsum(jnp.flip(widened(grad), axis), axis % grad.ndim), axis)


@define_op(infer=same_as_input, check=_check_cumsum, grad=(by_hand(_cumsum_grad, 0), STOP))
def _cumsum(t: Array, dim: Array, *, axis: int) -> Array:
    return lax.cumsum(widened(t), axis % t.ndim).astype(t.dtype)


def cumsum(t: Tensor, dim: int = 0) -> Tensor:
    """Return the running sum along `dim`, in which each element includes itself."""
    check_operands(t=t)
    axis = as_int("dim", dim)
    # Programs can see that PopXL keeps `dim` in the graph, as a constant.
    return emit(_cumsum, t, constant(axis, dtypes.int32, "dim"), axis=axis)
