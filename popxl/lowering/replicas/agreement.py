"""Checking, at the cost of exchanging a few numbers, that the members of a group hold one value.

Each member projects its tensor onto a few fixed random directions. The projections of two tensors
differ by about the Euclidean distance between those.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from popxl import dtypes
from popxl.core.op import OpTable, Spec
from popxl.lowering.replicas.collectives import Group
from popxl.lowering.replicas.placement import Placement
from popxl.ssa.ir import Step, Temp, internal_op

# The ops whose result is wrong unless their operand is the same on all members of their `group`.
# Each entry says so to the user.
NEEDS_AGREEMENT = OpTable[str]()

_DIRECTIONS = 4
# Replicas that compute the same may round it otherwise, as different rows of one product.
_TOLERANCE = 1e-4


def may_disagree(step: Step, folded: Placement) -> bool:
    """Whether the members may give `step` different operands. All replicas are in one fold."""
    factors = folded.factor(step.attrs["group"])
    return not step.inputs[0].varying.isdisjoint(factors[1] if factors else folded.axes)


def disagreement(group: Group, x: Temp) -> Temp:
    """Return 1 if the members' `x` differ by more than rounding, and else 0."""
    emit, info = group.builder.emit, x.dtype._native
    sketches = group.gather(emit(_sketch, x, out=Spec((_DIRECTIONS,), dtypes.float32)))
    roundings = 2 * float(jnp.finfo(info).eps) if x.dtype.is_floating_point else 0
    tolerance = max(roundings, _TOLERANCE)
    return emit(_differ, sketches, tolerance=tolerance, out=Spec((), dtypes.int32))


@internal_op
def _sketch(x: Array) -> Array:
    x = (x.real + x.imag if jnp.iscomplexobj(x) else x).astype(np.float32).ravel()
    bits = (jnp.arange(x.size, dtype=np.uint32) + 1) * np.uint32(0x9E3779B1)
    bits = (bits ^ (bits >> 15)) * np.uint32(0x85EBCA77)
    bits ^= bits >> 13
    # Each byte of the hash is the element's weight in one direction.
    weights = [((bits >> 8 * i) & 255).astype(np.float32) - 127.5 for i in range(_DIRECTIONS)]
    return jnp.stack([(x * weight).sum() for weight in weights])


@internal_op
def _differ(sketches: Array, *, tolerance: float) -> Array:
    is_finite = jnp.isfinite(sketches).all(1)
    is_far = abs(sketches - sketches[0]).max() > tolerance * abs(sketches).max()
    return (is_far | (is_finite.any() & ~is_finite.all())).astype(np.int32)
