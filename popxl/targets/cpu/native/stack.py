"""What the three ways through a product share: its sizes, and its operands inside a kernel."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from popxl.targets.cpu.native.builder import Pointer, Value
from popxl.targets.cpu.native.entries import origin
from popxl.targets.cpu.native.epilogue import Epilogue, Span, Sums
from popxl.targets.cpu.native.prefetches import Prefetches
from popxl.targets.cpu.native.weights import Encoding, Matrix


class Kind(NamedTuple):
    """All that a product's code depends on.

    Attributes:
        order: The axis along which the matrix is contiguous: `"depth"`, `"width"` or `"neither"`.
            One that is laid out already is in `"panels"`.
        extras: How many further arrays its encoding takes.
        is_paired: Whether both operands are bfloat16, and are multiplied two terms at a time.
    """

    encoding: Encoding
    order: str
    is_by_address: bool = False
    extras: int = 0
    is_convolution: bool = False
    is_paired: bool = False
    epilogue: Epilogue = Epilogue()


class Sizes(NamedTuple):
    """`count` products of `(height, taps * depth)` and `(taps * depth, width)`.

    Attributes:
        image: The elements of an image of a convolution's operand.
        places, lines: How many places a line of its result has, and how many lines an image.
        line_taps: How many of the taps lie along a line.
        columns, rows: How many a task takes. `rows` are the matrix's, if its sums have `parts`.
    """

    count: Any
    height: Any
    depth: Any
    width: Any
    depth_stride: Any
    width_stride: Any
    taps: Any
    image: Any = 0
    places: Any = 0
    lines: Any = 0
    line_taps: Any = 0
    columns: Any = 0
    rows: Any = 0
    parts: Any = 1


class Operands:
    """Those of one product of the stack."""

    def __init__(
        self, kind: Kind, sizes: Sizes, position: Value, arrays: Sequence[Pointer]
    ) -> None:
        table, rows, data, *others = arrays
        columns = 2 + kind.is_by_address
        row_start, start, *record = (table[columns * position + i] for i in range(columns))
        self.rows, self.tap_starts = rows + row_start, table + columns * sizes.count
        self.matrix = Matrix(
            kind.encoding, origin(data, *record) + start, position, others[: kind.extras], sizes
        )
        del others[: kind.extras]
        self.windows = others.pop(0) if kind.is_convolution else None
        self._finishing = others[: len(kind.epilogue.sides) + 1]
        self._epilogue, self._first_row, self._width = (
            kind.epilogue,
            position * sizes.height,
            sizes.width,
        )

    def finish(self, sums: Sums, top: Value | int, height: Value, columns: Span) -> None:
        """Write a rectangle of the result."""
        rows = self._first_row + top, height
        self._epilogue.store(sums, self._finishing, self._width, rows, columns)

    def prefetch(self, queue: Prefetches, row: Value, column: Value, columns: int) -> None:
        """Ask for what `finish` is going to read and write there."""
        are_whole = [side.varies_by_row for side in self._epilogue.sides] + [True]
        for data in itertools.compress(self._finishing, are_whole):
            place = data + ((self._first_row + row) * self._width + column)
            queue.add(place, columns * data.dtype.itemsize)
