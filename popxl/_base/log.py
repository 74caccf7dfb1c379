"""The log, configured by the `POPART_LOG_*` variables and by `popart.getLogger`.

Programs set the variables after importing popxl, so each line looks at them afresh. The loggers
stay out of `logging`'s registry: they neither change a program's own set-up nor depend on it.
"""

import contextlib
import fcntl
import functools
import logging
import multiprocessing
import os
import re
import sys
import threading
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from popxl._base.instance import this_instance
from popxl._base.json_file import read_json

_NAMES = ("TRACE", "DEBUG", "INFO", "WARN", "ERR", "CRITICAL", "OFF")
_LEVELS = dict(zip(_NAMES, (5, 10, 20, 30, 40, 50, 60), strict=True), WARNING=30, ERROR=40)
_ALL, _PREFIX = "all", "popart:"
_DEFAULT_PATTERN = "%Y-%m-%dT%H:%M:%S.%fZ %n %P.%t %L: %v"


class _Levels:
    """The level of each module. Of the variables and `setLevel`, the latest change wins."""

    def __init__(self) -> None:
        self.variables: list[str | None] = [None, None]
        self.from_variables: dict[str, int] = {}
        self.from_calls: dict[str, int] = {}

    def of(self, module: str) -> int:
        self._follow_variables()
        choices = (d.get(m) for d in (self.from_calls, self.from_variables) for m in (module, _ALL))
        return next(filter(None, choices), logging.WARNING)

    def set(self, module: str, name: str) -> None:
        self._follow_variables()
        if level := _numbered({module: name}):
            self.from_calls = level if module == _ALL else self.from_calls | level

    def _follow_variables(self) -> None:
        name, config = now = [os.getenv("POPART_LOG_LEVEL"), os.getenv("POPART_LOG_CONFIG")]
        if now != self.variables:
            if any(new not in (None, old) for new, old in zip(now, self.variables, strict=True)):
                self.from_calls = {}
            self.variables = now
            self.from_variables = _numbered(({_ALL: name} if name else {}) | _read_config(config))


def _numbered(names: dict[str, Any]) -> dict[str, int]:
    levels = {}
    for module, name in names.items():
        if level := _LEVELS.get(str(name).strip().upper()):
            levels[module.removeprefix(_PREFIX)] = level
        else:
            _complain(f"Ignoring the log level {name!r}. Use {', '.join(_NAMES)}.")
    return levels


def _read_config(path: str | None) -> dict[str, Any]:
    try:
        if isinstance(names := read_json(Path(os.path.expanduser(path))) if path else {}, dict):
            return names
        raise ValueError(f'{path} must hold an object like {{"session": "DEBUG"}}')
    except (OSError, ValueError) as error:
        _complain(f"Ignoring POPART_LOG_CONFIG: {error}")
        return {}


class _Handler(logging.Handler):
    """Writes by descriptor, as a C++ library would, and never to a saved `sys.stderr`."""

    def format(self, record: logging.LogRecord) -> str:
        """Fill in an spdlog pattern. Like spdlog, leave unknown flags as they are."""
        now = datetime.fromtimestamp(record.created, UTC)
        level = "trace" if record.levelno < logging.DEBUG else record.levelname.lower()
        name = _PREFIX + ("python" if record.name == _ALL else record.name)
        fields = {flag: now.strftime(f"%{flag}") for flag in "aAbBcYmdHIMSfprRTXzDx%"}
        fields |= {"v": record.getMessage(), "n": name, "l": level, "L": level[0].upper()}
        fields |= {"P": str(os.getpid()), "t": str(threading.get_native_id()), "^": "", "$": ""}
        fields |= {"C": f"{now:%y}", "e": fields["f"][:3], "F": f"{now:%f}000"}
        fields["E"] = str(int(record.created))
        fields["+"] = f"[{now:%Y-%m-%d %T}.{fields['e']}] [{name}] [{level}] {fields['v']}"

        def fill(match: re.Match[str]) -> str:
            side = {"": ">", "-": "<", "=": "^"}[match[1]]
            return f"{fields.get(match[3], match[0]):{side}{int(match[2] or 0)}}"

        return re.sub(r"%([-=]?)(\d*)(.)", fill, os.getenv("POPART_LOG_FORMAT") or _DEFAULT_PATTERN)

    def emit(self, record: logging.LogRecord) -> None:
        # A full disk or a closed stream loses the line, not the user's run.
        with contextlib.suppress(OSError, ValueError):
            descriptor = _descriptor_of(os.getenv("POPART_LOG_DEST") or "stderr")
            if stream := {1: sys.stdout, 2: sys.stderr}.get(descriptor):
                stream.flush()  # What the program printed earlier stays earlier.
            # Appending is not atomic on NFS, hence the lock. Closing the copy releases it.
            with open(os.dup(descriptor), "wb") as file:
                if descriptor > 2:
                    with contextlib.suppress(OSError):
                        fcntl.lockf(file, fcntl.LOCK_EX)
                file.write(f"{self.format(record)}\n".encode(errors="backslashreplace"))


@functools.cache
def _descriptor_of(name: str) -> int:
    if name in ("stdout", "stderr"):
        return 1 if name == "stdout" else 2
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (os.O_TRUNC if _is_alone() else 0)
    try:
        return os.open(os.path.expanduser(name), flags, 0o666)
    except OSError as error:
        print(f"Ignoring POPART_LOG_DEST: {error}", file=sys.stderr, flush=True)
        return 2


def _is_alone() -> bool:
    """Return whether no other process of this job may have written to the log already."""
    try:
        return this_instance().instances == 1 and multiprocessing.parent_process() is None
    except ValueError:  # Some launcher has set the variables, though not so that popxl could join.
        return False


_levels, _handler = _Levels(), _Handler()


def _complain(problem: str) -> None:
    _handler.handle(logging.LogRecord("popart", logging.WARNING, "", 0, problem, None, None))


class Logger(logging.Logger):
    """Writes the lines of one module, such as `"session"`, and sets its level."""

    def __init__(self, name: str) -> None:
        super().__init__(name.removeprefix(_PREFIX))
        self.addHandler(_handler)

    def setLevel(self, level: str) -> None:  # type: ignore[override]
        """Show lines from `level` up, such as `"DEBUG"`, in the whole process."""
        if not isinstance(level, str):
            raise TypeError(f"A log level is one of {', '.join(_NAMES)}, not {level!r}.")
        _levels.set(self.name, level)

    def isEnabledFor(self, level: int) -> bool:
        """Return whether a line at `level` would be shown."""
        return level >= _levels.of("python" if self.name == _ALL else self.name)

    warn = logging.Logger.warning  # Python's own `warn` is deprecated.
    trace = functools.partialmethod(logging.Logger.log, _LEVELS["TRACE"])


def getLogger(name: str = _ALL) -> Logger:
    """Return the logger of a module. That of `"all"` sets every level, and writes as `"python"`."""
    return Logger(name)
