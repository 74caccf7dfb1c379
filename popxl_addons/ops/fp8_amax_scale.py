"""Choosing the scale of a cast to float8 by the largest magnitude."""

import jax.numpy as jnp
import numpy as np
from jax import Array

import popxl
from popxl import Tensor
from popxl.core.gradient import STOP
from popxl.core.op import define_op
from popxl.ops._shared.precision import widened
from popxl_addons.ops.fp8_utils import _LARGEST_SCALE, FpDef, _emit_scale, _scale_type

__all__ = ["fp8_amax_scale"]


@define_op(infer=_scale_type, grad=STOP)
def _fp8_amax_scale(src: Array, *, target: FpDef) -> Array:
    # Comparing with the limit of each scale is exact, which a logarithm is not.
    scales = np.arange(1 - _LARGEST_SCALE, _LARGEST_SCALE + 1)
    limits = np.ldexp(np.float32(target.max_value), -scales)
    fits = jnp.abs(widened(src)).max(initial=0) <= limits
    return fits.sum(dtype=jnp.int32) - _LARGEST_SCALE


def fp8_amax_scale(src: Tensor, dtype: popxl.dtype = popxl.float8_143) -> Tensor:
    """Return the largest `log2_scale` in -31..31 with which `src` does not overflow `dtype`.

    The result is an int32 scalar, for `popxl.ops.pow2scale_cast_to_fp8`.
    """
    return _emit_scale(_fp8_amax_scale, src, dtype)
