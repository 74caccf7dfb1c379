"""Filling a `memmap_dir` from a checkpoint, before the variables exist.

A file is named after its variable, but an archive after its key. Where the archive does not name
the file, its key goes into a note in the folder, and the next load does not skip it.
"""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path

from popxl._base.atomic_file import replacing
from popxl._base.json_file import read_json
from popxl.tensor import Variable
from popxl_addons import _checkpoint_files as files
from popxl_addons._checkpoint_folder import model_files

_NOTE = ".popxl-not-restored.json"


def restore(checkpoint: Path, memmap_dir: Path) -> None:
    """Replace the file of each variable that was memory-mapped when `checkpoint` was saved."""
    memmap_dir.mkdir(parents=True, exist_ok=True)
    raw, unnamed = model_files(checkpoint, ".npy"), []
    for path in raw.values():
        with replacing(memmap_dir / path.name) as draft:
            shutil.copyfile(path, draft)
    for key, path in model_files(checkpoint, ".npz").items():
        if name := files.signature_of(path):
            with replacing(memmap_dir / name) as draft:
                files.unpack_archive(path, draft)
        else:
            unnamed.append(key)
    if unnamed and not raw:
        with replacing(memmap_dir / _NOTE) as draft:
            draft.write_text(json.dumps(unnamed), encoding="ascii")


def file_of(variable: Variable) -> Path | None:
    """Return the file that backs `variable`, if it has a name."""
    memmap = variable._memmap_arr
    return Path(memmap.filename) if memmap is not None and memmap.filename else None


def notes_beside(variables: Mapping[str, Variable]) -> dict[Path, list[str]]:
    """Return the keys in each note that lies beside the file of one of `variables`."""
    notes = {file.with_name(_NOTE) for t in variables.values() if (file := file_of(t))}
    return {note: read_json(note) for note in notes if note.exists()}
