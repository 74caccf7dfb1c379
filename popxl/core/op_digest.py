"""A digest of what an op does, for the ops of other packages, such as the add-ons'."""

import sys
import uuid
from types import FunctionType

from popxl._base.version import PACKAGE_FOLDER, source_digest
from popxl.core.op import Op


def op_digest(op: Op) -> bytes:
    """Return bytes that change whenever the source of `op`'s package does.

    The cache key covers this package's source anyway, and a custom op's repr is its own digest.
    """
    compute = getattr(op.compute, "func", op.compute)
    if not isinstance(compute, FunctionType) or compute.__code__.co_filename.startswith(
        PACKAGE_FOLDER
    ):
        return b""
    folders = getattr(sys.modules.get(compute.__module__.partition(".")[0]), "__path__", None)
    if folders and compute is op.compute and not compute.__closure__:
        return b"".join(map(source_digest, folders))
    return uuid.uuid4().bytes  # No source says what it computes, so it never hits the cache.
