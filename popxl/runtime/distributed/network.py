"""Addresses, and the sockets that this process has open."""

import contextlib
import ctypes
import ipaddress
import os
import socket
import stat
from collections.abc import Collection, Iterator
from typing import Any

Address = tuple[str, int]


def address_text(address: Address) -> str:
    """Return `host:port`."""
    host, port = address
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(ip: str) -> bool:
    """Whether only this host can reach the numeric address `ip`."""
    return ipaddress.ip_address(ip).is_loopback


def resolve(host: str) -> str:
    """Return the address of `host` that other hosts are most likely to reach."""
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return min((str(each[4][0]) for each in found), key=lambda ip: (is_loopback(ip), ":" in ip))


def local_ip(connection: socket.socket) -> str:
    """Return the address of this host's end of `connection`."""
    return connection.getsockname()[0].removeprefix("::ffff:")


def listen_at(address: Address) -> socket.socket:
    """Return a socket that listens at a numeric address. Port 0 is any that is free."""
    family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    return socket.create_server(address, family=family, dualstack_ipv6=address[0] == "::")


def keep_alive(connection: socket.socket, seconds: int) -> None:
    """Make `connection` fail once the other host has not answered for `seconds`.

    The two kernels do the asking and the answering. So a process that is busy, holds the GIL or is
    suspended is never taken for a dead one, as it would be if it had to send heartbeats itself.
    """
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    interval = max(1, seconds // 5)
    options = {
        "TCP_KEEPIDLE": interval,
        "TCP_KEEPALIVE": interval,  # The same, on macOS.
        "TCP_KEEPINTVL": interval,
        "TCP_KEEPCNT": seconds // interval,
        "TCP_USER_TIMEOUT": 1000 * seconds,  # For when data is in flight, which stops the probes.
    }
    for name, value in options.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


class _Interface(ctypes.Structure):
    """The head of C's `struct ifaddrs`."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.c_void_p),
    )


def interface_ips() -> dict[str, str]:
    """Return the first address of each network interface that has one."""
    libc, first, text = ctypes.CDLL(None), ctypes.c_void_p(), ctypes.create_string_buffer(256)
    ips: dict[str, str] = {}
    libc.getifaddrs(ctypes.byref(first))
    pointer = first.value
    while pointer:
        interface = _Interface.from_address(pointer)
        for size in (16, 28):  # The sizes of IPv4's and IPv6's `struct sockaddr`.
            arguments = ctypes.c_void_p(interface.address), size, text, len(text), None, 0
            if interface.address and libc.getnameinfo(*arguments, socket.NI_NUMERICHOST) == 0:
                ips.setdefault(os.fsdecode(interface.name), text.value.decode())
        pointer = interface.next
    libc.freeifaddrs(first)
    return ips


def listening_addresses() -> set[Address]:
    """Return where this process listens, its C++ libraries included."""
    return {own for _, own, peer in _tcp_sockets() if peer is None}


def sever(listeners: Collection[Address]) -> None:
    """Shut down this process's connections to and from `listeners`, which wakes their users."""
    for connection, own, peer in _tcp_sockets():
        if peer and (own in listeners or peer in listeners):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


def _tcp_sockets() -> Iterator[tuple[socket.socket, Address, Address | None]]:
    """Lend each TCP socket of this process in turn, with its own address and that of its peer."""
    # This flag keeps Python from applying its default timeout to a socket that it does not own.
    kind: Any = socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0)
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError), contextlib.ExitStack() as loan:
            if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                continue
            each, peer = socket.socket(type=kind, fileno=descriptor), None
            loan.callback(each.detach)
            is_stream = each.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE) == socket.SOCK_STREAM
            if is_stream and each.family in (socket.AF_INET, socket.AF_INET6):
                with contextlib.suppress(OSError):
                    peer = each.getpeername()[:2]
                yield each, each.getsockname()[:2], peer
