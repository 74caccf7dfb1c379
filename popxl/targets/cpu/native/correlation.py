"""The gradient of a convolution's kernel: `patches.T @ grads`, summed over the pixels.

`grads` is the matrix, and is decoded into panels as in any product. The patches are made beside
those, for a block of pixels at a time, so they never reach memory. A task takes all taps of some
channels, and turns its sums as it writes them, into the order in which PopXL stores a kernel.
"""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from popxl.targets.cpu.native import isa, tasks
from popxl.targets.cpu.native.builder import (
    FLOAT,
    INDEX,
    Pointer,
    Value,
    array,
    least,
    loop,
    routine,
    select,
)
from popxl.targets.cpu.native.library import Stage, launch
from popxl.targets.cpu.native.panels import (
    BLOCK_COLUMNS,
    BLOCK_ROWS,
    SUMS_STRIDE,
    TILE_ROWS,
    Panels,
    step_of,
)
from popxl.targets.cpu.native.product import Windows, multiplies_pairs
from popxl.targets.cpu.native.stack import Kind
from popxl.targets.cpu.native.vectors import (
    BFLOAT16,
    fma,
    fma_pairs,
    for_each_vector,
    lanes,
    narrowed,
    read,
    tile_products,
    transposed,
    zeros,
)
from popxl.targets.cpu.native.weights import Floats, Matrix
from popxl.targets.cpu.tuning import TUNING

MOST_TAPS = BLOCK_ROWS
# With so many steps, a panel stays in the first-level cache while the patches pass it.
_STEPS = 128
# An odd number of cache lines, so that the steps do not compete for a few places there.
_PATCH_STRIDE = BLOCK_ROWS + 16


class _Sizes(NamedTuple):
    """Each of `groups` has `channels` inputs and `outputs`, and each part of a sum has `pixels`.

    Attributes:
        image, places, lines, line_taps: As in a product's `Sizes`.
        depth_stride: The outputs of all groups.
        band, strip: How many channels and outputs a task takes.
    """

    groups: Any
    channels: Any
    outputs: Any
    pixels: Any
    taps: Any
    image: Any
    places: Any
    lines: Any
    line_taps: Any
    depth_stride: Any
    band: Any
    strip: Any


def correlation(
    images: Array, grads: Array, windows: Windows, channels: int, dtype: np.dtype
) -> Array:
    """Return `(groups * outputs, channels, taps)`.

    Args:
        images: `(images, ...)`.
        grads: A row for each image, line and place, with the outputs of all groups.
        windows: Where the taps meet an image.
        channels: How many a tap reads there.
        dtype: That of the result, which is rounded once.
    """
    (lines, taps_across), (places, line_taps) = windows.across.shape, windows.along.shape
    groups, taps, target = len(windows.starts), taps_across * line_taps, isa.current()
    outputs, shape = grads.shape[1] // groups, (grads.shape[1], channels, taps)
    parts = _parts(len(grads), grads.shape[1] * channels * taps)
    vectors = min(target.registers // 8, -(-outputs // target.lanes))
    widest = BLOCK_COLUMNS - BLOCK_COLUMNS % (vectors * target.lanes)
    strip = tasks.part(outputs, outputs / widest, vectors * target.lanes)
    others, most = parts * groups * -(-outputs // strip), BLOCK_ROWS // taps
    multiple = target.lanes if most >= target.lanes else 1
    bands = max(channels / (most - most % multiple), tasks.threads() // others)
    band = tasks.part(channels, bands, multiple)
    geometry = images[0].size, places, lines, line_taps, grads.shape[1]
    sizes = _Sizes(groups, channels, outputs, len(grads) // parts, taps, *geometry, band, strip)

    is_paired = images.dtype == grads.dtype == BFLOAT16 and sizes.pixels % 2 == 0
    kind = Kind(Floats(grads.dtype), "width", is_paired=is_paired and multiplies_pairs())
    result = jax.ShapeDtypeStruct((parts, *shape), dtype if parts == 1 else FLOAT)
    types = {"read_as": images.dtype, "written_as": result.dtype}
    write = functools.partial(_correlate, kind=kind, vectors=vectors, **types)
    count = others * -(-channels // band)
    offsets = np.concatenate([windows.along.ravel(), windows.across.ravel(), windows.starts])
    (sums,) = launch([Stage(write, count)], sizes, [offsets, images, grads], [result])
    return functools.reduce(jax.lax.add, sums).astype(dtype)


def _parts(pixels: int, size: int) -> int:
    """Return how many parts to sum apart, so that a small kernel makes tasks enough.

    That follows from the shapes alone, so no result depends on the number of cores.
    """
    most = min(pixels // TUNING.fewest_part_pixels, TUNING.most_partial_sums // size, 32)
    pairs = pixels // 2 if pixels % 2 == 0 else pixels
    return max(n for n in range(1, max(most, 1) + 1) if pairs % n == 0)


@routine
def _add_tile(
    patches: Pointer, panel: Pointer, steps: Value, sums: Pointer, *, vectors: int, is_paired: bool
) -> None:
    tile = tile_products(
        [[zeros()] * vectors] * TILE_ROWS,
        [patches + i for i in range(TILE_ROWS)],
        _PATCH_STRIDE,
        panel,
        vectors * lanes(),
        steps,
        fma_pairs if is_paired else fma,
    )
    for i, row in enumerate(tile):
        for v, x in enumerate(row):
            place = sums + (i * SUMS_STRIDE + v * lanes())
            place.store(place.load(lanes()) + x)


class _Patches:
    """For each step of a block, a row `(tap, channel)` of what its pixel's taps meet."""

    def __init__(
        self, sizes: _Sizes, offsets: Pointer, images: Pointer, channels: Value, dtype: np.dtype
    ) -> None:
        self._sizes, self._offsets, self._images = sizes, offsets, images
        self._channels, self._dtype = channels, dtype
        self.rows, self._padding = (
            array(FLOAT, _STEPS * _PATCH_STRIDE),
            array(images.dtype, BLOCK_ROWS),
        )
        self._padding.clear(BLOCK_ROWS)

    def make(self, step: Value, pixels: list[Value]) -> None:
        """Fill a row, from one pixel or from a pair. Its last tile is filled up with zeros."""
        sizes, offsets, channels = self._sizes, self._offsets, self._channels
        row, taps_across = self.rows + step * _PATCH_STRIDE, sizes.taps // sizes.line_taps
        lines = [pixel // sizes.places for pixel in pixels]
        windows = [
            (
                self._images + line // sizes.lines * sizes.image,
                offsets + (sizes.places * sizes.line_taps + line % sizes.lines * taps_across),
                offsets + pixel % sizes.places * sizes.line_taps,
            )
            for pixel, line in zip(pixels, lines, strict=True)
        ]
        for j in loop(0, taps_across):
            for k in loop(0, sizes.line_taps):
                met = [self._met(image, across[j] + along[k]) for image, across, along in windows]
                self._copy(met, row + (j * sizes.line_taps + k) * channels)
        for i in range(0, TILE_ROWS, lanes()):
            (row + (sizes.taps * channels + i)).store(zeros())

    def _met(self, image: Pointer, offset: Value) -> Pointer:
        address = select(offset < 0, self._padding.address, (image + offset).address)
        return Pointer.at(address, image.dtype)

    def _copy(self, met: list[Pointer], to: Pointer) -> None:
        def copy(first: Value, count: Value | None) -> None:
            (to + first).store(step_of(*(read(x + first, self._dtype, count) for x in met)))

        for_each_vector(self._channels, copy)


def _correlate(
    task: Value,
    sizes: _Sizes,
    offsets: Pointer,
    images: Pointer,
    grads: Pointer,
    result: Pointer,
    *,
    kind: Kind,
    vectors: int,
    read_as: np.dtype,
    written_as: np.dtype,
) -> None:
    """Write the sums over one part of the pixels, for a strip of outputs and a band of channels."""
    strips = (sizes.outputs + sizes.strip - 1) // sizes.strip
    bands = (sizes.channels + sizes.band - 1) // sizes.band
    left, first = task % strips * sizes.strip, task // strips % bands * sizes.band
    position = task // (strips * bands)
    group, first_pixel = position % sizes.groups, position // sizes.groups * sizes.pixels
    columns = least(sizes.strip, sizes.outputs - left)
    channels = least(sizes.band, sizes.channels - first)

    starts = offsets + (
        sizes.places * sizes.line_taps + sizes.lines * sizes.taps // sizes.line_taps
    )
    patches = _Patches(sizes, offsets, images + (starts[group] + first), channels, read_as)
    own = grads + (first_pixel * sizes.depth_stride + group * sizes.outputs)
    matrix = Matrix(kind.encoding, own, group, (), sizes)
    panels, per_step = Panels(kind, sizes, matrix, vectors * lanes(), _STEPS), 1 + kind.is_paired
    sums, rows = array(FLOAT, (BLOCK_ROWS + TILE_ROWS) * SUMS_STRIDE), sizes.taps * channels
    sums.clear((rows + TILE_ROWS) * SUMS_STRIDE)
    for top in loop(0, sizes.pixels, panels.most_channels):
        pixels = least(panels.most_channels, sizes.pixels - top)
        panels.decode(top, pixels, left, columns)
        for step in loop(0, steps := pixels // per_step):
            patches.make(step, [first_pixel + top + step * per_step + i for i in range(per_step)])
        for column in loop(0, columns, vectors * lanes()):
            for row in loop(0, rows, TILE_ROWS):
                _add_tile(
                    patches.rows + row,
                    panels.at(column),
                    steps,
                    sums + (row * SUMS_STRIDE + column),
                    vectors=vectors,
                    is_paired=kind.is_paired,
                )
    length = sizes.channels * sizes.taps
    corner = result + ((position * sizes.outputs + left) * length + first * sizes.taps)
    _write_turned(sums, channels, sizes.taps, columns, corner, length, written_as)


def _write_turned(
    sums: Pointer,
    channels: Value,
    taps: Value,
    columns: Value,
    result: Pointer,
    stride: Value,
    dtype: np.dtype,
) -> None:
    """Write each column `(tap, channel)` of `sums` as a row `(channel, tap)`."""
    rows, sources = channels * taps, array(INDEX, BLOCK_ROWS + lanes())
    for place in loop(0, rows + lanes()):
        row = least(place, rows - 1)
        sources[place] = (row % taps * channels + row // taps) * SUMS_STRIDE
    square = array(FLOAT, lanes() ** 2)
    for column in loop(0, columns, lanes()):
        for row in loop(0, rows, lanes()):
            vectors = [(sums + (sources[row + i] + column)).load(lanes()) for i in range(lanes())]
            for i, x in enumerate(transposed(vectors)):
                (square + i * lanes()).store(x)
            for j in loop(0, least(lanes(), columns - column)):
                x = narrowed((square + j * lanes()).load(lanes()), dtype)
                (result + ((column + j) * stride + row)).store(x, rows - row)
