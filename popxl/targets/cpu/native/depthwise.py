"""A convolution in which each channel meets only itself, so a vector holds channels throughout.

A tile of registers sums a few places of one line, which share each load of the kernel. The gradient
of the kernel is the same thing with a kernel for each image: the gradient of that image's result.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from popxl.targets.cpu.native import isa, tasks
from popxl.targets.cpu.native.builder import (
    FLOAT,
    Pointer,
    Value,
    Variable,
    array,
    least,
    loop,
    select,
    when,
)
from popxl.targets.cpu.native.epilogue import Epilogue, sums_at
from popxl.targets.cpu.native.library import Stage, launch
from popxl.targets.cpu.native.panels import BLOCK_COLUMNS, SUMS_STRIDE, TILE_ROWS
from popxl.targets.cpu.native.vectors import fma, for_each_vector, lanes, read, zeros
from popxl.targets.cpu.tuning import TUNING

# A sum of more terms goes piece by piece, or it would lose accuracy.
_MOST_TERMS = 256


class _Sizes(NamedTuple):
    """A result has `height` lines in all, and a task takes `band` tiles of a `strip` of channels.

    Attributes:
        image, places, lines, line_taps: As in a product's `Sizes`.
        kernel: The elements from one image's kernel to the next, which is 0 if they share one.
    """

    height: Any
    channels: Any
    image: Any
    places: Any
    lines: Any
    line_taps: Any
    taps_across: Any
    kernel: Any
    band: Any
    strip: Any


class _Kind(NamedTuple):
    """All that the code depends on. A tile has `places` rows of `vectors`."""

    image_dtype: np.dtype
    kernel_dtype: np.dtype
    places: int
    vectors: int
    is_long: bool
    epilogue: Epilogue


def depthwise(
    images: Array,
    kernels: Array,
    across: np.ndarray,
    along: np.ndarray,
    epilogue: Epilogue,
    sides: Sequence[Array],
) -> Array:
    """Return a row of channels for each image, line and place.

    Args:
        images: `(images, ...)`.
        kernels: `(images or 1, taps, channels)`.
        across, along: As in a product's `Windows`.
        epilogue, sides: As for a product.
    """
    (lines, taps_across), (places, line_taps) = across.shape, along.shape
    (count, taps, channels), height, target = kernels.shape, len(images) * lines, isa.current()
    tiles, vectors = math.ceil(places / TILE_ROWS), target.registers // 8
    wanted = tasks.wanted(height * places * taps * channels, TUNING.task_products // target.lanes)
    band = tasks.part(height * tiles, wanted, 1)
    bands = -(-height * tiles // band)
    strip = tasks.part(channels, max(wanted // bands, 1), vectors * target.lanes)
    geometry = images[0].size, places, lines, line_taps, taps_across
    sizes = _Sizes(height, channels, *geometry, taps * channels * (count > 1), band, strip)
    kind = _Kind(
        images.dtype, kernels.dtype, -(-places // tiles), vectors, taps > _MOST_TERMS, epilogue
    )
    stage = Stage(functools.partial(_depthwise, kind=kind), bands * -(-channels // strip))
    result = jax.ShapeDtypeStruct((height * places, channels), epilogue.dtype)
    operands = [np.append(along, across), images, kernels, *sides]
    return launch([stage], sizes, operands, [result])[0]


def _depthwise(task: Value, sizes: _Sizes, *arrays: Pointer, kind: _Kind) -> None:
    strips, width = (sizes.channels + sizes.strip - 1) // sizes.strip, kind.vectors * lanes()
    start, first = task % strips * sizes.strip, task // strips * sizes.band
    end = least(start + sizes.strip, sizes.channels)
    tiles = (sizes.places + kind.places - 1) // kind.places
    for number in loop(first, least(first + sizes.band, sizes.height * tiles)):
        line, place = number // tiles, number % tiles * kind.places
        tile = _Tile(kind, sizes, arrays, line, place)
        rows = line * sizes.places + place, least(kind.places, sizes.places - place)
        for left in loop(start, end, BLOCK_COLUMNS):
            columns = least(BLOCK_COLUMNS, end - left)
            for column in loop(0, whole := columns - columns % width, width):
                tile.sum(left, column, kind.vectors)
            for_each_vector(columns - whole, lambda j, count: tile.sum(left, whole + j, 1, count))
            sums = sums_at(tile.sums, SUMS_STRIDE)
            kind.epilogue.store(sums, arrays[3:], sizes.channels, rows, (left, columns))


class _Tile:
    """Some places of one line. Beyond the line's end, its last place is repeated."""

    def __init__(
        self, kind: _Kind, sizes: _Sizes, arrays: Sequence[Pointer], line: Value, place: Value
    ) -> None:
        (offsets, images, kernels, *_), image = arrays, line // sizes.lines
        self._kind, self._sizes, self.sums = kind, sizes, array(FLOAT, kind.places * SUMS_STRIDE)
        self._image, self._kernel = images + image * sizes.image, kernels + image * sizes.kernel
        self._across = offsets + (
            sizes.places * sizes.line_taps + line % sizes.lines * sizes.taps_across
        )
        places = (least(place + i, sizes.places - 1) for i in range(kind.places))
        self._along = [offsets + each * sizes.line_taps for each in places]
        self._padding = array(images.dtype, kind.vectors * lanes())
        self._padding.clear(kind.vectors * lanes())

    def sum(self, left: Value, column: Value, vectors: int, count: Value | None = None) -> None:
        """Fill `vectors` of `sums` from `column` on. Its first column is the channel `left`."""
        sizes, channel = self._sizes, left + column
        positions = itertools.product(range(self._kind.places), range(vectors))
        slots = [self.sums + (column + i * SUMS_STRIDE + v * lanes()) for i, v in positions]
        held = [Variable(zeros()) for _ in slots]

        def store() -> None:
            for slot, each in zip(slots, held, strict=True):
                slot.store(each.value)

        def add_taps(j: Value, first: Value | int, end: Value) -> None:
            line = self._image + (self._across[j] + channel)
            kernel = self._kernel + (j * sizes.line_taps * sizes.channels + channel)
            for k in loop(first, end):
                self._add_tap(held, line, k, kernel + k * sizes.channels, count)

        if not self._kind.is_long:
            for j in self._lines_met():
                add_taps(j, 0, sizes.line_taps)
            store()
            return
        store()
        for j in self._lines_met():
            for first in loop(0, sizes.line_taps, _MOST_TERMS):
                add_taps(j, first, least(first + _MOST_TERMS, sizes.line_taps))
                for slot, each in zip(slots, held, strict=True):
                    slot.store(slot.load(lanes()) + each.value)
                    each.value = zeros()

    def _lines_met(self) -> Iterator[Value]:
        for j in loop(0, self._sizes.taps_across):
            with when(self._across[j] >= 0):
                yield j

    def _add_tap(
        self, held: list[Variable], line: Pointer, tap: Value, kernel: Pointer, count: Value | None
    ) -> None:
        kind, vectors = self._kind, len(held) // self._kind.places
        weights = [read(kernel + v * lanes(), kind.kernel_dtype, count) for v in range(vectors)]
        for i, along in enumerate(self._along):
            address = select(along[tap] < 0, self._padding.address, (line + along[tap]).address)
            for v, weight in enumerate(weights):
                x = read(Pointer.at(address, line.dtype) + v * lanes(), kind.image_dtype, count)
                held[i * vectors + v].value = fma(x, weight, held[i * vectors + v].value)
