"""The steps of Adam, LAMB and AdaMax that follow the update of the moments."""

import functools
import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from popxl._build.emit import check_operands, emit, emit_inplace
from popxl.core.gradient import STOP
from popxl.core.ipu_tags import on_any_ipu
from popxl.core.ir import Value
from popxl.core.op import Op, define_op
from popxl.errors import PopartError
from popxl.ops._shared.factors import (
    OPERAND,
    Factor,
    read_factors,
    require_counter,
    require_scalars,
    split_factors,
    update_dtype,
)
from popxl.ops._shared.precision import approximates
from popxl.ops._shared.rounding import rounds_stochastically
from popxl.ops._shared.rules import require_combinable, require_floats, same_as_input
from popxl.tensor import Tensor

__all__ = ["adam_updater", "adam_var_update", "adamax_updater", "lamb_updater"]

# The factors of an updater, in the order of their operands. One that is not used is left out.
_FACTORS = ("time_step", "weight", "weight_decay", "beta1", "beta2", "epsilon")


def _by_name(operands: tuple[Any, ...], attrs: dict[str, Any]) -> dict[str, Any]:
    names = [name for name in _FACTORS if attrs.get(name) == OPERAND]
    return dict(zip(names, operands, strict=True))


def _typed_like(m: Any, v: Any, *others: Any, **attrs: Any) -> Any:
    """Return the operand whose type the update has."""
    return _by_name(others, attrs)["weight"] if "weight_decay" in attrs else m


def _check_updater(m: Value, v: Value, *others: Value, **attrs: Any) -> None:
    like = _typed_like(m, v, *others, **attrs)
    require_floats(m, v, like)
    require_combinable(m, v, like)
    require_scalars(*(t for name, t in _by_name(others, attrs).items() if name != "weight"))
    if "time_step" in attrs:
        require_counter(_by_name(others, attrs)["time_step"])


def _update(
    acc_first_order: Array, acc_second_order: Array, *others: Array, adamax: bool, **attrs: Factor
) -> Array | tuple[Array, Array]:
    like = _typed_like(acc_first_order, acc_second_order, *others, **attrs)
    dtype = jnp.result_type(*map(update_dtype, (acc_first_order, acc_second_order, like)))
    names = [name for name in _FACTORS if name in attrs]
    given = dict(zip(names, read_factors(dtype, others, *(attrs[n] for n in names)), strict=True))
    m, v = acc_first_order.astype(dtype), acc_second_order.astype(dtype)
    if "time_step" in given:
        # XLA makes a kernel of each power, for every weight, so the two are taken as one.
        betas = jnp.stack([given[name] for name in ("beta1", "beta2") if name in given])
        corrections = 1 - betas ** (given["time_step"] + 1)
        m, v = m / corrections[0], v if adamax else v / corrections[1]
    x = m / ((v if adamax else jnp.sqrt(v)) + given["epsilon"])
    if "weight_decay" in given:
        x += given["weight_decay"] * given["weight"]
    x = x.astype(like.dtype)
    return (x, others[0] + 1) if "time_step" in given else x


@functools.cache
def _updater(name: str, counts_steps: bool) -> Op:
    updates = 2 if counts_steps else None
    return approximates(Op(name, _update, _typed_like, _check_updater, STOP, updates=updates))


def _emit_updater(
    name: str,
    m: Tensor,
    v: Tensor,
    weight: Tensor | None,
    time_step: Tensor | None,
    weight_decay: float | Tensor | None,
    epsilon: float | Tensor,
    **betas: float | Tensor | None,
) -> Tensor:
    optional = {"weight": weight, "time_step": time_step}
    used: dict[str, Any] = {key: t for key, t in optional.items() if t is not None}
    check_operands(**used)
    used["epsilon"] = epsilon
    if isinstance(weight_decay, Tensor) or weight_decay:
        if weight is None:
            raise ValueError("Weight decay requires weight to not be None.")
        used["weight_decay"] = weight_decay
    adamax = name == "adamax_updater"
    if time_step is not None:
        if any(beta is None for beta in betas.values()):
            raise ValueError("Bias correction requires both beta1 and beta2 to not be None.")
        used |= betas
    elif adamax:
        raise ValueError("AdaMax requires time_step to not be None.")
    others, attrs = split_factors(m, **{key: used[key] for key in _FACTORS if key in used})
    return emit(_updater(name, time_step is not None), m, v, *others, adamax=adamax, **attrs)


def adam_updater(
    acc_first_order: Tensor,
    acc_second_order: Tensor,
    weight: Tensor | None = None,
    time_step: Tensor | None = None,
    weight_decay: float | Tensor | None = None,
    beta1: float | Tensor | None = None,
    beta2: float | Tensor | None = None,
    epsilon: float | Tensor = 1e-07,
) -> Tensor:
    """Return Adam's update `m / (sqrt(v) + epsilon) + weight_decay * weight`, with no sign or rate.

    Args:
        acc_first_order: The moment `m`, already updated. It is only read.
        acc_second_order: The moment `v`, already updated. It is only read.
        weight: Needed for decay, and then the result has its dtype instead of that of `m`.
        time_step: A counter that starts at 0. **This op adds 1 to it**, in place. With its new
            value `k`, `m` is divided by `1 - beta1**k` and `v` by `1 - beta2**k`.
        weight_decay: None or the number 0 means no decay.
        beta1: Needed with `time_step`, and ignored without.
        beta2: Needed with `time_step`, and ignored without.
        epsilon: Added outside the root, after the correction.
    """
    operands = (acc_first_order, acc_second_order, weight, time_step)
    return _emit_updater("adam_updater", *operands, weight_decay, epsilon, beta1=beta1, beta2=beta2)


def lamb_updater(
    acc_first_order: Tensor,
    acc_second_order: Tensor,
    weight: Tensor | None = None,
    time_step: Tensor | None = None,
    weight_decay: float | Tensor | None = None,
    beta1: float | Tensor | None = None,
    beta2: float | Tensor | None = None,
    epsilon: float | Tensor = 1e-07,
) -> Tensor:
    """The same as `adam_updater`. LAMB's trust ratio is applied by `adam_var_update`."""
    operands = (acc_first_order, acc_second_order, weight, time_step)
    return _emit_updater("lamb_updater", *operands, weight_decay, epsilon, beta1=beta1, beta2=beta2)


def adamax_updater(
    acc_first_order: Tensor,
    acc_second_order: Tensor,
    weight: Tensor | None = None,
    time_step: Tensor | None = None,
    weight_decay: float | Tensor | None = None,
    beta1: float | Tensor = 0.9,
    epsilon: float | Tensor = 1e-07,
) -> Tensor:
    """Like `adam_updater`, but divide by `v + epsilon`, uncorrected. `time_step` is required."""
    operands = (acc_first_order, acc_second_order, weight, time_step)
    return _emit_updater("adamax_updater", *operands, weight_decay, epsilon, beta1=beta1)


def _check_var_update(t: Value, x: Value, *factors: Value, **attrs: Factor) -> None:
    require_floats(t, x)
    require_combinable(t, x)
    require_scalars(*factors)
    if "learning_rate" not in attrs:
        raise PopartError(f"the update of {t} has no `learning_rate`. Pass a number or a Tensor.")


@on_any_ipu()
@rounds_stochastically
@define_op(infer=same_as_input, check=_check_var_update, grad=STOP, is_var_update=True)
def _adam_var_update(
    t: Array,
    x: Array,
    r1: Array,
    r2: Array,
    *factors: Array,
    learning_rate: Factor,
    max_weight_norm: Factor = math.inf,
) -> Array:
    dtype = update_dtype(t)
    rate, cap = read_factors(dtype, factors, learning_rate, max_weight_norm)
    r1, r2 = (r.reshape(()).astype(dtype) for r in (r1, r2))
    ratio = jnp.minimum(jnp.sqrt(r1), cap) / jnp.sqrt(r2)
    ratio = jnp.where((r1 == 0) | (r2 == 0) | (cap == 0), 1, ratio)
    return (t.astype(dtype) - rate * ratio * x.astype(dtype)).astype(t.dtype)


def adam_var_update(
    t: Tensor,
    x: Tensor,
    r1: Tensor,
    r2: Tensor,
    learning_rate: float | Tensor | None = None,
    max_weight_norm: float | Tensor | None = None,
) -> Tensor:
    """Overwrite `t` with `t - learning_rate * ratio * x` and return an alias of it.

    `r1` and `r2` are the squared norms of `t` and `x`, as from `ops.lamb_square`. The ratio is
    `min(sqrt(r1), max_weight_norm) / sqrt(r2)`, or 1 if any of those three is 0. A Session needs
    `learning_rate`; `max_weight_norm=None` means no cap.
    """
    optional = {"learning_rate": learning_rate, "max_weight_norm": max_weight_norm}
    factors, attrs = split_factors(t, **{name: f for name, f in optional.items() if f is not None})
    return emit_inplace(_adam_var_update, t, x, r1, r2, *factors, **attrs)
