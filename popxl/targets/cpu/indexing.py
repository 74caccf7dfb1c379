"""Gathers, scatters and pads that move single elements, and not whole rows.

XLA is quick at reading and writing a vector at a list of positions. For anything else it stores a
table of coordinates, checks that in a pass of its own, and may transpose the whole operand. So the
positions are worked out here, in arithmetic that fuses with what is around it:

    x[:, columns]   becomes   x.ravel()[rows * width + columns]
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from popxl.core.op import Shape
from popxl.lowering.kernel import Kernel
from popxl.ops._shared.scattering import Destinations
from popxl.ops.scatter import _scatter
from popxl.ops.shape import _pad
from popxl.ssa.ir import Function, Step, Temp
from popxl.ssa.rewrite import Rewriter, pattern, rewrite
from popxl.targets.cpu.bits import as_bits
from popxl.targets.cpu.tuning import TUNING
from popxl.xla.control_flow import is_own_site
from popxl.xla.primitives import GATHER, names
from popxl.xla.tracing import apply


class _Layout(NamedTuple):
    """The dimension numbers of a gather or a scatter, which differ only in their names.

    The *block* is what a gather gives, or a scatter takes.
    """

    windows: Shape  # The axes of the block that lie along the operand.
    collapsed: Shape  # The axes of the operand that the block lacks.
    indexed: Shape  # The axis of the operand that each coordinate is along.
    batches: Shape  # The axes of the operand that lie along the indices...
    index_batches: Shape  # ...and those of the indices.

    def positions(self, shape: Shape, block: Shape, indices: Array) -> Array:
        """Return where each element of the block is in the flat operand, or -1 if nowhere."""
        others = [axis for axis in range(len(block)) if axis not in self.windows]
        spanned = [a for a in range(len(shape)) if a not in self.collapsed + self.batches]
        along = dict(zip(spanned, self.windows, strict=True))
        along |= {a: others[i] for a, i in zip(self.batches, self.index_batches, strict=True)}
        positions, is_inside = jnp.zeros(block, np.int32), jnp.ones(block, bool)
        for axis, own in along.items():
            positions += lax.broadcasted_iota(np.int32, block, own) * math.prod(shape[axis + 1 :])
        for coordinate, axis in enumerate(self.indexed):
            start = lax.broadcast_in_dim(indices[..., coordinate], block, others)
            last = shape[axis] - (block[along[axis]] if axis in along else 1)
            clipped = jnp.clip(start, 0, min(last, jnp.iinfo(start.dtype).max))
            positions += clipped.astype(np.int32) * math.prod(shape[axis + 1 :])
            is_inside &= clipped == start
        return jnp.where(is_inside, positions, -1)


def flatten_indexing(main: Function) -> Function:
    """Give one coordinate to each gather and scatter that picks much of an array's last axis."""
    return rewrite(main, _flat_gather, _flat_scatter, skips=is_own_site)


def _picks_elements(step: Step, block: Temp, layout: _Layout) -> bool:
    """A small part of a large array is left alone, since that must be seen to be read in place."""
    x, is_checked = step.inputs[0], step.attrs["mode"] is lax.GatherScatterMode.FILL_OR_DROP
    is_dense = max(TUNING.large_array, x.nelms // TUNING.sparsest_flat_block) <= block.nelms
    return is_checked and is_dense and 0 < x.nelms < 2**31 and len(x.shape) - 1 in layout.indexed


@pattern(GATHER, is_for_speed=True)
def _flat_gather(rewriter: Rewriter, step: Step) -> Sequence[Temp] | None:
    layout, (block,) = _Layout(*step.attrs["dimension_numbers"]), step.outputs
    if not _picks_elements(step, block, layout) or (fill := step.attrs["fill_value"]) is None:
        return None
    return apply(rewriter, _gathered, *step.inputs, layout=layout, block=block.shape, fill=fill)


def _gathered(x: Array, indices: Array, *, layout: _Layout, block: Shape, fill: Any) -> Array:
    # XLA would otherwise compute an element, with scalar code, each time that it is gathered.
    elements, positions = (
        lax.optimization_barrier(x).ravel(),
        layout.positions(x.shape, block, indices),
    )
    # It moves a position that is out of range back into it.
    found = elements.at[positions].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return jnp.where(positions < 0, np.array(fill, x.dtype), found)


@pattern(*names("scatter scatter-add scatter-max scatter-min"), is_for_speed=True)
def _flat_scatter(rewriter: Rewriter, step: Step) -> Sequence[Temp] | None:
    (x, indices, block), layout = step.inputs, _Layout(*step.attrs["dimension_numbers"])
    if not _picks_elements(step, block, layout):
        return None
    operands = apply(rewriter, _flattened, x, indices, block, layout=layout)
    flat = {
        # Each update is a window of length 1, or XLA would copy them to make them so.
        "dimension_numbers": lax.ScatterDimensionNumbers((1,), (), (0,)),
        "indices_are_sorted": False,
    }
    result = rewriter.emit(step.op, *operands, out=operands[0], **step.attrs | flat)
    return apply(rewriter, lax.reshape, result, new_sizes=x.shape)


def _flattened(x: Array, indices: Array, block: Array, *, layout: _Layout) -> tuple[Array, ...]:
    positions = layout.positions(x.shape, block.shape, indices)
    return x.ravel(), positions.reshape(-1, 1), block.reshape(-1, 1)


def _scatter_in_order(t: Array, indices: Array, values: Array, *, axis: int) -> Array:
    """On a CPU, XLA writes elements that may collide one after another, so the last one wins."""
    destinations = Destinations(values.shape, indices, axis)
    return destinations.selection.write(t, destinations.used(values))


def _with_borders(t: Array, *, widths: Sequence[Shape], mode: str, **_: Any) -> Array:
    """Pad with zeros in one pass, and write the borders over those. JAX takes a pass an axis."""
    dtype, t = t.dtype, as_bits(t)
    padded = lax.pad(t, np.zeros((), t.dtype), [(before, after, 0) for before, after in widths])
    for axis, (before, after) in enumerate(widths):
        sources = np.pad(np.arange(t.shape[axis]), (before, after), mode)  # type: ignore[call-overload]
        later = [(0, 0)] * (axis + 1) + list(widths[axis + 1 :])
        for start, count in (0, before), (len(sources) - after, after):
            if count:
                border = jnp.take(t, sources[start : start + count], axis, mode="clip")
                corner = (
                    [pair[0] for pair in widths[:axis]] + [start] + [0] * len(widths[axis + 1 :])
                )
                border = lax.optimization_barrier(jnp.pad(border, later, mode))
                padded = lax.dynamic_update_slice(padded, border, corner)
    # With the view inside it, the last patch would copy the whole.
    return lax.optimization_barrier(padded).view(dtype)


KERNELS = [
    Kernel(_scatter, _scatter_in_order),
    Kernel(
        _pad,
        _with_borders,
        lambda t, mode, **_: mode != "constant" and t.size >= TUNING.large_array,
    ),
]
