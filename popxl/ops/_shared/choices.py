"""Checking the arguments that are one of a few strings."""

from typing import Any, get_args


def require_one_of(name: str, value: object, choices: Any, error: type = ValueError) -> None:
    """Raise unless the argument `name` is one of the strings of the `Literal` type `choices`."""
    if value not in get_args(choices):
        raise error(f"`{name}` is one of {', '.join(map(repr, get_args(choices)))}, not {value!r}.")
