"""Printing a tensor while the program runs."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from jax import Array

from popxl._build.emit import check_operands, emit
from popxl.core.gradient import Built
from popxl.core.ir import Node, Value
from popxl.core.op import define_op
from popxl.lowering.functionalise.printing import PRINTING_OPS, Printing
from popxl.ops._shared.choices import require_one_of
from popxl.ops._shared.numbers import as_int
from popxl.ops._shared.rules import same_as_input
from popxl.tensor import Tensor

__all__ = ["print_tensor"]


@dataclass(frozen=True)
class _PrintStyle:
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


FloatFormat = Literal["auto", "fixed", "scientific", "none"]


def _show(array: np.ndarray, *, title: str, style: _PrintStyle, **attrs: Any) -> None:
    text = style.format(title, np.asarray(array))
    sys.stderr.flush()
    # One write to the descriptor, so that the output of replicas does not interleave.
    with open(2, "wb", closefd=False) as stderr:
        stderr.write(f"{text}\n".encode(errors="backslashreplace"))


def _gradient(add: Callable[..., Any], node: Node, operand: int, grads: Sequence[Value]) -> Value:
    if not node.attrs["print_gradient"]:
        return grads[0]
    title, style = f"{node.attrs['title']}_gradient", node.attrs["style"]
    return add(_printing, grads[0], title=title, style=style, print_gradient=False)[0]


@define_op(infer=same_as_input, grad=Built(_gradient))
def _print_gradient_only(
    t: Array, *, title: str, style: _PrintStyle, print_gradient: bool
) -> Array:
    return t


_printing = replace(_print_gradient_only, name="print_tensor")
PRINTING_OPS.declare(Printing(_show, silent=replace(_printing)))(_printing)


def print_tensor(
    t: Tensor,
    title: str | None = None,
    print_self: bool = True,
    print_gradient: bool = False,
    summarise_threshold: int = 1000,
    edge_items: int = 3,
    max_line_width: int = 75,
    digits: int = 8,
    float_format: FloatFormat = "auto",
    separator: str = " ",
    open_bracket: str = "[",
    close_bracket: str = "]",
) -> Tensor:
    """Write `<title>: <values>` to standard error each time this op runs, and return a copy of `t`.

    Each replica prints its own values. A program that prints is not cached.

    Args:
        t: The tensor.
        title: By default `print_<name>`. If it is empty, the tensor's id.
        print_self: Whether to print `t`, even if the result is not used.
        print_gradient: Whether to print the gradient of the result, as `<title>_gradient`.
        summarise_threshold: With more elements than this, only the edges are shown. 0 shows all.
        edge_items: How many elements at each end of an axis a summary shows.
        max_line_width: Where lines wrap. 0 never wraps.
        digits: The number of digits in a float. 0 prints each element in full, and unaligned.
        float_format: `"fixed"`, `"scientific"`, `"auto"` for whichever suits the data, or
            `"none"` to decide for each element.
        separator: The character between elements.
        open_bracket: The character that starts an axis.
        close_bracket: The character that ends an axis.
    """
    check_operands(t=t)
    marks = {"separator": separator, "open_bracket": open_bracket, "close_bracket": close_bracket}
    for name, mark in marks.items():
        if not isinstance(mark, str) or len(mark) != 1:
            raise ValueError(f"`{name}` must be a single character, but is {mark!r}.")
    require_one_of("float_format", float_format, FloatFormat, KeyError)
    style = _PrintStyle(
        _count("summarise_threshold", summarise_threshold),
        _count("edge_items", edge_items),
        _count("max_line_width", max_line_width),
        _count("digits", digits),
        float_format,
        **marks,
    )
    title = f"print_{t.name}" if title is None else str(title) or t.id
    op = _printing if print_self else _print_gradient_only
    return emit(op, t, title=title, style=style, print_gradient=bool(print_gradient))


def _count(name: str, value: int) -> int:
    if as_int(name, value) < 0:
        raise ValueError(f"`{name}` cannot be negative, but is {value}.")
    return int(value)
