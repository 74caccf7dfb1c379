"""A checkpoint folder in Graphcore's layout, which appears, changes and goes in one step.

    model/<key>.npz     one for each variable
    model/<name>.npy    in old checkpoints only: the raw bytes of a memory-mapped variable
    session_info.json
    dataloader.bin

A new folder is written aside and renamed, and one that is all ours is renamed away to delete it.
Any other may hold the user's files, so it has to stay in place. While its files change, the
subfolder `_STAND_IN` exists, and that is the checkpoint. An empty one says that there is none.
"""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

import numpy as np

from popxl._base.atomic_file import scratch_in, sync, sync_folder
from popxl_addons._checkpoint_files import is_variable_archive, signature_of

MODEL, SESSION_INFO, DATALOADER = "model", "session_info.json", "dataloader.bin"

_STAND_IN, _SCRATCH = ".popxl-previous", ".popxl-scratch"

Written = dict[Path, tuple[int, ...]]  # Each file of a save, and what tells it from a later one.


def model_files(folder: Path, suffix: str) -> dict[str, Path]:
    """Return the files of one kind in `model/`, by their names without the suffix."""
    paths = sorted((folder / MODEL).glob(f"[!.]*{suffix}"))
    return {path.stem: path for path in paths if not path.is_dir()}


def holds_checkpoint(folder: Path) -> bool:
    """Return whether a save to `folder` would replace anything."""
    place = _place(folder)
    archives = model_files(place, ".npz").values()
    return (place / SESSION_INFO).exists() or any(map(is_variable_archive, archives))


@contextlib.contextmanager
def reading(folder: Path) -> Iterator[Path]:
    """Yield the place of the last whole checkpoint in `folder`, which no save changes meanwhile."""
    with _locked(folder, fcntl.LOCK_SH):
        if not ((place := _place(folder)) / MODEL).is_dir():
            problem = f"it has no folder `{MODEL}`" if place == folder else "none was finished"
            raise FileNotFoundError(f"{folder} holds no checkpoint: {problem}.")
        yield place


def replace(folder: Path, fill: Callable[[Path], None], in_use: Collection[Path]) -> Written:
    """Make what `fill` writes into an empty folder the checkpoint in `folder`.

    The files `in_use` back variables, and stay even if they look like part of the old checkpoint.
    """
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with scratch_in(folder.parent) as scratch:
            names = _write(scratch / "draft", fill, folder)
    else:
        with _locked(folder, fcntl.LOCK_EX), _emptied(folder / _SCRATCH) as scratch:
            if (folder / _STAND_IN).exists():  # A kill has interrupted an earlier change.
                _install(folder, in_use, scratch / "earlier")
            names = _write(scratch / "draft", fill, folder / _STAND_IN)
            _install(folder, in_use, scratch / "installed")
    return {folder / name: _identity(folder / name) for name in names}


def remove(folder: Path, written: Written) -> None:
    """Delete the files that are still as `replace` left them, and folders that this empties."""
    ours = [path for path in written if _is_direct(path) and _identity(path) == written[path]]
    if not ours:
        return
    folders = {up for path in written for up in path.parents if up.is_relative_to(folder)}
    folders.add(folder / MODEL)
    with _locked(folder, fcntl.LOCK_EX):
        if set(folder.rglob("*")) <= {*ours, *folders}:
            with scratch_in(folder.parent) as scratch:
                folder.rename(scratch / "removed")
            return
        (folder / _STAND_IN).mkdir()
        for path in ours:
            path.unlink()
        for path in sorted(folders, reverse=True):
            if _is_direct(path) and not any(path.iterdir()):
                path.rmdir()
        (folder / _STAND_IN).rmdir()


def _place(folder: Path) -> Path:
    return folder / _STAND_IN if (folder / _STAND_IN).exists() else folder


def _write(draft: Path, fill: Callable[[Path], None], target: Path) -> list[Path]:
    """Fill the new folder `draft`, rename it to `target`, and return the files in it."""
    draft.mkdir()
    fill(draft)
    _sync_all(draft, names := _files_in(draft))
    draft.rename(target)
    sync_folder(target.parent)
    return names


def _install(folder: Path, in_use: Collection[Path], grave: Path) -> None:
    """Give `folder` the files of its stand-in, and then move that to `grave`."""
    source = folder / _STAND_IN
    names = _files_in(source)
    if (folder / MODEL).is_symlink():
        (folder / MODEL).unlink()  # What it points to is not ours to change.
    for path in [*_old_files(folder, in_use), *(folder / name for name in names)]:
        path.unlink(missing_ok=True)
    if (source / MODEL).is_dir():
        (folder / MODEL).mkdir(exist_ok=True)  # A session may have no variables.
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(source / name, folder / name)
        except OSError:  # Not every file system has links.
            shutil.copy2(source / name, folder / name)
    _sync_all(folder, names)
    source.rename(grave)
    sync_folder(folder)


def _old_files(folder: Path, in_use: Collection[Path]) -> list[Path]:
    """Return the files of the checkpoint in `folder`, and none that may be the user's own."""
    archives = model_files(folder, ".npz").values()
    found = [path for path in archives if signature_of(path) is not None]
    if not found and (folder / SESSION_INFO).exists():
        # Other writers sign nothing, so their files are known by their form.
        raw = [
            path for path in model_files(folder, ".npy").values() if path.resolve() not in in_use
        ]
        found = [*filter(is_variable_archive, archives), *filter(_is_raw, raw)]
    # The JSON file goes last, so that this finds the rest again after a kill.
    is_checkpoint = found or (folder / SESSION_INFO).exists()
    return [folder / DATALOADER, *found, folder / SESSION_INFO] if is_checkpoint else []


def _is_raw(path: Path) -> bool:
    """Return whether a `.npy` file has no header. One that has is the user's own."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        return file.read(len(np.lib.format.MAGIC_PREFIX)) != np.lib.format.MAGIC_PREFIX
    return False


def _is_direct(path: Path) -> bool:
    """Return whether `path` exists, and is reached through no link."""
    return path.exists() and path.resolve() == path


def _identity(path: Path) -> tuple[int, ...]:
    status = path.lstat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _files_in(folder: Path) -> list[Path]:
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())


def _sync_all(folder: Path, names: Iterable[Path]) -> None:
    for name in names:
        sync(folder / name)
    sync_folder(folder / MODEL)
    sync_folder(folder)


@contextlib.contextmanager
def _emptied(scratch: Path) -> Iterator[Path]:
    shutil.rmtree(scratch, ignore_errors=True)  # A killed save leaves it behind.
    scratch.mkdir()
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def _locked(folder: Path, mode: int) -> Iterator[None]:
    """Take turns with other processes, on file systems that have locks."""
    with contextlib.ExitStack() as stack:
        descriptor = os.open(folder, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, mode)
            # Closing would not be enough if a dataloader had forked workers meanwhile.
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        yield
