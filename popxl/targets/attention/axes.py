"""Following the axes of the scores through transposes, reshapes and products.

Number the softmax's operand in row-major order. An axis of any rearrangement of it is then a list
of *runs*, each with a size and a stride in that numbering:

    (12, 256, 256)                          [12 by 65536]  [256 by 256]  [256 by 1]
    reshaped to (4, 768, 256)               [4 by 196608]  [768 by 256]  [256 by 1]

Cutting all runs wherever one of them begins gives axes that every tensor agrees on: here 4 groups,
3 heads, the queries and the keys. That is the `Frame`, in which the order of transposes and
reshapes no longer shows.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from popxl.core.op import Shape, Spec
from popxl.ops.shape import _reshape, _transpose
from popxl.ssa.ir import Builder, Temp
from popxl.ssa.rewrite import NoMatch


class Run(NamedTuple):
    """Evenly spaced scores. A stride of 0 marks the depth of a head, which scores do not have."""

    size: int
    stride: int


Axes = tuple[tuple[Run, ...], ...]


class Placed(NamedTuple):
    """A tensor, with the runs of each of its axes. An axis of size 1 has none."""

    temp: Temp
    axes: Axes


def row_major(shape: Shape) -> Axes:
    """Return the axes of the softmax's operand itself."""
    return reshaped(((Run(math.prod(shape), 1),),), shape)


def reshaped(axes: Axes, shape: Shape) -> Axes:
    """Return what becomes of `axes` in a reshape."""
    runs: list[Run] = []
    for run in itertools.chain(*axes):
        if runs and runs[-1].stride == run.size * run.stride:
            run = Run(runs.pop().size * run.size, run.stride)
        runs.append(run)
    result: list[tuple[Run, ...]] = []
    for size in reversed(shape):
        axis: list[Run] = []
        while size > 1:
            run = runs.pop()
            part = min(size, run.size)
            if size % part or run.size % part:
                raise NoMatch("a reshape mixes the axes of the scores")
            if part < run.size:
                runs.append(Run(run.size // part, run.stride * part))
            axis.insert(0, Run(part, run.stride))
            size //= part
        result.insert(0, tuple(axis))
    return tuple(result)


def broadcast_against(temp: Temp, axes: Axes) -> Placed:
    """Place an operand that is broadcast against scores with these axes."""
    own = axes[len(axes) - len(temp.shape) :]
    return Placed(temp, tuple(a if n > 1 else () for a, n in zip(own, temp.shape, strict=True)))


class _Rearrangement(NamedTuple):
    """A reshape to `split`, a transpose by `order` and a reshape to `shape`."""

    split: Shape
    order: Shape
    shape: Shape


class Frame:
    """The axes `(*batch, queries, keys)` that some views of the scores have in common.

    Attributes:
        batch: There is at least one such axis, if only of size 1.
    """

    def __init__(self, scores: Shape, views: Iterable[Axes], shared: Iterable[Axes]) -> None:
        """`shared` are the keys and values. Of the axes that they lack, the queries are longest."""
        runs = [run for axes in (row_major(scores), *views) for axis in axes for run in axis]
        cuts = sorted({cut for r in runs if r.stride for cut in (r.stride, r.stride * r.size)})
        if any(upper % lower for lower, upper in itertools.pairwise(cuts)):
            raise NoMatch("its reshapes cut one axis of the scores in different ways")
        self._runs = [Run(upper // lower, lower) for lower, upper in itertools.pairwise(cuts)][::-1]
        self.keys = Run(scores[-1], 1)
        if self._runs[-1] != self.keys:
            raise NoMatch("a reshape splits the axis of the keys")
        taken = {run for axes in shared for run in self.runs_of(axes)}
        free = [run for run in reversed(self._runs) if run not in taken]
        if not free or self.keys not in taken:
            raise NoMatch("each row of the scores has keys or values of its own")
        self.queries = max(free, key=lambda run: run.size)
        self.batch = [run for run in self._runs[:-1] if run != self.queries] or [Run(1, -1)]
        self.shape = tuple(run.size for run in (*self.batch, self.queries, self.keys))

    def runs_of(self, axes: Axes) -> list[Run]:
        """Return the frame's runs that make up `axes`, in the order of those."""
        runs = []
        for run in itertools.chain(*axes):
            inside = [r for r in self._runs if run.stride <= r.stride < run.stride * run.size]
            runs += inside or [run]
        return runs

    def strides(self, axes: Axes) -> Shape:
        """Return the strides of a row-major array with these `axes` along those of the frame."""
        runs = self.runs_of(axes)
        strides = {run: math.prod(r.size for r in runs[i + 1 :]) for i, run in enumerate(runs)}
        return tuple(strides.get(run, 0) for run in (*self.batch, self.queries, self.keys))

    def spec(self, placed: Placed) -> Spec:
        """Return the type of `enter(placed)`."""
        return Spec(self._rearrangement(placed.axes).shape, placed.temp.dtype)

    def array(self, data: np.ndarray, axes: Axes) -> np.ndarray:
        """Like `enter`, for a constant."""
        split, order, shape = self._rearrangement(axes)
        return data.reshape(split).transpose(order).reshape(shape)

    def enter(self, builder: Builder, placed: Placed) -> Temp:
        """Return a tensor as `(*batch, queries, keys)`, or else as `(*batch, tokens, depth)`."""
        return _rearranged(builder, placed.temp, *self._rearrangement(placed.axes))

    def leave(self, builder: Builder, temp: Temp, like: Placed) -> Temp:
        """Undo what `enter` does to `like`."""
        split, order, _ = self._rearrangement(like.axes)
        back = tuple(np.argsort(order).tolist())
        return _rearranged(builder, temp, tuple(split[i] for i in order), back, like.temp.shape)

    def _rearrangement(self, axes: Axes) -> _Rearrangement:
        runs = self.runs_of(axes)
        last: Sequence[Run] = self.queries, self.keys
        if depth := [run for run in runs if not run.stride]:
            last = self.keys if self.keys in runs else self.queries, *depth
        wanted = [*self.batch, *last]
        # Axes of size 1 stay, or a reshape would keep this transpose from cancelling the program's.
        split: list[Run | None] = []
        for axis in axes:
            split += self.runs_of((axis,)) or (None,)
        ones = [i for i, run in enumerate(split) if run is None]
        return _Rearrangement(
            tuple(run.size if run else 1 for run in split),
            (*ones, *(split.index(run) for run in wanted if run in runs)),
            tuple(run.size if run in runs else 1 for run in wanted),
        )


def _rearranged(builder: Builder, temp: Temp, split: Shape, order: Shape, shape: Shape) -> Temp:
    if list(order) != sorted(order):
        temp = builder.emit(_reshape, temp, shape=split, out=Spec(split, temp.dtype))
        moved = Spec(tuple(split[i] for i in order), temp.dtype)
        temp = builder.emit(_transpose, temp, permutation=order, out=moved)
    return builder.emit(_reshape, temp, shape=shape, out=Spec(shape, temp.dtype))
