"""The precision in which ops do their arithmetic."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from popxl.core.op import OpTable

REPEATING = OpTable[bool]()
# Declares that an op may copy one element to several places. It needs no more precision for that,
# but its gradient is a sum, so `jax.vjp` is given the operand in float32.
repeats_elements = REPEATING.declare(True)

APPROXIMATING = OpTable[bool]()
# Declares that the quotients and roots in an op's formula, and in its gradients, are only steps on
# the way to a result that is inexact anyway. So they need not be correctly rounded.
approximates = APPROXIMATING.declare(True)


def widened(x: Array) -> Array:
    """Return `x` as float32 if it is a narrower float, so that a formula rounds only once."""
    is_narrow = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4
    return x.astype(jnp.float32) if is_narrow else x


def extreme(dtype: DTypeLike, lowest: bool) -> np.ndarray:
    """Return the value that no other is below, or above: what a maximum or minimum starts from."""
    if jnp.issubdtype(dtype, jnp.floating):
        return np.array(-np.inf if lowest else np.inf, dtype)
    return np.array(jnp.iinfo(dtype).min if lowest else jnp.iinfo(dtype).max, dtype)
