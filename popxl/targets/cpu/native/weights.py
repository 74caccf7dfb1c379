"""How a product reads its matrix where it lies, whatever its elements are stored as.

A matrix is read along *lines*: its rows or its columns, whichever are contiguous.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from popxl.targets.cpu.native.builder import FLOAT, Number, Pointer, Value
from popxl.targets.cpu.native.library import as_stored
from popxl.targets.cpu.native.vectors import fma, lanes, read, widened

CACHE_LINE = 64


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
class Nibbles:
    """Four codes in each uint16, the first in its highest bits, for `code * scale + bias`.

    The extras are the scales and the biases, one for each `group` of a line. A group is whole
    blocks. A block decodes to a vector of each word's first codes, then one of the second, and so
    on.
    """

    dtype: np.dtype
    group: int
    bits: int = 4
    vectors: int = 4

    def line(self, matrix: Matrix, index: Value, stride: Value) -> Line:
        """See `Encoding`."""
        first = (matrix.number * matrix.sizes.width + index) * (stride // self.group)
        scales, biases = (extra + first for extra in matrix.extras)
        return _NibbleLine(matrix.data + index * (stride >> 1), scales, biases, self.group)


@dataclass(frozen=True)
class _NibbleLine:
    first: Pointer
    scales: Pointer
    biases: Pointer
    group: int

    def place(self, start: Number) -> Pointer:
        return self.first + (start >> 1 if isinstance(start, Value) else int(start) // 2)

    def vectors(self, start: Value, count: Value | None = None) -> list[Value]:
        words = self.place(start).of(np.uint16).load(lanes()).to(np.int32)
        group = (start.view(np.uint64) // self.group).view(np.int64)
        scale, bias = (each[group].spread(lanes()).to(FLOAT) for each in (self.scales, self.biases))
        return [fma(((words >> shift) & 15).to(FLOAT), scale, bias) for shift in (12, 8, 4, 0)]
