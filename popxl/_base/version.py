"""Which popxl this is: its version, and where its files are."""

import functools
import hashlib
import os

__version__ = "0.1.0"

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


@functools.cache
def source_digest(folder: str) -> bytes:
    """Return a hash of the Python files in and below `folder`, as they were when first asked."""
    digest = hashlib.sha256()
    for parent, _, names in sorted(os.walk(folder)):
        for name in sorted(names):
            if name.endswith(".py"):
                with open(os.path.join(parent, name), "rb", buffering=0) as file:
                    digest.update(file.read())
    return digest.digest()
