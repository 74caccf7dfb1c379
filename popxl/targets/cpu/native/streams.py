"""Products of few rows, whose cost is in reading the matrix once.

Several lines that lie far apart are read side by side, each a little ahead of its use. That keeps
more requests to memory in flight than one stream would.
"""

from popxl.targets.cpu.native.builder import (
    FLOAT,
    Pointer,
    Value,
    Variable,
    array,
    least,
    loop,
    module,
    select,
)
from popxl.targets.cpu.native.epilogue import sums_at
from popxl.targets.cpu.native.prefetches import CACHE_LINE
from popxl.targets.cpu.native.stack import Kind, Operands, Sizes
from popxl.targets.cpu.native.vectors import fma, lanes, total, zeros
from popxl.targets.cpu.tuning import TUNING

MOST_ROWS, MOST_COLUMNS = 4, 1536  # In the registers at once, and in one task of `along_depth`.
_STREAMS, _AHEAD_BYTES = 4, 1024


def _strip(task: Value, sizes: Sizes) -> tuple[Value, Value, Value]:
    """Return what is left of the task's number, its first column, and how many it has."""
    strips = (sizes.width + sizes.columns - 1) // sizes.columns
    first = task % strips * sizes.columns
    return task // strips, first, least(sizes.columns, sizes.width - first)


def along_depth(task: Value, sizes: Sizes, *arrays: Pointer, kind: Kind, height: int) -> None:
    """Write some columns of the result, `height` rows at a time."""
    position, first, columns = _strip(task, sizes)
    operands, results = (
        Operands(kind, sizes, position, arrays),
        array(FLOAT, TUNING.streamed_rows * MOST_COLUMNS),
    )
    streams = min(_STREAMS, (module().isa.registers - 4) // height)
    block = kind.encoding.vectors * lanes()
    blocks = max(8 * CACHE_LINE // (block * kind.encoding.bits), 1)
    apart = (columns + streams - 1) // streams
    for step in loop(0, apart):
        # Beyond the last column or row, that one is computed again.
        own = [least(step + apart * i, columns - 1) for i in range(streams)]
        lines = [operands.matrix.line(first + column, sizes.width_stride) for column in own]
        for top in loop(0, sizes.height, height):
            numbers = [least(top + i, sizes.height - 1) for i in range(height)]
            rows = [operands.rows + number * sizes.depth for number in numbers]
            sums = [[Variable(zeros()) for _ in rows] for _ in lines]

            def add(k: Value, count: Value | None = None) -> None:
                for line, line_sums in zip(lines, sums, strict=True):
                    for i, w in enumerate(line.vectors(k, count)):
                        for row, each in zip(rows, line_sums, strict=True):
                            each.value = fma(
                                (row + k + i * lanes()).load(lanes(), count), w, each.value
                            )

            whole = sizes.depth - sizes.depth % (blocks * block)
            for k in loop(0, whole, blocks * block):
                for line in lines:
                    (line.place(k) + _AHEAD_BYTES).prefetch()
                for i in range(blocks):
                    add(k + i * block)
            kind.encoding.for_each_block(sizes.depth - whole, lambda k, n: add(whole + k, n))
            for column, line_sums in zip(own, sums, strict=True):
                for number, each in zip(numbers, line_sums, strict=True):
                    results[number * MOST_COLUMNS + column] = total(each.value)
    operands.finish(sums_at(results, MOST_COLUMNS), 0, sizes.height, (first, columns))


def along_width(task: Value, sizes: Sizes, *arrays: Pointer, kind: Kind, height: int) -> None:
    """Write what one part of the depth adds to some columns, into the last of `arrays`."""
    rest, first, columns = _strip(task, sizes)
    operands, top = (
        Operands(kind, sizes, rest // sizes.parts, arrays),
        rest % sizes.parts * sizes.rows,
    )
    depth = least(sizes.rows, sizes.depth - top)
    partial = [arrays[-1] + ((rest * height + i) * sizes.width + first) for i in range(height)]
    for row in partial:
        row.clear(columns)
    span = 8 * CACHE_LINE // kind.encoding.bits

    def add_lines(numbers: list[Value], next_line: Value) -> None:
        lines = [operands.matrix.line(k, sizes.depth_stride) for k in numbers]
        factors = [
            [operands.rows[i * sizes.depth + k].spread(lanes()) for k in numbers]
            for i in range(height)
        ]

        def add(column: Value, count: Value | None = None) -> None:
            blocks = [line.vectors(first + column, count) for line in lines]
            for i, vectors in enumerate(zip(*blocks, strict=True)):
                for row, own in zip(partial, factors, strict=True):
                    sums = (place := row + (column + i * lanes())).load(lanes(), count)
                    for factor, w in zip(own, vectors, strict=True):
                        sums = fma(factor, w, sums)
                    place.store(sums, count)

        ahead = 8 * _AHEAD_BYTES // kind.encoding.bits
        for column in loop(0, whole := columns - columns % span, span):
            wanted = column + ahead
            wanted = select(wanted < columns, wanted, wanted - columns + next_line)
            for line in lines:
                line.place(first + wanted).prefetch()
            for i in range(0, span, kind.encoding.vectors * lanes()):
                add(column + i)
        kind.encoding.for_each_block(columns - whole, lambda at, count: add(whole + at, count))

    for step in loop(0, apart := depth // _STREAMS):
        add_lines([top + step + apart * i for i in range(_STREAMS)], sizes.depth_stride)
    for k in loop(top + apart * _STREAMS, top + depth):
        add_lines([k], sizes.depth_stride)


def sum_parts(task: Value, sizes: Sizes, *arrays: Pointer, kind: Kind) -> None:
    """Write some columns of the result, from what `along_width` has left."""
    position, first, columns = _strip(task, sizes)

    def summed(row: Value, column: Value, count: Value | None) -> Value:
        sums = Variable(zeros())
        for part in loop(position * sizes.parts, (position + 1) * sizes.parts):
            start = (part * sizes.height + row) * sizes.width + first + column
            sums.value += (arrays[-1] + start).load(lanes(), count)
        return sums.value

    Operands(kind, sizes, position, arrays).finish(summed, 0, sizes.height, (first, columns))
