"""Merging and moving transposes, since XLA picks no layouts of its own on a CPU.

Convolutions and pooling want the channels last. So a convolution is given its images in that
layout, and the transpose of its result is moved past the ops that follow, until it meets the
opposite one:

    relu(transpose(y) + bias)   becomes   transpose(relu(y + transpose(bias)))
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jax import lax

from popxl.ssa.ir import Function, Step, Temp
from popxl.ssa.rewrite import Rewriter, pattern, rewrite
from popxl.targets.cpu.windows import axes_of, is_a_correlation
from popxl.xla.control_flow import is_own_site
from popxl.xla.primitives import (
    BROADCAST,
    CONVOLUTION,
    DOT,
    ELEMENTWISE,
    REDUCTIONS,
    RESHAPE,
    SLICE,
    SQUEEZE,
    TRANSPOSE,
    names,
)
from popxl.xla.tracing import apply

Order = tuple[int, ...]
_CONCATENATE, _SPLIT, _PAD = names("concatenate split pad")


def simplify_layouts(main: Function) -> Function:
    """Leave at most one transpose between any two steps, and none between convolutions."""
    on_images = _elementwise, _reduction, _part, _reshape, _broadcast
    return rewrite(main, _transpose, _squeeze, _convolution, *on_images, skips=is_own_site)


class Transposed(NamedTuple):
    """An array as `source.transpose(order)`."""

    source: Temp
    order: Order

    @classmethod
    def of(cls, rewriter: Rewriter, x: Temp) -> "Transposed":
        """Return `x` in terms of the array that no transpose has made."""
        order = tuple(range(len(x.shape)))
        while step := rewriter.made_by(x, TRANSPOSE):
            x, order = step.inputs[0], tuple(step.attrs["permutation"][axis] for axis in order)
        return cls(x, order)

    def without(self, removed: Sequence[int]) -> list[int]:
        """Return the order that is left when some of the array's axes are taken out."""
        kept = [source for axis, source in enumerate(self.order) if axis not in removed]
        return [sorted(kept).index(source) for source in kept]


def _images(rewriter: Rewriter) -> set[Temp]:
    """Return the transposes whose source has its channels last, so that ops should work on that."""
    return rewriter.memo.setdefault(_images, set())


def _transposed(rewriter: Rewriter, x: Temp, axes: Iterable[int], as_image: bool = False) -> Temp:
    """Return `x` with its axes in that order, made by one transpose at most."""
    source, earlier = Transposed.of(rewriter, x)
    order = tuple(earlier[axis] for axis in axes)
    if order == tuple(range(len(order))):
        return source
    product = rewriter.made_by(x, DOT)
    if product and rewriter.has_one_reader(x) and order == _swapped_order(product):
        # It may be summed in another order, so there must be no reader to see both.
        (contracted, batch), like = product.attrs["dimension_numbers"], _like(x, order)
        attrs = product.attrs | {"dimension_numbers": (contracted[::-1], batch[::-1])}
        return rewriter.emit(product.op, *product.inputs[::-1], out=like, **attrs)
    (result,) = apply(rewriter, lax.transpose, source, permutation=order)
    if as_image or x in _images(rewriter):
        _images(rewriter).add(result)
    return result


def _swapped_order(product: Step) -> Order:
    """Return the transpose that gives the product of the operands in the other order."""
    (contracted, _), (batch, _) = product.attrs["dimension_numbers"]
    columns, rank = len(product.inputs[0].shape) - len(contracted), len(product.outputs[0].shape)
    return *range(len(batch)), *range(columns, rank), *range(len(batch), columns)


def _like(x: Temp, order: Iterable[int]) -> Temp:
    return Temp(tuple(x.shape[axis] for axis in order), x.dtype)


@pattern(TRANSPOSE, is_for_speed=True)
def _transpose(rewriter: Rewriter, step: Step) -> Sequence[Temp] | None:
    (x,), order = step.inputs, step.attrs["permutation"]
    # Pooling and resizing end so: the last axis goes in front of two or more spatial ones.
    *others, last = range(len(order))
    is_image = any(order == (*others[:i], last, *others[i:]) for i in range(1, last - 1))
    if not (is_image or rewriter.made_by(x, TRANSPOSE, DOT)):
        return None
    return [_transposed(rewriter, x, order, is_image)]


@pattern(SQUEEZE, is_for_speed=True)
def _squeeze(rewriter: Rewriter, step: Step) -> Sequence[Temp] | None:
    """`jnp.matmul` puts one after the transpose of a batch of one."""
    (x,), axes = step.inputs, step.attrs["dimensions"]
    if (view := Transposed.of(rewriter, x)).source is x:
        return None
    (source,) = apply(rewriter, lax.squeeze, view.source, dimensions=[view.order[a] for a in axes])
    return [_transposed(rewriter, source, view.without(axes), x in _images(rewriter))]


@pattern(CONVOLUTION, is_for_speed=True)
def _convolution(rewriter: Rewriter, step: Step) -> Sequence[Temp] | None:
    """The gradient of a kernel sums over the samples, so its operands have those first."""
    (images, kernels), (result,) = step.inputs, step.outputs
    (batch, feature, *spatial), kernel_axes, result_axes = step.attrs["dimension_numbers"]
    (outputs, inputs, *entries), last = kernel_axes, len(result.shape) - 1
    if is_a_correlation(axes_of(images, kernels, step.attrs)):
        orders = [(feature, *spatial, batch), (inputs, *entries, outputs)]
        result_order, is_image = tuple(range(last + 1)), False
    else:
        orders = [(batch, *spatial, feature), tuple(range(last + 1))]
        result_order = result_axes[0], *result_axes[2:], result_axes[1]
        is_image = tuple(result_axes) == tuple(range(last + 1))
    operands = [
        _transposed(rewriter, x, order) for x, order in zip(step.inputs, orders, strict=True)
    ]
    specs = zip(step.attrs["dimension_numbers"], (*orders, result_order), strict=True)
    numbers = lax.ConvDimensionNumbers(*(tuple(map(order.index, spec)) for spec, order in specs))
    attrs = step.attrs | {"dimension_numbers": numbers}
    y = rewriter.emit(step.op, *operands, out=_like(result, result_order), **attrs)
    return [_transposed(rewriter, y, np.argsort(result_order), is_image)]


@pattern(*ELEMENTWISE, is_for_speed=True)
def _elementwise(rewriter: Rewriter, step: Step) -> Sequence[Temp] | None:
    if not (images := [x for x in step.inputs if x in _images(rewriter)]):
        return None
    order = Transposed.of(rewriter, images[0]).order
    inverse = [order.index(axis) for axis in range(len(order))]
    sources = [_transposed(rewriter, x, inverse) if x.shape else x for x in step.inputs]
    y = rewriter.emit(step.op, *sources, out=_like(step.outputs[0], inverse), **step.attrs)
    return [_transposed(rewriter, y, order, as_image=True)]


# For each primitive, its attributes that name an axis, and those that have an entry for each.
_PARTS = {
    _CONCATENATE: (["dimension"], []),
    _SPLIT: (["axis"], []),
    SLICE: ([], ["start_indices", "limit_indices", "strides"]),
    _PAD: ([], ["padding_config"]),
}


@pattern(*_PARTS, is_for_speed=True)
def _part(rewriter: Rewriter, step: Step) -> Sequence[Temp] | None:
    """Images are joined and cut in their own layout, as for a skip connection."""
    if not (images := [x for x in step.inputs if x in _images(rewriter)]):
        return None
    order, (axes, lists) = Transposed.of(rewriter, images[0]).order, _PARTS[str(step.op)]
    inverse, attrs = [order.index(axis) for axis in range(len(order))], dict(step.attrs)
    attrs |= {name: order[attrs[name]] for name in axes}
    attrs |= {name: tuple(attrs[name][i] for i in inverse) for name in lists if attrs[name]}
    sources = [_transposed(rewriter, x, inverse) if x.shape else x for x in step.inputs]
    results = rewriter.emit_all(step.op, sources, [_like(y, inverse) for y in step.outputs], attrs)
    return [_transposed(rewriter, y, order, as_image=True) for y in results]


@pattern(*REDUCTIONS, is_for_speed=True)
def _reduction(rewriter: Rewriter, step: Step) -> Sequence[Temp] | None:
    (x,), axes = step.inputs, step.attrs["axes"]
    if x not in _images(rewriter):
        return None
    view = Transposed.of(rewriter, x)
    reduced = tuple(sorted(view.order[axis] for axis in axes))
    like = _like(view.source, [axis for axis in range(len(x.shape)) if axis not in reduced])
    y = rewriter.emit(step.op, view.source, out=like, **step.attrs | {"axes": reduced})
    return [
        _transposed(rewriter, y, view.without(axes), view.order.index(len(x.shape) - 1) not in axes)
    ]


def _channel_axis(rewriter: Rewriter, x: Temp) -> int | None:
    """Return where the channels are, if `x` is an image whose other axes are in their order."""
    order, last = Transposed.of(rewriter, x).order, len(x.shape) - 1
    is_plain = x in _images(rewriter) and [axis for axis in order if axis != last] == [*range(last)]
    return order.index(last) if is_plain else None


def _channels_at(rewriter: Rewriter, y: Temp, axis: int) -> Temp:
    last = len(y.shape) - 1
    return _transposed(rewriter, y, (*range(axis), last, *range(axis, last)), as_image=True)


def _channels_last(shape: Sequence[int], axis: int) -> tuple[int, ...]:
    return *shape[:axis], *shape[axis + 1 :], shape[axis]


@pattern(RESHAPE, is_for_speed=True)
def _reshape(rewriter: Rewriter, step: Step) -> Sequence[Temp] | None:
    """It leaves the channels alone, as when folded replicas pass a convolution."""
    (x,), sizes = step.inputs, step.outputs[0].shape
    if (old := _channel_axis(rewriter, x)) is None or step.attrs["dimensions"] is not None:
        return None
    wanted = math.prod(x.shape[:old]), x.shape[old]
    places = (i for i in range(1, len(sizes)) if (math.prod(sizes[:i]), sizes[i]) == wanted)
    if (axis := max(places, default=None)) is None:
        return None
    source = Transposed.of(rewriter, x).source
    (y,) = apply(rewriter, lax.reshape, source, new_sizes=_channels_last(sizes, axis))
    return [_channels_at(rewriter, y, axis)]


@pattern(BROADCAST, is_for_speed=True)
def _broadcast(rewriter: Rewriter, step: Step) -> Sequence[Temp] | None:
    """It repeats pixels, as in upsampling."""
    (x,), sizes, kept = step.inputs, step.outputs[0].shape, step.attrs["broadcast_dimensions"]
    if (old := _channel_axis(rewriter, x)) is None:
        return None
    axis, source = kept[old], Transposed.of(rewriter, x).source
    places = *(i - (i > axis) for i in kept if i != axis), len(sizes) - 1
    shape = _channels_last(sizes, axis)
    (y,) = apply(rewriter, lax.broadcast_in_dim, source, shape=shape, broadcast_dimensions=places)
    return [_channels_at(rewriter, y, axis)]
