"""Nested dataclasses of settings, and making them from plain data."""

import contextlib
import copy
import dataclasses
import enum
import logging
import os
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, Self, TypeVar

import yaml

from examples_utils.parsing._files import FilePath, read
from examples_utils.parsing._values import convert, without_none

C = TypeVar("C")
Keys = tuple[str, ...]  # The way to a field through its sections.

_log = logging.getLogger(__name__)


class Choice(enum.Enum):
    """The base of enums whose members are given by name, in files and on the command line."""


def flag(default: bool) -> Any:
    """Declare a `bool` field. Its option means True when it is given without a value."""
    return dataclasses.field(default=default)


class Config:
    """The base of dataclasses of settings. A subclass applies `@dataclass` itself."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # Only hashable objects may be defaults of fields, and `@dataclass` drops an inherited hash.
        if vars(cls).get("__hash__") is None:
            cls.__hash__ = object.__hash__  # type: ignore[method-assign]

    @classmethod
    def from_dict(cls, d: Mapping[str, Any]) -> Self:
        """Return the defaults, overlaid by `d`. An unknown key is dropped with a warning."""
        return build(cls, d, cls.__name__, (), {})

    @classmethod
    def load(cls, path: FilePath) -> Self:
        """Like `from_dict`, for the content of a YAML file."""
        return build(cls, read(path), path, (), {})

    def to_dict(self) -> dict[str, Any]:
        """Return nested plain data, with a `Choice` as its name and a tuple as a list."""
        return _plain(self)

    def dumps_yaml(self) -> str:
        """Return `to_dict()` as YAML, with sorted keys."""
        return yaml.safe_dump(self.to_dict())

    def dump_yaml(self, file: IO[str] | FilePath) -> None:
        """Write `dumps_yaml()` to an open text file, or to a path."""
        if isinstance(file, str | os.PathLike):
            Path(file).expanduser().write_text(self.dumps_yaml(), encoding="utf-8")
        else:
            file.write(self.dumps_yaml())


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {f.name: _plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def field_types(cls: Any) -> dict[str, Any]:
    """Return the type of each field that can be given. A default of None makes one optional."""
    hints = typing.get_type_hints(cls)
    return {
        f.name: hints[f.name] | None if f.default is None else hints[f.name]
        for f in dataclasses.fields(cls)
        if f.init
    }


def build(
    cls: type[C], data: Any, source: object, at: Keys, options: Mapping[Keys, Any], base: Any = None
) -> C:
    """Return a `cls` that is new at every level, from `data`, which is `at` a place in `source`.

    `options` win over `data`. What neither gives is as in `base`, or else in the class.
    """
    data, kinds, values = {} if data is None else data, field_types(cls), {}
    if not isinstance(data := _plain(data) if isinstance(data, Config) else data, Mapping):
        raise ValueError(
            f"{_place(source, at)} is {data!r:.80}, but must be a map of `name: value`."
        )
    for name in data:
        if name not in kinds:
            _log.warning(f"{_place(source, (*at, name))} is not a setting, so it is ignored.")
    for name, kind in kinds.items():
        keys, default = (*at, name), _default_of(cls, name) if base is None else getattr(base, name)
        section = without_none(kind)[0]
        is_given = data.get(name) is not None or any(k[: len(keys)] == keys for k in options)
        if dataclasses.is_dataclass(section) and (is_given or default is not None):
            inner: Any = type(default) if dataclasses.is_dataclass(default) else section
            values[name] = build(inner, data.get(name), source, keys, options, _if_changed(default))
        elif keys in options:
            values[name] = options[keys]
        elif name in data:
            try:
                values[name] = convert(data[name], kind)
            except ValueError as expected:
                problem = f"is {data[name]!r:.80}, but must be {expected}"
                raise ValueError(f"{_place(source, keys)} {problem}.") from None
        elif default is dataclasses.MISSING:
            raise ValueError(f"`{name}` of {cls.__name__} has no default, so it must be given.")
        else:
            values[name] = copy.copy(default)
    return cls(**values)


def _place(source: object, keys: Keys) -> str:
    return f"{source}: `{'.'.join(map(str, keys))}`" if keys else str(source)


def _if_changed(section: Any) -> Any:
    """Return a default section unless it is just `Section()`, whose derived fields are stale."""
    with contextlib.suppress(TypeError):
        if not dataclasses.is_dataclass(type(section)) or section == type(section)():
            return None
    return section


def _default_of(cls: Any, name: str) -> Any:
    field = cls.__dataclass_fields__[name]
    factory = field.default_factory
    return field.default if factory is dataclasses.MISSING else factory()
