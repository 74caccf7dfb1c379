"""A block of a matrix, decoded into *panels* on the stack, each as wide as a tile of registers.

Each *step* of a panel is one channel, or two if bfloat16 is multiplied in pairs.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from popxl.targets.cpu.native.builder import (
    FLOAT,
    Number,
    Pointer,
    Value,
    Variable,
    array,
    constant,
    least,
    loop,
)
from popxl.targets.cpu.native.prefetches import Prefetches
from popxl.targets.cpu.native.stack import Kind
from popxl.targets.cpu.native.vectors import (
    lanes,
    transposed,
    zeros,
)
from popxl.targets.cpu.native.weights import Floats, Line, Matrix, Pairs

TILE_ROWS, BLOCK_ROWS, BLOCK_COLUMNS = 6, 384, 128
# A convolution's block has all of its taps, for as many steps as fit into this depth.
MOST_DEPTH = 288
# Rows that are a power of two apart would compete for a few places in the cache.
SUMS_STRIDE = BLOCK_COLUMNS + 16


def step_of(first: Value, second: Value | None = None) -> Value:
    """Return one channel as it is, or two of bfloat16 in the halves of a float32."""
    if second is None:
        return first
    return (first.view(np.uint32) >> 16 | second.view(np.uint32)).view(FLOAT)


class Panels:
    """Room for `steps` of a block, which a convolution's taps share.

    Attributes:
        most_channels: How many rows of the matrix that makes, for each tap.
    """

    def __init__(
        self,
        kind: Kind,
        sizes: Any,
        matrix: Matrix,
        width: int,
        steps: int,
        tap_starts: Pointer | None = None,
    ) -> None:
        self._kind, self._sizes, self._matrix, self._width = kind, sizes, matrix, width
        self._taps = sizes.taps if kind.is_convolution else constant(1)
        self._tap_starts, self._per_step = tap_starts, 1 + kind.is_paired
        self._size = (steps + kind.encoding.vectors * lanes()) * width
        self._panels = array(FLOAT, self._size * -(-BLOCK_COLUMNS // width))
        self.most_channels = steps // self._taps * self._per_step

    def at(self, column: Value, step: Number = 0) -> Pointer:
        """Return where an element of the block lies."""
        panel, within = column // self._width, column % self._width
        return self._panels + (panel * self._size + step * self._width + within)

    def _tap_start(self, tap: Value) -> Number:
        return self._tap_starts[tap] if self._tap_starts else 0

    def decode(self, top: Value, channels: Value, left: Value, columns: Value) -> None:
        """Take the channels from `top` on, and the columns from `left` on.

        Columns beyond the matrix get any finite numbers, or repeat its last.
        """
        padded = (columns + self._width - 1) // self._width * self._width
        steps = channels // self._per_step
        if self._kind.order == "depth":
            self._decode_columns(top, steps, left, columns, padded)
            return
        for k in loop(0, steps):
            for tap in loop(0, self._taps):
                rows = (top + k * self._per_step + i for i in range(self._per_step))
                first = self._tap_start(tap)
                starts = [first + row * self._sizes.depth_stride for row in rows]
                self._decode_step(starts, tap * steps + k, left, columns, padded)

    def _decode_step(
        self, starts: Sequence[Value], step: Value, left: Value, columns: Value, padded: Value
    ) -> None:
        encoding = self._kind.encoding
        for column in loop(columns - columns % lanes(), padded, lanes()):
            self.at(column, step).store(zeros())
        if self._kind.order == "width":
            lines = [self._matrix.line(start, constant(1)) for start in starts]

            def copy(first: Value, count: Value | None) -> None:
                vectors = [line.vectors(left + first, count) for line in lines]
                for i, each in enumerate(zip(*vectors, strict=True)):
                    self.at(first + i * lanes(), step).store(step_of(*each))

            encoding.for_each_block(columns, copy)
            return
        assert isinstance(encoding, Floats)
        for first in loop(0, columns, self._width):
            at = self.at(first, step)
            for j in loop(0, least(self._width, columns - first)):
                offset = (left + first + j) * self._sizes.width_stride
                at[j] = step_of(*(encoding.element(self._matrix, x + offset) for x in starts))

    def _decode_columns(
        self, top: Value, steps: Value, left: Value, columns: Value, padded: Value
    ) -> None:
        kind, start = self._kind, top * self._taps // self._per_step
        stored = array(FLOAT, (MOST_DEPTH + lanes()) * lanes())
        for first in loop(0, padded, lanes()):
            numbers = [left + least(first + j, columns - 1) for j in range(lanes())]
            lines = [self._matrix.line(number, self._sizes.width_stride) for number in numbers]
            lines = [*map(Pairs, lines)] if kind.is_paired else lines
            panel = self.at(first)
            if kind.is_convolution:
                self._transpose(lines, start, steps * self._taps, stored, lanes())
                self._order_by_tap(stored, steps, panel)
            else:
                self._transpose(lines, start, steps, panel, self._width)

    def _transpose(
        self, lines: Sequence[Line], start: Value, length: Value, to: Pointer, stride: int
    ) -> None:
        def square(k: Value, count: Value | None = None) -> None:
            vectors = [line.vectors(start + k, count) for line in lines]
            for i, each in enumerate(zip(*vectors, strict=True)):
                for j, row in enumerate(transposed(each), i * lanes()):
                    (to + (k + j) * stride).store(row)

        self._kind.encoding.for_each_block(length, square)

    def _order_by_tap(self, stored: Pointer, steps: Value, panel: Pointer) -> None:
        """A kernel is stored with its taps innermost, so its pairs are not those of a step."""

        def weights(place: Value) -> Value:
            if not self._kind.is_paired:
                return (stored + place * lanes()).load(lanes())
            pair = (stored + (place >> 1) * lanes()).load(lanes()).view(np.uint32)
            return (pair >> (place % 2 * 16).to(np.uint32).spread(lanes()) << 16).view(FLOAT)

        for tap in loop(0, self._taps):
            first = self._tap_start(tap)
            for k in loop(0, steps):
                channels = (k * self._per_step + i for i in range(self._per_step))
                step = step_of(*(weights(first + c * self._taps) for c in channels))
                (panel + (tap * steps + k) * self._width).store(step)

    def lines(self, channels: Value, columns: Value) -> Value:
        """Return how many contiguous lines of the matrix a block has."""
        return columns if self._kind.order == "depth" else channels * self._taps

    def prefetch(
        self, queue: Prefetches, top: Value, channels: Value, left: Value, line: Value
    ) -> None:
        """Ask for one of the lines of a block that is to come."""
        sizes, length = self._sizes, constant(BLOCK_COLUMNS)
        if self._kind.order == "depth":
            place = self._matrix.line(left + line, sizes.width_stride).place(top * self._taps)
            length = channels * self._taps
        else:
            start = (top + line // self._taps) * sizes.depth_stride
            start += self._tap_start(line % self._taps)
            place = self._matrix.line(start, constant(1)).place(left)
        queue.add(place, length * self._kind.encoding.bits // 8)


class PreparedPanels:
    """Like `Panels`, for a matrix that `pack` has laid out. Each panel has all steps in a row."""

    _LINE_STEPS = 4  # That one `prefetch` asks for.

    def __init__(self, kind: Kind, sizes: Any, matrix: Matrix, width: int, steps: int) -> None:
        self._data, self._width, self._depth = matrix.data.of(FLOAT), width, sizes.depth
        self._taps, self._per_step = sizes.taps, 1 + kind.is_paired
        self._top, self._left = Variable(constant(0)), Variable(constant(0))
        self.most_channels = steps // self._taps * self._per_step

    def steps(self, channels: Value) -> Value:
        """Return how many those take."""
        return channels // self._per_step * self._taps

    def place(self, top: Value, left: Value) -> Pointer:
        """Return where a panel goes on from a channel."""
        return self._data + (left * self.steps(self._depth) + self.steps(top) * self._width)

    def decode(self, top: Value, channels: Value, left: Value, columns: Value) -> None:
        """See `Panels`."""
        self._top.value, self._left.value = top, left

    def at(self, column: Value) -> Pointer:
        """See `Panels`. A panel must start there."""
        return self.place(self._top.value, self._left.value + column)

    def lines(self, channels: Value, columns: Value) -> Value:
        """See `Panels`."""
        return (columns + self._width - 1) // self._width * self._lines_in_a_panel(channels)

    def _lines_in_a_panel(self, channels: Value) -> Value:
        return (self.steps(channels) + self._LINE_STEPS - 1) // self._LINE_STEPS

    def prefetch(
        self, queue: Prefetches, top: Value, channels: Value, left: Value, line: Value
    ) -> None:
        """See `Panels`."""
        count, length = self._lines_in_a_panel(channels), self._LINE_STEPS * self._width
        place = self.place(top, left + line // count * self._width) + line % count * length
        queue.add(place, length * FLOAT.itemsize)
