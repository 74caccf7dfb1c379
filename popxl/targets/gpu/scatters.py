"""Writing one row of a cache in one kernel.

XLA turns a scatter with one index into three steps: read the old row, choose it if the index is out
of range, and write. With a second index, which is always out of range, the scatter stays.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from popxl.lowering.kernel import Kernel, with_primitive
from popxl.xla.primitives import names

(_SCATTER,) = names("scatter")


def _has_one_index(
    t: Array, indices: Array, updates: Array, *, primitive: Any, attrs: dict[str, Any]
) -> bool:
    is_plain = attrs["mode"] is lax.GatherScatterMode.FILL_OR_DROP
    is_plain &= not attrs["dimension_numbers"].operand_batching_dims
    return is_plain and indices.shape == (1, 1) and indices.dtype.kind == "i"


def _with_a_second_index(
    t: Array, indices: Array, updates: Array, *, primitive: Any, attrs: dict[str, Any]
) -> Array:
    (axis,) = set(range(updates.ndim)) - set(attrs["dimension_numbers"].update_window_dims)
    indices = jnp.pad(indices, ((1, 0), (0, 0)), constant_values=-1)
    return primitive.bind(t, indices, jnp.repeat(updates, 2, axis), **attrs)[0]


KERNEL = Kernel(_SCATTER, _with_a_second_index, _has_one_index, with_primitive)
