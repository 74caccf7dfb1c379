"""Products of many rows, whose cost is in the arithmetic.

A block of the matrix is decoded into *panels* on the stack, each as wide as a tile of registers. It
stays in the second-level cache while the rows pass by it, a tile's height at a time. Meanwhile the
next block is fetched from memory.

Each *step* of a panel is one channel, or two if bfloat16 is multiplied in pairs.
"""

from collections.abc import Sequence

import numpy as np

from popxl.targets.cpu.native.builder import (
    FLOAT,
    INDEX,
    Pointer,
    Value,
    Variable,
    array,
    constant,
    least,
    loop,
    routine,
    select,
    when,
)
from popxl.targets.cpu.native.prefetches import CACHE_LINE, Prefetches, fetch
from popxl.targets.cpu.native.stack import Kind, Operands, Sizes
from popxl.targets.cpu.native.vectors import (
    UNROLLED,
    fma,
    fma_pairs,
    for_each_vector,
    lanes,
    tile_products,
    transposed,
    zeros,
)
from popxl.targets.cpu.native.weights import Floats, Line, Pairs

TILE_ROWS, BLOCK_ROWS, BLOCK_COLUMNS, BLOCK_DEPTH = 6, 384, 128, 256
# A convolution's block has all of its taps, for as many steps as fit into this depth.
MOST_DEPTH = 288
MOST_ADDRESSES = 16 * BLOCK_ROWS  # A task has one for each of its rows and taps.
# Rows that are a power of two apart would compete for a few places in the cache.
_SUMS_STRIDE = BLOCK_COLUMNS + 16
# One tile may ask for all of the next block, and for less than as much again beside it.
_MOST_PREFETCHES = 2 * MOST_DEPTH * BLOCK_COLUMNS * FLOAT.itemsize // CACHE_LINE


@routine
def _multiply_tile(
    rows: Pointer,
    offset: Value,
    padding: Pointer,
    taps: Value,
    depth: Value,
    panel: Pointer,
    sums: Pointer,
    is_first: Value,
    queued: Pointer,
    *,
    vectors: int,
    is_paired: bool,
) -> None:
    """For each tap, `panel` has `depth` steps, and `rows` the addresses of a tile's rows.

    Those are read from `offset` bytes on. The address 0 stands for `padding`. Each turn of
    the loop fetches `vectors` of the `queued` lines, which are far apart in case there are few.
    """
    places = [
        [sums + (i * _SUMS_STRIDE + v * lanes()) for v in range(vectors)] for i in range(TILE_ROWS)
    ]
    held = [[Variable(zeros()) for _ in row] for row in places]
    width, turn = vectors * lanes(), Variable(constant(0))

    def meanwhile() -> None:
        for i in range(vectors):
            fetch(queued + i * taps * (depth // UNROLLED) + turn.value)
        turn.value += 1

    for tap in loop(0, taps):
        addresses = (rows[tap * TILE_ROWS + i] for i in range(TILE_ROWS))
        starts = [Pointer.at(select(x == 0, padding.address, x + offset), FLOAT) for x in addresses]
        tile, steps = [[each.value for each in row] for row in held], panel + tap * depth * width
        add = fma_pairs if is_paired else fma
        tile = tile_products(tile, starts, 1, steps, width, depth, add, meanwhile=meanwhile)
        for variables, row in zip(held, tile, strict=True):
            for variable, x in zip(variables, row, strict=True):
                variable.value = x
    pairs = [pair for row in zip(places, held, strict=True) for pair in zip(*row, strict=True)]
    with when(~is_first):
        for place, each in pairs:
            each.value += place.load(lanes())
    for place, each in pairs:
        place.store(each.value)


def _step_of(first: Value, second: Value | None = None) -> Value:
    """Return one channel as it is, or two of bfloat16 in the halves of a float32."""
    if second is None:
        return first
    return (first.view(np.uint32) >> 16 | second.view(np.uint32)).view(FLOAT)


class _Block:
    """The channels from `top` on and the columns from `left` on, decoded into `panels`."""

    def __init__(self, kind: Kind, sizes: Sizes, operands: Operands, panel_width: int) -> None:
        self._kind, self._sizes, self._operands, self._width = kind, sizes, operands, panel_width
        self._matrix, self._taps = (
            operands.matrix,
            sizes.taps if kind.is_convolution else constant(1),
        )
        self.panel_size = (MOST_DEPTH + kind.encoding.vectors * lanes()) * panel_width
        self.panels = array(FLOAT, self.panel_size * -(-BLOCK_COLUMNS // panel_width))
        most_steps = MOST_DEPTH // sizes.taps if kind.is_convolution else constant(BLOCK_DEPTH)
        self._per_step = 1 + kind.is_paired
        self.most_channels = most_steps * self._per_step

    def _at(self, step: Value, column: Value) -> Pointer:
        panel, within = column // self._width, column % self._width
        return self.panels + (panel * self.panel_size + step * self._width + within)

    def decode(self, top: Value, channels: Value, left: Value, columns: Value) -> None:
        """Columns beyond the matrix get any finite numbers, or repeat its last."""
        padded = (columns + self._width - 1) // self._width * self._width
        steps = channels // self._per_step
        if self._kind.order == "depth":
            self._decode_columns(top, steps, left, columns, padded)
            return
        for k in loop(0, steps):
            for tap in loop(0, self._taps):
                rows = (top + k * self._per_step + i for i in range(self._per_step))
                first = self._operands.tap_starts[tap]
                starts = [first + row * self._sizes.depth_stride for row in rows]
                self._decode_step(starts, tap * steps + k, left, columns, padded)

    def _decode_step(
        self, starts: Sequence[Value], step: Value, left: Value, columns: Value, padded: Value
    ) -> None:
        encoding = self._kind.encoding
        for column in loop(columns - columns % lanes(), padded, lanes()):
            self._at(step, column).store(zeros())
        if self._kind.order == "width":
            lines = [self._matrix.line(start, constant(1)) for start in starts]

            def copy(first: Value, count: Value | None) -> None:
                vectors = [line.vectors(left + first, count) for line in lines]
                for i, each in enumerate(zip(*vectors, strict=True)):
                    self._at(step, first + i * lanes()).store(_step_of(*each))

            encoding.for_each_block(columns, copy)
            return
        assert isinstance(encoding, Floats)
        for first in loop(0, columns, self._width):
            at = self._at(step, first)
            for j in loop(0, least(self._width, columns - first)):
                offset = (left + first + j) * self._sizes.width_stride
                at[j] = _step_of(*(encoding.element(self._matrix, x + offset) for x in starts))

    def _decode_columns(
        self, top: Value, steps: Value, left: Value, columns: Value, padded: Value
    ) -> None:
        kind, start = self._kind, top * self._taps // self._per_step
        stored = array(FLOAT, (MOST_DEPTH + lanes()) * lanes())
        for first in loop(0, padded, lanes()):
            numbers = [left + least(first + j, columns - 1) for j in range(lanes())]
            lines = [self._matrix.line(number, self._sizes.width_stride) for number in numbers]
            lines = [*map(Pairs, lines)] if kind.is_paired else lines
            panel = self._at(constant(0), first)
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
            first = self._operands.tap_starts[tap]
            for k in loop(0, steps):
                channels = (k * self._per_step + i for i in range(self._per_step))
                step = _step_of(*(weights(first + c * self._taps) for c in channels))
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
            start += self._operands.tap_starts[line % self._taps]
            place = self._matrix.line(start, constant(1)).place(left)
        queue.add(place, length * self._kind.encoding.bits // 8)


def _row_addresses(sizes: Sizes, operands: Operands, first: Value, end: Value) -> Pointer:
    """Return them by tile, tap and row, with 0 for padding. Beyond the last row, it is repeated."""
    addresses, rows, windows = array(INDEX, MOST_ADDRESSES), operands.rows, operands.windows
    for i in loop(0, (end - first + TILE_ROWS - 1) // TILE_ROWS * TILE_ROWS):
        row, own = least(first + i, end - 1), addresses + (i - i % TILE_ROWS) * sizes.taps
        if windows is None:
            addresses[i] = (rows + row * sizes.depth).address
            continue
        line, taps_across = row // sizes.places, sizes.taps // sizes.line_taps
        image, along = (
            rows + line // sizes.lines * sizes.image,
            row % sizes.places * sizes.line_taps,
        )
        across = sizes.places * sizes.line_taps + line % sizes.lines * taps_across
        for j in loop(0, taps_across):
            for k in loop(0, sizes.line_taps):
                offset, tap = windows[across + j] + windows[along + k], j * sizes.line_taps + k
                own[tap * TILE_ROWS + i % TILE_ROWS] = select(
                    offset < 0, 0, (image + offset).address
                )
    return addresses


def by_blocks(task: Value, sizes: Sizes, *arrays: Pointer, kind: Kind, vectors: int) -> None:
    """Write a rectangle of the result, which has at most `BLOCK_ROWS` rows."""
    strips, bands = (
        (n + part - 1) // part
        for n, part in ((sizes.width, sizes.columns), (sizes.height, sizes.rows))
    )
    operands = Operands(kind, sizes, task // (strips * bands), arrays)
    first_column, first_row = task % strips * sizes.columns, task // strips % bands * sizes.rows
    end_column = least(first_column + sizes.columns, sizes.width)
    end_row, panel_width = least(first_row + sizes.rows, sizes.height), vectors * lanes()
    block, padding = _Block(kind, sizes, operands, panel_width), array(FLOAT, MOST_DEPTH)
    addresses = _row_addresses(sizes, operands, first_row, end_row)
    padding.clear(MOST_DEPTH)
    sums = array(FLOAT, (BLOCK_ROWS + TILE_ROWS) * _SUMS_STRIDE)
    queue = Prefetches(_MOST_PREFETCHES, vectors * MOST_DEPTH // UNROLLED)
    most_columns = BLOCK_COLUMNS - BLOCK_COLUMNS % panel_width
    for left in loop(first_column, end_column, most_columns):
        columns = least(most_columns, end_column - left)
        panels = (columns + panel_width - 1) // panel_width
        tiles = panels * ((end_row - first_row + TILE_ROWS - 1) // TILE_ROWS)
        for top in loop(0, sizes.depth, block.most_channels):
            channels = least(block.most_channels, sizes.depth - top)
            is_last, fetched = top + channels == sizes.depth, Variable(constant(0))
            next_top, next_left = (
                select(is_last, 0, top + channels),
                select(is_last, left + columns, left),
            )
            next_channels = least(block.most_channels, sizes.depth - next_top)
            wanted = block.lines(next_channels, least(most_columns, end_column - next_left))
            wanted = select(next_left < end_column, wanted, 0)
            share, steps = (wanted + tiles - 1) // tiles, channels >> int(kind.is_paired)
            block.decode(top, channels, left, columns)
            for row in loop(first_row, end_row, TILE_ROWS):
                own = sums + select(is_last & (top == 0), 0, row - first_row) * _SUMS_STRIDE
                # The last tap meets what no earlier tile has read.
                coming = least(row + TILE_ROWS, end_row - 1) - first_row
                coming = addresses + (
                    (coming - coming % TILE_ROWS + TILE_ROWS) * sizes.taps - TILE_ROWS
                )
                offset, length = (n * operands.rows.dtype.itemsize for n in (top, channels))
                for panel in loop(0, panels):
                    for i in loop(panel, TILE_ROWS, panels):
                        with when(coming[i] != 0):
                            queue.add(Pointer.at(coming[i] + offset), length)
                    with when(is_last):
                        for written in loop(row, row + TILE_ROWS):
                            operands.prefetch(
                                queue, written, left + panel * panel_width, panel_width
                            )
                    for line in loop(fetched.value, least(fetched.value + share, wanted)):
                        block.prefetch(queue, next_top, next_channels, next_left, line)
                    fetched.value += share
                    at = block.panels + panel * block.panel_size
                    _multiply_tile(
                        addresses + (row - first_row) * sizes.taps,
                        offset,
                        padding,
                        sizes.taps,
                        steps,
                        at,
                        own + panel * panel_width,
                        top == 0,
                        queue.taken(vectors * sizes.taps * (steps // UNROLLED)),
                        vectors=vectors,
                        is_paired=kind.is_paired,
                    )
                with when(is_last):
                    _finish(operands, own, row, least(row + TILE_ROWS, end_row), left, columns)


def _finish(
    operands: Operands, sums: Pointer, first: Value, end: Value, left: Value, columns: Value
) -> None:
    for row in loop(first, end):

        def finish(column: Value, count: Value | None) -> None:
            at = sums + ((row - first) * _SUMS_STRIDE + column)
            operands.finish(at.load(lanes()), row, left + column, count)

        for_each_vector(columns, finish)
