"""Simplifying graphs, which the compiler here does unasked."""

from popxl import Ir

_LEVELS = ("no_patterns", "minimal", "default", "all")


def apply_pre_alias_patterns(ir: Ir, level: str = "default") -> None:
    """Check `level`, and leave `ir` as it is."""
    if level not in _LEVELS:
        raise KeyError(f"`level` is {level!r}, but must be one of {_LEVELS}.")
