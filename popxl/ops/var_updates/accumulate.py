"""Updates that combine a tensor with a new value.

`X` has the shape of `t` and any numeric dtype. Half precision is computed in float32.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from popxl import dtypes
from popxl._build.emit import check_operands, emit_inplace
from popxl.core.gradient import STOP
from popxl.core.ir import Value
from popxl.core.op import Op, define_op
from popxl.errors import PopartError
from popxl.lowering.functionalise.bodies import ignores_target
from popxl.lowering.functionalise.contents import patches_with
from popxl.lowering.functionalise.index_ranges import along, takes_indices
from popxl.lowering.functionalise.masks import drops_negative_indices
from popxl.lowering.functionalise.rounding import STOCHASTIC_FORMS
from popxl.lowering.replicas.linearity import NEGATES, linear_in
from popxl.ops._shared.factors import (
    OPERAND,
    Factor,
    carried_over,
    read_factors,
    require_counter,
    require_scalars,
    split_factors,
    update_dtype,
)
from popxl.ops._shared.indices import bounded
from popxl.ops._shared.numbers import as_int, as_number
from popxl.ops._shared.precision import widened
from popxl.ops._shared.rounding import rounds_stochastically, stochastically_rounded
from popxl.ops._shared.rules import (
    broadcast_shapes,
    listed,
    require_combinable,
    require_inexact,
    require_ints,
    require_numbers,
    require_reals,
    require_same_dtype,
    resized,
    resolve_axis,
    same_as_input,
)
from popxl.tensor import Tensor, constant

__all__ = [
    "accumulate_",
    "accumulate_mean_",
    "accumulate_moving_average_",
    "accumulate_moving_average_square_",
    "accumulate_square_",
    "accumulator_scale_",
    "accumulator_zero_",
    "copy_var_update_",
    "sparse_accumulate_",
]


def _define_update(check: Callable[..., None]) -> Callable[..., Op]:
    return define_op(infer=same_as_input, check=check, grad=STOP, is_var_update=True)


def _emit_update(op: Op, *operands: Tensor, f: float | Tensor | None, **attrs: Any) -> Tensor:
    factors, factor_attrs = split_factors(operands[0], f=f)
    return emit_inplace(op, *operands, *factors, **factor_attrs, **attrs)


def _check_update(t: Value, X: Value, *factors: Value, **attrs: Any) -> None:
    require_combinable(t, X)
    require_scalars(*factors)


def _check_float_update(t: Value, X: Value, *factors: Value, **attrs: Any) -> None:
    require_inexact(t)
    _check_update(t, X, *factors)


def _check_mean(t: Value, X: Value, step: Value) -> None:
    _check_float_update(t, X, step)
    require_counter(step)


def _negates_unless(holds: Callable[[float], bool]) -> Callable[[Op], Op]:
    return NEGATES.declare(lambda attrs: attrs["f"] == OPERAND or not holds(attrs["f"]))


def _terms(t: Array, X: Array, factors: tuple[Array, ...], f: Factor) -> list[Array]:
    """Return `t`, `X` and the factor, in the dtype that the update is computed in."""
    dtype = update_dtype(t, factors, f)
    return [t.astype(dtype), X.astype(dtype), *read_factors(dtype, factors, f)]


@_negates_unless(lambda f: f >= 0)
@linear_in((0, 1))
@rounds_stochastically
@_define_update(_check_update)
def _accumulate_(t: Array, X: Array, *factors: Array, f: Factor) -> Array:
    old, x, scale = _terms(t, X, factors, f)
    return t if f == 0 else (old + scale * x).astype(t.dtype)


def accumulate_(t: Tensor, X: Tensor, f: float | Tensor | None = None) -> Tensor:
    """Overwrite `t` with `t + f*X` and return an alias of it.

    `f` is a number or a scalar Tensor, and None means 1. The number 0 leaves `t` as it is.
    """
    return _emit_update(_accumulate_, t, X, f=1 if f is None else f)


@rounds_stochastically
@_define_update(_check_float_update)
def _accumulate_square_(t: Array, X: Array, *factors: Array, f: Factor) -> Array:
    old, x, scale = _terms(t, X, factors, f)
    return t if f == 0 else (old + scale * x * x).astype(t.dtype)


def accumulate_square_(t: Tensor, X: Tensor, f: float | Tensor = 1.0) -> Tensor:
    """Overwrite `t` with `t + f*X**2` and return an alias of it."""
    return _emit_update(_accumulate_square_, t, X, f=f)


@NEGATES.declare(lambda attrs: False)
@linear_in((0, 1))
@rounds_stochastically
@_define_update(_check_mean)
def _accumulate_mean_(t: Array, X: Array, step: Array) -> Array:
    dtype = update_dtype(t)
    weight = 1 / (step.reshape(()).astype(dtype) + 1)
    return (carried_over(1 - weight, t.astype(dtype)) + weight * X.astype(dtype)).astype(t.dtype)


def accumulate_mean_(t: Tensor, X: Tensor, step: float | Tensor) -> Tensor:
    """Overwrite `t`, the mean of `step` values, with the mean of those and `X`; return an alias.

    `step` is not incremented. At step 0, whatever `t` held is forgotten.
    """
    check_operands(t=t, X=X)
    if not isinstance(step, Tensor):
        step = constant(as_number("step", step), dtypes.float32, "step")
    return emit_inplace(_accumulate_mean_, t, X, step)


@_negates_unless(lambda f: 0 <= f <= 1)
@linear_in((0, 1))
@rounds_stochastically
@_define_update(_check_float_update)
def _accumulate_moving_average_(t: Array, X: Array, *factors: Array, f: Factor) -> Array:
    old, x, decay = _terms(t, X, factors, f)
    return (carried_over(decay, old) + (1 - decay) * x).astype(t.dtype)


def accumulate_moving_average_(t: Tensor, X: Tensor, f: float | Tensor) -> Tensor:
    """Overwrite `t` with `f*t + (1-f)*X` and return an alias of it."""
    return _emit_update(_accumulate_moving_average_, t, X, f=f)


@rounds_stochastically
@_define_update(_check_float_update)
def _accumulate_moving_average_square_(t: Array, X: Array, *factors: Array, f: Factor) -> Array:
    old, x, decay = _terms(t, X, factors, f)
    return (carried_over(decay, old) + (1 - decay) * x * x).astype(t.dtype)


def accumulate_moving_average_square_(t: Tensor, X: Tensor, f: float | Tensor) -> Tensor:
    """Overwrite `t` with `f*t + (1-f)*X**2` and return an alias of it."""
    return _emit_update(_accumulate_moving_average_square_, t, X, f=f)


def _check_scale(t: Value, *factors: Value, f: Factor) -> None:
    require_numbers(t)
    require_reals(*factors)
    for factor in factors:
        if factor.nelms != 1 and broadcast_shapes(t.shape, factor.shape) != t.shape:
            raise PopartError(f"the factor {factor} cannot be broadcast over {t}.")


@_negates_unless(lambda f: f >= 0)
@linear_in((0,))
@rounds_stochastically
@_define_update(_check_scale)
def _accumulator_scale_(t: Array, *factors: Array, f: Factor) -> Array:
    dtype = update_dtype(t, factors, f)
    (scale,) = read_factors(dtype, factors, f)
    return carried_over(scale, t.astype(dtype)).astype(t.dtype)


def accumulator_scale_(t: Tensor, f: float | Tensor) -> Tensor:
    """Overwrite `t` with `f*t` and return an alias of it. A Tensor `f` may be elementwise.

    A factor of 0 stores zeros, even over NaN and infinity.
    """
    if not isinstance(f, Tensor) and as_number("f", f) == 0:
        return accumulator_zero_(t)
    return _emit_update(_accumulator_scale_, t, f=f)


@linear_in(())
@ignores_target
@define_op(infer=same_as_input, grad=STOP, is_var_update=True)
def _accumulator_zero_(t: Array) -> Array:
    return jnp.zeros_like(t)


def accumulator_zero_(t: Tensor) -> Tensor:
    """Overwrite `t` with zeros and return an alias of it."""
    return emit_inplace(_accumulator_zero_, t)


def _check_sparse(
    t: Value, X: Value, indices: Value, *factors: Value, f: Factor, axis: int
) -> None:
    require_numbers(t)
    (require_numbers if t.dtype.is_complex else require_reals)(X)
    require_ints(indices)
    require_scalars(*factors)
    axis = resolve_axis(axis, t.rank, t)
    shape = t.shape[:axis] + indices.shape + t.shape[axis + 1 :]
    if X.shape != shape:
        raise PopartError(f"{X} must have the shape {shape}, to fit {listed(t, indices)}.")


def _add_to_slices(
    t: Array,
    X: Array,
    indices: Array,
    *factors: Array,
    f: Factor,
    axis: int,
    narrow: Callable[..., Array],
) -> Array:
    if not t.size or not X.size:
        return t
    _, x, scale = _terms(t, X, factors, f)
    length, before = t.shape[axis], (slice(None),) * (axis % t.ndim)
    indices = bounded(indices, length).ravel()
    terms = (scale * x).reshape(resized(t.shape, len(before), len(indices)))
    if terms.dtype == t.dtype or t.dtype.kind in "iu":
        return t.at[*before, indices].add(terms.astype(t.dtype), mode="drop")
    # Only the slices that change are widened. Each is summed in the place of its first term.
    places = jnp.arange(len(indices), dtype=indices.dtype)
    first = jnp.full(length + 1, len(indices), places.dtype).at[indices].min(places)[indices]
    sums = widened(jnp.take(t, indices, axis, mode="clip")).at[*before, first].add(terms)
    targets = jnp.where(first == places, indices, length)
    return t.at[*before, targets].set(narrow(sums, t.dtype), mode="drop")


@patches_with(operand=1)
@_define_update(_check_sparse)
def _stochastic_sparse_accumulate_(*operands: Array, **attrs: Any) -> Array:
    narrow = functools.partial(stochastically_rounded, counter=operands[-1])
    return _add_to_slices(*operands[:-1], **attrs, narrow=narrow)


@takes_indices(lambda t, X, indices, *factors, f, axis: [along(indices, t, axis)])
@STOCHASTIC_FORMS.declare(_stochastic_sparse_accumulate_)
@drops_negative_indices(operand=2)
@patches_with(operand=1)
@_define_update(_check_sparse)
def _sparse_accumulate_(t: Array, X: Array, indices: Array, *factors: Array, **attrs: Any) -> Array:
    return _add_to_slices(t, X, indices, *factors, **attrs, narrow=jnp.astype)


def sparse_accumulate_(
    t: Tensor,
    X: Tensor,
    indices: Tensor,
    axis: int = 0,
    f: float | Tensor | None = None,
    W: Tensor | None = None,
) -> Tensor:
    """Add `f*X` to the slices of `t` at `indices` along `axis`, and return an alias of `t`.

    `X` has the shape of `gather(t, indices, axis)`. Repeated indices add up, and a run raises for
    one out of range. `f=None` means 1. `W` is a layout hint for the IPU, and is not read.
    """
    if W is not None:
        check_operands(W=W)
    axis = as_int("axis", axis)
    return _emit_update(_sparse_accumulate_, t, X, indices, f=1 if f is None else f, axis=axis)


def _check_copy(t: Value, X: Value) -> None:
    require_same_dtype(t, X)
    if t.shape != X.shape:
        raise PopartError(f"{listed(t, X)} must have the same shape.")


@linear_in((1,))
@ignores_target
@_define_update(_check_copy)
def _copy_var_update_(t: Array, X: Array) -> Array:
    return X


def copy_var_update_(t: Tensor, X: Tensor) -> Tensor:
    """Overwrite `t` with `X`, which has its shape and dtype, and return an alias of `t`."""
    return emit_inplace(_copy_var_update_, t, X)
