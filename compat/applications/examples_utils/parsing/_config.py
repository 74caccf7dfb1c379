"""Nested dataclasses of settings, and making them from plain data."""

import contextlib
import copy
import dataclasses
import difflib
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
Values = dict[str, Any]  # The fields that were given, converted. A section's are nested.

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
        return instance(cls, checked(cls, d, cls.__name__))

    @classmethod
    def load(cls, path: FilePath) -> Self:
        """Like `from_dict`, for the content of a YAML file."""
        return instance(cls, checked(cls, read(path), path))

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


def section_of(kind: Any) -> Any:
    """Return the dataclass that a field of type `kind` holds, or None if the field is a leaf."""
    kind, _ = without_none(kind)
    return kind if dataclasses.is_dataclass(kind) else None


def checked(cls: Any, data: Any, source: object, *keys: str) -> Values:
    """Convert `data` for the fields of `cls`. Messages say that it is at `keys` in `source`."""
    if dataclasses.is_dataclass(data):
        data = _plain(data)
    if not isinstance(data, Mapping | None):
        what = f"`{'.'.join(keys)}`" if keys else "the content"
        raise ValueError(f"{source}: {what} is {data!r}, but must be a map of `name: value`.")
    kinds, values = field_types(cls), {}
    for name, value in (data or {}).items():
        key = ".".join([*keys, str(name)])
        if name not in kinds:
            similar = difflib.get_close_matches(str(name).lower(), kinds, 1)
            hint = f" Did you mean `{similar[0]}`?" if similar else ""
            _log.warning(f"{source}: `{key}` is not a setting, so {value!r} is ignored.{hint}")
        elif section := section_of(kinds[name]):
            if value is not None:
                values[name] = checked(section, value, source, key)
        else:
            try:
                values[name] = convert(value, kinds[name])
            except ValueError as expected:
                raise ValueError(
                    f"{source}: `{key}` is {value!r}, but must be {expected}."
                ) from None
    return values


def instance(cls: type[C], values: Values, base: C | None = None) -> C:
    """Return a `cls` that is new at every level. What `values` lacks is as in `base`, if given."""
    arguments = {}
    fields = {field.name: field for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
    for name, kind in field_types(cls).items():
        default = _default_of(fields[name]) if base is None else getattr(base, name)
        section = section_of(kind)
        if section and isinstance(default, section):
            arguments[name] = instance(type(default), values.get(name, {}), _if_changed(default))
        elif section and (name in values or default is dataclasses.MISSING):
            arguments[name] = instance(section, values.get(name, {}))
        elif name in values:
            arguments[name] = values[name]
        elif default is dataclasses.MISSING:
            raise ValueError(f"`{name}` of {cls.__name__} has no default, so it must be given.")
        else:
            arguments[name] = copy.copy(default)
    return cls(**arguments)


def _if_changed(section: C) -> C | None:
    """Return a default section unless it is just `Section()`, whose derived fields are stale."""
    with contextlib.suppress(TypeError):
        if section == type(section)():
            return None
    return section


def _default_of(field: dataclasses.Field[Any]) -> Any:
    factory = field.default_factory
    return field.default if factory is dataclasses.MISSING else factory()
