"""The format of a checkpoint, and finding the tensors in a file or in Hugging Face's folders.

Our metadata adds the format's version, and each variable's dtype and CRC-32.
"""

import contextlib
import errno
import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors

from popxl import dtypes
from popxl._base.json_file import LARGEST_BYTES, parse_json, read_json
from popxl._base.mappings import Mapping
from popxl.core.op import Shape

VERSION = 1
VERSION_KEY, VARIABLES_KEY = "popxl_format", "popxl_variables"

_WHOLE_MODEL, _INDEX_SUFFIX = "model.safetensors", ".index.json"
_CHUNK_BYTES = 1 << 20
# PyTorch's usual float8 types. popxl has neither, so they can only be converted.
_FOREIGN_FLOATS = {"F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E5M2": ml_dtypes.float8_e5m2}

_Opener = Callable[[], contextlib.AbstractContextManager[BufferedReader]]


def bytes_of(array: np.ndarray) -> Any:
    """Return a flat view of the bytes of a contiguous array."""
    return array.reshape(-1).view(np.uint8)


def tensor_spec(dtype: dtypes.dtype, data: np.ndarray) -> safetensors.TensorSpec:
    """Describe `data` to the library."""
    shape = data.shape
    if dtype is dtypes.complex128:  # safetensors lacks this type, so pairs of floats stand in.
        dtype, shape = dtypes.float64, (*shape, 2)
    return safetensors.TensorSpec(
        dtype=dtype._native.name, shape=shape, data_ptr=data.ctypes.data, data_len=data.nbytes
    )


@functools.cache
def _dtype_names() -> dict[str, str]:
    """Return our name for each of the format's dtype codes."""
    known = [dtype for dtype in dtypes._BY_NAME.values() if dtype is not dtypes.complex128]
    return {tensor_spec(dtype, np.empty(0)).dtype: dtype.name for dtype in known}


@dataclass(frozen=True)
class Stored:
    """A tensor in a file. `dtype` is our name for it or, if we have none, the format's.

    Attributes:
        mapping: Gives the pages of the whole file, the same for all of its tensors.
    """

    dtype: str
    shape: Shape
    crc32: int | None
    opened: _Opener
    mapping: Callable[[], Mapping]
    span: range

    @property
    def native(self) -> np.dtype:
        """The NumPy type of the elements, unless they are of no type that can be loaded."""
        return np.dtype(_FOREIGN_FLOATS.get(self.dtype) or dtypes._BY_NAME[self.dtype]._native)

    @property
    def is_floating_point(self) -> bool:
        """Whether the elements are real floats of a type that can be converted."""
        ours = dtypes._BY_NAME.get(self.dtype)
        return ours.is_floating_point if ours else self.dtype in _FOREIGN_FLOATS

    def chunks(self) -> Iterator[bytes]:
        """Yield the data in small pieces of whole elements."""
        # The library's own reader copies a whole tensor, and knows no NumPy type for float8.
        with self.opened() as file:
            file.seek(self.span.start)
            for start in self.span[::_CHUNK_BYTES]:
                length = min(_CHUNK_BYTES, self.span.stop - start)
                if len(chunk := file.read(length)) != length:
                    raise OSError(f"{file.name} was cut short while it was being read.")
                yield chunk


def tensors_at(path: Path, files: contextlib.ExitStack) -> dict[str, Stored]:
    """Return the tensors of a file, an index of shards or a model's folder. `files` closes them."""
    if path.is_dir():
        path = _model_in(path)
    if not path.name.endswith(_INDEX_SUFFIX):
        # It stays open, so a save that replaces it meanwhile does no harm.
        file = files.enter_context(_open_checked(path))
        return _tensors_in(file, lambda: contextlib.nullcontext(file))
    shard_of = _read_index(path)
    names = dict.fromkeys(shard_of.values())
    if absent := [name for name in names if not (path.parent / name).exists()]:
        problem = f"The folder lacks {len(absent)} of the {len(names)} shards in {path.name}, first"
        raise FileNotFoundError(errno.ENOENT, problem, str(path.parent / absent[0]))
    shards = {name: _tensors_in_shard(path.parent / name) for name in names}
    for key, name in shard_of.items():
        if key not in shards[name]:
            raise ValueError(
                f"{path} places '{key}' in {name}, which does not hold it. The shards may be from "
                "another version of the model."
            )
    return {key: shards[name][key] for key, name in shard_of.items()}


def _model_in(folder: Path) -> Path:
    for name in (_WHOLE_MODEL, _WHOLE_MODEL + _INDEX_SUFFIX):
        if (folder / name).exists():
            return folder / name
    others = [*folder.glob(f"*.safetensors{_INDEX_SUFFIX}"), *sorted(folder.glob("*.safetensors"))]
    advice = f"Name a file, such as {others[0].name}" if others else "Only safetensors can be read"
    problem = f"The folder has neither {_WHOLE_MODEL} nor {_WHOLE_MODEL}{_INDEX_SUFFIX}. {advice}"
    raise IsADirectoryError(errno.EISDIR, problem, str(folder))


def _read_index(path: Path) -> dict[str, str]:
    """Return the name of the shard that holds each tensor."""
    index = read_json(path, object_pairs_hook=_without_conflicts)
    shard_of = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(shard_of, dict):
        raise ValueError(f'{path} has no "weight_map" from the names of tensors to their files.')
    for key, name in shard_of.items():
        if not isinstance(name, str) or name in ("", "..") or Path(name).name != name:
            raise ValueError(f"{path} places '{key}' in {name!r}, which is no file beside it.")
    return shard_of


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found and found[key] != value:
            raise ValueError(f"it gives '{key}' twice, with different values")
        found[key] = value
    return found


def _tensors_in_shard(path: Path) -> dict[str, Stored]:
    """Return what a shard holds, and close it: there may be more shards than descriptors."""
    with _open_checked(path) as file:
        return _tensors_in(file, functools.partial(_reopened, path, _identity(file)))


@contextlib.contextmanager
def _reopened(path: Path, identity: tuple[int, ...]) -> Iterator[BufferedReader]:
    with path.open("rb") as file:
        if _identity(file) != identity:
            raise OSError(f"{path} was replaced while it was being read.")
        yield file


def _identity(file: BufferedReader) -> tuple[int, ...]:
    status = os.fstat(file.fileno())
    return status.st_ino, status.st_size, status.st_mtime_ns


@contextlib.contextmanager
def _open_checked(path: Path) -> Iterator[BufferedReader]:
    """Open a file whose header the library has found to agree with itself and with the size."""
    while True:
        with path.open("rb") as file:
            with _damage_reported(path):
                if _header_length(file) > LARGEST_BYTES:
                    raise ValueError(f"its header claims over {LARGEST_BYTES >> 20} MiB")
                with safetensors.safe_open(path, "numpy"):
                    pass
            # The library opens the file by name, and a save may have replaced it in between.
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                yield file
                return


def _header_length(file: BufferedReader) -> int:
    file.seek(0)
    return int.from_bytes(file.read(8), "little")


@contextlib.contextmanager
def _damage_reported(path: object) -> Iterator[None]:
    try:
        yield
    except (safetensors.SafetensorError, ValueError, LookupError, TypeError, OverflowError) as e:
        raise ValueError(f"{path} is damaged, or is no safetensors file: {e!r}") from None


def _tensors_in(file: BufferedReader, opened: _Opener) -> dict[str, Stored]:
    """Return what one file holds, in the order of its data. `opened` gives that file later."""

    @functools.cache
    def mapping() -> Mapping:
        with opened() as again:
            return Mapping.for_reading(again)

    with _damage_reported(file.name):
        length = _header_length(file)
        header = parse_json(file.read(length))
        metadata = header.pop("__metadata__", None) or {}
        version = int(metadata.get(VERSION_KEY, VERSION))
        if version <= VERSION:
            facts = parse_json(metadata[VARIABLES_KEY]) if VERSION_KEY in metadata else None
            keys = sorted(header, key=lambda key: header[key]["data_offsets"])
            return {
                k: _stored(header[k], facts and facts[k], opened, mapping, 8 + length) for k in keys
            }
    raise ValueError(
        f"{file.name} has format version {version}, but this popxl reads only up to {VERSION}. "
        "Upgrade popxl."
    )


def _stored(
    entry: Any, facts: Any, opened: _Opener, mapping: Callable[[], Mapping], data_start: int
) -> Stored:
    dtype, shape = _dtype_names().get(entry["dtype"], entry["dtype"]), tuple(entry["shape"])
    if facts and (facts["dtype"], dtype, shape[-1:]) == ("complex128", "float64", (2,)):
        dtype, shape = "complex128", shape[:-1]
    span = range(*(data_start + offset for offset in entry["data_offsets"]))
    return Stored(dtype, shape, int(facts["crc32"]) if facts else None, opened, mapping, span)
