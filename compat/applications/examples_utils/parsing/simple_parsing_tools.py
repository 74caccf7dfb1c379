"""Settings as nested dataclasses, read from a file and from the command line.

Every leaf field, however deep, is the option `--<its name>`. The command line wins over the file,
and the file over the class's defaults.
"""

import argparse
import builtins
import collections
import dataclasses
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from examples_utils.parsing._config import C, Choice, Config, Keys, build, field_types, flag
from examples_utils.parsing._files import FilePath, read
from examples_utils.parsing._values import convert, is_sequence, without_none

__all__ = ["Choice", "Config", "flag", "parse_args_with_config_file", "parse_args_with_presets"]


def parse_args_with_config_file(cls: type[C], argv: Iterable[str] | None = None) -> C:
    """Return a `cls` from `argv` (by default `sys.argv`), in which `--config` may name a file."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--config", metavar="PATH", help="a YAML file of settings")
    args, options = _parse(parser, cls, argv, ignores_unknown=False)
    return build(cls, {} if args.config is None else read(args.config), args.config, (), options)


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
    if Path(config_file).suffix.lower() not in (".yml", ".yaml", ".json"):
        raise ValueError(f"{config_file} must be a .yml, .yaml or .json file.")
    content = read(config_file)
    if not isinstance(content, Mapping) or not isinstance(content.get(presets_key), Mapping):
        raise ValueError(f"{config_file}: `{presets_key}` must be a map from names to presets.")
    presets = {str(name): preset for name, preset in content[presets_key].items()}
    in_ipython = hasattr(builtins, "__IPYTHON__")
    # A notebook's kernel is started with `--f=<file>`, which is short for no option of ours.
    parser = argparse.ArgumentParser(allow_abbrev=not in_ipython or CLI_args is not None)
    parser.add_argument("--config", choices=presets, default=default, help="a preset's name")
    if custom_args is not None:
        custom_args(parser)
    args, options = _parse(parser, cls, CLI_args, ignores_unknown=in_ipython)
    if args.config not in presets:
        raise ValueError(f"{config_file} has no preset {args.config!r}, only {', '.join(presets)}.")
    at = (presets_key, args.config)
    options = {at + keys: value for keys, value in options.items()}
    return build(cls, presets[args.config], config_file, at, options), args


def _parse(
    parser: argparse.ArgumentParser, cls: type, argv: Iterable[str] | None, ignores_unknown: bool
) -> tuple[argparse.Namespace, dict[Keys, Any]]:
    """Return the options that `parser` has already, and those given for the leaves of `cls`."""
    kinds = dict(_leaves(cls))
    names = _option_names(kinds)
    for keys, name in names.items():
        kind, is_optional = without_none(kinds[keys])
        parser.add_argument(
            f"--{name}",
            dest=f"--{name}",  # No custom option has such a place in the namespace.
            nargs="+" if is_sequence(kind) else "?" if kind is bool or is_optional else None,
            const=True if kind is bool else None,
            default=argparse.SUPPRESS,
            metavar="VALUE",
            help=".".join(keys),
        )
    if argv is not None:
        argv = shlex.split(argv) if isinstance(argv, str) else list(map(str, argv))
    args = parser.parse_known_args(argv)[0] if ignores_unknown else parser.parse_args(argv)
    options = {}
    for keys, name in names.items():
        if f"--{name}" in args:
            try:
                options[keys] = convert(text := vars(args).pop(f"--{name}"), kinds[keys])
            except ValueError as expected:
                parser.error(f"argument --{name}: {text!r} is not {expected}")
    return args, options


def _leaves(cls: Any, *parents: str) -> Iterator[tuple[Keys, Any]]:
    for name, kind in field_types(cls).items():
        if dataclasses.is_dataclass(section := without_none(kind)[0]):
            yield from _leaves(section, *parents, name)
        else:
            yield (*parents, name), kind


def _option_names(leaves: Iterable[Keys]) -> dict[Keys, str]:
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
