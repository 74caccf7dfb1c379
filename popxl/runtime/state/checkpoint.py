"""Variables in a safetensors file, each under its name and in its shape on the host.

The metadata adds the format's version, and each variable's dtype and CRC-32.
"""

import contextlib
import functools
import json
import mmap
import os
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from io import BufferedReader
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

from popxl import dtypes
from popxl._base.atomic_file import replacing
from popxl._base.instance import this_instance
from popxl.core.ir import Weight
from popxl.core.op import Shape
from popxl.runtime.distributed import job
from popxl.runtime.state.weights import Fill

_VERSION = 1
_VERSION_KEY, _VARIABLES_KEY = "popxl_format", "popxl_variables"
_CHUNK_BYTES = 1 << 20

Read = Callable[[Weight], np.ndarray]


def save(path: Path, weights: Iterable[Weight], read: Read) -> None:
    """Write what `read` gives for each of `weights`. Only one new array is in memory at a time."""
    with replacing(Path(os.path.expanduser(path))) as draft:
        arrays = _read_all(weights, read, draft.parent)
        if any(weight.value.name == "__metadata__" for weight in arrays):
            raise ValueError("safetensors reserves the name '__metadata__'. Rename that variable.")
        facts = {
            w.value.name: {"dtype": w.value.dtype.name, "crc32": zlib.crc32(_bytes_of(data))}
            for w, data in arrays.items()
        }
        specs = {w.value.name: _spec(w.value.dtype, data) for w, data in arrays.items()}
        metadata = {_VERSION_KEY: str(_VERSION), _VARIABLES_KEY: json.dumps(facts)}
        try:
            safetensors.serialize_file(specs, draft, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"Could not write {path}, which is unchanged: {error}") from None


def save_from_all_instances(path: Path, weights: Iterable[Weight], read: Read) -> None:
    """Like `save`, but the first instance writes, and all return or raise once it has finished."""
    unread, succeeded = iter(weights), False
    try:
        if this_instance().rank == 0:
            save(path, unread, read)
        succeeded = True
    finally:
        for weight in unread:
            read(weight)  # A read from the devices is collective, so every instance makes it.
        all_succeeded = all(job.exchange("save the variables", succeeded))
    if not all_succeeded:
        raise OSError(f"The first instance could not write {path}, which is unchanged.")


def _read_all(weights: Iterable[Weight], read: Read, folder: Path) -> dict[Weight, np.ndarray]:
    """Return the data of every weight, because safetensors needs all of it at once.

    An array that is not a host copy is spilled to a file in `folder` and mapped, to save memory.
    """
    arrays, offsets = {}, {}
    with tempfile.TemporaryFile(dir=folder) as file:
        for weight in weights:
            data, arrays[weight] = read(weight), weight.host
            if data is not weight.host and data.size:
                offsets[weight] = file.tell()
                file.write(_bytes_of(data))
            del data
        file.flush()
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if offsets else None
    for weight, offset in offsets.items():
        arrays[weight] = np.ndarray(weight.host.shape, weight.host.dtype, pages, offset)
    return arrays


def _bytes_of(array: np.ndarray) -> Any:
    return array.reshape(-1).view(np.uint8)


def _spec(dtype: dtypes.dtype, data: np.ndarray) -> safetensors.TensorSpec:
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
    return {_spec(dtype, np.empty(0)).dtype: dtype.name for dtype in known}


class _Stored(NamedTuple):
    dtype: str
    shape: Shape
    crc32: int | None


@contextlib.contextmanager
def opened(path: Path, weights: Collection[Weight]) -> Iterator[dict[Weight, Fill]]:
    """Check that `path` is whole and fits `weights`. Yield what fills each host copy from it."""
    path = Path(os.path.expanduser(path))
    while True:
        with path.open("rb") as file:
            stored = _read_header(path)
            # The library opens the file by name, and a save may have replaced it in between.
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                offsets = _checked_offsets(file, stored, weights)
                yield {w: functools.partial(_read_into, file, at) for w, at in offsets.items()}
                return


def _read_header(path: Path) -> dict[str, _Stored]:
    """Return what the file holds, in the order of its data."""
    try:
        with safetensors.safe_open(path, "numpy") as reader:
            metadata = reader.metadata() or {}
            slices = {name: reader.get_slice(name) for name in reader.offset_keys()}
            version = int(metadata.get(_VERSION_KEY, _VERSION))
            if version <= _VERSION:
                facts = json.loads(metadata[_VARIABLES_KEY]) if _VERSION_KEY in metadata else None
                return {name: _stored(part, facts and facts[name]) for name, part in slices.items()}
    except (safetensors.SafetensorError, ValueError, LookupError, TypeError) as error:
        raise ValueError(f"{path} is damaged, or is no safetensors file: {error!r}") from None
    raise ValueError(
        f"{path} has format version {version}, but this popxl reads only up to {_VERSION}. "
        "Upgrade popxl."
    )


def _stored(part: Any, facts: dict[str, Any] | None) -> _Stored:
    dtype, shape = _dtype_names().get(part.get_dtype(), part.get_dtype()), tuple(part.get_shape())
    if not facts:
        return _Stored(dtype, shape, None)
    if (facts["dtype"], dtype, shape[-1:]) == ("complex128", "float64", (2,)):
        dtype, shape = "complex128", shape[:-1]
    return _Stored(dtype, shape, int(facts["crc32"]))


def _checked_offsets(
    file: BufferedReader, stored: dict[str, _Stored], weights: Collection[Weight]
) -> dict[Weight, int]:
    """Return where the data of each writable variable starts, unless anything at all is wrong."""
    by_name = {weight.value.name: weight for weight in weights}
    _refuse(file.name, "does not fit the Ir", list(_mismatches(stored, by_name)))

    # The library has checked that the data fills the end of the file, without gaps.
    file.seek(-sum(weight.host.nbytes for weight in weights), os.SEEK_END)
    offsets, damaged, frozen = {}, [], []
    for name, expected in stored.items():
        weight, offset = by_name[name], file.tell()
        crc32 = _crc32_of_next(file, weight.host.nbytes)
        if expected.crc32 not in (None, crc32):
            damaged.append(f"'{name}' does not match its checksum.")
        elif weight.host.flags.writeable:
            offsets[weight] = offset
        elif crc32 != zlib.crc32(_bytes_of(weight.host)):
            frozen.append(f"'{name}' has other values in a read-only np.memmap. Open it with 'r+'.")
    _refuse(file.name, "is damaged", damaged)
    _refuse(file.name, "cannot be loaded", frozen)
    return offsets


def _mismatches(stored: dict[str, _Stored], weights: dict[str, Weight]) -> Iterator[str]:
    for name, weight in weights.items():
        dtype, shape = weight.value.dtype.name, weight.host.shape
        if name not in stored:
            yield f"'{name}' is not in the file."
        elif stored[name][:2] != (dtype, shape):
            found = f"{stored[name].dtype} of shape {stored[name].shape}"
            yield f"'{name}' is {dtype} of shape {shape}, but the file has {found}."
    yield from (f"'{name}' is only in the file." for name in stored if name not in weights)


def _refuse(path: str, verdict: str, problems: list[str]) -> None:
    if problems:
        raise ValueError("\n  ".join([f"{path} {verdict}. No variable has changed.", *problems]))


def _crc32_of_next(file: BufferedReader, length: int) -> int:
    crc32 = 0
    for start in range(0, length, _CHUNK_BYTES):
        crc32 = zlib.crc32(file.read(min(_CHUNK_BYTES, length - start)), crc32)
    return crc32


def _read_into(file: BufferedReader, offset: int, array: np.ndarray) -> None:
    # The library's own reader makes a copy, and knows no NumPy type for float8.
    file.seek(offset)
    if file.readinto(_bytes_of(array)) != array.nbytes:
        raise OSError(f"{file.name} was cut short while it was being read.")
