"""One product, `rows @ matrix` for a stack of matrices, which reads each where it lies.

Sums are float32, and so are the rows unless the CPU multiplies bfloat16 in pairs. There are
three ways through it:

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

from popxl.lowering.preparation import prepared
from popxl.targets.cpu.native import isa, tasks
from popxl.targets.cpu.native.blocks import MOST_ADDRESSES, by_blocks, pack
from popxl.targets.cpu.native.builder import FLOAT
from popxl.targets.cpu.native.epilogue import Epilogue
from popxl.targets.cpu.native.library import Stage, launch, words
from popxl.targets.cpu.native.panels import BLOCK_COLUMNS, BLOCK_ROWS, TILE_ROWS
from popxl.targets.cpu.native.stack import Kind, Sizes
from popxl.targets.cpu.native.streams import (
    MOST_COLUMNS,
    MOST_ROWS,
    along_depth,
    along_width,
    sum_parts,
)
from popxl.targets.cpu.native.vectors import BFLOAT16
from popxl.targets.cpu.native.weights import Encoding, Floats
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


class Windows(NamedTuple):
    """Where a convolution's taps meet an image. Two offsets add up, to below 0 for padding.

    Attributes:
        across: `(lines, taps)`: the offsets along all spatial axes but the last.
        along: `(places, taps)`: those along the last.
        starts: Where the channels of each matrix start in a pixel.
    """

    across: np.ndarray
    along: np.ndarray
    starts: np.ndarray


def product(
    rows: Array,
    matrices: Matrices,
    row_numbers: Any = (0,),
    windows: Windows | None = None,
    epilogue: Epilogue = Epilogue(),  # noqa: B008
    sides: Sequence[Array] = (),
    is_prepared: bool = False,
) -> Array:
    """Return `(stack, height, width)`, in which each matrix multiplies one of `rows`' own stack.

    Args:
        rows: `(stack, height, depth)`. For a convolution, `(images, ...)`.
        matrices: No size may be 0.
        row_numbers: For each matrix, the position of its rows in their stack.
        windows: For a convolution, whose result has a row for each image, line and place.
        epilogue: What becomes of the results.
        sides: Its operands.
        is_prepared: Whether to lay the matrices out before the run. They must be fixed.
    """
    w, count, taps = matrices, len(matrices.starts), len(matrices.tap_starts)
    height = len(rows) * len(windows.across) * len(windows.along) if windows else rows.shape[1]
    row_starts = windows.starts if windows else np.multiply(row_numbers, rows[0].size)
    columns = row_starts, w.starts * w.encoding.bits // 8, w.records
    table = words(*columns[: 2 + (w.records is not None)], after=w.tap_starts)
    is_along_depth = w.depth.stride == taps and sorted(w.tap_starts) == list(range(taps))
    order = "depth" if is_along_depth else "width" if w.width.stride == 1 else "neither"
    most_streamed = {"depth": TUNING.streamed_rows, "width": MOST_ROWS, "neither": 0}[order]
    is_streamed = not windows and height <= most_streamed
    is_by_address, is_paired = w.records is not None, not is_streamed and _can_pair(rows, w)
    kind = Kind(w.encoding, order, is_by_address, len(w.extras), bool(windows), is_paired, epilogue)
    sizes = Sizes(count, height, w.depth.size, w.width.size, w.depth.stride, w.width.stride, taps)
    stored = [w.data, *w.extras]
    if is_prepared and not is_streamed:
        stored = [_packed(kind, sizes, table, stored)]
        table = words(row_starts, np.arange(count) * stored[0].nbytes // count)
        kind = kind._replace(encoding=Floats(FLOAT), order="panels", extras=0)
    operands = [table, rows if is_paired else rows.astype(FLOAT), *stored]
    if windows:
        (lines, _), (places, line_taps) = windows.across.shape, windows.along.shape
        sizes = sizes._replace(image=rows[0].size, places=places, lines=lines, line_taps=line_taps)
        operands.append(np.append(windows.along, windows.across))
    results = [jax.ShapeDtypeStruct((count, height, sizes.width), epilogue.dtype)]
    if is_streamed and order == "depth":
        stages, sizes = _along_depth(kind, sizes)
    elif is_streamed:
        stages, sizes = _along_width(kind, sizes)
        results.append(jax.ShapeDtypeStruct((count, sizes.parts, height, sizes.width), FLOAT))
    else:
        stages, sizes = _by_blocks(kind, sizes)
    return launch(stages, sizes, [*operands, *sides], results)[0]


def _can_pair(rows: Array, w: Matrices) -> bool:
    is_bfloat16 = rows.dtype == BFLOAT16 and w.encoding == Floats(BFLOAT16)
    return is_bfloat16 and w.depth.size % 2 == 0 and multiplies_pairs()


def multiplies_pairs() -> bool:
    """Whether bfloat16 is multiplied two terms at a time."""
    return isa.current().multiplies_bfloat16


def _bytes(kind: Kind, sizes: Sizes) -> int:
    return sizes.count * sizes.depth * sizes.width * kind.encoding.bits // 8


def _along_depth(kind: Kind, sizes: Sizes) -> tuple[list[Stage], Sizes]:
    wanted = tasks.wanted(_bytes(kind, sizes) * math.ceil(sizes.height / 2), TUNING.task_bytes)
    # Three or four streams share a task's columns. Whole vectors of them may be too few tasks.
    multiple = 48 if sizes.count * sizes.width >= 48 * 4 * tasks.threads() else 12
    columns = min(tasks.part(sizes.width, wanted / sizes.count, multiple), MOST_COLUMNS)
    height = math.ceil(sizes.height / math.ceil(sizes.height / MOST_ROWS))
    write = functools.partial(along_depth, kind=kind, height=height)
    return [Stage(write, sizes.count * -(-sizes.width // columns))], sizes._replace(columns=columns)


def _along_width(kind: Kind, sizes: Sizes) -> tuple[list[Stage], Sizes]:
    # The parts of a sum follow from the shape alone, so no result depends on the number of cores.
    parts = -(-sizes.depth // (TUNING.streamed_depth * min(sizes.height, 2)))
    rows = -(-sizes.depth // parts)
    # Shorter lines stream more slowly, so each thread gets only a few tasks.
    wanted: float = min(tasks.wanted(_bytes(kind, sizes), TUNING.task_bytes), 3 * tasks.threads())
    wanted /= sizes.count * parts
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


def _vectors(sizes: Sizes) -> int:
    """Return how many make a panel."""
    most, needed = isa.current().registers // 8, -(-sizes.width // isa.current().lanes)
    # A narrower tile is a little slower, so it must save a tenth of the padded width.
    is_narrower = most > 2 and 1.1 * (needed + -needed % (most - 1)) < needed + -needed % most
    return min(most - is_narrower, needed)


def _packed(kind: Kind, sizes: Sizes, table: Any, stored: Sequence[Array]) -> Array:
    width, steps = _vectors(sizes) * isa.current().lanes, sizes.depth * sizes.taps >> kind.is_paired
    panels = sizes.count * -(-sizes.width // width)
    write = functools.partial(
        pack, kind=kind._replace(epilogue=Epilogue()), vectors=_vectors(sizes)
    )
    like = jax.ShapeDtypeStruct((panels, steps, width), FLOAT)
    # Without the rows, every product with these matrices has the same steps, and one copy.
    return prepared(
        launch([Stage(write, panels)], sizes._replace(height=0), [table, *stored], [like])[0]
    )


def _by_blocks(kind: Kind, sizes: Sizes) -> tuple[list[Stage], Sizes]:
    work = sizes.count * sizes.height * sizes.depth * sizes.taps * sizes.width
    wanted = tasks.wanted(work, TUNING.task_products) / sizes.count
    # Each part of the rows decodes the matrix again, so the columns are split first.
    most_rows = min(BLOCK_ROWS, MOST_ADDRESSES // sizes.taps // TILE_ROWS * TILE_ROWS)
    rows = tasks.part(sizes.height, sizes.height / most_rows, TILE_ROWS)
    panel = _vectors(sizes) * isa.current().lanes
    multiple = BLOCK_COLUMNS // 2 // panel * panel
    columns = tasks.part(sizes.width, wanted / -(-sizes.height // rows), multiple)
    strips = -(-sizes.width // columns)
    for_all_threads = tasks.threads() / (sizes.count * strips)
    bands = min(wanted / strips, max(sizes.height // TUNING.fewest_task_rows, for_all_threads))
    rows = min(rows, tasks.part(sizes.height, bands, TILE_ROWS))
    write = functools.partial(by_blocks, kind=kind, vectors=_vectors(sizes))
    count = sizes.count * strips * -(-sizes.height // rows)
    return [Stage(write, count)], sizes._replace(columns=columns, rows=rows)
