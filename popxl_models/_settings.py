"""Reading a model's small files, and refusing the settings in them that are not implemented."""

import contextlib
import json
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

LARGEST_FILE_BYTES, DEEPEST_JSON = 64 << 20, 100

Settings = dict[str, Any]


class InputError(ValueError):
    """A problem with a model's files, a setting or a prompt. Its message says how to mend it."""


def read_text(path: Path) -> str:
    """Return a file of UTF-8 without its byte order mark and carriage returns."""
    try:
        return path.read_text("utf-8-sig")
    except UnicodeError as error:
        raise InputError(f"'{path}' cannot be decoded: {error}. Save it as UTF-8.") from None


def read_bytes(path: Path) -> bytes:
    """Return the content of one of a model's files other than its weights."""
    if path.stat().st_size > LARGEST_FILE_BYTES:
        raise ValueError(f"it is larger than {LARGEST_FILE_BYTES >> 20} MiB")
    return path.read_bytes()


def read_json(path: Path) -> Settings:
    """Return the object in a file, unless its depth could exhaust the stack later on."""
    with contextlib.suppress(RecursionError):
        level = [content := json.loads(read_bytes(path))]
        if not isinstance(content, dict):
            raise ValueError("it must hold a JSON object")
        for _ in range(DEEPEST_JSON):
            items = chain.from_iterable(x.values() if type(x) is dict else x for x in level)
            level = [item for item in items if type(item) is dict or type(item) is list]
        if not level:
            return content
    raise ValueError(f"it is nested more than {DEEPEST_JSON} deep")


def refuse_others(
    settings: Settings,
    supported: Mapping[str, Any],
    where: str,
    way_out: str = "Remove it from a copy of the model.",
) -> None:
    """Refuse a setting that is there, and has neither null nor its value in `supported`."""
    for key, value in supported.items():
        if settings.get(key) not in (None, value):
            raise InputError(
                f"{where} has {key}={settings[key]!r}, which is not supported. {way_out}"
            )


def listed(names: list[str]) -> str:
    """Name the first few, for an error message."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
