"""Converting one value, from a file, a dict or the command line, to the type of its field."""

import contextlib
import enum
import math
import numbers
import os
import re
import types
import typing
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

import yaml

from examples_utils.parsing._files import Unquoted

_TRUTH = dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True) | dict.fromkeys(
    ("false", "f", "no", "n", "off", "0"), False
)


def without_none(kind: Any) -> tuple[Any, bool]:
    """Return the type inside an `Optional`, or else `kind`, and whether it is optional."""
    members = typing.get_args(kind)
    if typing.get_origin(kind) in (typing.Union, types.UnionType) and types.NoneType in members:
        return (members[members[0] is types.NoneType] if len(members) == 2 else Any), True
    return kind, False


def is_sequence(kind: Any) -> bool:
    """Return whether `kind` is some type of tuple or list."""
    return (typing.get_origin(kind) or kind) in (tuple, list)


def convert(value: Any, kind: Any) -> Any:
    """Return `value` as a `kind`, or raise a ValueError whose text says what was expected."""
    kind, is_optional = without_none(kind)
    if is_optional and (value is None or (kind is not str and value in ("None", "none", "null"))):
        return None
    if is_sequence(kind):
        return _sequence(value, kind)
    if isinstance(kind, enum.EnumType):
        return _member(value, kind)
    if kind not in _SCALARS:
        return _untyped(value)
    parse, expected = _SCALARS[kind]
    if isinstance(value, bool) and kind is not bool:
        raise ValueError(expected)
    try:
        return parse(value)
    except (ValueError, TypeError, KeyError, ArithmeticError):
        raise ValueError(expected) from None


def _whole_number(value: Any) -> int:
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return int(value, 0)
        value = Decimal(value)  # Unlike a float, it reads `1e23` exactly.
    if not math.isfinite(value) or value != int(value):
        raise ValueError
    return int(value)


def _number(value: Any) -> float:
    # YAML spells infinity `.inf`.
    return float(re.sub(r"(?i)\.(inf|nan)$", r"\1", value) if isinstance(value, str) else value)


def _text(value: Any) -> str:
    if not isinstance(value, str | numbers.Number | os.PathLike):
        raise TypeError
    return str(value)


_SCALARS: dict[type, tuple[Callable[[Any], Any], str]] = {
    int: (_whole_number, "a whole number"),
    float: (_number, "a number, such as 0.5 or 5e-6"),
    str: (_text, "text"),
    bool: (lambda value: _TRUTH[str(value).lower()], "true or false"),
}


def _member(value: Any, kind: Any) -> enum.Enum:
    if isinstance(value, str) and value in kind.__members__:
        return kind[value]
    try:
        return kind(_untyped(value))
    except ValueError:
        raise ValueError(f"one of {', '.join(kind.__members__)}") from None


def _sequence(value: Any, kind: Any) -> Any:
    items = value if isinstance(value, list | tuple) else [value]
    container, kinds = typing.get_origin(kind) or kind, typing.get_args(kind) or (Any, ...)
    if container is list or kinds[-1] is ...:
        kinds = kinds[:1] * len(items)
    if len(kinds) != len(items):
        raise ValueError(f"a list of {len(kinds)} items")
    try:
        return container(map(convert, items, kinds))
    except ValueError as expected:
        raise ValueError(f"a list in which each item is {expected}") from None


def _untyped(value: Any) -> Any:
    """Return a copy of `value` as YAML would have read it."""
    if isinstance(value, Unquoted):
        return yaml.safe_load(str(value))
    if isinstance(value, Mapping):
        return {_untyped(key): _untyped(item) for key, item in value.items()}
    return list(map(_untyped, value)) if isinstance(value, list) else value
