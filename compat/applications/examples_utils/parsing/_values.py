"""Converting one value, from a file, a dict or the command line, to the type of its field."""

import contextlib
import copy
import datetime
import enum
import os
import types
import typing
from typing import Any

_TRUTH = dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True)
_TRUTH |= dict.fromkeys(("false", "f", "no", "n", "off", "0"), False)
_EXPECTED = {int: "a whole number", float: "a number", bool: "true or false", str: "text in quotes"}


def without_none(kind: Any) -> tuple[Any, bool]:
    """Return the type inside an `Optional`, or else `kind`, and whether it is optional."""
    members = typing.get_args(kind)
    if len(members) == 2 and types.NoneType in members:
        return members[members[0] is types.NoneType], True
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
        items = value if isinstance(value, list | tuple) else [value]
        container, kinds = typing.get_origin(kind) or kind, typing.get_args(kind) or (Any, ...)
        kinds = kinds[:1] * len(items) if container is list or ... in kinds else kinds
        if len(kinds) != len(items):
            raise ValueError(f"a list of {len(kinds)} items")
        try:
            return container(map(convert, items, kinds))
        except ValueError as expected:
            raise ValueError(f"a list in which each item is {expected}") from None
    if isinstance(kind, enum.EnumType):
        members: Any = kind.__members__
        with contextlib.suppress(ValueError):
            return members[value] if isinstance(value, str) and value in members else kind(value)
        raise ValueError(f"one of {', '.join(members)}")
    if kind not in _EXPECTED:
        return copy.deepcopy(value)
    with contextlib.suppress(ValueError, TypeError, KeyError, OverflowError):
        if kind is bool:
            return _TRUTH[str(value).lower()]
        if not isinstance(value, bool):
            return _scalar(value, kind)
    raise ValueError(_EXPECTED[kind])


def _scalar(value: Any, kind: type) -> Any:
    # YAML has made 1.1 of `1.10`, so a float cannot be turned back into its text.
    if kind is str and not isinstance(value, str | int | datetime.date | os.PathLike):
        raise TypeError
    if kind is int:
        with contextlib.suppress(ValueError):
            return int(str(value))
        if not (value := float(value)).is_integer():
            raise ValueError
    return kind(value)
