"""Writing a copy of a model, with low-rank changes merged into its matrices."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from popxl_models._files import COMPANIONS, INDEX, WHOLE, ModelFiles, StoredTensor
from popxl_models._settings import InputError, read_bytes

Factors = Mapping[str, tuple[np.ndarray, np.ndarray]]  # A matrix gains `(a @ b).T`.


def export(files: ModelFiles, folder: str | os.PathLike[str], factors: Factors) -> None:
    """Write the same files as the model has, in the same types, a shard at a time."""
    folder = Path(os.path.expanduser(folder))
    folder.mkdir(parents=True, exist_ok=True)
    if folder.samefile(files.checkpoint.parent):
        raise InputError(
            f"'{folder}' holds the model that was trained from. Choose another folder."
        )
    small = ["config.json", *[INDEX] * (files.checkpoint.name == INDEX)]
    contents = files.companions() | {name: files.read(name, read_bytes) for name in small}

    # An earlier export is replaced only once this one is whole.
    with tempfile.TemporaryDirectory(prefix=".export-", dir=folder) as drafts:
        for name, content in contents.items():
            Path(drafts, name).write_bytes(content)
        for shard in {tensor.path for tensor in files.tensors.values()}:
            arrays = {n: _merged(t, factors) for n, t in files.tensors.items() if t.path == shard}
            save_file(arrays, Path(drafts, shard.name), metadata={"format": "pt"})
        written = [draft.replace(folder / draft.name).name for draft in [*Path(drafts).iterdir()]]
    for name in {WHOLE, INDEX, *COMPANIONS}.difference(written):  # They would be read instead.
        (folder / name).unlink(missing_ok=True)


def _merged(tensor: StoredTensor, factors: Factors) -> np.ndarray:
    stored = tensor[...]
    if tensor.name not in factors:
        return stored
    a, b = factors[tensor.name]
    return (stored.astype(np.float32) + b.T @ a.T).astype(stored.dtype)
