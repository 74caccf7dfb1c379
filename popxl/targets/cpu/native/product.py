"""One product, `rows @ matrix` for a stack of matrices, which reads each where it lies.

The rows are float32, and sums are too. There are three ways through it:

| Rows | Matrix | Way |
|---|---|---|
| Few | Contiguous along `k` | Several columns stream past the rows, each into a sum of lanes |
| Few | Contiguous along `n` | Several of its rows stream past, and add to results in the cache |
| Many | Any | A block is decoded onto the stack, and multiplied a tile of registers at a time |

A convolution is a product of many rows, each of which is the pixels that the kernel's *taps* meet.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from popxl.targets.cpu.native import isa, tasks
from popxl.targets.cpu.native.blocks import BLOCK_COLUMNS, BLOCK_ROWS, TILE_ROWS, by_blocks
from popxl.targets.cpu.native.builder import FLOAT
from popxl.targets.cpu.native.epilogue import Epilogue
from popxl.targets.cpu.native.library import Stage, launch, words
from popxl.targets.cpu.native.stack import Kind, Sizes
from popxl.targets.cpu.native.streams import (
    MOST_COLUMNS,
    MOST_ROWS,
    along_depth,
    along_width,
    sum_parts,
)
from popxl.targets.cpu.native.weights import Encoding
from popxl.targets.cpu.strides import Run
from popxl.targets.cpu.tuning import TUNING


class Matrices(NamedTuple):
    """A stack of `(depth, width)` matrices, as they lie. Strides and starts count elements.

    Attributes:
        data: An array that holds them all, or a table of addresses.
        starts: Where each matrix starts in that array, or in its entry.
        records: With a table, the record of each matrix's entry.
        extras: What the encoding needs, with a row for each matrix.
        tap_starts: For a convolution, where the matrix of each tap starts from there.
    """

    data: Array
    encoding: Encoding
    depth: Run
    width: Run
    starts: Any
    records: Any = None
    extras: Sequence[Array] = ()
    tap_starts: Sequence[int] = (0,)


def product(
    rows: Array,
    matrices: Matrices,
    row_numbers: Any = (0,),
    pixels: Array | None = None,
    epilogue: Epilogue = Epilogue(),  # noqa: B008
    sides: Sequence[Array] = (),
) -> Array:
    """Return `(stack, height, width)`, in which each matrix multiplies one of `rows`' own stack.

    Args:
        rows: `(stack, height, depth)`, or for a convolution `(stack, images, pixels, depth)`.
        matrices: No size may be 0.
        row_numbers: For each matrix, the position of its rows in their stack.
        pixels: For a convolution, `(places, taps)`: the pixel that each tap meets, or -1 for none.
            The result has a row for each image and place.
        epilogue: What becomes of the results.
        sides: Its operands.
    """
    w, count, taps = matrices, len(matrices.starts), len(matrices.tap_starts)
    height = rows.shape[1] * (1 if pixels is None else len(pixels))
    columns = np.multiply(row_numbers, rows[0].size), w.starts * w.encoding.bits // 8, w.records
    table = words(*columns[: 2 + (w.records is not None)], after=w.tap_starts)
    is_along_depth = w.depth.stride == taps and list(w.tap_starts) == list(range(taps))
    order = "depth" if is_along_depth else "width" if w.width.stride == 1 else "neither"
    kind = Kind(
        w.encoding, order, w.records is not None, len(w.extras), pixels is not None, epilogue
    )
    sizes = Sizes(count, height, w.depth.size, w.width.size, w.depth.stride, w.width.stride, taps)
    operands = [table, rows, w.data, *w.extras]
    if pixels is not None:
        sizes = sizes._replace(places=len(pixels), pixels=rows.shape[2])
        operands.append(pixels)
    results = [jax.ShapeDtypeStruct((count, height, sizes.width), epilogue.dtype)]
    if pixels is None and order == "depth" and height <= TUNING.streamed_rows:
        stages, sizes = _along_depth(kind, sizes)
    elif pixels is None and order == "width" and height <= MOST_ROWS:
        stages, sizes = _along_width(kind, sizes)
        results.append(jax.ShapeDtypeStruct((count, sizes.parts, height, sizes.width), FLOAT))
    else:
        stages, sizes = _by_blocks(kind, sizes)
    return launch(stages, sizes, [*operands, *sides], results)[0]


def _bytes(kind: Kind, sizes: Sizes) -> int:
    return sizes.count * sizes.depth * sizes.width * kind.encoding.bits // 8


def _along_depth(kind: Kind, sizes: Sizes) -> tuple[list[Stage], Sizes]:
    wanted = tasks.wanted(_bytes(kind, sizes) * math.ceil(sizes.height / 2), TUNING.task_bytes)
    columns = min(tasks.part(sizes.width, wanted / sizes.count, 48), MOST_COLUMNS)
    height = math.ceil(sizes.height / math.ceil(sizes.height / MOST_ROWS))
    write = functools.partial(along_depth, kind=kind, height=height)
    return [Stage(write, sizes.count * -(-sizes.width // columns))], sizes._replace(columns=columns)


def _along_width(kind: Kind, sizes: Sizes) -> tuple[list[Stage], Sizes]:
    # The parts of a sum follow from the shape alone, so no result depends on the number of cores.
    parts = -(-sizes.depth // TUNING.streamed_depth)
    rows = -(-sizes.depth // parts)
    wanted = tasks.wanted(_bytes(kind, sizes), TUNING.task_bytes) / (sizes.count * parts)
    columns = tasks.part(
        sizes.width, max(wanted, sizes.width * sizes.height / TUNING.streamed_width), 256
    )
    sizes = sizes._replace(columns=columns, rows=rows, parts=parts)
    first = functools.partial(along_width, kind=kind, height=sizes.height)
    strips = sizes.count * -(-sizes.width // columns)
    return [
        Stage(first, strips * parts),
        Stage(functools.partial(sum_parts, kind=kind), strips),
    ], sizes


def _by_blocks(kind: Kind, sizes: Sizes) -> tuple[list[Stage], Sizes]:
    target = isa.current()
    vectors = min(target.registers // 8, -(-sizes.width // target.lanes))
    work = sizes.count * sizes.height * sizes.depth * sizes.taps * sizes.width
    wanted = tasks.wanted(work, TUNING.task_products) / sizes.count
    # Each part of the rows decodes the matrix again, so the columns are split first.
    rows = tasks.part(sizes.height, math.ceil(sizes.height / BLOCK_ROWS), TILE_ROWS)
    columns = tasks.part(sizes.width, wanted / -(-sizes.height // rows), BLOCK_COLUMNS // 2)
    strips = -(-sizes.width // columns)
    rows = min(
        rows, max(tasks.part(sizes.height, wanted / strips, TILE_ROWS), TUNING.fewest_task_rows)
    )
    write = functools.partial(by_blocks, kind=kind, vectors=vectors)
    count = sizes.count * strips * -(-sizes.height // rows)
    return [Stage(write, count)], sizes._replace(columns=columns, rows=rows)
