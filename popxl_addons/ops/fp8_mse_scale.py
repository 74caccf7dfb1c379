"""Choosing the scale of a cast to float8 by the least squared error."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import popxl
from popxl import Tensor
from popxl.core.gradient import STOP
from popxl.core.op import define_op
from popxl_addons.ops.fp8_utils import _LARGEST_SCALE, FpDef, _emit_scale, _scale_type

__all__ = ["fp8_mse_scale"]


def _exponent_histogram(src: Array) -> tuple[np.ndarray, Array]:
    """Return each exponent that `src`'s dtype has, in rising order, and how many elements have it.

    The exponents are read from the bits, because XLA's arithmetic flushes subnormal numbers.
    """
    info = jnp.finfo(src.dtype)
    exponents = np.arange(info.minexp - info.nmant, info.maxexp)
    bits = lax.bitcast_convert_type(src.ravel(), f"int{info.bits}").astype(jnp.int32)
    magnitude = bits & (2 ** (info.bits - 1) - 1)
    biased = magnitude >> info.nmant
    # Zeros land in bin 0, and infinities and NaNs beyond the last exponent. Neither is counted.
    bins = jnp.where(biased > 0, biased + info.nmant, 32 - lax.clz(magnitude))
    return exponents, jnp.bincount(bins, length=len(exponents) + 2)[1:-1]


@define_op(infer=_scale_type, grad=STOP)
def _fp8_mse_scale(src: Array, *, target: FpDef) -> Array:
    exponents, counts = _exponent_histogram(src)
    shifts = np.arange(-_LARGEST_SCALE, _LARGEST_SCALE + 1, dtype=np.int32)
    shifted = exponents[:, None] - shifts
    is_covered = (target.min_exp <= shifted) & (shifted <= target.max_exp)
    rounding = 4.0 ** (target.num_mantissa_bits - jnp.finfo(src.dtype).nmant)
    errors = 4.0 ** exponents[:, None] * np.where(is_covered, rounding, 1.0)

    # Ties must fall as they do on the host, so each cost is the same float64 sum in the same order.
    # The divisor comes with the rows, since XLA would multiply by the inverse of a constant.
    def add_bin(costs: Array, row: tuple[Array, ...]) -> tuple[Array, None]:
        count, size, error = row
        return costs + count / size * error, None

    sizes = jnp.where(counts > 0, src.size, 1).astype(jnp.float64)
    rows = counts.astype(jnp.float64), sizes, jnp.asarray(errors)
    costs, _ = lax.scan(add_bin, jnp.zeros(len(shifts), jnp.float64), rows)
    ties_so_far = jnp.cumsum(costs == costs.min())
    return -jnp.asarray(shifts)[jnp.argmax(ties_so_far > ties_so_far[-1] // 2)]


def fp8_mse_scale(src: Tensor, dtype: popxl.dtype = popxl.float8_143) -> Tensor:
    """Return the scale that `popxl.fp8_utils.host_fp8_mse_scale` chooses, as an int32 scalar."""
    return _emit_scale(_fp8_mse_scale, src, dtype)
