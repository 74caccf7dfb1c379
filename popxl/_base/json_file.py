"""Reading JSON within limits, so that no file exhausts the memory or the stack."""

import json
from pathlib import Path
from typing import Any

LARGEST_BYTES = 64 << 20
_DEEPEST = 100


def read_json(path: Path, **options: Any) -> Any:
    """Return what `json.loads` makes of a file, or raise a ValueError that names it."""
    with path.open("rb") as file:
        data = file.read(LARGEST_BYTES + 1)
    try:
        return parse_json(data, **options)
    except ValueError as error:
        raise ValueError(f"{path} is damaged, or is not JSON that popxl reads: {error}") from None


def parse_json(data: bytes | str, **options: Any) -> Any:
    """Return what `json.loads` does, or raise a ValueError."""
    if len(data) > LARGEST_BYTES:
        raise ValueError(f"it is larger than {LARGEST_BYTES >> 20} MiB")
    try:
        value = json.loads(data, **options)
        if not _is_too_deep(value):
            return value
    except RecursionError:
        pass
    except MemoryError:
        raise ValueError("it does not fit in memory") from None
    raise ValueError(f"it is nested more than {_DEEPEST} deep")


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(_DEEPEST + 1):
        containers = [x for x in level if isinstance(x, dict | list)]
        level = [item for x in containers for item in (x.values() if isinstance(x, dict) else x)]
    return bool(containers)
