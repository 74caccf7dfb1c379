"""How `print_tensor` lays out an array."""

import math
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

# Stands for the separator until the brackets have been replaced, since it may be one of them.
_SEPARATOR = "\0"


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
        # The first pass only finds out which elements are shown.
        shown: list[Any] = []
        self._lay_out(title, array, lambda x: shown.append(x) or "")  # type: ignore[func-returns-value]
        notation = self._notation(shown) if array.dtype.kind in "fc" else "none"
        width = max((len(self._text(x, notation)) for x in shown), default=0) if self.digits else 0
        values = self._lay_out(title, array, lambda x: self._text(x, notation).rjust(width))
        marks = {"[": self.open_bracket, "]": self.close_bracket, _SEPARATOR: self.separator}
        lines = f"{title}: {values.translate(str.maketrans(marks))}".splitlines()
        return "\n".join(line.rstrip(" ") for line in lines)

    def _lay_out(self, title: str, array: np.ndarray, text: Any) -> str:
        return np.array2string(
            array,
            max_line_width=self.max_line_width or sys.maxsize,
            separator=_SEPARATOR,
            prefix=f"{title}: ",
            formatter={"all": text},
            threshold=self.summarise_threshold or sys.maxsize,
            edgeitems=max(self.edge_items, 1),
            legacy=False,
        )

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
