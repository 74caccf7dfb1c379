"""Where the elements of a view lie, so that a kernel can read them there.

    transpose(load(table, i)[:, 8:])   ->   entry i, from element 8 on, with these strides

An axis that a reshape has merged may take several *runs*, each with a stride of its own. The
entries that one load gives the fold count as one array, though they lie apart.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from popxl.lowering.addresses import LOAD
from popxl.ssa.ir import Function, Step, Temp
from popxl.ssa.rewrite import NoMatch, Rewriter
from popxl.xla.primitives import BITCAST, BROADCAST, CONVERT, DYNAMIC_SLICE, SLICE, TRANSPOSE, VIEWS


class Run(NamedTuple):
    """Evenly spaced elements."""

    size: int
    stride: int


Axis = tuple[Run, ...]  # The outermost run first. None has the size 1.


class View(NamedTuple):
    """All that is static about a view. Its arrays are the source, and then an index for each shift.

    Attributes:
        dtype: What the elements are stored as. The view may be of a wider type.
        span: The elements of the source, or of each entry.
        rows: If the source is a table and an index, the rows of the table that are loaded.
        shifts: Each moves the start by an index, which is kept below the run's size.
    """

    dtype: np.dtype
    axes: tuple[Axis, ...]
    span: int
    rows: tuple[int, ...] = ()
    start: int = 0
    shifts: tuple[Run, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the view."""
        return tuple(size_of(axis) for axis in self.axes)

    @property
    def stored(self) -> int:
        """How many distinct elements it has."""
        return size_of(run for axis in self.axes for run in axis if run.stride)

    def continues(self, outer: Run, inner: Run) -> bool:
        """Whether two runs make one, which leads from no entry into the next."""
        is_across = inner.stride < self.span <= outer.stride
        return outer.stride == inner.size * inner.stride and not is_across

    def locate(self, arrays: Sequence[Array], offsets: Any) -> tuple[Any, Any]:
        """Return the table's record and the position in its entry, for `offsets` from the start."""
        offsets = offsets + self.start
        for run, index in zip(self.shifts, arrays[len(arrays) - len(self.shifts) :], strict=True):
            offsets = offsets + jnp.clip(index.astype(np.int64), 0, run.size - 1) * run.stride
        if not self.rows:
            return 0, offsets
        loaded = records(arrays[0], arrays[1], self.rows)
        if len(self.rows) == 1:
            return loaded[0], offsets
        return loaded[offsets // self.span], offsets % self.span


def records(table: Array, index: Array, rows: Sequence[int]) -> Array:
    """Return the numbers of a load's records. An index that is out of range gives the last."""
    entries = table.shape[-2]
    entry = jnp.minimum(index.astype(np.uint32), entries - 1).astype(np.int64)
    return entry + np.multiply(rows, entries)


def size_of(runs: Iterable[Run]) -> int:
    """Return how many elements they reach."""
    return math.prod(run.size for run in runs)


def offsets_of(runs: Iterable[Run]) -> np.ndarray:
    """Return where all of those lie, in order."""
    offsets = np.zeros((), np.int64)
    for run in runs:
        offsets = offsets[..., None] + np.arange(run.size) * run.stride
    return offsets.ravel()


def whole(shape: Sequence[int], dtype: np.dtype) -> View:
    """Return the view of a contiguous array."""
    axes = tuple(_axis(size, math.prod(shape[i + 1 :])) for i, size in enumerate(shape))
    return View(np.dtype(dtype), axes, math.prod(shape))


def of_entries(shape: Sequence[int], dtype: np.dtype, rows: tuple[int, ...]) -> View | None:
    """Return the entries of `rows` as one array of this shape, unless an axis cuts across them."""
    span = math.prod(shape) // len(rows)
    return _reshaped(
        View(np.dtype(dtype), (), span, rows), _axis(len(rows), span) + _axis(span, 1), shape
    )


def is_widening(step: Step) -> bool:
    """Whether `step` is a cast that loses nothing, from a type that a kernel can read."""
    if step.op != CONVERT:
        return False
    old, new = step.inputs[0].dtype, step.outputs[0].dtype
    if old._native == np.int8:
        return new._native.kind == "i"
    return old.is_floating_point and old._native.itemsize <= 2 and new._native == np.float32


def is_a_view(step: Step) -> bool:
    """Whether `step` only arranges, reinterprets or widens the elements of its first operand."""
    if step.op == BITCAST:
        return step.inputs[0].shape == step.outputs[0].shape
    return (step.op in VIEWS and len(step.inputs) == 1) or is_widening(step)


def view_in(
    rewriter: Rewriter, result: Temp, operand: int | None = None
) -> tuple[View, Sequence[Temp]]:
    """Return a step's result, or one of its operands, as a view. The view's arrays come second.

    It looks at the original function, in which no kernel has replaced a step on the way yet.
    """
    function = rewriter.original
    x = result if operand is None else function.producers[result].inputs[operand]
    if jax.dtypes.issubdtype(x.dtype._native, jax.dtypes.extended):
        raise NoMatch("it holds random keys, whose layout is JAX's own")
    view, arrays = _view_of(function, x)
    return view, rewriter.current(arrays)


def _view_of(function: Function, x: Temp, may_widen: bool = True) -> tuple[View, list[Temp]]:
    step = function.producers.get(x) if x.nelms else None
    if (
        step
        and step.op == LOAD
        and (loaded := of_entries(x.shape, x.dtype._native, step.attrs["rows"]))
    ):
        return loaded, list(step.inputs)
    if step and (is_a_view(step) or step.op == DYNAMIC_SLICE) and (may_widen or step.op != CONVERT):
        source = step.inputs[0]
        earliest = _view_of(function, source, may_widen and step.op != BITCAST)
        for view, arrays in earliest, (whole(source.shape, source.dtype._native), [source]):
            if new := _after(step, view):
                return new, [*arrays, *step.inputs[1:]]
    return whole(x.shape, x.dtype._native), [x]


def _axis(size: int, stride: int) -> Axis:
    return (Run(size, stride),) if size != 1 else ()


def _after(step: Step, view: View) -> View | None:
    attrs, (result,) = step.attrs, step.outputs
    if step.op == CONVERT:
        return view
    if step.op == BITCAST:
        return view._replace(dtype=np.dtype(result.dtype._native))
    if step.op == BROADCAST:
        kept = dict(zip(attrs["broadcast_dimensions"], view.axes, strict=True))
        return view._replace(
            axes=tuple(kept.get(i) or _axis(n, 0) for i, n in enumerate(result.shape))
        )
    if step.op in (SLICE, DYNAMIC_SLICE):
        return _sliced(view, result.shape, attrs.get("start_indices"), attrs.get("strides"))
    order = (
        attrs["permutation"]
        if step.op == TRANSPOSE
        else attrs.get("dimensions")
        if "new_sizes" in attrs
        else None
    )
    axes = view.axes if order is None else tuple(view.axes[i] for i in order)
    return _reshaped(view, [run for axis in axes for run in axis], result.shape)


def _sliced(view: View, shape: Sequence[int], starts: Any, steps: Any) -> View | None:
    """Without `starts`, each axis gets a shift."""
    axes, start, shifts = [], view.start, list(view.shifts)
    for i, (axis, size) in enumerate(zip(view.axes, shape, strict=True)):
        if size != size_of(axis) and len(axis) > 1:
            return None
        stride = axis[0].stride if axis else 0
        axes.append(
            axis if size == size_of(axis) else _axis(size, stride * (steps[i] if steps else 1))
        )
        if starts is None:
            shifts.append(Run(size_of(axis) - size + 1, stride))
        else:
            start += starts[i] * stride
    return view._replace(axes=tuple(axes), start=start, shifts=tuple(shifts))


def _reshaped(view: View, runs: Sequence[Run], shape: Sequence[int]) -> View | None:
    left, axes = joined(view, runs), []
    for size in reversed(shape):
        axis: Axis = ()
        while size > 1:
            run = left.pop()
            if max(size, run.size) % (taken := min(size, run.size)):
                return None
            left += _axis(run.size // taken, run.stride * taken)
            axis, size = (Run(taken, run.stride), *axis), size // taken
        axes.append(axis)
    return view._replace(axes=tuple(axes[::-1]))


def joined(view: View, runs: Iterable[Run]) -> list[Run]:
    """Return as few runs as reach the same elements in the same order."""
    result: list[Run] = []
    for run in runs:
        if result and view.continues(result[-1], run):
            run = Run(result.pop().size * run.size, run.stride)
        result.append(run)
    return result
