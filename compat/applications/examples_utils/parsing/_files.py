"""Reading a YAML or JSON file of settings."""

import json
import logging
import os
from pathlib import Path
from typing import Any

import yaml

FilePath = str | os.PathLike[str]

_log = logging.getLogger(__name__)


class Unquoted(str):
    """Text that YAML would take for a number, a truth value or a date.

    The field's type decides instead, so that a folder called `1.10` or `no` keeps its name, and
    `010` is ten.
    """


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    place = f"{key.start_mark.name}, line {key.start_mark.line + 1}"
                    _log.warning(f"{place}: `{key.value}` is given again, and replaces the first.")
                seen.add(key.value)
        return node


for _kind in ("bool", "int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", lambda _, node: Unquoted(node.value))


def read(path: FilePath) -> Any:
    """Return the content of a file, which is YAML unless its name ends in `.json`."""
    path = Path(path).expanduser()
    is_json = path.suffix.lower() == ".json"
    with path.open("rb") as file:
        try:
            return json.load(file) if is_json else yaml.load(file, _Loader)
        except (ValueError, yaml.YAMLError) as error:
            problem = f"{path} is not valid {'JSON' if is_json else 'YAML'}: {error}"
    if "\N{NO-BREAK SPACE}".encode() in path.read_bytes():
        problem += "\nIt has no-break spaces, which look like ordinary ones. Replace them."
    raise ValueError(problem)
