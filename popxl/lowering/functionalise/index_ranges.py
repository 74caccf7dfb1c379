"""The indices that an op can use as they are. A run that gives it any other raises."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from popxl.core.ir import Kind, Value
from popxl.core.op import Op, OpTable
from popxl.ssa.ir import internal_op


class IndexRange(NamedTuple):
    """What an op expects of the operand `indices`.

    Attributes:
        size: Each index should be at least 0, and less than this.
        within: What the indices point into, in words, as in "axis 0 of 'table'".
        way_out: A sentence on how to ask for indices that are out of range.
        ignored: An index that the program has asked to be skipped.
        part: The flat positions of the indices that this is about.
    """

    indices: Value
    size: int
    within: str
    way_out: str = ""
    ignored: int | None = None
    part: slice = slice(None)

    def is_known_to_hold(self) -> bool:
        """Whether there are no indices, or they are constants that are all in range."""
        data = self.indices.data if self.indices.kind is Kind.CONSTANT else None
        if data is None:
            return not self.indices.nelms
        data = data.ravel()[self.part]
        return bool(((data >= 0) & (data < self.size)).all())


# Like a shape rule, this takes an op's operands and attributes.
IndexRule = Callable[..., Iterable[IndexRange]]
INDEX_RULES = OpTable[IndexRule]()


def takes_indices(rule: IndexRule) -> Callable[[Op], Op]:
    """Declare the ranges of an op's indices, which every run holds it to."""
    return INDEX_RULES.declare(rule)


def along(indices: Value, t: Value, axis: int, way_out: str = "") -> IndexRange:
    """Return the range of `indices` that pick positions along an axis of `t`."""
    return IndexRange(indices, t.shape[axis], f"axis {axis % t.rank} of {t}", way_out)


@internal_op
def first_out_of_range(indices: Array, *, size: int, ignored: int | None, part: slice) -> Array:
    """Return the first index that is out of range, or 0 if there is none."""
    indices = indices.ravel()[part]
    # A vector holds twice as many of the narrower type. An index that does not fit turns negative.
    signed = np.int64 if indices.dtype.itemsize == 8 else np.int32
    wide, compared = indices.astype(jnp.int64), indices.astype(signed if size < 2**31 else np.int64)
    is_outside = (compared < 0) | (compared >= size)
    if ignored is not None:
        # As in the losses, -100 also matches a -100 that was stored as uint32.
        is_outside &= indices.astype(signed) != np.array(ignored).astype(signed)
    if indices.size == 1:
        return jnp.where(is_outside, wide, 0).reshape(())
    # XLA vectorises a minimum, but not an `argmax`.
    first = jnp.where(is_outside, lax.iota(np.uint32, indices.size), np.uint32(indices.size)).min()
    return jnp.where(first < indices.size, lax.dynamic_index_in_dim(wide, first, 0, False), 0)
