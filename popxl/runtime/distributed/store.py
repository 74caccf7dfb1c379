"""XLA's key-value store, through which gloo and NCCL find their peers.

XLA's client aborts the process when its connection to the store breaks, and the store lets anyone
in. So the store listens on loopback in instance 0, and the clients never see the network:

    client -> proxy on loopback -> tunnel, which has shown the job's secret -> store

When a tunnel breaks, the proxy only falls silent. The job's links then raise the error.
"""

import contextlib
import selectors
import socket
import threading
from collections.abc import Callable, Mapping, Sequence

from popxl._base import jax_internals
from popxl._base.instance import LOOPBACK, Instance
from popxl.runtime.distributed import network


class Store:
    """This instance's way to the store. Instance 0 also runs the store, behind the `tunnels`."""

    def __init__(
        self, instance: Instance, tunnels: Sequence[socket.socket], credentials: Mapping[str, str]
    ) -> None:
        self._instance, self._credentials = instance, credentials
        self._tunnel = tunnels[0] if instance.rank else self._serve(tunnels)
        self._proxy = network.listen_at((LOOPBACK, 0))
        self._proxy_address = network.address_text(self._proxy.getsockname())
        self._relay = _in_background(self._relay_for_client)

    @property
    def is_lost(self) -> bool:
        """Whether requests to the store would wait for ever."""
        return not self._relay.is_alive()

    def connect(self) -> None:
        """Make this JAX's store. Every instance must call it."""
        instance = self._instance
        jax_internals.connect_to_store(
            instance.coordinator,
            self._proxy_address,
            instance.instances,
            instance.rank,
            **self._credentials,
        )

    def _serve(self, tunnels: Sequence[socket.socket]) -> socket.socket:
        """Start the store, lead `tunnels` to it, and return one more connection to it."""
        with network.listen_at((LOOPBACK, 0)) as probe:
            address = probe.getsockname()
        instances = self._instance.instances
        jax_internals.start_store(network.address_text(address), instances, **self._credentials)
        for tunnel in tunnels:
            _in_background(_relay, tunnel, socket.create_connection(address, None))
        return socket.create_connection(address, None)

    def _relay_for_client(self) -> None:
        self._proxy.settimeout(None)
        with self._proxy:
            client, _ = self._proxy.accept()
        client.settimeout(None)
        with client.makefile("rb", buffering=0) as request:
            while request.readline().strip():
                pass  # It is an HTTP CONNECT, whose target can only be the store.
        client.sendall(b"HTTP/1.0 200 OK\r\n\r\n")
        jax_internals.keep_until_exit(client)
        _relay(self._tunnel, client)


def _relay(tunnel: socket.socket, local: socket.socket) -> None:
    """Copy bytes both ways until either side ends. Then close `tunnel`, but not `local`."""
    local.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with tunnel, selectors.PollSelector() as selector, contextlib.suppress(OSError):
        selector.register(tunnel, selectors.EVENT_READ, (tunnel, local))
        selector.register(local, selectors.EVENT_READ, (local, tunnel))
        while True:
            for key, _ in selector.select():
                source, target = key.data
                if not (data := source.recv(1 << 16)):
                    return
                target.sendall(data)


def _in_background(function: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread
