"""The products of an attention, between a few rows and a block of tokens."""

from typing import NamedTuple

import numpy as np

from popxl.targets.cpu.native.attention.rows import ABSENT
from popxl.targets.cpu.native.builder import (
    FLOAT,
    Number,
    Pointer,
    Value,
    Variable,
    constant,
    least,
    loop,
    module,
    routine,
    shuffle,
    when,
)
from popxl.targets.cpu.native.prefetches import CACHE_LINE
from popxl.targets.cpu.native.vectors import (
    fma,
    for_each_vector,
    lanes,
    read,
    tile_products,
    total,
    totals,
    transposed,
    zeros,
)

TILE_ROWS = 6
_KEYS_AT_ONCE, _AHEAD_KEYS = 4, 16


class Tokens(NamedTuple):
    """Rows of `depth` elements each, which are `stride` elements apart."""

    first: Pointer
    stride: Number
    depth: int
    dtype: np.dtype = FLOAT

    def __add__(self, tokens: Number) -> "Tokens":  # type: ignore[override]
        return self._replace(first=self.first + tokens * self.stride)


def whole_vectors(length: int, lanes: int) -> int:
    """Return `length`, rounded up."""
    return length + -length % lanes


def panel_width() -> int:
    """Return the columns of a tile of registers."""
    return module().isa.registers // 8 * lanes()


def widen(tokens: Tokens, count: Number, target: Pointer) -> Tokens:
    """Copy some tokens as float32, in whole vectors."""
    width = whole_vectors(tokens.depth, lanes())
    for i in loop(0, count):
        source, row = (tokens + i).first, target + i * width
        for_each_vector(
            tokens.depth, lambda k, rest: (row + k).store(read(source + k, tokens.dtype, rest))
        )
    return Tokens(target, width, width)


def transpose(tokens: Tokens, count: Value, panels: Pointer) -> None:
    """Copy some tokens as the columns of panels. The last is repeated to fill its panel."""
    width, size = panel_width(), whole_vectors(tokens.depth, lanes()) * panel_width()
    for first in loop(0, (count + width - 1) // width * width, lanes()):
        sources = [(tokens + least(first + i, count - 1)).first for i in range(lanes())]
        panel = panels + (first // width * size + first % width)

        def square(k: Value, rest: Value | None) -> None:
            for i, row in enumerate(transposed([read(x + k, tokens.dtype, rest) for x in sources])):
                (panel + (k + i) * width).store(row)

        for_each_vector(tokens.depth, square)


@routine
def times_panels(
    rows: Pointer, panels: Pointer, count: Value, scores: Pointer, *, depth: int, stride: int
) -> None:
    """Write the products of a tile of widened rows with the first `count` columns of `panels`."""
    width, padded = panel_width(), whole_vectors(depth, lanes())
    for first in loop(0, count, width):
        starts, tile = (
            [rows + i * padded for i in range(TILE_ROWS)],
            [[zeros()] * (width // lanes())] * TILE_ROWS,
        )
        for i, row in enumerate(
            tile_products(tile, starts, 1, panels + first * padded, width, constant(depth))
        ):
            for v, x in enumerate(row):
                (scores + first + (i * stride + v * lanes())).store(x)


def times_tokens(
    rows: Pointer,
    height: int,
    keys: Tokens,
    count: Value,
    scores: Pointer,
    stride: int,
    later: Tokens,
) -> None:
    """Like `times_panels`, for so few rows that the keys are read where they lie.

    The `later` tokens, which go with the keys, are fetched meanwhile.
    """
    for first in loop(0, count, _KEYS_AT_ONCE):
        numbers = [least(first + j, count - 1) for j in range(_KEYS_AT_ONCE)]
        for number in numbers:
            for tokens in keys + (number + _AHEAD_KEYS), later + number:
                for at in range(0, tokens.depth, CACHE_LINE // tokens.dtype.itemsize):
                    (tokens.first + at).prefetch(is_for_later=tokens.first is not keys.first)
        sources, sums = (
            [(keys + number).first for number in numbers],
            [Variable(zeros()) for _ in range(height * _KEYS_AT_ONCE)],
        )
        for k in loop(0, keys.depth, lanes()):
            factors = [(rows + i * keys.depth + k).load(lanes()) for i in range(height)]
            for j, source in enumerate(sources):
                key = read(source + k, keys.dtype)
                for factor, each in zip(factors, sums[j::_KEYS_AT_ONCE], strict=True):
                    each.value = fma(factor, key, each.value)
        vectors = [each.value for each in sums] + [zeros()] * (-len(sums) % lanes())
        for i in range(height):
            square, lane = divmod(i * _KEYS_AT_ONCE, lanes())
            x = totals(vectors[square * lanes() :][: lanes()])
            (scores + first + i * stride).store(shuffle(x, x, range(lane, lane + _KEYS_AT_ONCE)))


def mix(
    sums: Pointer,
    height: int,
    weights: Pointer,
    steps: tuple[int, int],
    tokens: Tokens,
    count: Value,
    hides: bool,
) -> None:
    """Add `weights @ tokens` to `height` rows. `steps` lead to the weights' next row and column."""
    static = {
        "height": height,
        "steps": steps,
        "width": tokens.depth,
        "dtype": tokens.dtype,
        "hides": hides,
    }
    _mix(sums, weights, tokens.first, tokens.stride, count, **static)


@routine
def _mix(
    sums: Pointer,
    weights: Pointer,
    first: Pointer,
    stride: Value,
    count: Value,
    *,
    height: int,
    steps: tuple[int, int],
    width: int,
    dtype: np.dtype,
    hides: bool,
) -> None:
    rows = [weights + i * steps[0] for i in range(height)]
    most = min(module().isa.registers * 3 // 4 // height, width // lanes(), 8) * lanes()

    def add(left: Number, vectors: int) -> None:
        tile = tile_products(
            [[zeros()] * vectors] * height, rows, steps[1], first + left, stride, count, dtype=dtype
        )
        is_spoilt = constant(False, bool)
        if hides:
            is_spoilt = (
                everything := total(sum((x for row in tile for x in row), zeros()))
            ) != everything
        with when(~is_spoilt):
            for i, row in enumerate(tile):
                for v, x in enumerate(row):
                    at = sums + left + (i * width + v * lanes())
                    at.store(at.load(lanes()) + x)
        with when(is_spoilt):
            add_what_is_there(left, vectors)

    def add_what_is_there(left: Number, vectors: int) -> None:
        for i in loop(0, height):
            for k in loop(0, count):
                weight = weights[i * steps[0] + k * steps[1]]
                with when(weight.view(np.uint32) != np.float32(ABSENT).view(np.uint32)):
                    for column in loop(left, left + vectors * lanes(), lanes()):
                        at = sums + (i * width + column)
                        at.store(
                            fma(
                                weight, read(first + (k * stride + column), dtype), at.load(lanes())
                            )
                        )

    for left in loop(0, width - width % most, most):
        add(left, most // lanes())
    if width % most:
        add(width - width % most, width % most // lanes())
