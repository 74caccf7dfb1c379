"""Printing from a program, if the environment variable `MODEL_LOG_LEVEL` asks for it.

It is read on import, and is one of `TRACE`, `DEBUG`, `INFO` (the default) and `WARN`. A call whose
`level` is lower adds nothing to the graph.
"""

import logging
import os
from typing import Any

import popxl
from popxl import ops

__all__ = ["print_tensor", "print_text"]

_LEVELS = ("TRACE", "DEBUG", "INFO", "WARN")


def _read_threshold() -> str:
    level = os.environ.get("MODEL_LOG_LEVEL") or "INFO"
    if level in _LEVELS:
        return level
    logging.getLogger(__name__).warning(
        f"MODEL_LOG_LEVEL is {level!r}, which is not one of {', '.join(_LEVELS)}. Using INFO."
    )
    return "INFO"


_THRESHOLD = _read_threshold()


def _is_active(level: str) -> bool:
    if level not in _LEVELS:
        raise KeyError(f"`level` is {level!r}, but must be one of {', '.join(_LEVELS)}.")
    return _LEVELS.index(level) >= _LEVELS.index(_THRESHOLD)


def print_tensor(t: popxl.Tensor, *args: Any, level: str = "DEBUG", **kwargs: Any) -> popxl.Tensor:
    """Return `popxl.ops.print_tensor(t, ...)` if `level` is high enough, and otherwise `t`."""
    return ops.print_tensor(t, *args, **kwargs) if _is_active(level) else t


def print_text(text: str, num: popxl.Tensor | None = None, level: str = "DEBUG") -> None:
    """Print `text`, and `num` if it is given, when the program gets here."""
    if _is_active(level):
        ops.print_tensor(popxl.constant([]) if num is None else num, text)
