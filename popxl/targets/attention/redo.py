"""Computing a fused attention again, as it was written, if its kernel gave a NaN.

A kernel hides a term by a weight of 0, and divides by the softmax's sum last. So it keeps a NaN
that the program removes. That is rare, and a test of the results costs next to nothing.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from popxl import dtypes
from popxl.core.op import Shape
from popxl.lowering.saturation import Overflow, overflows
from popxl.ops._shared.masked_products import redone_if_nan
from popxl.ops.attention import _attention
from popxl.ssa.ir import internal_op
from popxl.targets.attention.form import Causal, Dropout, Form, Round, Scale, Select, Stage

# The queries of one strip. Its scores then take about as much memory as the keys.
_QUERIES = 32


def may_keep_nan(form: Form) -> bool:
    """Whether a kernel could give a NaN that the program would not. It obeys the op's own mask."""

    def replaces(stage: Stage) -> bool:
        is_mask = isinstance(stage, Select) or (isinstance(stage, Causal) and not stage.is_added)
        return is_mask or (isinstance(stage, Dropout) and stage.p == 1)

    # The program's cast may saturate.
    return any(map(replaces, form.on_probabilities)) or Round(dtypes.float16) in form.on_scores


class _Strip(NamedTuple):
    """The tile of all the scores of a few queries."""

    shape: Shape
    start: Array
    sides: Sequence[Array]

    def rows_of(self, x: Array) -> Array:
        if x.ndim < len(self.shape) or x.shape[-2] == 1:
            return x
        return lax.dynamic_slice_in_dim(x, self.start, self.shape[-2], x.ndim - 2)

    def side(self, position: int) -> Array:
        return self.rows_of(self.sides[position])

    def indices(self, axis: int) -> Array:
        indices = jnp.indices(self.shape, np.int32, sparse=True)
        return indices[axis] + self.start if indices[axis] is indices[-2] else indices[axis]

    def staged(self, stages: Sequence[Stage], x: Array) -> Array:
        for stage in stages:
            x = stage(x, self)
        return x


def as_written(
    form: Form,
    factors: Sequence[Array],
    sides: Sequence[Array],
    strip_queries: int = _QUERIES,
    the_op: Callable[..., Array] = _attention.compute,
) -> Array:
    """Return an attention's result, a strip at a time. `the_op` stands for `ops.attention`."""
    *batch, queries, keys = form.shape
    query, key, value = (
        jnp.broadcast_to(x.astype(np.float32), (*batch, *x.shape[-2:])) for x in factors
    )
    size = min(strip_queries, queries)

    @jax.checkpoint
    def attend(start: Array) -> Array:
        strip = _Strip((*batch, size, keys), start, sides)
        if form.is_one_op:
            scale, *masks = form.on_scores
            assert isinstance(scale, Scale)
            mask = strip.staged(masks, jnp.zeros(strip.shape, np.float32))
            operands = strip.rows_of(query), key, value, mask
            return the_op(*operands, is_causal=False, scale=scale.factor)
        scores = strip.staged(form.on_scores, strip.rows_of(query) @ key.mT)
        return strip.staged(form.on_probabilities, jax.nn.softmax(scores)) @ value

    # The last strip overlaps the one before it, if need be.
    starts = np.minimum(np.arange(0, queries, size, dtype=np.int32), queries - size)
    rows = lax.collapse(jnp.moveaxis(lax.map(attend, starts), 0, -3), len(batch), len(batch) + 2)
    whole = size * (len(starts) - 1)
    result = jnp.concatenate([rows[..., :whole, :], rows[..., whole - queries :, :]], -2)
    return result.astype(form.dtype._native)


@overflows(Overflow.IN_ROUNDING)
@internal_op
def redone(result: Array, *operands: Array, form: Form) -> Array:
    """Return the result of the attention, given a kernel's."""
    return redone_if_nan(result, lambda: as_written(form, operands[:3], operands[3:]))


@overflows(Overflow.IN_ROUNDING)
@internal_op
def redone_grads(*arrays: Array, form: Form) -> tuple[Array, ...]:
    """Return the three gradients, given a kernel's, then that of the result and the operands."""
    grads, grad, factors, sides = arrays[:3], arrays[3], arrays[4:7], arrays[7:]

    def redo() -> tuple[Array, ...]:
        return jax.vjp(lambda *xs: as_written(form, xs, sides), *factors)[1](grad)

    return redone_if_nan(grads, redo)
