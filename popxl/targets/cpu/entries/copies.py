"""The kernels that copy entries, or only the windows of them that are read or patched."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from popxl.core.op import Shape
from popxl.lowering.addresses import LOAD, STORE
from popxl.lowering.kernel import Kernel
from popxl.ssa.ir import Step, Temp
from popxl.ssa.rewrite import NoMatch, Rewriter
from popxl.targets.cpu.native import entries
from popxl.targets.cpu.strides import View, joined, records, view_in
from popxl.targets.cpu.tuning import TUNING
from popxl.xla.primitives import BITCAST, DYNAMIC_SLICE, GATHER, LITERAL, SLICE


class _Windows(NamedTuple):
    """Parts of a view, all of the same `sizes`.

    Attributes:
        starts: For each axis of the view, an array of the shape of `is_inside`, or a number.
        is_inside: Whether each window is there at all.
    """

    sizes: Shape
    starts: Sequence[Any]
    is_inside: Any

    @classmethod
    def at(
        cls, view: View, sizes: Shape, wanted: dict[int, Any], batch: Shape, clamps: bool
    ) -> "_Windows":
        """Return those that start as `wanted` on some axes. One that overhangs may be dropped."""
        starts, is_inside = [0] * len(sizes), jnp.ones(batch, bool)
        for axis, start in wanted.items():
            starts[axis] = jnp.clip(start.astype(np.int64), 0, view.shape[axis] - sizes[axis])  # type: ignore[call-overload]
            is_inside &= clamps or starts[axis] == start.astype(np.int64)
        return cls(sizes, starts, is_inside)

    def lines(self, view: View, arrays: Sequence[Array]) -> tuple[Any, Any]:
        """Return the record and the position of each line."""
        counts, offsets = _line_counts(view, self.sizes), jnp.zeros(self.is_inside.shape, np.int64)
        inner = tuple(range(-len(counts), 0))
        offsets = jnp.expand_dims(offsets, inner)
        for i, (axis, start) in enumerate(zip(view.axes, self.starts, strict=True)):
            coordinates = jnp.expand_dims(start, inner) + lax.broadcasted_iota(np.int64, counts, i)
            for k, run in enumerate(reversed(axis), 1):
                offsets += (coordinates if k == len(axis) else coordinates % run.size) * run.stride
                coordinates //= run.size
        numbers, positions = view.locate(arrays, offsets)
        return numbers, jnp.where(jnp.expand_dims(self.is_inside, inner), positions, -1)


def _line_counts(view: View, sizes: Shape) -> Shape:
    """Return how many lines a window has along each axis: 1 along those that a line spans."""
    counts, length = list(sizes), 1
    for axis in reversed(range(len(sizes))):
        runs = joined(view, view.axes[axis])
        if sizes[axis] > 1 and not (len(runs) == 1 and runs[0].stride == length < view.span):
            break
        counts[axis], length = 1, length * sizes[axis]
    return tuple(counts)


def is_worth_it(view: View, sizes: Shape, elements: int) -> bool:
    """Whether copying that many `elements`, in windows of `sizes`, beats copying the entries."""
    if not (view.rows and elements and view.span >= TUNING.large_array):
        return False
    lines = elements // math.prod(sizes) * math.prod(_line_counts(view, sizes))
    return (lines - len(view.rows)) * TUNING.line_bytes <= view.span * len(
        view.rows
    ) * view.dtype.itemsize


class Indexing(NamedTuple):
    """A gather or a scatter, which XLA describes alike but in other words.

    Attributes:
        window_axes: Those of the result or the updates that run along a window.
        indexed: The axes of the operand that the last axis of the indices gives starts for.
        paired: From an axis of the operand to that of the indices whose position is its start.
    """

    sizes: Shape
    window_axes: Shape
    indexed: Shape
    paired: dict[int, int]
    clamps: bool

    @classmethod
    def of(cls, step: Step) -> "Indexing":
        """Return that of a gather or a scatter."""
        window_axes, dropped, indexed, own, of_indices = step.attrs["dimension_numbers"]
        part = step.outputs[0] if step.op == GATHER else step.inputs[2]
        kept = (part.shape[axis] for axis in window_axes)
        axes = range(len(step.inputs[0].shape))
        sizes = tuple(1 if axis in (*dropped, *own) else next(kept) for axis in axes)
        modes = lax.GatherScatterMode
        clamps = (
            step.attrs["mode"] != modes.FILL_OR_DROP
            if step.op == GATHER
            else step.attrs["mode"] == modes.CLIP
        )
        return cls(
            sizes,
            tuple(window_axes),
            tuple(indexed),
            dict(zip(own, of_indices, strict=True)),
            clamps,
        )

    def windows(self, view: View, indices: Array) -> _Windows:
        """Return the windows that `indices` pick."""
        batch = indices.shape[:-1]
        wanted = {axis: indices[..., i] for i, axis in enumerate(self.indexed)}
        wanted |= {
            axis: lax.broadcasted_iota(np.int64, batch, i) for axis, i in self.paired.items()
        }
        return _Windows.at(view, self.sizes, wanted, batch, self.clamps)

    def order(self, rank: int) -> list[int]:
        """Return the axes of the result or the updates, with those of a window last."""
        return [*(axis for axis in range(rank) if axis not in self.window_axes), *self.window_axes]


def _load(
    table: Array, index: Array, serial: Array, *, rows: Shape, shape: Shape, dtype: np.dtype
) -> Array:
    return entries.load(
        table, records(table, index, rows), 0, jax.ShapeDtypeStruct(shape, dtype), serial
    )


def _store(table: Array, index: Array, data: Array, allowed: Any = True) -> Array:
    numbers = records(table, index, range(table.size // (2 * table.shape[-2])))
    return entries.store(table, numbers, jnp.where(allowed, 0, -1), data, entry=0)


def store_patch(
    table: Array,
    index: Array,
    allowed: Array,
    *operands: Array,
    view: View,
    indexing: Indexing | None,
) -> Array:
    """Return the table once a scatter has been applied to it, or else a `dynamic_update_slice`."""
    if indexing:
        indices, data = operands
        windows, data = indexing.windows(view, indices), data.transpose(indexing.order(data.ndim))
    else:
        data, *starts = operands
        windows = _Windows.at(view, data.shape, dict(enumerate(starts)), (), clamps=True)
    numbers, positions = windows.lines(view, [table, index])
    is_allowed = allowed[numbers // table.shape[-2]] if allowed.ndim else allowed
    return entries.store(table, numbers, jnp.where(is_allowed, positions, -1), data, view.span)


def _load_view(*arrays: Array, view: View, dtype: np.dtype) -> Array:
    lines = _Windows.at(view, view.shape, {}, (), clamps=True).lines(view, arrays)
    return entries.load(arrays[0], *lines, jax.ShapeDtypeStruct(view.shape, view.dtype)).astype(
        dtype
    )


def _load_windows(
    indices: Array,
    *arrays: Array,
    view: View,
    indexing: Indexing,
    shape: Shape,
    dtype: np.dtype,
    fill: Any,
) -> Array:
    windows, order = indexing.windows(view, indices), indexing.order(len(shape))
    like = jax.ShapeDtypeStruct([shape[axis] for axis in order], view.dtype)
    result = entries.load(arrays[0], *windows.lines(view, arrays), like).astype(dtype)
    if not indexing.clamps:
        is_inside = jnp.expand_dims(windows.is_inside, range(-len(indexing.window_axes), 0))
        result = jnp.where(is_inside, result, np.array(fill, dtype))
    return result.transpose(np.argsort(order))


Read = tuple[Sequence[Temp], dict[str, Any]]


def _numbered(rewriter: Rewriter, step: Step) -> Read:
    """Without a number of its own, XLA would keep an entry from one load until the next."""
    is_large = step.outputs[0].nelms >= TUNING.large_array
    number = next(rewriter.memo.setdefault(_numbered, itertools.count(1))) if is_large else 0
    serial = rewriter.emit(LITERAL, out=Temp((), step.inputs[0].dtype), data=np.int64(number))
    return [*step.inputs, serial], step.attrs


def _as_any_type(rewriter: Rewriter, step: Step) -> Read:
    table, index, data, *allowed = step.inputs
    cast = rewriter.made_by(data, BITCAST)
    return [table, index, cast.inputs[0] if cast else data, *allowed], {}


def _viewed(rewriter: Rewriter, step: Step) -> Read:
    (result,) = step.outputs
    view, arrays = view_in(rewriter, result)
    if not is_worth_it(view, view.shape, result.nelms):
        raise NoMatch("it is no small or contiguous part of an entry")
    return arrays, {"view": view, "dtype": result.dtype._native}


def _gathered(rewriter: Rewriter, step: Step) -> Read:
    (result,), indexing = step.outputs, Indexing.of(step)
    view, arrays = view_in(rewriter, result, operand=0)
    fill = step.attrs["fill_value"]
    if not is_worth_it(view, indexing.sizes, result.nelms) or (
        fill is None and not indexing.clamps
    ):
        raise NoMatch("it reads no small part of an entry")
    like = {"shape": result.shape, "dtype": result.dtype._native, "fill": fill}
    return [step.inputs[1], *arrays], {"view": view, "indexing": indexing, **like}


KERNELS = [
    # These come with the last kernels, since any before those may still read the view in place.
    *(
        Kernel(view, _load_view, reads=_viewed, is_required=True)
        for view in (SLICE, DYNAMIC_SLICE, BITCAST)
    ),
    Kernel(GATHER, _load_windows, reads=_gathered),
    Kernel(LOAD, _load, reads=_numbered, is_required=True),
    Kernel(STORE, _store, reads=_as_any_type, is_required=True),
]
