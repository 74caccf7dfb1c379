"""Reading a YAML or JSON file of settings, within limits that bound the time and the memory."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

import yaml

FilePath = str | os.PathLike[str]

_LARGEST_BYTES, _LARGEST_EXPANDED, _DEEPEST = 256 << 10, 1_000_000, 100


def read(path: FilePath) -> Any:
    """Return the content of a file, which is YAML unless its name ends in `.json`."""
    kind = "JSON" if Path(path).suffix.lower() == ".json" else "YAML"
    with Path(path).expanduser().open("rb") as file:
        data = file.read(_LARGEST_BYTES + 1)
    try:
        if len(data) > _LARGEST_BYTES:
            raise ValueError(f"it is larger than {_LARGEST_BYTES >> 10} KiB")
        with contextlib.suppress(RecursionError):
            if kind == "JSON":
                _measure(content := json.loads(data))
                return content
            # Nodes are measured, because loading already expands the merges.
            _measure(yaml.compose(text := data.decode("utf-8-sig"), yaml.SafeLoader))
            return yaml.safe_load(text)
        raise ValueError(f"it is nested more than {_DEEPEST} deep")
    except UnicodeError as error:
        raise ValueError(f"{path} cannot be decoded: {error}. Save it as UTF-8.") from None
    except Exception as error:  # A bad scalar such as `!!bool x` is not a YAMLError.
        hint = "\nIt has no-break spaces. Use ordinary ones." if b"\xc2\xa0" in data else ""
        raise ValueError(f"{path} is not valid {kind}: {error}{hint}") from None


def _measure(item: Any, depth: int = 0) -> int:
    """Return the characters and items in JSON data or a YAML node, with its aliases expanded."""
    value = item.value if isinstance(item, yaml.Node) else item
    if not isinstance(value, dict | list | tuple):
        return 1 + len(str(value))
    depth, size = depth + (not isinstance(value, tuple)), 1  # A tuple is a key and its value.
    if depth > _DEEPEST:
        raise RecursionError
    for part in value.values() if isinstance(value, dict) else value:
        if (size := size + _measure(part, depth)) > _LARGEST_EXPANDED:
            raise ValueError(f"its aliases expand to over {_LARGEST_EXPANDED:,} characters")
    return size
