"""Letting only the instances of one job connect to each other.

Each side of a new connection sends a random challenge, and answers the other's with an HMAC under
the job's secret, which itself never travels. The caller answers first, so a stranger learns nothing
from which to guess it.
"""

import contextlib
import hmac
import os
import queue
import secrets
import socket
import threading
from typing import Self

from popxl._base.instance import link_seconds
from popxl.runtime.distributed import network
from popxl.runtime.distributed.links import Channel

_GREETING = "popxl-job-1"
_POLL_SECONDS = 0.1


class OtherJob(Exception):
    """The other side of a connection is an instance of another job."""


class Door:
    """Listens until its `with` block ends. Whatever a stranger does, it is only turned away."""

    def __init__(self, address: network.Address, secret: str) -> None:
        self._listener, self._secret = network.listen_at(address), secret
        self._listener.settimeout(_POLL_SECONDS)
        self.address: network.Address = self._listener.getsockname()[:2]
        self._admitted = queue.SimpleQueue[tuple[int, Channel]]()
        self._is_open = True
        self._porter = threading.Thread(target=self._accept, daemon=True)

    def __enter__(self) -> Self:
        self._porter.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_open = False
        self._porter.join()
        self._listener.close()

    def next_caller(self) -> tuple[int, Channel] | None:
        """Return the rank and the channel of an instance of this job, if one calls soon."""
        try:
            return self._admitted.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            return None

    def _accept(self) -> None:
        while self._is_open:
            with contextlib.suppress(OSError):
                connection, _ = self._listener.accept()
                # Each has a thread, so one that says nothing holds nobody up.
                threading.Thread(target=self._examine, args=[connection], daemon=True).start()

    def _examine(self, connection: socket.socket) -> None:
        try:
            connection.settimeout(link_seconds())
            channel = Channel(connection)
            own, theirs = _swap_challenges(channel)
            rank, answer = channel.receive().split()
            if not _matches(answer, _answer(self._secret, "caller", rank, own, theirs)):
                channel.send("refused")
                raise OtherJob
            channel.send(_answer(self._secret, "door", rank, own, theirs))
            self._admitted.put((int(rank), channel))
        except (OSError, ValueError, OtherJob):
            connection.close()


def enter(connection: socket.socket, rank: int, secret: str) -> Channel:
    """Return a channel to the `Door` behind `connection`, once both have shown the secret.

    Raises:
        OtherJob: If the door has another secret.
        OSError: If no door answers.
    """
    with contextlib.ExitStack() as on_failure:
        on_failure.enter_context(connection)
        channel = Channel(connection)
        own, theirs = _swap_challenges(channel)
        channel.send(f"{rank} {_answer(secret, 'caller', str(rank), theirs, own)}")
        if not _matches(channel.receive(), _answer(secret, "door", str(rank), theirs, own)):
            raise OtherJob
        on_failure.pop_all()
    return channel


def _swap_challenges(channel: Channel) -> tuple[str, str]:
    own = secrets.token_hex(16)
    channel.send(f"{_GREETING} {own}")
    greeting, _, theirs = channel.receive().partition(" ")
    if greeting != _GREETING:
        raise ConnectionError("what answers is not this version of popxl")
    return own, theirs


def _answer(secret: str, *facts: str) -> str:
    return hmac.digest(os.fsencode(secret), " ".join(facts).encode(), "sha256").hex()


def _matches(found: str, expected: str) -> bool:
    return hmac.compare_digest(found.encode(), expected.encode())
