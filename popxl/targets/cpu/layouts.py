"""Keeping the channels last between one convolution and the next.

Convolutions and pooling transpose their operands to channels last, and their results back. XLA
cancels two transposes only if nothing is between them, and on a CPU it picks no layouts of its own.
So the replacements here move the transpose of a convolution's result past the ops that follow it:

    relu(transpose(y) + bias)   becomes   transpose(relu(y + transpose(bias)))
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

_ELEMENTWISE = (
    "abs add and convert_element_type div eq erf erfc exp ge gt integer_pow le log logistic lt max "
    "min mul ne neg not or pow rsqrt select_n sign sqrt square sub tanh"
)


class _Source(NamedTuple):
    """What a traced array was transposed from, and the axis that the channels were moved to."""

    array: Array
    axis: int


# By the identity of the transposed array, for as long as that lives. Each op is rewritten on its
# own, so this is all that one knows of the op before it.
_sources: dict[int, _Source] = {}


def channels_to(axis: int, x: Array) -> Array:
    """Move the last axis of `x` to `axis`, in a way that later elementwise ops see through."""
    moved = jnp.moveaxis(x, -1, axis)
    _sources[id(moved)] = _Source(x, axis)
    weakref.finalize(moved, _sources.pop, id(moved), None)
    return moved


def _elementwise(primitive: core.Primitive, *operands: Array, **params: Any) -> Array | None:
    axis = next((_sources[id(x)].axis for x in operands if id(x) in _sources), None)
    if axis is None:
        return None

    def channels_last(x: Array) -> Array:
        source = _sources.get(id(x))
        if source and source.axis == axis:
            return source.array
        return jnp.moveaxis(x, axis, -1) if x.ndim else x

    return channels_to(axis, primitive.bind(*map(channels_last, operands), **params))


def _sum(x: Array, *, axes: Sequence[int], **params: Any) -> Array | None:
    source = _sources.get(id(x))
    if source is None:
        return None
    order = [*range(source.axis), *range(source.axis + 1, x.ndim), source.axis]
    kept = [axis for axis in order if axis not in axes]
    return lax.reduce_sum(source.array, sorted(map(order.index, axes))).transpose(np.argsort(kept))


def _reshape(x: Array, *, new_sizes: Sequence[int], dimensions: Any, **params: Any) -> Array | None:
    """Follow a reshape of the batch axes, which is how folded replicas pass a convolution."""
    source = _sources.get(id(x))
    if source is None or dimensions is not None:
        return None
    channels, *spatial = x.shape[source.axis :]
    axis = len(new_sizes) - len(spatial) - 1
    if axis < 1 or tuple(new_sizes[axis:]) != (channels, *spatial):
        return None
    return channels_to(axis, source.array.reshape(*new_sizes[:axis], *spatial, channels))


REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "add_any": functools.partial(_elementwise, lax.add_p),
    "reshape": _reshape,
    "reduce_sum": _sum,
    **{
        name: functools.partial(_elementwise, getattr(lax, f"{name}_p"))
        for name in _ELEMENTWISE.split()
    },
}
