"""The files of a checkpoint, one at a time. Nothing is ever unpickled."""

import contextlib
import json
import math
import os
import shutil
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

import popxl
from popxl.tensor import Variable

# NumPy's format has no bfloat16, so it is stored as a record, as float8 is.
_BFLOAT16 = np.dtype([("bfloat16", "<u2")])
_SIGNATURE = b"popxl:"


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
    with _damage_reported(path), zipfile.ZipFile(path) as archive:
        entry = archive.getinfo(f"{path.stem}.npy")
        shape, dtype = _header_of(archive, entry)
        with archive.open(entry) as member, target.open("wb") as file:
            member.read(entry.file_size - dtype.itemsize * math.prod(shape))
            shutil.copyfileobj(member, file)


def read_variable(path: Path, variable: Variable) -> np.ndarray:
    """Return the array in an archive or a raw file, having checked that `variable` can take it."""
    dtype, shape = variable.dtype.as_numpy(), variable.shape_on_host
    data = _read_archive(path) if path.suffix == ".npz" else _read_raw(path, variable)
    if (narrow := variable._weight.widens) and data.dtype.newbyteorder("=") == narrow.as_numpy():
        data = data.astype(dtype)
    if data.dtype.newbyteorder("=") != dtype:
        raise TypeError(f"{path} holds {data.dtype}, but '{variable.name}' is {dtype}.")
    if data.shape != shape:
        raise ValueError(
            f"{path} holds shape {data.shape}, but '{variable.name}' has shape {shape} on the host."
        )
    if variable._memmap_arr is not None and not variable._memmap_arr.flags.writeable:
        raise ValueError(
            f"{path} cannot be loaded, because '{variable.name}' is backed by a read-only "
            "np.memmap. Open that with mode 'r+', or pass `skip_memmap=True`."
        )
    return data


def _read_archive(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive, archive.open(f"{path.stem}.npy") as member:
                data = np.lib.format.read_array(member, allow_pickle=False)
                member.read()  # The checksum is compared only at the end.
        # Damage surfaces as anything from a KeyError to a MemoryError or a failed seek.
        except Exception as error:
            raise ValueError(
                f"{path} is damaged, or holds no array of numbers called '{path.stem}': {error!r}"
            ) from None
    return data.view(popxl.bfloat16.as_numpy()) if data.dtype == _BFLOAT16 else data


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

    return json.dumps(state, default=as_number)


def read_session_state(path: Path) -> dict[str, Any]:
    """Return what the JSON file holds. A missing one counts as no steps."""
    try:
        state = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {"steps": 0}
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(state, dict):
        raise ValueError(f"{path} must hold a JSON object, but holds {state!r}.")
    return state
