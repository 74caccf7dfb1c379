"""Keeping other jobs off a device, through the files in `POPXL_DEVICE_LOCK_DIR`.

A device's file names the job that has it, and each holder in that job keeps a shared `flock` on
the file. So neither the Sessions of one process nor the instances of one job wait for each other,
and the kernel frees the devices of a process that is killed.
"""

import contextlib
import fcntl
import os
import uuid
import weakref
from collections.abc import Iterable
from pathlib import Path

from popxl._base.instance import this_instance

LOCK_DIR = "POPXL_DEVICE_LOCK_DIR"

_process = uuid.uuid4().hex
_open_files: weakref.WeakSet["LockFile"] = weakref.WeakSet()


class LockFile:
    """An open file. Its lock lasts until it is closed or dropped."""

    def __init__(self, path: Path) -> None:
        flags = os.O_RDWR | os.O_NOFOLLOW
        try:
            self.descriptor = os.open(path, flags | os.O_CREAT | os.O_EXCL)
            os.fchmod(self.descriptor, 0o666)  # The folder's permissions decide who may lock.
        except FileExistsError:
            self.descriptor = os.open(path, flags)
        self.close = weakref.finalize(self, os.close, self.descriptor)
        _open_files.add(self)

    def claim(self, owner: bytes) -> bool:
        """Become one of the holders, unless they belong to another owner."""
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if os.pread(self.descriptor, len(owner) + 1, 0) != owner:
                return False
        else:
            os.ftruncate(self.descriptor, 0)
            os.pwrite(self.descriptor, owner, 0)
        fcntl.flock(self.descriptor, fcntl.LOCK_SH)
        return True


def try_lock(names: Iterable[str]) -> list[LockFile] | None:
    """Lock all the devices called `names`, or none of them and return None."""
    folder = Path(os.path.expanduser(os.environ[LOCK_DIR]))
    owner = os.fsencode(this_instance().job or f"{os.getpid()} {_process}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Processes take their locks one after another, so that each sees who holds the others.
        with contextlib.closing(LockFile(folder / "claims.lock")) as mutex:
            fcntl.flock(mutex.descriptor, fcntl.LOCK_EX)
            files = [LockFile(folder / f"{name}.lock") for name in names]
            if all(file.claim(owner) for file in files):
                return files
            unlock(files)
            return None
    except OSError as error:
        raise RuntimeError(
            f"Devices cannot be locked in {folder}: {error}. Set {LOCK_DIR} to a folder that "
            "every user of the devices can write to."
        ) from None


def unlock(files: Iterable[LockFile]) -> None:
    """Free the devices of `files`."""
    for file in list(files):
        file.close()


# A forked child, such as a data loader, must not keep devices busy once its parent has let go.
os.register_at_fork(after_in_child=lambda: unlock(_open_files))
