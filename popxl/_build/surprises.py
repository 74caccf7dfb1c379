"""Warnings for where PopXL's rules give a value that the program's author hardly meant."""

import dis
import numbers
import sys
import warnings
import weakref
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import numpy as np

from popxl import dtypes
from popxl._base.host_data import as_array
from popxl.context import get_current_context
from popxl.core.ir import Kind, Program, Value
from popxl.errors import SurprisingValueWarning

# Even float16 holds numbers between these magnitudes, and float8 is never warned about.
_SMALL, _LARGE = 1e-7, 6e4


@dataclass
class _History:
    """What has happened while one Ir was built.

    Attributes:
        warned: The file, line and topic of each warning.
        comparisons: The line of the last `==` or `!=` on a Tensor that gave True, and False.
    """

    warned: set[tuple[str, int, str]] = field(default_factory=set)
    comparisons: dict[bool, int] = field(default_factory=dict)


_histories: weakref.WeakKeyDictionary[Program, _History] = weakref.WeakKeyDictionary()


def _history(program: Program) -> _History:
    return _histories.setdefault(program, _History())


def _warn(program: Program, topic: str, message: str) -> None:
    """Warn at the user's line, unless that line has had a warning on `topic` for this Ir."""
    origin, warned = get_current_context()._origin(), _history(program).warned
    if (origin.file, origin.line, topic) in warned:
        return
    warned.add((origin.file, origin.line, topic))
    frame, level = sys._getframe(), 1
    while frame.f_code.co_filename != origin.file and frame.f_back:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, SurprisingValueWarning, stacklevel=level)


def warn_unless_held(data: Any, dtype: dtypes.dtype, name: str = "The operand") -> None:
    """Warn if converting host `data` to `dtype` does more than round it to a nearby float."""
    is_ordinary = type(data) in (int, float) and (data == 0 or _SMALL <= abs(data) <= _LARGE)
    if is_ordinary and dtype.is_floating_point:
        return  # Most calls end here, and NumPy would take as long as adding the op.
    given = as_array(data)
    if dtype._is_float8 or not np.can_cast(given.dtype, np.float64):
        return
    with np.errstate(all="ignore"):
        held = given.astype(dtype._native)
        if not (dtype.is_floating_point or dtype.is_complex):
            lost = held != given
        elif held.any():
            # Beside larger elements, one that becomes 0 has only been rounded.
            lost = np.isfinite(given) & ~np.isfinite(held)
        else:
            lost = given != 0
    if lost.any():
        _warn(
            get_current_context().graph._body.program,
            "number",
            f"{name} {given[lost][0]} becomes {held[lost][0]}, because it is converted to "
            f"{dtype.name}, which cannot hold it. Use a number that fits, or `ops.cast` the tensor "
            "to a wider type first.",
        )


def note_comparison(value: Value, other: object, result: bool, caller: FrameType | None) -> None:
    """Remember the result of `==` or `!=` on a Tensor, if it may be meant as a mask."""
    is_operand = isinstance(other, numbers.Number) or hasattr(other, "shape")
    if is_operand and caller and _keeps_a_comparison(caller):
        _history(value.body.program).comparisons[result] = caller.f_lineno


def _keeps_a_comparison(frame: FrameType) -> bool:
    """Whether `frame` is at an `==` or `!=` that is no condition, rather than at a search."""
    code = frame.f_code.co_code
    names = (dis.opname[code[i]] for i in range(frame.f_lasti, len(code), 2))
    steps = (name for name in names if name not in ("CACHE", "EXTENDED_ARG"))
    return next(steps) == "COMPARE_OP" and "_IF_" not in next(steps)


def warn_if_comparison(data: Any) -> None:
    """Warn if `data` is a Python bool that a comparison of a Tensor has given."""
    if not isinstance(data, bool):
        return
    program = get_current_context().graph._body.program
    if line := _history(program).comparisons.pop(data, None):
        _warn(
            program,
            "comparison",
            f"The operand is the Python bool {data}, as the `==` or `!=` on line {line} gives. On a "
            "Tensor those compare identity, not elements. Use `ops.equal(a, b)` or "
            "`~ops.equal(a, b)`.",
        )


def warn_of_flattening(op: str, value: Value, axes: str, instead: str) -> None:
    """Warn that an op works over several axes together, where NumPy and PyTorch would take one."""
    _warn(
        value.body.program,
        "flattening",
        f"As in PopXL, `{op}` of {value} works over {axes} together. Pass `flatten=False` for "
        f"{instead} alone, or `flatten=True` if that is meant.",
    )


def warn_of_zero_gradient(value: Value) -> None:
    """Warn that a differentiated function uses a parameter itself, and not its argument."""
    _warn(
        value.body.program,
        "gradient",
        f"The gradient of '{value.name}' is zero, because the function closes over that tensor, "
        "which makes it a constant. Read it from the function's first argument instead.",
    )


def warn_if_not_updated(value: Value, symbol: str) -> None:
    """Warn if an augmented assignment rebinds the name of a tensor that is there to be updated."""
    if value.is_updatable:
        _warn(
            value.body.program,
            "assignment",
            f"`{symbol}=` does not update '{value.name}': it binds the Python name to a new tensor. "
            "To update it, use `ops.var_updates.copy_var_update_`; to make a new tensor, write "
            f"`a = a {symbol} b`.",
        )
