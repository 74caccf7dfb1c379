"""Ranges, fills and triangles, which masks and positions are made of."""

import math
from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from popxl import dtypes
from popxl._build.conversion import require_held
from popxl._build.emit import emit
from popxl._build.tensor_spec import as_spec
from popxl.core.gradient import STOP, by_vjp
from popxl.core.ir import Value
from popxl.core.op import Spec, define_op
from popxl.errors import PopartError
from popxl.lowering.replicas.linearity import linear_in
from popxl.ops._shared.numbers import as_int, as_items, as_number, scalar
from popxl.ops.init import _init
from popxl.tensor import Tensor

__all__ = ["arange", "ones", "tril", "triu", "zeros"]


def _filled(shape: int | Iterable[int], dtype: dtypes.dtype | None) -> Spec:
    return as_spec(as_items(shape), dtypes.float32 if dtype is None else dtype)


def zeros(shape: int | Iterable[int], dtype: dtypes.dtype | None = None) -> Tensor:
    """Return a new tensor of zeros, by default in float32. Unlike a constant, it can be written."""
    return emit(_init, name="zeros", spec=_filled(shape, dtype))


@define_op(infer=lambda *, spec: spec, grad=STOP)
def _ones(*, spec: Spec) -> Array:
    return jnp.ones(spec.shape, spec.dtype._native)


def ones(shape: int | Iterable[int], dtype: dtypes.dtype | None = None) -> Tensor:
    """Return a new tensor of ones, by default in float32. Unlike a constant, it can be written."""
    return emit(_ones, name="ones", spec=_filled(shape, dtype))


@define_op(infer=lambda *, spec, **attrs: spec, grad=STOP)
def _arange(*, start: float, step: float, spec: Spec) -> Array:
    working = spec.dtype._native if spec.dtype.is_int else np.dtype(np.float64)
    counts = lax.iota(working, spec.shape[0])
    return (scalar(start, working) + counts * scalar(step, working)).astype(spec.dtype._native)


def arange(
    start: float, stop: float | None = None, step: float = 1, dtype: dtypes.dtype | None = None
) -> Tensor:
    """Return the numbers from `start` up to but without `stop`, `step` apart.

    `arange(n)` counts from 0. The default `dtype` is int32, or float32 if an argument is a float.
    An integer type must hold every element.
    """
    if stop is None:
        start, stop = 0, as_number("stop", start)
    given = {"start": start, "stop": stop, "step": step}
    start, stop, step = numbers = [as_number(name, number) for name, number in given.items()]
    if not step or not all(map(math.isfinite, numbers)):
        raise ValueError(f"`arange` needs finite numbers and a step that is not 0, not {numbers}.")
    is_whole = all(isinstance(number, int) for number in numbers)
    length = max(
        0, int(-((start - stop) // step)) if is_whole else math.ceil((stop - start) / step)
    )
    default = dtypes.int32 if is_whole else dtypes.float32
    spec = as_spec((length,), default if dtype is None else dtype)
    if spec.dtype is dtypes.bool or spec.dtype._is_float8:
        raise TypeError(f"`arange` cannot count in {spec.dtype}. Use another dtype, and cast.")
    if spec.dtype.is_int:
        telling = [start + i * step for i in (0, 1, length - 1) if 0 <= i < length]
        require_held(np.array(telling, object), spec.dtype._native, "The range")
    return emit(_arange, name="arange", start=start, step=step, spec=spec)


def _matrices(t: Value, *, k: int) -> Spec:
    if t.rank < 2:
        raise PopartError(f"{t} is not a matrix, or a stack of them. Give it at least two axes.")
    return Spec(t.shape, t.dtype)


def _within(t: Array, k: int) -> int:
    """Return `k`, or the nearest diagonal outside the matrix, which int32 can hold."""
    return min(max(k, -t.shape[-2]), t.shape[-1])


@linear_in((0,))
@define_op(infer=_matrices, grad=by_vjp())
def _tril(t: Array, *, k: int) -> Array:
    return jnp.tril(t, _within(t, k))


def tril(t: Tensor, k: int = 0) -> Tensor:
    """Return `t` with zeros above diagonal `k` of its last two axes. Diagonal 1 is above 0."""
    return emit(_tril, t, k=as_int("k", k))


@linear_in((0,))
@define_op(infer=_matrices, grad=by_vjp())
def _triu(t: Array, *, k: int) -> Array:
    return jnp.triu(t, _within(t, k))


def triu(t: Tensor, k: int = 0) -> Tensor:
    """Return `t` with zeros below diagonal `k` of its last two axes. Diagonal 1 is above 0."""
    return emit(_triu, t, k=as_int("k", k))
