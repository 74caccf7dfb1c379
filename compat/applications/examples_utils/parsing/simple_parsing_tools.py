"""Settings as nested dataclasses, read from a file and from the command line.

Every leaf field, however deep, is the option `--<its name>`. The command line wins over the file,
and the file over the class's defaults.
"""

import argparse
import builtins
import collections
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from examples_utils.parsing._config import (
    C,
    Choice,
    Config,
    Values,
    checked,
    field_types,
    flag,
    instance,
    section_of,
)
from examples_utils.parsing._files import FilePath, read
from examples_utils.parsing._values import convert, is_sequence, without_none

__all__ = ["Choice", "Config", "flag", "parse_args_with_config_file", "parse_args_with_presets"]

_Keys = tuple[str, ...]


def parse_args_with_config_file(cls: type[C], argv: Iterable[str] | None = None) -> C:
    """Return a `cls` from `argv` (by default `sys.argv`), in which `--config` may name a file."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--config", metavar="PATH", help="a YAML file of settings")
    options = _Options(parser, cls)
    path = parser.parse_args(_as_list(argv)).config
    return options.applied_to({} if path is None else checked(cls, read(path), path))


def parse_args_with_presets(
    cls: type[C],
    config_file: FilePath,
    presets_key: str,
    default: str,
    custom_args: Callable[[argparse.ArgumentParser], object] | None = None,
    CLI_args: Iterable[str] | None = None,
) -> tuple[C, argparse.Namespace]:
    """Return a `cls` from the preset that `--config` names, and the other options.

    Args:
        cls: A dataclass that derives from `Config`.
        config_file: A YAML or JSON file.
        presets_key: The key in that file of a map from names to presets.
        default: The preset's name if `--config` is not given.
        custom_args: Adds further options to the parser.
        CLI_args: What to parse in place of `sys.argv`. Inside IPython, unknown options are ignored.
    """
    presets = _presets(config_file, presets_key)
    in_ipython = _in_ipython()
    # A notebook's kernel is started with `--f=<file>`, which is short for no option of ours.
    parser = argparse.ArgumentParser(allow_abbrev=not in_ipython or CLI_args is not None)
    parser.add_argument("--config", choices=presets, default=default, help="a preset's name")
    if custom_args is not None:
        custom_args(parser)
    options = _Options(parser, cls)
    argv = _as_list(CLI_args)
    args = parser.parse_known_args(argv)[0] if in_ipython else parser.parse_args(argv)
    if args.config not in presets:
        raise ValueError(
            f"{config_file}: `{presets_key}` has no preset {args.config!r}. Pass `--config` with "
            f"one of {', '.join(presets)}."
        )
    values = checked(cls, presets[args.config], config_file, presets_key, args.config)
    return options.applied_to(values), args


def _presets(path: FilePath, key: str) -> dict[str, Any]:
    if Path(path).suffix.lower() not in (".yml", ".yaml", ".json"):
        raise ValueError(f"{path} must be a .yml, .yaml or .json file.")
    content = read(path)
    if not isinstance(content, Mapping) or key not in content:
        found = list(content) if isinstance(content, Mapping) else []
        raise ValueError(f"{path}: `{key}` is missing. The file's keys are {found}.")
    if not isinstance(content[key], Mapping):
        raise ValueError(f"{path}: `{key}` is {content[key]!r}, but must map names to presets.")
    return {str(name): preset for name, preset in content[key].items()}


def _as_list(argv: Iterable[str] | None) -> list[str] | None:
    if argv is None:
        return None
    return shlex.split(argv) if isinstance(argv, str) else list(map(str, argv))


def _in_ipython() -> bool:
    getters = (
        getattr(place, "get_ipython", None) for place in (builtins, sys.modules.get("IPython"))
    )
    return hasattr(builtins, "__IPYTHON__") or any(get() is not None for get in getters if get)


class _Options:
    """The options for the leaves of a dataclass, and what the command line gave for them."""

    def __init__(self, parser: argparse.ArgumentParser, cls: type[Any]) -> None:
        self._cls, self._given = cls, dict[_Keys, Any]()
        kinds = dict(_leaves(cls))
        group = parser.add_argument_group(f"settings of {cls.__name__}")
        for keys, name in _option_names(kinds).items():
            kind, is_optional = without_none(kinds[keys])
            may_be_bare = kind is bool or is_optional
            group.add_argument(
                f"--{name}",
                action=self._action(keys, kinds[keys]),
                nargs="+" if is_sequence(kind) else "?" if may_be_bare else None,
                const=True if kind is bool else None,
                default=argparse.SUPPRESS,
                metavar="VALUE",
                help=".".join(keys),
            )

    def _action(self, keys: _Keys, kind: Any) -> type[argparse.Action]:
        given = self._given

        class Record(argparse.Action):
            def __call__(self, parser: Any, args: Any, text: Any, option: Any = None) -> None:
                try:
                    given[keys] = convert(text, kind)
                except ValueError as expected:
                    raise argparse.ArgumentError(self, f"{text!r} is not {expected}") from None

        return Record

    def applied_to(self, values: Values) -> Any:
        """Return the dataclass with `values`, overlaid by the command line."""
        for (*parents, name), value in self._given.items():
            section = values
            for parent in parents:
                section = section.setdefault(parent, {})
            section[name] = value
        return instance(self._cls, values)


def _leaves(cls: type[Any], *parents: str) -> Iterator[tuple[_Keys, Any]]:
    for name, kind in field_types(cls).items():
        if section := section_of(kind):
            yield from _leaves(section, *parents, name)
        else:
            yield (*parents, name), kind


def _option_names(leaves: Iterable[_Keys]) -> dict[_Keys, str]:
    """Name each leaf by the end of its path. Where names clash, the deeper leaves show more."""
    shown = dict.fromkeys(leaves, 1)
    while True:
        names = {keys: ".".join(keys[-count:]) for keys, count in shown.items()}
        sharers = collections.defaultdict(list)
        for keys in sorted(names, key=len):
            sharers[names[keys]].append(keys)
        clashes = [group for group in sharers.values() if len(group) > 1]
        if not clashes:
            return names
        for group in clashes:
            first_is_shallowest = len(group[0]) < len(group[1])
            for keys in group[1:] if first_is_shallowest else group:
                shown[keys] += 1
