"""Writing a checkpoint, which replaces the last one whole or not at all."""

import json
import mmap
import os
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

import numpy as np
import safetensors

from popxl._base.atomic_file import replacing
from popxl._base.instance import this_instance
from popxl.core.ir import Weight
from popxl.runtime.distributed import job
from popxl.runtime.state.checkpoint.files import (
    VARIABLES_KEY,
    VERSION,
    VERSION_KEY,
    bytes_of,
    tensor_spec,
)
from popxl.tensor import Tensor, Variable

Read = Callable[[Weight], np.ndarray]


def chosen(weights: Collection[Weight], variables: Iterable[Variable | str] | None) -> list[Weight]:
    """Return those of `weights` that are among `variables`, in their own order. None is all."""
    if variables is None:
        return list(weights)
    if isinstance(variables, str | Tensor):
        raise TypeError(f"`variables` must be a list. For one variable, pass [{variables!r}].")
    by_name, wanted = {weight.value.name: weight for weight in weights}, set()
    for variable in variables:
        if not isinstance(variable, Variable | str):
            raise TypeError(f"`variables` takes Variables or their names, but has {variable!r}.")
        weight = by_name.get(variable) if isinstance(variable, str) else variable._weight
        if weight not in weights:
            raise ValueError(f"{variable!r} is not a variable of this Session. Nothing is saved.")
        wanted.add(weight)
    return [weight for weight in weights if weight in wanted]


def save(path: Path, weights: Iterable[Weight], read: Read) -> None:
    """Write what `read` gives for each of `weights`. Only one new array is in memory at a time."""
    with replacing(Path(os.path.expanduser(path))) as draft:
        arrays = _read_all(weights, read, draft.parent)
        if any(weight.value.name == "__metadata__" for weight in arrays):
            raise ValueError("safetensors reserves the name '__metadata__'. Rename that variable.")
        facts = {
            w.value.name: {"dtype": w.value.dtype.name, "crc32": zlib.crc32(bytes_of(data))}
            for w, data in arrays.items()
        }
        specs = {w.value.name: tensor_spec(w.value.dtype, data) for w, data in arrays.items()}
        # Older versions of `transformers` refuse a file that does not name a format.
        metadata = {"format": "pt", VERSION_KEY: str(VERSION), VARIABLES_KEY: json.dumps(facts)}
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
                file.write(bytes_of(data))
            del data
        file.flush()
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if offsets else None
    for weight, offset in offsets.items():
        arrays[weight] = np.ndarray(weight.host.shape, weight.host.dtype, pages, offset)
    return arrays
