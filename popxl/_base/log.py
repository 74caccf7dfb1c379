"""The log, configured by the `POPART_LOG_*` variables and by `popart.getLogger`.

Programs set the variables after importing popxl, so each line looks at them afresh.
"""

import contextlib
import json
import os
import re
import sys
import threading
from collections.abc import Callable
from datetime import UTC, datetime
from typing import BinaryIO, NamedTuple, cast


class _Level(NamedTuple):
    rank: int
    word: str


_TRACE, _DEBUG, _INFO, _WARN, _ERR, _CRITICAL, _OFF = map(
    _Level, range(7), ("trace", "debug", "info", "warning", "error", "critical", "off")
)
_LEVELS = {
    "TRACE": _TRACE,
    "DEBUG": _DEBUG,
    "INFO": _INFO,
    "WARN": _WARN,
    "ERR": _ERR,
    "CRITICAL": _CRITICAL,
    "OFF": _OFF,
}
# The default format spells these two levels out, and so does Python's `logging`.
_SYNONYMS = {"WARNING": "WARN", "ERROR": "ERR"}
_ALL = "all"
_PREFIX = "popart:"
_DEFAULT_PATTERN = "%Y-%m-%dT%H:%M:%S.%fZ %n %P.%t %L: %v"
_FLAG = re.compile(r"%([-=]?)(\d*)(.)")
_STRFTIME_FLAGS = "aAbBcYmdHIMSfprRTXzDx"
_ALIGNMENTS: dict[str, Callable[[str, int], str]] = {"": str.rjust, "-": str.ljust, "=": str.center}

_lock = threading.RLock()


class _Thresholds:
    """The level of each module. Of the variables and `setLevel`, the latest change wins."""

    def __init__(self) -> None:
        self._variables: tuple[str | None, str | None] = (None, None)
        self._from_variables: dict[str, _Level] = {}
        self._from_calls: dict[str, _Level] = {}

    def of(self, module: str) -> _Level:
        self._follow_variables()
        for levels in (self._from_calls, self._from_variables):
            if level := levels.get(module) or levels.get(_ALL):
                return level
        return _WARN

    def set(self, module: str, name: str) -> None:
        self._follow_variables()
        if level := _level_called(name):
            kept = {} if module == _ALL else self._from_calls
            self._from_calls = {**kept, module: level}

    def _follow_variables(self) -> None:
        variables = (os.environ.get("POPART_LOG_LEVEL"), os.environ.get("POPART_LOG_CONFIG"))
        if variables == self._variables:
            return
        if any(new not in (None, old) for new, old in zip(variables, self._variables, strict=True)):
            self._from_calls = {}
        self._variables = name, config = variables
        names = ({_ALL: name} if name else {}) | (_read_config(config) if config else {})
        self._from_variables = {
            module: level for module, name in names.items() if (level := _level_called(name))
        }


def _level_called(name: str) -> _Level | None:
    """Return the level, however its name is cased or padded. Warn about an unknown name."""
    key = name.strip().upper()
    level = _LEVELS.get(_SYNONYMS.get(key, key))
    if level is None:
        _write("popart", _WARN, f"Ignoring the log level {name!r}. Use {', '.join(_LEVELS)}.")
    return level


def _read_config(path: str) -> dict[str, str]:
    try:
        with open(os.path.expanduser(path), encoding="utf-8") as file:
            pairs = json.load(file)
        if not isinstance(pairs, dict):
            raise ValueError('it must hold an object like {"session": "DEBUG"}')
    except (OSError, ValueError) as error:
        _write("popart", _WARN, f"Ignoring POPART_LOG_CONFIG ({path}): {error}")
        return {}
    return {module.removeprefix(_PREFIX): str(name) for module, name in pairs.items()}


class _Destination:
    """Where lines go. The standard streams are written by descriptor, as a C++ library would."""

    def __init__(self) -> None:
        self._name = "stderr"
        self._file: BinaryIO | None = None
        self._truncated: set[str] = set()

    def write(self, line: str) -> None:
        name = os.environ.get("POPART_LOG_DEST") or "stderr"
        if name != self._name:
            self._open(name)
        if self._file is not None:
            descriptor = self._file.fileno()
        else:
            descriptor, stream = (1, sys.stdout) if name == "stdout" else (2, sys.stderr)
            if stream is not None:
                stream.flush()  # What the program printed earlier stays earlier.
        data = line.encode(errors="backslashreplace")
        while data:
            data = data[os.write(descriptor, data) :]

    def _open(self, name: str) -> None:
        if self._file is not None:
            self._file.close()
        self._name, self._file = name, None
        if name not in ("stdout", "stderr"):
            mode = "ab" if name in self._truncated else "wb"
            try:
                self._file = cast(BinaryIO, open(os.path.expanduser(name), mode))  # noqa: SIM115
                self._truncated.add(name)
            except OSError as error:
                _write("popart", _WARN, f"Ignoring POPART_LOG_DEST ({name}): {error}")


def _format(pattern: str, module: str, level: _Level, message: str) -> str:
    """Fill in an spdlog pattern. Like spdlog, leave unknown flags as they are."""
    now = datetime.now(UTC)
    milliseconds = f"{now.microsecond // 1000:03}"
    fields = {
        "v": message,
        "n": _PREFIX + module,
        "l": level.word,
        "L": level.word[0].upper(),
        "P": str(os.getpid()),
        "t": str(threading.get_native_id()),
        "C": f"{now:%y}",
        "e": milliseconds,
        "F": f"{now:%f}000",
        "E": str(int(now.timestamp())),
        "+": f"[{now:%Y-%m-%d %H:%M:%S}.{milliseconds}] [{_PREFIX}{module}] [{level.word}] "
        + message,
        "%": "%",
        "^": "",  # The start and the end of a coloured range.
        "$": "",
    }

    def fill(match: re.Match[str]) -> str:
        alignment, width, flag = match.groups()
        text = now.strftime(f"%{flag}") if flag in _STRFTIME_FLAGS else fields.get(flag, match[0])
        return _ALIGNMENTS[alignment](text, int(width or 0))

    return _FLAG.sub(fill, pattern)


_thresholds = _Thresholds()
_destination = _Destination()


def _write(module: str, level: _Level, message: str) -> None:
    pattern = os.environ.get("POPART_LOG_FORMAT") or _DEFAULT_PATTERN
    # A full disk or a closed stream loses the line, not the user's run.
    with _lock, contextlib.suppress(OSError, ValueError):
        _destination.write(_format(pattern, module, level, message) + "\n")


class Logger:
    """Writes the lines of one module, such as `"session"`, and sets its level."""

    def __init__(self, name: str) -> None:
        self.name = name.removeprefix(_PREFIX)
        self._module = "python" if self.name == _ALL else self.name

    def setLevel(self, level: str) -> None:
        """Show lines from `level` up, in the whole process. An unknown level only warns.

        The levels are TRACE, DEBUG, INFO, WARN, ERR, CRITICAL and OFF, in upper or lower case.
        """
        if not isinstance(level, str):
            raise TypeError(f"A log level is one of {', '.join(_LEVELS)}, not {level!r}.")
        _thresholds.set(self.name, level)

    def _log(self, level: _Level, message: str) -> None:
        if level >= _thresholds.of(self._module):
            _write(self._module, level, str(message))

    def trace(self, message: str) -> None:
        """Log `message` at level TRACE."""
        self._log(_TRACE, message)

    def debug(self, message: str) -> None:
        """Log `message` at level DEBUG."""
        self._log(_DEBUG, message)

    def info(self, message: str) -> None:
        """Log `message` at level INFO."""
        self._log(_INFO, message)

    def warn(self, message: str) -> None:
        """Log `message` at level WARN."""
        self._log(_WARN, message)

    def error(self, message: str) -> None:
        """Log `message` at level ERR."""
        self._log(_ERR, message)

    def critical(self, message: str) -> None:
        """Log `message` at level CRITICAL."""
        self._log(_CRITICAL, message)


def getLogger(name: str = _ALL) -> Logger:
    """Return the logger of a module. That of `"all"` sets every level, and writes as `"python"`."""
    return Logger(name)
