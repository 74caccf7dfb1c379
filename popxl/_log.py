"""The log, configured by the `POPART_LOG_*` variables and by `popart.getLogger`."""

import os
import sys

_LEVELS = ("TRACE", "DEBUG", "INFO", "WARN", "ERR", "CRITICAL", "OFF")


class Logger:
    """Writes the lines of one module."""

    def __init__(self, name: str) -> None:
        self.name = name

    def _write(self, level: str, message: str) -> None:
        if _LEVELS.index(level) >= _LEVELS.index(os.environ.get("POPART_LOG_LEVEL", "WARN")):
            print(f"popart:{self.name} {level[0]}: {message}", file=sys.stderr, flush=True)

    def trace(self, message: str) -> None:
        """Log `message` at level TRACE."""
        self._write("TRACE", message)

    def debug(self, message: str) -> None:
        """Log `message` at level DEBUG."""
        self._write("DEBUG", message)

    def info(self, message: str) -> None:
        """Log `message` at level INFO."""
        self._write("INFO", message)

    def warn(self, message: str) -> None:
        """Log `message` at level WARN."""
        self._write("WARN", message)
