"""Elementwise steps that a product applies to its results while they are still in the cache."""

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from popxl.targets.cpu.native.builder import BOOL, FLOAT, Pointer, Value, greatest, select
from popxl.targets.cpu.native.vectors import lanes, narrowed, read, widened
from popxl.xla.primitives import names


def _greater(a: Value, b: Value) -> Value:
    """Either order gives its second operand for a tie. 0.0 is greater than -0.0."""
    tie = (greatest(a, b).view(np.int32) & greatest(b, a).view(np.int32)).view(FLOAT)
    return select((a != a) | (b != b), a + b, tie)


def _lesser(a: Value, b: Value) -> Value:
    return -_greater(-a, -b)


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
        self,
        product: Value,
        arrays: Sequence[Pointer],
        row: Value,
        column: Value,
        width: Value,
        count: Value | None,
    ) -> None:
        """Finish a vector of a row, given the arrays of the sides and then that of the result."""
        values = [product]
        for side, data in zip(self.sides, arrays, strict=False):
            if side.varies_by_column:
                values.append(
                    read(
                        data + (row * width if side.varies_by_row else 0) + column,
                        side.dtype,
                        count,
                    )
                )
            else:
                values.append(
                    widened(data[row if side.varies_by_row else 0].spread(lanes()), side.dtype)
                )
        for name, operands, dtype in self.instructions:
            x = FORMULAS[name](*(values[i] for i in operands))
            is_exact = dtype in (BOOL, FLOAT) or name in _EXACT
            values.append(x if is_exact else widened(narrowed(x, dtype), dtype))
        result = narrowed(values[-1] if self.instructions else product, self.dtype, is_exact=True)
        (arrays[-1] + (row * width + column)).store(result, count)
