"""The generator behind the random ops: SplitMix64, with each element's position as its counter.

It is a few integer operations, which fuse into their consumer, and no JAX setting or release
changes what a seed gives.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from popxl import dtypes
from popxl.core.ir import Value
from popxl.core.op import Shape

GAMMA = np.uint64(0x9E3779B97F4A7C15)


def is_seed(t: Value) -> bool:
    """Whether `t` has the type of a seed."""
    return t.shape == (2,) and t.dtype is dtypes.uint32


def mixed(x: Any) -> Any:
    """Return the bits that the generator gives in the state `x`."""
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> 31)


def random_bits(seed: Array, shape: Shape) -> Array:
    """Return uniformly distributed uint64 values that depend on nothing but `seed` and `shape`."""
    return random_bits_at(seed, jnp.arange(math.prod(shape), dtype=jnp.uint64).reshape(shape))


def random_bits_at(seed: Array, places: Array) -> Array:
    """Return the elements of `random_bits` that are at `places` in row-major order."""
    return mixed(states_at(seed, places))


def states_at(seed: Array, places: Array) -> Array:
    """Return the generator's states there. Each is `GAMMA` more than the one before."""
    high, low = seed.astype(jnp.uint64)
    # Mixing the seed first sends nearby seeds to distant places on the generator's cycle.
    start = mixed((high << 32 | low) + GAMMA)
    return start + GAMMA + places * GAMMA
