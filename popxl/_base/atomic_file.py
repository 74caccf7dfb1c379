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
    _remove_abandoned(path.parent)
    draft = path.parent / f".popxl-{uuid.uuid4().hex}.partial" / "draft"
    draft.parent.mkdir(0o777 & ~withheld)
    try:
        draft.touch(0o666 & ~withheld)
        mode = (path if path.is_file() else draft).stat().st_mode & ~withheld
        yield draft
        # A writer may have put a private file in the draft's place. Some mounts have no modes.
        with contextlib.suppress(OSError):
            draft.chmod(mode)
        _sync(draft)
        draft.replace(path)
    finally:
        shutil.rmtree(draft.parent, ignore_errors=True)
    with contextlib.suppress(OSError):  # Not every file system can sync a folder.
        _sync(path.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove_abandoned(folder: Path) -> None:
    """Remove what killed writers left behind."""
    for drafts in folder.glob(_DRAFTS):
        with contextlib.suppress(OSError):
            last_write = max(path.stat().st_mtime for path in (drafts, *drafts.iterdir()))
            if time.time() - last_write > _ABANDONED_AFTER_SECONDS:
                shutil.rmtree(drafts)
