"""One row of an attention inside a kernel: its operands, its stages, and the keys that it sees."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from popxl.ops._shared.random_bits import mixed
from popxl.targets.attention.form import Causal, Combine, Round, Scale, Select, Tanh
from popxl.targets.cpu.native.builder import (
    BOOL,
    INDEX,
    Pointer,
    Value,
    Variable,
    constant,
    greatest,
    least,
    repeat_while,
    select,
)
from popxl.targets.cpu.native.entries import origin
from popxl.targets.cpu.native.library import as_stored, words
from popxl.targets.cpu.native.vectors import UNDERFLOW, lanes, narrowed, tanh, widened

QUERY, KEY, VALUE, FIRST_SIDE = range(4)
# What the weight of a hidden key is. Even a NaN counts for nothing when it is multiplied by this.
ABSENT = -0.0

Pullback = Callable[[Value], Value]


class Drawn(NamedTuple):
    """Dropout. A side has the generator's state at each row's first key. A key adds `step`."""

    side: int
    step: int
    p: float


class Layout(NamedTuple):
    """What a kernel's code knows of an operand. Its last axis is contiguous or broadcast."""

    dtype: np.dtype
    is_by_address: bool
    is_broadcast: bool


class Placed(NamedTuple):
    """An operand as it lies, with a start and perhaps a record for each member of each group."""

    layout: Layout
    data: Any
    starts: Any
    records: Any
    token_stride: int


class Kind(NamedTuple):
    """All that an attention's code depends on.

    Attributes:
        layouts: Those of the query, key, value and sides, and in a gradient last that of the
            result's.
        hides: Whether a score of -inf hides its key, as in `ops.attention`.
        bound: The side that bounds the scores behind a causal mask that does not hide them, if
            they may be skipped.
    """

    layouts: tuple[Layout, ...]
    depth: int
    value_depth: int
    on_scores: tuple[Any, ...]
    on_probabilities: tuple[Any, ...]
    hides: bool
    bound: int | None


class Sizes(NamedTuple):
    """A task takes a `band` of a group's rows, or one of the `parts` of its keys."""

    groups: Any
    members: Any
    rows: Any
    keys: Any
    band: Any
    parts: Any


def operands_of(placed: Sequence[Placed]) -> list[Any]:
    """Return a kernel's first operands."""
    columns = (column for x in placed for column in (x.starts, x.records, x.token_stride))
    return [words(*columns), *(x.data for x in placed)]


class Row:
    """One row of a group."""

    def __init__(
        self, kind: Kind, sizes: Sizes, arrays: Sequence[Pointer], group: Value, number: Value
    ) -> None:
        self._kind, self._arrays, self._query = kind, arrays[1:], number // sizes.members
        member = group * sizes.members + number % sizes.members
        self._table = arrays[0].of(INDEX) + member * (3 * len(kind.layouts))

    def tokens(self, operand: int) -> tuple[Pointer, Value]:
        """Return the first token of its head in an operand, and the stride of the tokens."""
        layout, (start, record, stride) = (
            self._kind.layouts[operand],
            (self._table[3 * operand + i] for i in range(3)),
        )
        data = origin(self._arrays[operand], record if layout.is_by_address else None)
        return data.of(as_stored(layout.dtype)) + start, stride

    def own(self, operand: int) -> Pointer:
        """Return its query's elements of an operand."""
        first, stride = self.tokens(operand)
        return first + self._query * stride

    def may_skip(self, highest: Value) -> Value:
        """Whether the keys behind the causal mask count for nothing, given its highest score."""
        if self._kind.bound is None:
            return constant(self._kind.hides, BOOL)
        return self.own(FIRST_SIDE + self._kind.bound)[0] - highest < UNDERFLOW

    def seen(self, first: Value, count: Value) -> Value:
        """Return how many of `count` keys it takes to cover all that the masks leave of them."""
        end, kind = Variable(count), self._kind
        for stage in kind.on_scores:
            if isinstance(stage, Causal) and (kind.bound is not None or stage.fill == -math.inf):
                end.value = greatest(least(end.value, self._query + stage.offset + 1 - first), 0)
                break
        for stage in kind.on_scores if kind.hides else ():
            if isinstance(stage, Select) and not kind.layouts[FIRST_SIDE + stage.side].is_broadcast:
                _trim(end, self.own(FIRST_SIDE + stage.side) + first, hidden=not stage.keeps)
        return end.value

    def staged(
        self, stages: Sequence[Any]
    ) -> Callable[[Value, Value, Value | None], tuple[Value, Pullback]]:
        """Return a function of a vector, its first key and its `count`, which applies `stages`."""
        sides = {s.side: self.own(FIRST_SIDE + s.side) for s in stages if hasattr(s, "side")}

        def apply(x: Value, key: Value, count: Value | None) -> tuple[Value, Pullback]:
            def side(position: int) -> Value:
                layout, at = self._kind.layouts[FIRST_SIDE + position], sides[position]
                bits = (
                    at[0].spread(lanes())
                    if layout.is_broadcast
                    else (at + key).load(lanes(), count)
                )
                return bits if layout.dtype.kind in "bu" else widened(bits, layout.dtype)

            pullbacks = []
            for stage in stages:
                x, pullback = self._stage(stage, x, key, side)
                pullbacks.append(pullback)

            def pull_back(grad: Value) -> Value:
                for pullback in reversed(pullbacks):
                    grad = pullback(grad)
                return grad

            return x, pull_back

        return apply

    def _stage(
        self, stage: Any, x: Value, key: Value, side: Callable[[int], Value]
    ) -> tuple[Value, Pullback]:
        def same(grad: Value) -> Value:
            return grad

        def chosen(is_kept: Value, fill: Any, factor: float = 1) -> tuple[Value, Pullback]:
            return select(is_kept, x * factor, fill), lambda grad: select(is_kept, grad * factor, 0)

        match stage:
            case Scale(factor):
                return x * factor, lambda grad: grad * factor
            case Combine("add" | "sub" as name, position):
                y = getattr(operator, name)(x, other := side(position))
                return select(other == -math.inf, other, y) if self._kind.hides else y, same
            case Combine(name, position):
                combine, other = operator.mul if name == "mul" else operator.truediv, side(position)
                return combine(x, other), lambda grad: combine(grad, other)
            case Select(position, keeps, fill):
                return chosen(side(position) != 0 if keeps else side(position) == 0, fill)
            case Causal(offset, fill, is_added):
                is_seen = constant(range(lanes()), np.int32) <= (self._query + offset - key).to(
                    np.int32
                )
                if is_added and not (self._kind.hides and fill == -math.inf):
                    return select(is_seen, x, x + fill), same
                return chosen(is_seen, fill)
            case Round(dtype):
                return widened(narrowed(x, dtype._native), dtype._native), same
            case Tanh():
                y = tanh(x)
                return y, lambda grad: grad * (1 - y * y)
        if stage.p == 1:
            return chosen(constant(False, BOOL, lanes()), 0)
        steps = constant(np.arange(lanes(), dtype=np.uint64) * np.uint64(stage.step), np.uint64)
        bits = mixed(side(stage.side) + key.view(np.uint64) * stage.step + steps)
        return chosen(bits >= int(stage.p * 2**64), 0, 1 / (1 - stage.p))


def is_masked(on_scores: Callable[..., tuple[Value, Pullback]], key: Value, count: Any) -> Value:
    """Whether the masks would turn a score of 0 into -inf. A real score may be -inf without one."""
    return on_scores(constant(0, np.float32, lanes()), key, count)[0] == -math.inf


def _trim(end: Variable, mask: Pointer, hidden: bool) -> None:
    """Lower `end` while the flag before it is `hidden`: first by words, and then by bytes."""
    for dtype in np.dtype(np.uint64), np.dtype(np.uint8):
        size, goes_on = dtype.itemsize, Variable(constant(True, BOOL))
        with repeat_while(lambda: goes_on.value & (end.value >= size)):
            goes_on.value = (mask + (end.value - size)).of(dtype)[0] == hidden * int.from_bytes(
                [1] * size
            )
            end.value = select(goes_on.value, end.value - size, end.value)
