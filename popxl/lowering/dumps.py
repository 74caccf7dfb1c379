"""Writing the program after each pass into the folder that `POPXL_DUMP_DIR` names."""

import itertools
import os
from pathlib import Path

from popxl._base.log import Logger
from popxl.ssa.ir import Function
from popxl.ssa.listing import listing

_log = Logger("session")
_programs = itertools.count()


def dumps_are_wanted() -> bool:
    """Whether the user has asked for dumps."""
    return bool(os.environ.get("POPXL_DUMP_DIR"))


class Dumps:
    """The dumps of one program: `<process>-<program>/<position>-<pass>.txt`."""

    def __init__(self) -> None:
        self._folder, self._positions = None, itertools.count()
        if dumps_are_wanted():
            root = Path(os.environ["POPXL_DUMP_DIR"]).expanduser()
            self._folder = root / f"{os.getpid()}-{next(_programs)}"

    def write(self, name: str, function: Function) -> None:
        """Write `function` as the pass `name` left it, if dumps are wanted."""
        if self._folder is None:
            return
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            path = self._folder / f"{next(self._positions):02}-{name}.txt"
            path.write_text(listing(function), encoding="utf-8")
        except OSError as error:
            _log.warn(f"No passes are dumped, since POPXL_DUMP_DIR cannot be written: {error}")
            self._folder = None
