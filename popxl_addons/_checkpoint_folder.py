"""A checkpoint folder in Graphcore's layout, and replacing it whole.

    model/<key>.npz     one for each variable
    model/<name>.npy    in old checkpoints only: the raw bytes of a memory-mapped variable
    session_info.json
    dataloader.bin

The folder may hold the user's files too, so it cannot be swapped in one rename. Instead, a save
links the old files into a hidden subfolder before it touches them. For as long as that subfolder
exists, it is the checkpoint. Renaming it away is the one step that completes the save.
"""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

import numpy as np

from popxl._base.atomic_file import _sync

MODEL, SESSION_INFO, DATALOADER = "model", "session_info.json", "dataloader.bin"

_PREVIOUS, _SCRATCH = ".popxl-previous", ".popxl-scratch"

Written = dict[Path, tuple[int, ...]]  # Each file of a save, and what tells it from a later one.


def model_files(folder: Path, suffix: str) -> dict[str, Path]:
    """Return the files of one kind in `model/`, by their names without the suffix."""
    paths = sorted((folder / MODEL).glob(f"[!.]*{suffix}"))
    return {path.stem: path for path in paths if not path.is_dir()}


@contextlib.contextmanager
def reading(folder: Path) -> Iterator[Path]:
    """Yield the place of the last whole checkpoint in `folder`, which no save changes meanwhile."""
    with _locked(folder, fcntl.LOCK_SH):
        place = folder / _PREVIOUS if (folder / _PREVIOUS).exists() else folder
        if not (place / MODEL).is_dir():
            problem = f"it has no folder `{MODEL}`" if place == folder else "no save has finished"
            raise FileNotFoundError(f"{folder} holds no checkpoint: {problem}.")
        yield place


def replace(folder: Path, fill: Callable[[Path], None], in_use: Collection[Path]) -> Written:
    """Make what `fill` writes into an empty folder the checkpoint in `folder`, or change nothing.

    The files `in_use` back variables, and stay even if they look like part of the old checkpoint.
    """
    folder.mkdir(parents=True, exist_ok=True)
    previous, scratch = folder / _PREVIOUS, folder / _SCRATCH
    with _locked(folder, fcntl.LOCK_EX), _emptied(scratch):
        draft = scratch / "draft"
        draft.mkdir()
        fill(draft)
        names = _files_in(draft)
        for name in names:
            _sync(draft / name)

        def replaced() -> set[Path]:
            return _old_files(folder, names, in_use)

        if not previous.exists():
            _link(folder, replaced(), scratch / "previous").rename(previous)
            _sync_folders([folder])
        try:
            _install(draft, folder, replaced())
            previous.rename(scratch / "replaced")
        except BaseException:
            # Loading does not need this, but other readers of the layout do.
            with contextlib.suppress(OSError):
                if previous.exists():  # Ctrl-C may come just after the rename.
                    old = _link(previous, _files_in(previous), scratch / "old")
                    _install(old, folder, replaced())
                    previous.rename(scratch / "restored")
            raise
        _sync_folders([folder, folder.parent])
        return {folder / name: _identity(folder / name) for name in names}


def remove(folder: Path, written: Written) -> None:
    """Delete the files that are still as `replace` left them, and folders that this empties."""
    for path, identity in written.items():
        if _is_reached_without_links(path) and _identity(path) == identity:
            path.unlink()
    folders = {up for path in written for up in path.parents if up.is_relative_to(folder)}
    for path in sorted(folders, reverse=True):
        if _is_reached_without_links(path) and not any(path.iterdir()):
            path.rmdir()


def _is_reached_without_links(path: Path) -> bool:
    return path.exists() and path.resolve() == path


def _identity(path: Path) -> tuple[int, ...]:
    status = path.lstat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _files_in(folder: Path) -> list[Path]:
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())


def _old_files(folder: Path, new: Iterable[Path], in_use: Collection[Path]) -> set[Path]:
    """Return the files of the checkpoint in `folder`, and any others that `new` ones overwrite."""
    raw = [path for path in model_files(folder, ".npy").values() if path.resolve() not in in_use]
    paths = [
        *model_files(folder, ".npz").values(),
        *filter(_is_raw, raw),
        *(folder / name for name in new),
        folder / SESSION_INFO,
        folder / DATALOADER,
    ]
    return {path.relative_to(folder) for path in paths if path.is_file()}


def _is_raw(path: Path) -> bool:
    """Return whether a `.npy` file has no header. One that has is the user's own."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        return file.read(len(np.lib.format.MAGIC_PREFIX)) != np.lib.format.MAGIC_PREFIX
    return False


def _link(source: Path, names: Iterable[Path], target: Path) -> Path:
    """Make the folder `target`, with hard links to some files of `source` or else with copies."""
    target.mkdir()
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link((source / name).resolve(), target / name)
        except OSError:
            shutil.copy2(source / name, target / name)
            _sync(target / name)
    _sync_folders([target / MODEL, target])
    return target


def _install(source: Path, folder: Path, old: Iterable[Path]) -> None:
    """Delete the `old` files of `folder`, and only then move those of `source` in."""
    if (folder / MODEL).is_symlink():
        (folder / MODEL).unlink()  # What it points to is not ours to change.
    for name in old:
        (folder / name).unlink(missing_ok=True)
    for name in _files_in(source):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).replace(folder / name)
    if (source / MODEL).is_dir():
        (folder / MODEL).mkdir(exist_ok=True)  # A session may have no variables.
    elif (folder / MODEL).is_dir() and not any((folder / MODEL).iterdir()):
        (folder / MODEL).rmdir()
    _sync_folders([folder / MODEL, folder])


def _sync_folders(folders: Iterable[Path]) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):  # Not every file system can sync a folder.
            _sync(folder)


@contextlib.contextmanager
def _emptied(scratch: Path) -> Iterator[None]:
    shutil.rmtree(scratch, ignore_errors=True)  # A killed save leaves it behind.
    scratch.mkdir()
    try:
        yield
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
