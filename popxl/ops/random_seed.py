"""Deriving new seeds from a seed, on the device."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from popxl import dtypes
from popxl._build.emit import check_operands, emit
from popxl.core.gradient import STOP
from popxl.core.ir import Value
from popxl.core.op import define_op
from popxl.ops._shared.factors import require_scalars
from popxl.ops._shared.numbers import as_int
from popxl.ops._shared.random_bits import is_seed, random_bits
from popxl.ops._shared.rules import require_ints
from popxl.tensor import Tensor, constant

__all__ = ["split_random_seed"]


def _same_seed(seed: Value, modifier: Value) -> Value:
    if not is_seed(seed):
        raise ValueError(f"`seed` must be uint32 of shape (2,), but is {seed}.")
    return seed


def _check_modifier(seed: Value, modifier: Value) -> None:
    require_ints(modifier)
    require_scalars(modifier)


@define_op(infer=_same_seed, check=_check_modifier, grad=STOP)
def _create_random_seed(seed: Array, modifier: Array) -> Array:
    base, word = seed
    keys = random_bits(jnp.stack([base, modifier.reshape(()).astype(jnp.uint32)]), (3,))
    # Each round can be undone. With a mere hash of 32 bits, a seed that is split at every step
    # would repeat after some 2**16 of them.
    for key in keys.astype(jnp.uint32):
        word = (word + key) * np.uint32(0x85EBCA6B)
        word ^= word >> 15
    return jnp.stack([base, word])


def create_random_seed(seed: Tensor, modifier: Tensor) -> Tensor:
    """Return a seed with the first word of `seed`, and a second that depends on `modifier` too."""
    return emit(_create_random_seed, seed, modifier)


def split_random_seed(seed: Tensor, n: int = 2) -> tuple[Tensor, ...]:
    """Return `n` new seeds, whose streams are unrelated to each other and to that of `seed`."""
    check_operands(seed=seed)
    if as_int("n", n) < 0:
        raise ValueError(f"Cannot split '{seed.name}' into {n} seeds.")
    return tuple(create_random_seed(seed, constant(i, dtypes.uint32)) for i in range(n))
