"""Child processes that live and end together, with their output passed on line by line."""

import contextlib
import ctypes
import math
import os
import re
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, BinaryIO, Self

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_GRACE_SECONDS = 3
_POLL_SECONDS = 0.05
_LONGEST_LINE = 1 << 16
_LINE = re.compile(rb"[^\r\n]*(?:\r?\n|\r)")
_PR_SET_PDEATHSIG = 1


def note(message: str) -> None:
    """Tell the user something, apart from the children's output."""
    with contextlib.suppress(OSError):
        print(f"poprun: {message}", file=sys.stderr, flush=True)


class _Relay:
    """Copies one pipe to a stream, in whole lines so that those of two children never mix."""

    def __init__(self, prefix: bytes, stream: BinaryIO) -> None:
        self._prefix, self._stream, self._partial = prefix, stream, b""

    def feed(self, data: bytes) -> None:
        """Take the next bytes. Empty `data` means that the pipe has closed."""
        text = self._partial + data
        end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        lines, self._partial = _LINE.findall(text[:end]), text[end:]
        if self._partial and (not data or len(self._partial) > _LONGEST_LINE):
            lines, self._partial = [*lines, self._partial + b"\n"], b""
        # A closed terminal or a finished `head` loses the output, not the job.
        with contextlib.suppress(OSError):
            self._stream.write(b"".join(self._prefix + line for line in lines))
            self._stream.flush()


class Supervisor:
    """Leaving its `with` block ends every child, and whatever those have started."""

    def __init__(self) -> None:
        self._children: list[subprocess.Popen[bytes]] = []
        self._pipes = selectors.DefaultSelector()
        self._signal: int | None = None

    def __enter__(self) -> Self:
        handlers = dict.fromkeys(_STOP_SIGNALS, self._remember) | {signal.SIGTSTP: self._suspend}
        self._handlers = {
            number: signal.signal(number, handler)
            for number, handler in handlers.items()
            # A signal that is ignored stays ignored, as under `nohup`.
            if signal.getsignal(number) is not signal.SIG_IGN
        }
        return self

    def _remember(self, number: int, frame: Any) -> None:
        self._signal = number

    def _suspend(self, number: int, frame: Any) -> None:
        """Pass Ctrl-Z on, because the terminal signals only this process's own group."""
        self._send(signal.SIGSTOP)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)  # This returns when the shell's `fg` or `bg` resumes us.
        signal.signal(number, self._suspend)
        self._send(signal.SIGCONT)

    def start(self, command: Sequence[str], variables: Mapping[str, str], quiet: bool) -> None:
        """Start the next child, in a process group of its own. `quiet` drops its stdout."""
        prefix = f"[{len(self._children)}] ".encode()
        child = subprocess.Popen(
            command,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL if quiet else subprocess.PIPE,
            stderr=subprocess.PIPE,
            process_group=0,
            preexec_fn=_dying_with_parent(),
        )
        self._children.append(child)
        for pipe, stream in ((child.stdout, sys.stdout), (child.stderr, sys.stderr)):
            if pipe:
                self._pipes.register(pipe, selectors.EVENT_READ, _Relay(prefix, stream.buffer))

    def wait(self, patience: float, on_exit: Callable[[int], object]) -> int:
        """Return an exit status once all children have ended, or on Ctrl-C.

        Once one has failed, the others have `patience` seconds to notice and to clean up. `on_exit`
        is given the number of each child that ends.
        """
        running, deadline = dict(enumerate(self._children)), math.inf
        failures: list[int] = []
        while running and self._signal is None and time.monotonic() < deadline:
            self._relay()
            for rank, child in list(running.items()):
                if (status := child.poll()) is None:
                    continue
                del running[rank]
                on_exit(rank)
                if status:
                    self._relay_for(_POLL_SECONDS)
                    how = f"exited with {status}" if status > 0 else f"got signal {-status}"
                    note(f"{'' if failures else 'ending the job, because '}instance {rank} {how}")
                    failures.append(status if status > 0 else 128 - status)
                    deadline = min(deadline, time.monotonic() + patience)
        if self._signal is not None:
            note(f"ending the job on {signal.Signals(self._signal).name}")
            return 128 + self._signal
        # Those that only noticed a failure exit with 1, and may well be the first to do so.
        return min(failures, key=lambda status: status == 1, default=0)

    def __exit__(self, *exception: object) -> None:
        # SIGINT comes first because it raises in Python, so that `finally` blocks run.
        for number in [self._signal] if self._signal else [signal.SIGINT, signal.SIGTERM]:
            self._send(number)
            deadline = time.monotonic() + _GRACE_SECONDS
            while time.monotonic() < deadline and any(c.poll() is None for c in self._children):
                self._relay()
        self._send(signal.SIGKILL)
        for child in self._children:
            child.wait()
        self._relay_for(_GRACE_SECONDS)
        self._pipes.close()
        for each, handler in self._handlers.items():
            signal.signal(each, handler)

    def _send(self, number: int) -> None:
        for child in self._children:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, number)

    def _relay_for(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._pipes.get_map() and time.monotonic() < deadline:
            self._relay()

    def _relay(self) -> None:
        for key, _ in self._pipes.select(_POLL_SECONDS):
            data = os.read(key.fd, _LONGEST_LINE)
            key.data.feed(data)
            if not data:
                self._pipes.unregister(key.fileobj).fileobj.close()  # type: ignore[union-attr]


def _dying_with_parent() -> Callable[[], object] | None:
    """Return what a child must call so that it does not outlive a parent that is killed."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
