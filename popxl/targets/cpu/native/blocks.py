"""Products of many rows, whose cost is in the arithmetic.

A block of the matrix stays in the second-level cache, as `Panels`, while the rows pass by it, a
tile's height at a time. Meanwhile the next block is fetched from memory.
"""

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
from popxl.targets.cpu.native.epilogue import sums_at
from popxl.targets.cpu.native.panels import (
    BLOCK_COLUMNS,
    BLOCK_ROWS,
    MOST_DEPTH,
    SUMS_STRIDE,
    TILE_ROWS,
    Panels,
    PreparedPanels,
)
from popxl.targets.cpu.native.prefetches import CACHE_LINE, Prefetches, fetch
from popxl.targets.cpu.native.stack import Kind, Operands, Sizes
from popxl.targets.cpu.native.vectors import (
    UNROLLED,
    fma,
    fma_pairs,
    lanes,
    tile_products,
    zeros,
)

_STEPS = 256  # Of a matmul's block.
MOST_ADDRESSES = 16 * BLOCK_ROWS  # A task has one for each of its rows and taps.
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
        [sums + (i * SUMS_STRIDE + v * lanes()) for v in range(vectors)] for i in range(TILE_ROWS)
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


def _block_for(kind: Kind, sizes: Sizes, operands: Operands, width: int) -> Panels | PreparedPanels:
    steps = MOST_DEPTH if kind.is_convolution else _STEPS
    if kind.order == "panels":
        return PreparedPanels(kind, sizes, operands.matrix, width, steps)
    return Panels(kind, sizes, operands.matrix, width, steps, operands.tap_starts)


def pack(task: Value, sizes: Sizes, *arrays: Pointer, kind: Kind, vectors: int) -> None:
    """Write one panel of a matrix, block by block, as `by_blocks` would decode it."""
    (table, *stored, result), width = arrays, vectors * lanes()
    panels = (sizes.width + width - 1) // width
    position, left = task // panels, task % panels * width
    unused = result  # In place of the rows and the windows.
    operands = Operands(kind, sizes, position, [table, unused, *stored, unused, result])
    block = _block_for(kind, sizes, operands, width)
    length = sizes.depth * sizes.taps >> int(kind.is_paired)
    written = Variable(task * length * width)
    for top in loop(0, sizes.depth, block.most_channels):
        channels = least(block.most_channels, sizes.depth - top)
        block.decode(top, channels, left, least(width, sizes.width - left))
        count = (channels * sizes.taps >> int(kind.is_paired)) * width
        (result + written.value).copy_from(block.at(constant(0)), count)
        written.value += count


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
    block, padding = _block_for(kind, sizes, operands, panel_width), array(FLOAT, MOST_DEPTH)
    addresses = _row_addresses(sizes, operands, first_row, end_row)
    padding.clear(MOST_DEPTH)
    sums = array(FLOAT, (BLOCK_ROWS + TILE_ROWS) * SUMS_STRIDE)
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
                own = sums + select(is_last & (top == 0), 0, row - first_row) * SUMS_STRIDE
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
                    _multiply_tile(
                        addresses + (row - first_row) * sizes.taps,
                        offset,
                        padding,
                        sizes.taps,
                        steps,
                        block.at(panel * panel_width),
                        own + panel * panel_width,
                        top == 0,
                        queue.taken(vectors * sizes.taps * (steps // UNROLLED)),
                        vectors=vectors,
                        is_paired=kind.is_paired,
                    )
                with when(is_last):
                    height = least(TILE_ROWS, end_row - row)
                    operands.finish(sums_at(own, SUMS_STRIDE), row, height, (left, columns))
