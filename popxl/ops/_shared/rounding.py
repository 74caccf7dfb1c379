"""Stochastic rounding: up or down, with the probability that makes the mean exact."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from popxl.core.op import Op
from popxl.lowering.functionalise.rounding import STOCHASTIC_FORMS
from popxl.ops._shared.precision import widened
from popxl.ops._shared.random_bits import random_bits


def stochastically_rounded(x: Array, dtype: np.dtype, counter: Array) -> Array:
    """Return the float32 array `x` as float16 or bfloat16, by bits that depend on `counter`."""
    info = jnp.finfo(dtype)
    noise = random_bits(lax.bitcast_convert_type(counter, jnp.uint32), x.shape).astype(jnp.uint32)
    # The noise carries into the bits that are kept as often as those that are dropped say.
    dropped = np.uint32((1 << (23 - info.nmant)) - 1)
    rounded = ((x.view(jnp.uint32) + (noise & dropped)) & ~dropped).view(jnp.float32)
    if dtype == jnp.float16:
        # Its subnormals are normal in float32, so they are rounded as multiples of their spacing.
        spacing = float(info.smallest_subnormal)
        steps = abs(x) / spacing
        goes_up = (noise >> 8).astype(jnp.float32) * 2.0**-24 < steps - jnp.floor(steps)
        subnormal = jnp.copysign((jnp.floor(steps) + goes_up) * spacing, x)
        rounded = jnp.where(abs(x) < float(info.tiny), subnormal, rounded)
    # NaN, and whatever is past the largest value, is converted as usual.
    return jnp.where(abs(x) <= float(info.max), rounded, x).astype(dtype)


def rounds_stochastically(op: Op) -> Op:
    """Declare that `enableStochasticRounding` applies where `op` overwrites its first operand.

    The op must give a float32 result when that operand is float32.
    """

    def compute(t: Array, *others: Array, **attrs: Any) -> Array:
        exact = op.compute(widened(t), *others[:-1], **attrs)
        return stochastically_rounded(exact, t.dtype, counter=others[-1])

    return STOCHASTIC_FORMS.declare(replace(op, name=f"stochastic_{op.name}", compute=compute))(op)
