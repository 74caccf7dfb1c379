"""The folder of compiled executables.

A `<hash>.popef` file is a header (magic, format version, the whole key, the payload's length and
SHA-256), then the payload. The hash is the key's first 8 bytes, in decimal. A payload is machine
code, so the checksum guards against damage only: the folder must be trusted like source code.
"""

import contextlib
import hashlib
import os
import re
import struct
from pathlib import Path
from typing import BinaryIO, NamedTuple

from popxl._base.atomic_file import replacing
from popxl._base.log import Logger

_MAGIC = b"POPXLEXE"
_VERSION = 1
_HEADER = struct.Struct("<8sI32sQ32s")

_log = Logger("session")


class _Header(NamedTuple):
    magic: bytes
    version: int
    key: bytes
    length: int
    checksum: bytes


def _hash_of(key: bytes) -> int:
    return int.from_bytes(key[:8], "big")


class CacheEntry:
    """The place of one key in a cache folder. No failure to read or write it is an error."""

    def __init__(self, folder: str | os.PathLike[str], key: bytes) -> None:
        self._folder, self._key = Path(os.path.expanduser(os.fsdecode(folder))), key
        self._path = self._folder / f"{_hash_of(key)}.popef"
        self._has_warned = False

    def warn(self, problem: str) -> None:
        """Log a problem. One that follows from an earlier one is not worth a second warning."""
        (_log.info if self._has_warned else _log.warn)(problem)
        self._has_warned = True

    def read(self) -> tuple[Path, bytes] | None:
        """Return the file that holds this key and its verified payload, or None for a miss."""
        try:
            path = self._index().get(_hash_of(self._key))
            payload = self._payload_of(path) if path else None
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            self.warn(f"Could not use {self._folder} as the executable cache: {error}")
            return None
        return (path, payload) if path and payload else None

    def write(self, payload: bytes) -> None:
        """Store `payload`. Other processes see either the whole file or none of it."""
        checksum = hashlib.sha256(payload).digest()
        try:
            with replacing(self._path) as draft, draft.open("wb") as file:
                file.write(_HEADER.pack(_MAGIC, _VERSION, self._key, len(payload), checksum))
                file.write(payload)
        except (OSError, ValueError) as error:
            self.warn(f"Could not save the executable to {self._path}: {error}")

    def _index(self) -> dict[int, Path]:
        by_name, by_content = {}, {}
        for path in sorted(self._folder.iterdir()):
            # One stray file that cannot be read must not hide the others.
            with contextlib.suppress(OSError):
                if not path.is_file():
                    continue
                if re.fullmatch(r"[0-9]+\.popef", path.name):
                    _log.info(f"PopEF file inferred to have hash {path.stem}: {path}")
                    by_name[int(path.stem)] = path
                else:
                    with path.open("rb") as file:
                        if header := _read_header(file, path):
                            by_content[_hash_of(header.key)] = path
        return by_content | by_name

    def _payload_of(self, path: Path) -> bytes | None:
        with path.open("rb") as file:
            header = _read_header(file, path)
            if header is None:
                return None
            if header.key != self._key:
                self.warn(f"Cache file hash did not match the IR hash, so it is ignored: {path}")
                return None
            if os.fstat(file.fileno()).st_size == _HEADER.size + header.length:
                _preload(path)
                payload = file.read(header.length)
                if hashlib.sha256(payload).digest() == header.checksum:
                    return payload
        self.warn(f"Ignoring cache file because it is damaged: {path}")
        return None


def _read_header(file: BinaryIO, path: Path) -> _Header | None:
    raw = file.read(_HEADER.size)
    if len(raw) == _HEADER.size:
        header = _Header._make(_HEADER.unpack(raw))
        if (header.magic, header.version) == (_MAGIC, _VERSION):
            return header
    _log.info(f"Ignoring cache file because it does not contain a usable executable: {path}")
    return None


def _preload(path: Path) -> None:
    """Read the file through once, if asked to, which warms a slow network file system."""
    if os.environ.get("POPART_PRELOAD_POPEF") != "full-preload":
        return
    _log.debug(f"Performing preload of popef file {path}")
    try:
        with path.open("rb") as file:
            while file.read(1 << 22):
                pass
    except OSError as error:
        _log.warn(f"Could not preload {path}: {error}")
    else:
        _log.debug(f"Completed preload of popef file {path}")
