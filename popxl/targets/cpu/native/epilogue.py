"""Elementwise steps that a product applies to its results while they are still in the cache."""

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from popxl.targets.cpu.native.builder import (
    BOOL,
    FLOAT,
    Pointer,
    Value,
    greatest,
    least,
    loop,
    select,
)
from popxl.targets.cpu.native.vectors import for_each_vector, lanes, narrowed, read, widened
from popxl.xla.primitives import names

Span = tuple[Value, Value]  # A start and a length.
# From a row and a column within a rectangle, and a `count` as in `Pointer.load`, to a vector.
Sums = Callable[[Value, Value, Value | None], Value]


def _greater(a: Value, b: Value) -> Value:
    """Either order gives its second operand for a tie. 0.0 is greater than -0.0."""
    tie = (greatest(a, b).view(np.int32) & greatest(b, a).view(np.int32)).view(FLOAT)
    return select((a != a) | (b != b), a + b, tie)


def _lesser(a: Value, b: Value) -> Value:
    """The bits of both orders together are -0.0 if either is, and NaN if either is."""
    return (least(a, b).view(np.int32) | least(b, a).view(np.int32)).view(FLOAT)


_OPERATORS = "add sub mul neg eq ne lt le gt ge"

# Each gives the same bits as XLA's own, so the steps need no fences here.
FORMULAS: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in names(_OPERATORS)},
    **dict.fromkeys(names("div"), operator.truediv),
    **dict.fromkeys(names("add_any"), operator.add),
    **dict(zip(names("max min"), (_greater, _lesser), strict=True)),
    **dict.fromkeys(names("clamp"), lambda low, x, high: _lesser(_greater(low, x), high)),
    **dict.fromkeys(names("select_n"), lambda is_second, one, other: select(is_second, other, one)),
    **dict.fromkeys(names("convert_element_type"), lambda x: x),
}
# These keep the magnitude of an operand, so their results need no rounding.
_EXACT = names("max min clamp select_n neg")


def sums_at(first: Pointer, stride: int) -> Sums:
    """Return the `Sums` that lie there, in rows that have room for whole vectors."""
    return lambda row, column, count: (first + (row * stride + column)).load(lanes())


class Side(NamedTuple):
    """A further operand. It is broadcast along the rows or columns unless it varies there."""

    dtype: np.dtype
    varies_by_row: bool
    varies_by_column: bool


class Instruction(NamedTuple):
    """One primitive. Its operands number the product as 0, then the sides, then earlier results."""

    name: str
    operands: tuple[int, ...]
    dtype: np.dtype


class Epilogue(NamedTuple):
    """What becomes of a float32 product. Its last instruction gives the kernel's result."""

    sides: tuple[Side, ...] = ()
    instructions: tuple[Instruction, ...] = ()

    @property
    def dtype(self) -> np.dtype:
        """That of the result."""
        return self.instructions[-1].dtype if self.instructions else FLOAT

    def store(
        self, sums: Sums, arrays: Sequence[Pointer], width: Value, rows: Span, columns: Span
    ) -> None:
        """Finish a rectangle, given the arrays of the sides and then that of the result."""
        (top, height), (left, length), positions = rows, columns, range(len(self.sides))

        def finish(j: Value, count: Value | None) -> None:
            def side(position: int, row: Value | int) -> Value:
                (dtype, _, varies_by_column), data = self.sides[position], arrays[position]
                if varies_by_column:
                    return read(data + (row * width + left + j), dtype, count)
                return widened(data[row].spread(lanes()), dtype)

            # LLVM could not tell that the stores leave these alone.
            shared = {k: side(k, 0) for k in positions if not self.sides[k].varies_by_row}
            for i in loop(0, height):
                sides = (shared[k] if k in shared else side(k, top + i) for k in positions)
                result = self._applied([sums(i, j, count), *sides])
                (arrays[-1] + ((top + i) * width + left + j)).store(result, count)

        for_each_vector(length, finish)

    def _applied(self, values: list[Value]) -> Value:
        for name, operands, dtype in self.instructions:
            x = FORMULAS[name](*(values[i] for i in operands))
            is_exact = dtype in (BOOL, FLOAT) or name in _EXACT
            values.append(x if is_exact else widened(narrowed(x, dtype), dtype))
        return narrowed(values[-1 if self.instructions else 0], self.dtype, is_exact=True)
