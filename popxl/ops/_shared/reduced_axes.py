"""The `axis` and `keepdims` arguments of the reductions."""

from collections.abc import Iterable
from typing import Any

from popxl._build.emit import check_operands, emit
from popxl.core.ir import Value
from popxl.core.op import Op, Shape, Spec
from popxl.errors import PopartError
from popxl.ops._shared.numbers import as_ints
from popxl.ops._shared.rules import require_ordered, resolve_axis
from popxl.tensor import Tensor

Axes = int | Iterable[int] | None


def emit_reduction(op: Op, t: Tensor, axis: Axes, keepdims: bool, **attrs: Any) -> Tensor:
    """Emit `op` with the attributes `keepdims` and `axes`, sorted and counted from the front."""
    check_operands(t=t)
    rank = t.rank
    given = range(rank) if axis is None else as_ints("axis", axis)
    # An axis that is out of range stays as it is, for `reduced` to report.
    axes = sorted({a + rank if -rank <= a < 0 else a for a in given})
    return emit(op, t, axes=tuple(axes), keepdims=bool(keepdims), **attrs)


def reduced_shape(shape: Shape, axes: Shape, keepdims: bool) -> Shape:
    """Return `shape` with `axes` removed, or else of size 1."""
    if keepdims:
        return tuple([1 if axis in axes else size for axis, size in enumerate(shape)])
    return tuple([size for axis, size in enumerate(shape) if axis not in axes])


def reduced(t: Value, *, axes: Shape, keepdims: bool, **attrs: Any) -> Spec:
    """The shape rule of a reduction."""
    for axis in axes:
        resolve_axis(axis, t.rank, t)
    return Spec(reduced_shape(t.shape, axes, keepdims), t.dtype)


def require_candidates(t: Value, *, axes: Shape, **attrs: Any) -> None:
    """A reduction that picks one element needs an order, and something to pick."""
    require_ordered(t)
    for axis in axes:
        if not t.shape[axis]:
            raise PopartError(f"axis {axis} of {t} is empty, so there is no element to pick.")
