"""Printing a tensor while the program runs."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from jax import Array

from popxl.core.gradient import Built
from popxl.core.ir import Node, Value
from popxl.core.op import define_op
from popxl.ops._choices import require_one_of
from popxl.ops._emit import check_operands, emit
from popxl.ops._numbers import as_int
from popxl.ops._print_style import PrintStyle
from popxl.ops._rules import same_as_input
from popxl.tensor import Tensor

__all__ = ["print_tensor"]

FloatFormat = Literal["auto", "fixed", "scientific", "none"]


def _show(array: np.ndarray, *, title: str, style: PrintStyle, **attrs: Any) -> None:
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
def _print_gradient_only(t: Array, *, title: str, style: PrintStyle, print_gradient: bool) -> Array:
    return t


_printing = replace(_print_gradient_only, name="print_tensor", show=_show)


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
    style = PrintStyle(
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
