"""How a product reads its matrix where it lies, whatever its elements are stored as.

A matrix is read along *lines*: its rows or its columns, whichever are contiguous.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from popxl.targets.cpu.native.builder import (
    FLOAT,
    Number,
    Pointer,
    Value,
    alike,
    call,
    constant,
    loop,
    module,
    shuffle,
)
from popxl.targets.cpu.native.library import as_stored
from popxl.targets.cpu.native.vectors import fma, for_each_vector, lanes, read, widened


class Line(Protocol):
    """One line of a matrix."""

    def place(self, start: Number) -> Pointer:
        """Return where its elements lie from `start` on."""

    def vectors(self, start: Value, count: Value | None = None) -> list[Value]:
        """Return a block of elements from `start` on. Those from `count` on are 0, and not read."""


class Encoding(Protocol):
    """A way to store a matrix. Its repr is part of a kernel's name."""

    @property
    def bits(self) -> int:
        """What an element takes."""

    @property
    def vectors(self) -> int:
        """How many a block of a line decodes to."""

    def line(self, matrix: "Matrix", index: Value, stride: Value) -> Line:
        """Return a line of `matrix`, given how many elements lie between two."""

    def for_each_block(self, length: Value, write: Callable[[Value, Any], None]) -> None:
        """Call `write(start, count)` for the blocks of part of a line, like `for_each_vector`."""


@dataclass(frozen=True)
class Matrix:
    """One matrix of a stack, inside a kernel.

    Attributes:
        number: Its position in the arrays `extras`, which its encoding needs beside `data`.
    """

    encoding: Encoding
    data: Pointer
    number: Value
    extras: Sequence[Pointer]
    sizes: Any

    def line(self, index: Value, stride: Value) -> Line:
        """See `Encoding.line`."""
        return self.encoding.line(self, index, stride)


@dataclass(frozen=True)
class Floats:
    """Elements of one float type."""

    dtype: np.dtype
    vectors: int = 1

    @property
    def bits(self) -> int:
        """See `Encoding`."""
        return 8 * self.dtype.itemsize

    def line(self, matrix: Matrix, index: Value, stride: Value) -> Line:
        """See `Encoding`."""
        return _FloatLine(matrix.data.of(as_stored(self.dtype)) + index * stride, self.dtype)

    def for_each_block(self, length: Value, write: Callable[[Value, Any], None]) -> None:
        """See `Encoding`."""
        for_each_vector(length, write)

    def element(self, matrix: Matrix, offset: Value) -> Value:
        """Return one element as float32."""
        return widened(matrix.data.of(as_stored(self.dtype))[offset], self.dtype)


@dataclass(frozen=True)
class _FloatLine:
    first: Pointer
    dtype: np.dtype

    def place(self, start: Number) -> Pointer:
        return (self.first + start).of(np.uint8)

    def vectors(self, start: Value, count: Value | None = None) -> list[Value]:
        return [read(self.first + start, self.dtype, count)]


@dataclass(frozen=True)
class Pairs:
    """A line of bfloat16, whose elements are taken two at a time as the bits of a float32."""

    line: Line

    def place(self, start: Number) -> Pointer:
        """See `Line`."""
        return self.line.place(start * 2)

    def vectors(self, start: Value, count: Value | None = None) -> list[Value]:
        """See `Line`."""
        return [self.place(start).of(FLOAT).load(lanes(), count)]


@dataclass(frozen=True)
class Nibbles:
    """Four codes in each uint16, the first in its highest bits, for `code * scale + bias`.

    The extras are the scales and the biases, of `dtype`: one for each `group` of a line. A group is
    whole blocks.
    """

    dtype: np.dtype
    group: int
    vectors: int
    bits: int = 4

    def line(self, matrix: Matrix, index: Value, stride: Value) -> Line:
        """See `Encoding`."""
        start = index * stride
        first = (matrix.number * matrix.sizes.depth * matrix.sizes.width + start) // self.group
        return _NibbleLine(self, matrix.data + (start >> 1), [x + first for x in matrix.extras])

    def for_each_block(self, length: Value, write: Callable[[Value, Any], None]) -> None:
        """See `Encoding`."""
        for start in loop(0, length, self.vectors * lanes()):
            write(start, None)


@dataclass(frozen=True)
class _NibbleLine:
    encoding: Nibbles
    first: Pointer
    factors: Sequence[Pointer]

    def place(self, start: Number) -> Pointer:
        return self.first + (alike(start)[0] >> 1)

    def vectors(self, start: Value, count: Value | None = None) -> list[Value]:
        group = (start.view(np.uint64) // self.encoding.group).view(np.int64)
        scale, bias = (widened(x[group].spread(lanes()), self.encoding.dtype) for x in self.factors)
        places = [self.place(start) + i * lanes() // 2 for i in range(self.encoding.vectors)]
        if lanes() == 16 and "avx512vbmi" in module().isa.features:
            table = fma(constant(range(16), FLOAT), scale, bias)
            return [_looked_up(table, place) for place in places]
        return [fma(_codes(place).to(FLOAT), scale, bias) for place in places]


def _first_bit(code: int) -> int:
    return code // 4 * 16 + 12 - code % 4 * 4


def _codes(place: Pointer) -> Value:
    """Each lane gets the word of its code, with as many of its neighbours as fit."""
    codes = min(lanes(), 8)
    shifts = [_first_bit(lane % codes) for lane in range(lanes())]
    packed = place.of(f"u{codes // 2}").load(lanes() // codes).to(np.uint32)
    packed = shuffle(packed, packed, [lane // codes for lane in range(lanes())])
    return (packed >> constant(shifts, np.uint32)).view(np.int32) & 15


def _looked_up(table: Value, place: Pointer) -> Value:
    """One instruction moves each code to the low bits of its lane, and another decodes it."""
    shifts = constant([_first_bit(byte // 4) for byte in range(64)], np.uint8)
    packed = place.of(np.uint64).load().spread(8).view(np.uint8)
    codes = call("llvm.x86.avx512.pmultishift.qb.512", packed, shifts, packed)
    return call("llvm.x86.avx512.permvar.sf.512", table, table, codes.view(np.int32))
