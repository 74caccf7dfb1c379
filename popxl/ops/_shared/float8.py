"""What the ops that take a `log2_scale` share: their checks, and the scaling itself."""

import jax.numpy as jnp
from jax import Array, lax

from popxl import dtypes
from popxl._build.emit import check_operands
from popxl.core.gradient import Refuse
from popxl.tensor import Tensor

NO_GRADIENT = Refuse("float8 ops have no gradient")


def check_float8_operands(log2_scale: Tensor, **operands: Tensor) -> None:
    """Raise unless each of `operands` is a float8 Tensor, and `log2_scale` an int32 scalar."""
    check_operands(**operands, log2_scale=log2_scale)
    for name, t in operands.items():
        if not t.dtype._is_float8:
            raise TypeError(
                f"`{name}` must be of type popxl.float8_143 or popxl.float8_152, but is "
                f"{t._value}. Convert it with `ops.pow2scale_cast_to_fp8`."
            )
    if log2_scale.rank:
        raise ValueError(f"`log2_scale` must be a scalar tensor, but is {log2_scale._value}.")
    if log2_scale.dtype is not dtypes.int32:
        raise TypeError(f"`log2_scale` must be of type popxl.int32, but is {log2_scale._value}.")


def pow2scaled(x: Array, log2_scale: Array) -> Array:
    """Return `x * 2**log2_scale` in float32, exactly, so that the caller's cast rounds once."""
    # A scale that was not checked is limited, so that no float8 value leaves the normal range.
    exponent = jnp.clip(log2_scale, -96, 96)
    # `exp2` is only approximate, so the factor is assembled from its bits.
    factor = lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32)
    return x.astype(jnp.float32) * factor
