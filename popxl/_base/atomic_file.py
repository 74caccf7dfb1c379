"""Replacing a file so that no reader, crash or power cut ever meets half of it."""

import contextlib
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

_DRAFTS = f".popxl-{'[0-9a-f]' * 32}.partial"
_ABANDONED_AFTER_SECONDS = 3600


@contextlib.contextmanager
def replacing(path: Path, withheld: int = 0) -> Iterator[Path]:
    """Yield a file to write, which becomes `path` if the block succeeds.

    It is alone in a temporary folder, so that a writer may keep files of its own beside it.
    Whatever the umask, neither it nor that folder ever has the permissions `withheld`.
    """
    # Checked now, because the final rename would fail only after all the data is written.
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder, so it cannot be replaced by a file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with scratch_in(path.parent, 0o777 & ~withheld) as scratch:
        draft = scratch / "draft"
        draft.touch(0o666 & ~withheld)
        mode = (path if path.is_file() else draft).stat().st_mode & ~withheld
        yield draft
        # A writer may have put a private file in the draft's place. Some mounts have no modes.
        with contextlib.suppress(OSError):
            draft.chmod(mode)
        sync(draft)
        draft.replace(path)
    sync_folder(path.parent)


@contextlib.contextmanager
def scratch_in(folder: Path, mode: int = 0o777) -> Iterator[Path]:
    """Yield a new, hidden subfolder, which goes at the end, or an hour after a kill."""
    _remove_abandoned(folder)
    scratch = folder / f".popxl-{uuid.uuid4().hex}.partial"
    scratch.mkdir(mode)
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def sync_folder(folder: Path) -> None:
    """Write a folder's entries through to the disk, on file systems that can."""
    with contextlib.suppress(OSError):
        sync(folder)


def sync(path: Path) -> None:
    """Write a file through to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove_abandoned(folder: Path) -> None:
    """Remove what killed writers left behind."""
    for drafts in folder.glob(_DRAFTS):
        with contextlib.suppress(OSError):
            last_write = max(path.stat().st_mtime for path in (drafts, *drafts.rglob("*")))
            if time.time() - last_write > _ABANDONED_AFTER_SECONDS:
                shutil.rmtree(drafts)
