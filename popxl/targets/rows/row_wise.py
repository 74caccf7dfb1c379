"""Which steps make each row of their result from the same row of their operands.

A tensor's *rows* are the positions along some neighbouring axes. They are known by their
distance in row-major order, which no reshape changes: (4, 128, 768) and (512, 12, 64) both have 512
rows at a stride of 768. So has a stack of either, such as an all-gather makes.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from popxl.core.op import Op, Shape, Spec
from popxl.lowering.replicas import collectives, exchanges
from popxl.ops import activations, norm, reductions, shape, sorting
from popxl.ops.collectives.across_replicas import _replicated_all_gather
from popxl.ops.einsum import _einsum, _labelled_sizes, _terms
from popxl.ops.matmul import _matmul, _matmul_pow2scaled
from popxl.ops.quantized import _quantized_matmul
from popxl.ops.slice import _slice
from popxl.ssa.ir import AnyOp, Function, Step, Temp
from popxl.xla.primitives import BROADCAST, ELEMENTWISE
from popxl.xla.tracing import traced

PRODUCTS = _matmul, _matmul_pow2scaled, _quantized_matmul, _einsum
EXCHANGES_IN_FOLD = exchanges.REDUCE_IN_FOLD, exchanges.GATHER_IN_FOLD
EXCHANGES_ACROSS = exchanges.SUM_ACROSS, exchanges.GATHER_ACROSS


class Rows(NamedTuple):
    """The rows of a tensor that has, or is broadcast to, `shape`."""

    shape: Shape
    length: int
    stride: int

    @classmethod
    def along(cls, shape: Shape, start: int, stop: int) -> "Rows":
        """Return those along `range(start, stop)`."""
        return cls(shape, math.prod(shape[start:stop]), math.prod(shape[stop:]))

    @property
    def axes(self) -> range | None:
        """The fewest axes that they lie along, or None if they begin or end inside an axis."""
        sizes = [math.prod(self.shape[axis:]) for axis in range(len(self.shape) + 1)]
        if self.stride not in sizes or self.length * self.stride not in sizes:
            return None
        start = len(sizes) - 1 - sizes[::-1].index(self.length * self.stride)
        return range(start, sizes.index(self.stride))

    def narrowed(self, kept: int) -> Shape:
        """Return the shape with only `kept` rows. It keeps its rank, so attributes stay valid."""
        if not (axes := self.axes):
            return math.prod(self.shape) // (self.length * self.stride), kept, self.stride
        return *self.shape[: axes.start], kept, *[1] * (len(axes) - 1), *self.shape[axes.stop :]


# For each operand of a step, its rows, or None if every row of the result needs all of it.
Needs = list[Rows | None]


def needs_of(step: Step, rows: Rows) -> Needs | None:
    """Return what `rows` of the step's first result are made from, or None if rows are mixed."""
    if is_a_reshape(step):
        return [rows._replace(shape=step.inputs[0].shape)]
    if step.functions or not step.inputs or not (axes := rows.axes):
        return None
    return _RULES.get(step.op, _elementwise)(step, axes)


def is_a_reshape(step: Step) -> bool:
    """Whether `step` leaves the elements in their order."""
    if step.op is _replicated_all_gather:
        return not step.attrs["axis"] and step.inputs[0].nelms == step.outputs[0].nelms
    return step.op in (shape._reshape, collectives._reshape)


def narrowed_attrs(step: Step, rows: Rows, kept: int) -> dict[str, Any]:
    """Return the attributes with which `step` makes only `kept` rows."""
    sizes, axes = rows.narrowed(kept), rows.axes or ()
    if step.op is _replicated_all_gather:
        return step.attrs | {"out": Spec(sizes, step.outputs[0].dtype)}
    if step.op is _slice:
        runs = enumerate(step.attrs["runs"])
        return {"runs": tuple((0, sizes[a], 1) if a in axes else run for a, run in runs)}
    return step.attrs


def _shifted(x: Temp, axes: range, by: int = 0) -> Rows:
    return Rows.along(x.shape, axes.start + by, axes.stop + by)


def _from_axis(first_mixed: Callable[..., int], row_operands: int | None = 1) -> "_Rule":
    """Return the rule of an op that leaves the axes before `first_mixed` as they are."""

    def rule(step: Step, axes: range) -> Needs | None:
        rank = len(step.inputs[0].shape)
        first = first_mixed(*step.inputs, **step.attrs)
        if axes.stop > (first + rank if first < 0 else first):
            return None
        needs: Needs = [_shifted(x, axes) for x in step.inputs[:row_operands]]
        return needs + [None] * (len(step.inputs) - len(needs))

    return rule


def _in_a_product(lhs: Temp, rhs: Temp, *others: Temp, **attrs: Any) -> int:
    is_one_matrix = len(rhs.shape) <= len(lhs.shape) and math.prod(rhs.shape[:-2]) == 1
    return -1 if is_one_matrix else 0


def _in_an_einsum(first: Temp, *others: Temp, equation: str) -> int:
    (term, *other_terms), result = _terms(equation)
    sizes, axis = _labelled_sizes(term, first), 0
    for label, result_label in zip(term, result, strict=False):
        if label != result_label or "".join((term, *other_terms)).count(label) > 1:
            break
        axis += len(sizes[label])
    return axis


def _in_a_slice(t: Temp, *, runs: Sequence[Shape]) -> int:
    cut = (axis for axis, size in enumerate(t.shape) if runs[axis] != (0, size, 1))
    return next(cut, len(runs))


def _stacking(step: Step, axes: range) -> Needs | None:
    """The result has one more axis in front than the operand, or one fewer."""
    (x,), (result,) = step.inputs, step.outputs
    shift = len(x.shape) - len(result.shape)
    return [_shifted(x, axes, shift)] if axes.start + shift >= 0 else None


def _joining(step: Step, axes: range) -> Needs | None:
    """The operand is a stack, whose first axis is moved to `axis`, and perhaps merged with it."""
    (stack,), axis = step.inputs, step.attrs["axis"]
    return [_shifted(stack, axes, 1)] if axis is not None and axis >= axes.stop else None


def _transposing(step: Step, axes: range) -> Needs | None:
    first, *_ = sources = step.attrs["permutation"][axes.start : axes.stop]
    are_together = sources == tuple(range(first, first + len(axes)))
    return [_shifted(step.inputs[0], axes, first - axes.start)] if are_together else None


def _elementwise(step: Step, axes: range) -> Needs | None:
    """Ops do not declare that they are elementwise, so their formulas are looked at."""
    if not isinstance(step.op, Op) or len(step.outputs) > 1:
        return None
    result, needs = Rows.along(step.outputs[0].shape, axes.start, axes.stop), Needs()
    for x in step.inputs:
        sizes = (1,) * (len(result.shape) - len(x.shape)) + x.shape
        spread = *sizes[: axes.start], *result.shape[axes.start : axes.stop], *sizes[axes.stop :]
        is_shared = math.prod(sizes[axes.start : axes.stop]) == 1
        needs.append(None if is_shared else Rows.along(spread, axes.start, axes.stop))
    # A formula may also depend on the number of rows, which only another number shows.
    other, compute = result.length + 1, functools.partial(step.op.compute, **step.attrs)
    pairs = zip(step.inputs, needs, strict=True)
    probes = [Temp(rows.narrowed(other), x.dtype) if rows else x for x, rows in pairs]
    whole, probed = _formula(compute, step.inputs), _formula(compute, probes)
    if not (whole and probed and probed.results[0].shape == result.narrowed(other)):
        return None
    return needs if (listed := _arithmetic(whole)) == _arithmetic(probed) and all(listed) else None


def _formula(compute: Callable[..., Any], operands: Sequence[Temp]) -> Function | None:
    with contextlib.suppress(Exception):  # Many ops refuse operands of other shapes.
        return traced(compute, operands)
    return None


def _arithmetic(formula: Function) -> list[object]:
    """Return what each step does, whatever the shapes are, and None if it is not elementwise."""
    found: list[object] = []
    for step in formula.steps:
        if step.op == BROADCAST:
            axes, rank = step.attrs["broadcast_dimensions"], len(step.attrs["shape"])
            found += [None] * (tuple(axes) != tuple(range(rank - len(axes), rank)))
        elif step.op in ELEMENTWISE or all(t.nelms == 1 for t in (*step.inputs, *step.outputs)):
            found.append((step.op, repr(step.attrs)))
        else:
            found.append(None)
    return found


_Rule = Callable[[Step, range], Needs | None]
_REDUCTIONS = (
    *(reductions._sum, reductions._mean, reductions._var, reductions._max, reductions._min),
    *(reductions._l2, reductions._sumsquare, reductions._logsumexp),
    *(sorting._argmax, sorting._argmin),
)
_RULES: dict[AnyOp, _Rule] = {
    **dict.fromkeys((_matmul, _matmul_pow2scaled), _from_axis(_in_a_product)),
    _quantized_matmul: _from_axis(lambda *operands: -1),
    _einsum: _from_axis(_in_an_einsum),
    **dict.fromkeys(_REDUCTIONS, _from_axis(lambda t, axes, **attrs: min(axes, default=0))),
    **dict.fromkeys(
        (activations._softmax, activations._log_softmax), _from_axis(lambda t, axis, flatten: axis)
    ),
    **dict.fromkeys((norm._layer_norm, norm._group_norm), _from_axis(lambda *ts, **attrs: 1)),
    norm._rms_norm: _from_axis(lambda t, weight, eps: -len(weight.shape)),
    shape._concat: _from_axis(lambda *ts, axis: axis, row_operands=None),
    shape._transpose: _transposing,
    _slice: _from_axis(_in_a_slice),
    **dict.fromkeys((*EXCHANGES_IN_FOLD, *EXCHANGES_ACROSS, exchanges.REDUCE_STACK), _stacking),
    _replicated_all_gather: _joining,
}
