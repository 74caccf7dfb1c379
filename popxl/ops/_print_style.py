"""How `print_tensor` lays out an array."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class PrintStyle:
    """The formatting arguments of `print_tensor`."""

    summarise_threshold: int
    edge_items: int
    max_line_width: int
    digits: int
    float_format: str
    separator: str
    open_bracket: str
    close_bracket: str

    def format(self, title: str, array: np.ndarray) -> str:
        """Return `<title>: <values>`."""
        if array.dtype.kind not in "biuc" and array.dtype.itemsize < 4:
            array = array.astype(np.float32)
        cut = self._cut_axes(array)
        for axis in cut:
            array = np.delete(array, slice(self.edge_items, -self.edge_items or None), axis)
        shown = list(array.flat)
        notation = self._notation(shown) if array.dtype.kind in "fc" else "none"
        texts = [self._text(x, notation) for x in shown]
        width = max(map(len, texts), default=0) if self.digits else 0
        cells = np.array([text.rjust(width) for text in texts], object).reshape(array.shape)
        return f"{title}: {self._nested(cells, cut, axis=0, indent=len(title) + 3)}"

    def _cut_axes(self, array: np.ndarray) -> list[int]:
        """Return the axes of which only the edges are shown."""
        if not 0 < self.summarise_threshold < array.size:
            return []
        return [axis for axis, size in enumerate(array.shape) if size > 2 * self.edge_items]

    def _nested(self, cells: np.ndarray, cut: list[int], axis: int, indent: int) -> str:
        if not cells.ndim:
            return cells.item()
        items = [self._nested(cells[i, ...], cut, axis + 1, indent + 1) for i in range(len(cells))]
        if axis in cut:
            items.insert(self.edge_items, "...")
        lines = items if cells.ndim > 1 else self._wrapped(items, indent)
        line_break = self.separator.strip() + "\n" * max(cells.ndim - 1, 1) + " " * indent
        return self.open_bracket + line_break.join(lines) + self.close_bracket

    def _wrapped(self, items: list[str], indent: int) -> list[str]:
        """Join `items` into lines that leave room for the separator or bracket that ends them."""
        lines = items[:1]
        for item in items[1:]:
            if 0 < self.max_line_width < indent + len(lines[-1]) + len(item) + 2:
                lines.append(item)
            else:
                lines[-1] += self.separator + item
        return lines

    def _notation(self, shown: list[Any]) -> str:
        if not self.digits:
            return "none"
        if self.float_format != "auto":
            return self.float_format
        sizes = [float(abs(x)) for x in shown if x and np.isfinite(x)]
        exponents = [math.log10(size) for size in sizes]
        fits = all(-(self.digits // 2) <= exponent < self.digits for exponent in exponents)
        return "fixed" if fits else "scientific"

    def _text(self, x: Any, notation: str) -> str:
        if np.iscomplexobj(x):
            sign = "-" if np.signbit(x.imag) else "+"
            return f"{self._text(x.real, notation)}{sign}{self._text(abs(x.imag), notation)}j"
        if not isinstance(x, np.floating) or not self.digits:
            return str(x)
        if notation == "none":
            return f"{x:.{self.digits}g}"
        scientific = f"{x:.{self.digits - 1}e}"
        if notation == "scientific" or not np.isfinite(x):
            return scientific
        whole_digits = max(int(scientific.partition("e")[2]), 0) + 1
        return f"{x:.{max(self.digits - whole_digits, 0)}f}"
