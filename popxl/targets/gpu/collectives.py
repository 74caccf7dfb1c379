"""The types in which values travel between GPUs."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from popxl.lowering.kernel import Kernel
from popxl.lowering.replicas.exchanges import GATHER_ACROSS
from popxl.lowering.replicas.linearity import HALVES
from popxl.lowering.replicas.placement import AXIS
from popxl.ssa.ir import Function, Step, Temp, Varying
from popxl.ssa.rewrite import Rewriter, pattern, rewrite
from popxl.xla.primitives import CONVERT, RESHAPE, names
from popxl.xla.types import reinterpreted

_SUMS = names("psum reduce_scatter")
COLLECTIVES = _SUMS + names("all_gather all_to_all ppermute")
# What lies between a collective and the casts round it.
_SHAPING = (RESHAPE, *names("pad"))


def narrow_sums_of_two(main: Function) -> Function:
    """Send half precision as it is where two devices add it up.

    It is summed in float32 so as to be rounded once. A sum of two terms is rounded once anyway.
    """
    return rewrite(main, _narrow_sum)


@pattern(CONVERT, is_for_speed=True)
def _narrow_sum(rewriter: Rewriter, rounding: Step) -> Sequence[Temp] | None:
    half, total = rounding.outputs[0].dtype, rewriter.made_by(rounding.inputs[0], *_SUMS)
    if half not in HALVES or total is None or not rewriter.has_one_reader(rounding.inputs[0]):
        return None
    groups = total.attrs["axis_index_groups"]
    if (len(groups[0]) if groups else lax.axis_size(AXIS)) != 2:
        return None
    source = total.inputs[0]
    while (shaping := rewriter.made_by(source, *_SHAPING)) and shaping.node is total.node:
        source = shaping.inputs[0]
    widening = rewriter.made_by(source, CONVERT)
    if widening is None or widening.inputs[0].dtype is not half:
        return None
    # XLA cancels this cast with the widening.
    narrow = Temp(total.inputs[0].shape, half)
    term = rewriter.emit_all(rounding.op, total.inputs, [narrow], rounding.attrs)
    result = rewriter.emit_all(total.op, term, rounding.outputs, total.attrs)
    rewriter.steps.remove(total)  # It has an effect, so it would stay.
    return result


def _gather_across(varying: Varying, x: Array, **attrs: Any) -> Array:
    """Float8 travels as bits, because NCCL has no type for the fnuz formats."""
    is_float8 = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize == 1
    sent = reinterpreted(x, jnp.uint8) if is_float8 else x
    return reinterpreted(GATHER_ACROSS.compute(varying, sent, **attrs), x.dtype)


KERNEL = Kernel(GATHER_ACROSS, _gather_across, is_required=True)
