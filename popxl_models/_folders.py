"""Where executables and quantised weights are kept."""

import os
from pathlib import Path


def cache_folder() -> Path | None:
    """Return the folder that popxl's variables name, or else the user's. An empty name is None."""
    names = [os.environ.get(variable) for variable in ("POPXL_CACHE_DIR", "POPART_CACHE_DIR")]
    if names == [None, None]:
        return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "popxl")
    return next((Path(os.path.expanduser(name)) for name in names if name), None)
