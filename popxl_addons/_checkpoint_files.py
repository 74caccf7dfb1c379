"""The files of a checkpoint, one at a time. Nothing is ever unpickled."""

import contextlib
import io
import json
import math
import os
import shutil
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import popxl
from popxl._base.json_file import parse_json, read_json
from popxl.tensor import Variable

# NumPy's format has no bfloat16, so it is stored as a record, as float8 is.
_BFLOAT16 = np.dtype([("bfloat16", "<u2")])
_SIGNATURE = b"popxl:"
_LONGEST_HEADER = 10_000


def signature_of(path: Path) -> str | None:
    """Return the `memmap_name` that `write_archive` wrote `path` with, or None if it did not."""
    with contextlib.suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        if archive.comment.startswith(_SIGNATURE):
            return Path(os.fsdecode(archive.comment.removeprefix(_SIGNATURE))).name
    return None


def is_variable_archive(path: Path) -> bool:
    """Return whether `path` has just one array, which is named like the file."""
    with contextlib.suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return archive.namelist() == [f"{path.stem}.npy"]
    return False


def write_archive(path: Path, data: np.ndarray, memmap_name: str) -> None:
    """Write what `np.savez` would for one array that is named like the file.

    The archive's comment says that it is ours, and names the file, if any, that backs the variable.
    """
    if data.dtype == popxl.bfloat16.as_numpy():
        data = data.view(_BFLOAT16)
    with (
        zipfile.ZipFile(path, "w") as archive,
        archive.open(f"{path.stem}.npy", "w", force_zip64=True) as member,
    ):
        np.lib.format.write_array(member, np.asarray(data, order="C"), allow_pickle=False)
        archive.comment = _SIGNATURE + os.fsencode(memmap_name)


def unpack_archive(path: Path, target: Path) -> None:
    """Write the bytes of the array in an archive of ours to `target`, with no header."""
    with zipfile.ZipFile(path) as archive:
        with _damage_reported(path):
            entry = archive.getinfo(f"{path.stem}.npy")
            shape, dtype = _header_of(archive, entry)
        with archive.open(entry) as member, target.open("wb") as file:
            member.read(entry.file_size - dtype.itemsize * math.prod(shape))
            shutil.copyfileobj(member, file)


def read_variable(path: Path, variable: Variable) -> np.ndarray:
    """Return the array in an archive or a raw file, having checked that `variable` can take it."""
    data = (_read_archive if path.suffix == ".npz" else _read_raw)(path, variable)
    if variable._memmap_arr is not None and not variable._memmap_arr.flags.writeable:
        raise ValueError(
            f"{path} cannot be loaded, because '{variable.name}' is backed by a read-only "
            "np.memmap. Open that with mode 'r+', or pass `skip_memmap=True`."
        )
    return data.astype(variable.dtype.as_numpy(), copy=False)


def _read_archive(path: Path, variable: Variable) -> np.ndarray:
    with path.open("rb") as file, contextlib.ExitStack() as stack:
        with _damage_reported(path):
            archive = stack.enter_context(zipfile.ZipFile(file))
            entry = archive.getinfo(f"{path.stem}.npy")
            shape, dtype = _header_of(archive, entry)
        # A small archive may inflate to any size, so the header is checked first.
        dtype = popxl.bfloat16.as_numpy() if dtype == _BFLOAT16 else dtype
        _require_fit(path, variable, shape, dtype)
        with _damage_reported(path), archive.open(entry) as member:
            return np.lib.format.read_array(member, allow_pickle=False).view(dtype)


def _header_of(
    archive: zipfile.ZipFile, entry: zipfile.ZipInfo
) -> tuple[tuple[int, ...], np.dtype]:
    # `zipfile` inflates the other methods without a bound.
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError("it is compressed by another method than deflate, which NumPy uses")
    with archive.open(entry) as member:
        head = io.BytesIO(member.read(_LONGEST_HEADER))
    npy = np.lib.format
    is_first_version = npy.read_magic(head) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, _, dtype = read_header(head)
    if dtype.hasobject:
        raise ValueError("it holds Python objects")
    # The checksum is compared only once the entry has been read to its end.
    if entry.file_size != head.tell() + dtype.itemsize * math.prod(shape):
        raise ValueError(f"its size is not that of shape {shape}")
    return shape, dtype


@contextlib.contextmanager
def _damage_reported(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Damage surfaces as anything from a KeyError to a failed seek.
        raise ValueError(
            f"{path} is damaged, or holds no array of numbers called '{path.stem}': {error!r}"
        ) from None


def _require_fit(path: Path, variable: Variable, shape: tuple[int, ...], dtype: np.dtype) -> None:
    accepted = [each.as_numpy() for each in (variable.dtype, variable._weight.widens) if each]
    if dtype.newbyteorder("=") not in accepted:
        raise TypeError(f"{path} holds {dtype}, but '{variable.name}' is {accepted[0]}.")
    if shape != variable.shape_on_host:
        raise ValueError(
            f"{path} holds shape {shape}, but '{variable.name}' has shape "
            f"{variable.shape_on_host} on the host."
        )


def _read_raw(path: Path, variable: Variable) -> np.ndarray:
    dtype, shape = variable.dtype.as_numpy(), variable.shape_on_host
    size, expected = path.stat().st_size, dtype.itemsize * math.prod(shape)
    narrow = variable._weight.widens
    if narrow and size == narrow.as_numpy().itemsize * math.prod(shape):
        dtype = narrow.as_numpy()
    elif size != expected:
        raise ValueError(
            f"{path} has {size} bytes, but '{variable.name}', which is {dtype} of shape {shape}, "
            f"takes {expected}."
        )
    return np.memmap(path, dtype, "r").reshape(shape) if size else np.empty(shape, dtype)


def encode_session_state(state: dict[str, Any]) -> str:
    """Return `state` as JSON, with NumPy's scalars as numbers."""

    def as_number(value: object) -> object:
        if isinstance(value, np.generic):
            return value.item()
        raise TypeError(
            f"`session_state` holds {value!r}, a {type(value).__name__}, which JSON cannot store. "
            "Use numbers, strings, lists and dicts."
        )

    text = json.dumps(state, default=as_number)
    try:
        parse_json(text)
    except ValueError as error:
        raise ValueError(f"`session_state` could not be loaded again, because {error}.") from None
    return text


def read_session_state(path: Path) -> dict[str, Any]:
    """Return the object that a JSON file holds."""
    state = read_json(path)
    if not isinstance(state, dict):
        raise ValueError(f"{path} must hold a JSON object, but holds {state!r:.80}.")
    return state
