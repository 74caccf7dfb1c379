"""The folder of compiled executables.

A `<hash>.popef` file is a header (magic, format version, the whole key, the payload's length and
SHA-256), then the payload. The hash is the key's first 8 bytes, in decimal. A payload is pickled
machine code, and the checksum guards against damage only. So nothing is loaded that another user
could have written. That is checked on open descriptors, because a path may be swapped meanwhile.
"""

import contextlib
import hashlib
import os
import re
import stat
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from popxl._base.atomic_file import replacing
from popxl._base.log import Logger

_MAGIC = b"POPXLEXE"
_VERSION = 1
_HEADER = struct.Struct("<8sI32sQ32s")
_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH

_log = Logger("session")


class _Header(NamedTuple):
    magic: bytes
    version: int
    key: bytes
    length: int
    checksum: bytes


def _hash_of(key: bytes) -> int:
    return int.from_bytes(key[:8], "big")


class CacheFile:
    """The place of one key in a cache folder. No failure to read or write it is an error.

    Attributes:
        is_usable: False once reading has shown that a file written there would never be loaded.
    """

    def __init__(self, folder: str | os.PathLike[str], key: bytes) -> None:
        self._folder, self._key = Path(os.path.expanduser(os.fsdecode(folder))), key
        self._path = self._folder / f"{_hash_of(key)}.popef"
        self._has_warned, self.is_usable = False, True

    def warn(self, problem: str) -> None:
        """Log a problem. One that follows from an earlier one is not worth a second warning."""
        (_log.info if self._has_warned else _log.warn)(problem)
        self._has_warned = True

    def read(self) -> tuple[Path, bytes] | None:
        """Return the file that holds this key and its verified payload, or None for a miss."""
        try:
            with self._trusted_folder() as folder:
                path = self._index(folder).get(_hash_of(self._key))
                payload = self._payload_of(path, folder) if path else None
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            self.warn(f"Could not use {self._folder} as the executable cache: {error}")
            self.is_usable = False
            return None
        return (path, payload) if path and payload else None

    def write(self, payload: bytes) -> None:
        """Store `payload`. Other processes see either the whole file or none of it."""
        checksum = hashlib.sha256(payload).digest()
        try:
            # Someone else may have made the folder during the compilation.
            self._folder.mkdir(0o777 & ~_OTHERS_WRITE, parents=True, exist_ok=True)
            with (
                self._trusted_folder(),
                replacing(self._path, withheld=_OTHERS_WRITE) as draft,
                draft.open("wb") as file,
            ):
                file.write(_HEADER.pack(_MAGIC, _VERSION, self._key, len(payload), checksum))
                file.write(payload)
        except (OSError, ValueError) as error:
            self.warn(f"Could not save the executable to {self._path}: {error}")

    @contextlib.contextmanager
    def _trusted_folder(self) -> Iterator[int]:
        descriptor = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            _require_trusted(descriptor)
            yield descriptor
        finally:
            os.close(descriptor)

    def _index(self, folder: int) -> dict[int, Path]:
        by_name, by_content = {}, {}
        for path in (self._folder / name for name in sorted(os.listdir(folder))):
            # One stray file that cannot be read must not hide the others.
            with contextlib.suppress(OSError):
                if not path.is_file():
                    continue
                if re.fullmatch(r"[0-9]+\.popef", path.name):
                    _log.info(f"PopEF file inferred to have hash {path.stem}: {path}")
                    by_name[int(path.stem)] = path
                else:
                    with _open_in(folder, path.name) as file:
                        if header := _read_header(file, path):
                            by_content[_hash_of(header.key)] = path
        return by_content | by_name

    def _payload_of(self, path: Path, folder: int) -> bytes | None:
        try:
            with _open_in(folder, path.name) as file:
                _require_trusted(file.fileno())
                return self._verified(file, path)
        except FileNotFoundError:
            return None
        except OSError as error:
            reason = "it is a symbolic link" if path.is_symlink() else error
            self.warn(f"Ignoring cache file {path}: {reason}")
            return None

    def _verified(self, file: BinaryIO, path: Path) -> bytes | None:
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


def _open_in(folder: int, name: str) -> BinaryIO:
    """Open a file of `folder` itself. A link could lead to a folder that has not been checked."""
    return open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=folder), "rb")


def _require_trusted(descriptor: int) -> None:
    status = os.fstat(descriptor)
    if status.st_uid not in (os.geteuid(), 0):
        raise PermissionError(f"it belongs to user {status.st_uid}, who could run code as you.")
    if status.st_mode & _OTHERS_WRITE:
        raise PermissionError(
            "other users can write it, and so run code as you. If none has, use `chmod go-w`."
        )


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
