"""Connections between instances, which carry small messages and tell when one side is gone.

Instances talk in rounds: each sends one line to all the others, and reads one from each. The first
character of a line says what the rest is.
"""

import collections
import contextlib
import json
import math
import selectors
import socket
import time
from collections.abc import Iterator
from typing import Any

from popxl._base.instance import INTERFACE, LINK_TIMEOUT, link_seconds
from popxl.runtime.distributed import network
from popxl.runtime.stopwatch import shown_if_slow

_LAST, _MORE, _FAILURE = ".", "+", "!"
# No instance is ever more than a round ahead, so lines of this size fit in the receiver's buffer.
# A longer one could block its sender, and the kernel would take a slow receiver for a dead one.
_LONGEST_LINE = 1 << 14
_QUIET_SECONDS = 1


class JobError(RuntimeError):
    """The instances of a job cannot do something together."""


class Channel:
    """Lines of text over a TCP connection."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        network.keep_alive(connection, link_seconds())
        self.socket, self._partial = connection, b""
        self.lines = collections.deque[str]()

    def send(self, line: str) -> None:
        """Send a line."""
        self.socket.sendall(f"{line}\n".encode())

    def read(self) -> None:
        """Wait for some bytes, and add the lines that they complete to `lines`."""
        data = self.socket.recv(4 * _LONGEST_LINE)
        *whole, self._partial = (self._partial + data).split(b"\n")
        if not data or len(self._partial) > 2 * _LONGEST_LINE:
            raise ConnectionError("the connection was closed")
        self.lines.extend(line.decode(errors="replace") for line in whole)

    def receive(self) -> str:
        """Wait for the next line."""
        while not self.lines:
            self.read()
        return self.lines.popleft()

    def send_failure(self, reason: str) -> None:
        """Say why nothing more will come, if the other side can still be told."""
        with contextlib.suppress(OSError):
            self.send(_FAILURE + json.dumps(reason[: _LONGEST_LINE // 8]))


class Links:
    """One instance's channels to others. The first failure is final, and is passed on to them."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.channels: dict[int, Channel] = {}
        self._selector = selectors.DefaultSelector()
        self._closed_at: dict[int, float] = {}
        self._failure: str | None = None

    def add(self, rank: int, channel: Channel) -> None:
        """Take the channel to instance `rank`."""
        channel.socket.settimeout(None)
        self.channels[rank] = channel
        self._selector.register(channel.socket, selectors.EVENT_READ, rank)
        self._raise_if_told(channel)  # It may have been read along with the handshake.

    def wake_on(self, bell: socket.socket) -> None:
        """Make `listen` return whenever a byte arrives on `bell`."""
        self._selector.register(bell, selectors.EVENT_READ)

    def exchange(self, message: Any, purpose: str, patience: float = math.inf) -> dict[int, Any]:
        """Send `message` to the others, and return theirs. After `patience` seconds, the job fails.

        `purpose` completes the line "Waiting for instance 1 to ...".
        """
        unsent, has_more = json.dumps(message), True
        texts = dict.fromkeys(self.channels, "")
        with self.guarded():
            while has_more:
                piece, unsent = unsent[:_LONGEST_LINE], unsent[_LONGEST_LINE:]
                has_more = bool(unsent)
                self._send((_MORE if unsent else _LAST) + piece)
                for rank in self.channels:
                    self._await_line(rank, purpose, patience)
                for rank, channel in self.channels.items():
                    line = channel.lines.popleft()
                    texts[rank] += line[1:]
                    has_more |= line[0] == _MORE
        return {rank: json.loads(text) for rank, text in texts.items()}

    def listen(self, seconds: float) -> None:
        """Wait until something arrives or `seconds` have passed. Raise if any instance is gone."""
        self._read(seconds)
        for rank in self._closed_at:
            raise self.fail(f"instance {rank} has ended.")

    def fail(self, reason: str) -> JobError:
        """End the job in all instances, and return the error to raise in this one."""
        if self._failure is None:
            self._failure = reason
            for channel in self.channels.values():
                channel.send_failure(reason)
        return job_failed(self._failure)

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Mark a block in which the others rely on this instance, so an exception ends the job."""
        if self._failure:
            raise job_failed(self._failure)
        try:
            yield
        except JobError:
            raise
        except BaseException as error:
            self.fail(
                f"instance {self.rank} was stopped by {type(error).__name__}. {error}".strip()
            )
            raise

    def close(self) -> None:
        """Close this process's handles on the channels."""
        self._failure = self._failure or f"instance {self.rank} has left it."
        self._selector.close()
        for channel in self.channels.values():
            channel.socket.close()

    def _send(self, line: str) -> None:
        for rank, channel in self.channels.items():
            try:
                channel.send(line)
            except ConnectionError:
                pass  # Its last words may say why, and are still to be read.
            except OSError as error:
                raise self._lost(rank, error) from None

    def _await_line(self, rank: int, purpose: str, patience: float) -> None:
        lines, start = self.channels[rank].lines, time.monotonic()
        with contextlib.ExitStack() as display:
            is_shown = False
            while not lines:
                self._require_peers()
                if time.monotonic() - start > patience:
                    raise self.fail(f"instance {self.rank} gave up waiting to {purpose}.")
                if not is_shown and time.monotonic() - start > _QUIET_SECONDS:
                    display.enter_context(waiting_for(f"instance {rank} to {purpose}"))
                    is_shown = True
                self._read(_QUIET_SECONDS)

    def _require_peers(self) -> None:
        for rank, since in self._closed_at.items():
            # One that has had its say may have finished the job's last round. Then the lines that
            # are missing here are already on their way.
            if not self.channels[rank].lines or time.monotonic() - since > link_seconds():
                raise self.fail(f"instance {rank} has ended.")

    def _read(self, seconds: float) -> None:
        for key, _ in self._selector.select(seconds):
            if (rank := key.data) is None:
                key.fileobj.recv(1)  # type: ignore[union-attr]
                continue
            channel = self.channels[rank]
            try:
                channel.read()
            except ConnectionError:
                self._selector.unregister(channel.socket)
                self._closed_at[rank] = time.monotonic()
            except OSError as error:
                raise self._lost(rank, error) from None
            self._raise_if_told(channel)

    def _raise_if_told(self, channel: Channel) -> None:
        if channel.lines and channel.lines[-1].startswith(_FAILURE):
            raise self.fail(json.loads(channel.lines[-1][1:]))

    def _lost(self, rank: int, error: OSError) -> JobError:
        low, high = sorted((self.rank, rank))
        return self.fail(
            f"the link between instances {low} and {high} is lost ({error.strerror}). If their "
            f"network only stalls, set {LINK_TIMEOUT} to more than {link_seconds()} seconds. To "
            f"use another network, set {INTERFACE}."
        )


def job_failed(reason: str) -> JobError:
    """Return the error for a job that is over."""
    return JobError(f"The job cannot go on, because {reason}")


def waiting_for(what: str) -> contextlib.AbstractContextManager[None]:
    """Show on stderr that the block waits for `what`, if that takes long."""
    return shown_if_slow(f"Waiting for {what}", in_logs_too=True)
