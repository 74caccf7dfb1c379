"""Products in whole numbers, with the matrices of `popxl.quantize`.

A first stage rounds each *block* of 32 activations to int8. The second multiplies tiles of rows and
panels. An instruction multiplies the four codes that a column has in one word by four activations,
so a vector holds sums for as many columns as it holds floats. They are scaled after each block.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from popxl.quantization import GROUP_STEP, PANEL, RUN
from popxl.targets.cpu.native import isa, tasks
from popxl.targets.cpu.native.builder import (
    BYTE,
    FLOAT,
    Pointer,
    Value,
    Variable,
    call,
    constant,
    greatest,
    least,
    loop,
    module,
    select,
    shuffle,
)
from popxl.targets.cpu.native.entries import Located, origin
from popxl.targets.cpu.native.library import Stage, launch, words
from popxl.targets.cpu.native.prefetches import CACHE_LINE
from popxl.targets.cpu.native.vectors import (
    BFLOAT16,
    fma,
    keep_order,
    pinned,
    reduced,
    total,
    widened,
)
from popxl.targets.cpu.tuning import TUNING

_BLOCK = GROUP_STEP
# A rounded block has its bytes, its scale, and what makes up for the offset of the codes.
_SCALE, _CORRECTION, _BLOCK_BYTES = _BLOCK, _BLOCK + 4, _BLOCK + 8
_TILE_ROWS, _AHEAD_BYTES = 4, 1024
_CACHED_BYTES = 1 << 18  # Of the rows that a task multiplies by one panel after another.


class _Sizes(NamedTuple):
    """`count` products. A task takes `rows` rows and `strip` panels, or rounds `rounded` blocks."""

    count: Any
    height: Any
    blocks: Any
    blocks_in_group: Any
    panels: Any
    rounded: Any
    rows: Any
    strip: Any


class _Portable:
    """How codes multiply activations, in LLVM's own words.

    Attributes:
        offset: What `weights` adds to each code, so that it is unsigned.
    """

    def __init__(self, bits: int, lanes: int) -> None:
        self.bits, self.lanes, self.offset = bits, lanes, 1 << bits - 1

    def weights(self, codes: Value) -> list[Any]:
        """Return one or two runs for each column, as `added` takes them."""
        if self.bits == 8:
            return [codes ^ 0x80]
        return [codes & 15, (codes.view(np.uint16) >> 4).view(BYTE) & 15]

    def start(self, correction: Value) -> Value:
        """Return the sums of no terms."""
        return correction.spread(self.lanes)

    def added(self, sums: Value, weights: Any, activations: Value) -> Value:
        """Return the sums with four more terms each."""
        terms = (weights.to(np.int16) * activations.to(np.int16)).to(np.int32)
        return sum((shuffle(terms, terms, range(j, terms.lanes, RUN)) for j in range(RUN)), sums)

    def end(self, sums: Value, correction: Value) -> Value:
        """Return the sums of a block, as int32."""
        return sums


class _Vnni(_Portable):
    """One instruction does it."""

    def added(self, sums: Value, weights: Any, activations: Value) -> Value:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}"
        return call(name, sums, sums, weights, activations)


class _Avx2Nibbles(_Portable):
    """AVX2 adds pairs of products in int16. That holds those of a whole block of 4-bit codes."""

    def start(self, correction: Value) -> Value:
        return constant(0, np.int16, 2 * self.lanes)

    def added(self, sums: Value, weights: Any, activations: Value) -> Value:
        return pinned(sums + _pairs(weights, activations))

    def end(self, sums: Value, correction: Value) -> Value:
        return _fours(sums) + correction


class _Avx2Bytes(_Portable):
    """A pair of products with an offset could overflow, so the activations take the signs."""

    def __init__(self, bits: int, lanes: int) -> None:
        self.bits, self.lanes, self.offset = bits, lanes, 0

    def weights(self, codes: Value) -> list[Any]:
        signed = codes.view(np.int8)
        return [(select(signed < 0, -signed, signed), signed)]

    def start(self, correction: Value) -> Value:
        return constant(0, np.int32, self.lanes)

    def added(self, sums: Value, weights: Any, activations: Value) -> Value:
        magnitudes, signs = weights
        signed = call("llvm.x86.avx2.psign.b", activations, activations, signs)
        return pinned(sums + _fours(_pairs(magnitudes, signed)))


def _pairs(unsigned: Value, signed: Value) -> Value:
    return call("llvm.x86.avx2.pmadd.ub.sw", constant(0, np.int16, 16), unsigned, signed)


def _fours(pairs: Value) -> Value:
    ones = constant(1, np.int16, 16)
    return call("llvm.x86.avx2.pmadd.wd", constant(0, np.int32, 8), pairs, ones)


def _arithmetic(target: isa.Isa, bits: int) -> _Portable:
    if target.features & {"avx512vnni" if target.lanes == 16 else "avxvnni"}:
        return _Vnni(bits, target.lanes)
    if "avx2" in target.features:
        return (_Avx2Bytes if bits == 8 else _Avx2Nibbles)(bits, 8)
    return _Portable(bits, target.lanes)


def quantized_product(rows: Array, codes: Located, scales: Located) -> Array:
    """Return `(stack, height, width)` for float32 rows. The scales must fill whole panels."""
    (count, height, depth), (panels, runs, *_) = rows.shape, codes.shape
    bits, blocks = 8 * runs * RUN // depth, depth // _BLOCK
    tile_rows = -(-height // -(-height // _TILE_ROWS))
    target = isa.current()
    vectors = 4 if tile_rows <= 2 or target.registers > 16 else 2
    tile_panels = max(vectors * _arithmetic(target, bits).lanes // PANEL, 1)

    all_blocks = count * height * blocks
    rounded = tasks.part(all_blocks, tasks.wanted(rows.size * 4, TUNING.task_bytes), 1)
    work = count * panels * PANEL * depth * bits // 8 * -(-height // 2)
    wanted = tasks.wanted(work, TUNING.task_bytes) / count
    strip = tasks.part(panels, wanted, tile_panels)
    strips = -(-panels // strip)
    bands = max(wanted / strips, height * blocks * _BLOCK_BYTES / _CACHED_BYTES)
    band = tasks.part(height, bands, tile_rows)
    sizes = _Sizes(count, height, blocks, blocks // scales.shape[0], panels, rounded, band, strip)
    multiply = functools.partial(
        _multiply,
        bits=bits,
        tile=(tile_rows, tile_panels),
        by_address=(codes.is_by_address, scales.is_by_address),
    )
    stages = [
        Stage(functools.partial(_round, bits=bits), -(-all_blocks // rounded)),
        Stage(multiply, count * strips * -(-height // band)),
    ]
    results = [
        jax.ShapeDtypeStruct((count, height, panels * PANEL), FLOAT),
        jax.ShapeDtypeStruct((all_blocks, _BLOCK_BYTES), BYTE),
    ]
    table = words(codes.records, codes.starts, scales.records, 2 * scales.starts)
    return launch(stages, sizes, [rows, table, codes.data, scales.data], results)[0]


def _round(task: Value, sizes: _Sizes, rows: Pointer, *arrays: Pointer, bits: int) -> None:
    first = task * sizes.rounded
    for block in loop(
        first, least(first + sizes.rounded, sizes.count * sizes.height * sizes.blocks)
    ):
        x, room = (rows + block * _BLOCK).load(_BLOCK), arrays[-1] + block * _BLOCK_BYTES
        # As bits, a NaN is the largest of all. It reaches the result through the scale.
        peak = reduced(greatest, x.view(np.int32) & 0x7FFFFFFF).view(FLOAT)
        is_infinite = x.view(np.int32) & 0x7FFFFFFF == 0x7F800000
        share = select(is_infinite, least(greatest(x, -1), 1), x / select(peak > 0, peak, 1))
        # Adding 1.5 * 2**23 rounds to a whole number, and leaves it in the lowest bits.
        whole = fma(share, 127, 1.5 * 2**23).view(np.int32) - 0x4B400000
        room.of(np.int8).store(whole.to(np.int8))
        (room + _SCALE).of(FLOAT).store(peak / 127)
        offset = _arithmetic(module().isa, bits).offset
        (room + _CORRECTION).of(np.int32).store(total(whole) * -offset)


def _multiply(
    task: Value,
    sizes: _Sizes,
    *arrays: Pointer,
    bits: int,
    tile: tuple[int, int],
    by_address: tuple[bool, bool],
) -> None:
    _, table, *stored, result, rounded = arrays
    strips = (sizes.panels + sizes.strip - 1) // sizes.strip
    bands = (sizes.height + sizes.rows - 1) // sizes.rows
    position, left, top = task // (strips * bands), task % strips, task // strips % bands
    codes, scales = (
        origin(data, table[4 * position + 2 * i] if by_address[i] else None)
        + table[4 * position + 2 * i + 1]
        for i, data in enumerate(stored)
    )
    end, bottom = (
        least((left + 1) * sizes.strip, sizes.panels),
        least((top + 1) * sizes.rows, sizes.height),
    )
    height, width = tile
    panel_bytes = sizes.blocks * (_BLOCK * PANEL * bits // 8)
    for first in loop(left * sizes.strip, end, width):
        # Beyond the last panel or row, that one is computed again.
        panels = [least(first + j, end - 1) for j in range(width)]
        for row in loop(top * sizes.rows, bottom, height):
            rows = [position * sizes.height + least(row + i, bottom - 1) for i in range(height)]
            sums = _tile(
                _arithmetic(module().isa, bits),
                sizes,
                [rounded + i * sizes.blocks * _BLOCK_BYTES for i in rows],
                [codes + j * panel_bytes for j in panels],
                [scales.of(np.uint16) + j * PANEL for j in panels],
            )
            for i, vectors in zip(rows, sums, strict=True):
                for v, x in enumerate(vectors):
                    panel, column = divmod(v * x.lanes, PANEL)
                    (result + ((i * sizes.panels + panels[panel]) * PANEL + column)).store(x)


def _ahead(sizes: _Sizes, block: Value, block_bytes: int, rows: int, panels: int) -> Value:
    """Return how many bytes beyond a block of a panel lie the codes that are to be fetched now."""
    panel_bytes = sizes.blocks * block_bytes
    # After a panel's end comes the start of the next tile's, and not that of its neighbour.
    is_near_the_end = block * block_bytes + _AHEAD_BYTES >= panel_bytes
    streamed = _AHEAD_BYTES + select(is_near_the_end, panel_bytes * (panels - 1), 0)
    # While several tiles pass over the same panels, the next ones are on their way.
    return select(sizes.rows > rows, panel_bytes * panels, streamed)


def _tile(
    arithmetic: _Portable,
    sizes: _Sizes,
    rows: Sequence[Pointer],
    panels: Sequence[Pointer],
    scales: Sequence[Pointer],
) -> list[list[Value]]:
    """Return the products of some rounded rows with some panels, a list of vectors for each row."""
    lanes, lines = arithmetic.lanes, _BLOCK * arithmetic.bits // (8 * RUN)
    columns = range(0, PANEL, lanes)
    held = [[Variable(constant(0, FLOAT, lanes)) for _ in panels for _ in columns] for _ in rows]
    group, end_of_group = Variable(constant(0)), Variable(sizes.blocks_in_group)
    for number in loop(0, sizes.blocks):
        blocks = [row + number * _BLOCK_BYTES for row in rows]
        corrections = [(block + _CORRECTION).of(np.int32).load() for block in blocks]
        sums = [[arithmetic.start(x)] * len(held[0]) for x in corrections]
        ahead = _ahead(sizes, number, lines * CACHE_LINE, len(rows), len(panels))
        for line in range(lines):
            places = [panel + (number * lines + line) * CACHE_LINE for panel in panels]
            for place in places:
                (place + ahead).prefetch()
            codes = [(place + RUN * c).load(RUN * lanes) for place in places for c in columns]
            runs = [*zip(*map(arithmetic.weights, codes), strict=True)]
            for run, weights in enumerate(runs, line * len(runs)):
                for block, own in zip(blocks, sums, strict=True):
                    x = block.of(np.int32)[run].spread(lanes).view(np.int8)
                    own[:] = [arithmetic.added(y, w, x) for y, w in zip(own, weights, strict=True)]
                    keep_order()
        places = [first + group.value * sizes.panels * PANEL for first in scales]
        for place in places[:: CACHE_LINE // (BFLOAT16.itemsize * PANEL)]:
            (place + 2 * len(panels) * PANEL).prefetch()  # For the tile after the next.
        factors = [widened((place + c).load(lanes), BFLOAT16) for place in places for c in columns]
        for block, correction, own, totals in zip(blocks, corrections, sums, held, strict=True):
            scale = (block + _SCALE).of(FLOAT).load()
            for y, factor, each in zip(own, factors, totals, strict=True):
                each.value = fma(
                    arithmetic.end(y, correction).to(FLOAT), scale * factor, each.value
                )
        is_last = number + 1 == end_of_group.value
        group.value += is_last.to(np.int64)
        end_of_group.value += select(is_last, sizes.blocks_in_group, 0)
    return [[each.value for each in row] for row in held]
