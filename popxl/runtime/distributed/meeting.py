"""How the instances of a job find each other.

All call instance 0, the coordinator, which tells them where each one listens. Then every pair
opens a link, on the network that the collectives will use.
"""

import contextlib
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from popxl._base.instance import (
    BIND_ADDRESS,
    COORDINATOR,
    COUNT,
    INDEX,
    INTERFACE,
    JOIN_TIMEOUT,
    POPRUN_JOB,
    SECRET,
    Instance,
    join_seconds,
    link_seconds,
    split_address,
)
from popxl.runtime.distributed import network
from popxl.runtime.distributed.door import Door, OtherJob, enter
from popxl.runtime.distributed.links import Channel, JobError, Links, job_failed, waiting_for
from popxl.runtime.distributed.network import Address, address_text

_RETRY_SECONDS = 0.1
_SET_THE_COORDINATOR = (
    f"Set {COORDINATOR} to a free port at an address of instance 0 that every instance can reach."
)
_SET_THE_INTERFACE = (
    f"Set {INTERFACE} on each host to the network interface on which it reaches the others."
)


class Meeting(NamedTuple):
    """What an instance has once all have met.

    Attributes:
        links: To every other instance.
        ip: Where the others reach this one.
        tunnels: The connections between this instance and the coordinator, free for another use.
    """

    links: Links
    ip: str
    tunnels: list[socket.socket]


def exit_marker(folder: str, rank: int) -> Path:
    """Return the file that `poprun` makes in the job's `folder` once an instance has ended."""
    return Path(folder, f"{rank}.exited")


def coordinator_address(instance: Instance) -> Address:
    """Return the host and the port at which the instances call the coordinator."""
    return _parsed(COORDINATOR, instance.coordinator)


def front_door(instance: Instance, is_second: bool) -> Door:
    """Return the coordinator's door, at its one address. A second door takes any free port."""
    address, advice = coordinator_address(instance), _SET_THE_COORDINATOR
    if text := os.environ.get(BIND_ADDRESS):
        address = _parsed(BIND_ADDRESS, text)
        advice = f"Set {BIND_ADDRESS} to a free port at an address of this host."
    host, port = address
    try:
        ip = network.resolve(host)
        if instance.spans_hosts and network.is_loopback(ip):
            raise OSError(f"here that is {ip}, which the job's other hosts cannot reach")
        return Door((ip, 0 if is_second else port), instance.secret)
    except OSError as error:
        raise job_failed(
            f"instance 0 cannot listen at {address_text(address)}: {error}. {advice}"
        ) from None


def as_coordinator(instance: Instance, door: Door) -> Meeting:
    """Meet the others, who call at `door`."""
    with _star(instance) as star:
        with door:
            _admit_all(instance, door, star)
        ips = [network.local_ip(channel.socket) for channel in star.channels.values()]
        return _link_all(instance, star, min(ips, key=network.is_loopback))


def as_caller(instance: Instance, address: Address) -> Meeting:
    """Meet the others, through the coordinator at `address`."""
    with _star(instance) as star:
        star.add(0, channel := _call_coordinator(instance, address))
        return _link_all(instance, star, network.local_ip(channel.socket))


@contextlib.contextmanager
def _star(instance: Instance) -> Iterator[Links]:
    """Yield the links to or from the coordinator, through which a failure to meet reaches all."""
    star = Links(instance.rank)
    try:
        with star.guarded():
            yield star
    except BaseException:
        star.close()
        raise


def _admit_all(instance: Instance, door: Door, star: Links) -> None:
    where, deadline = address_text(door.address), time.monotonic() + join_seconds()
    if network.is_loopback(door.address[0]) and not instance.under_poprun:
        where += f" (from {COORDINATOR}, and only for this host)"
    missing = set(range(1, instance.instances))
    with waiting_for(f"all {instance.instances} instances to join at {where}"):
        while missing:
            star.listen(0)
            if (rank := _exited(instance)) is not None:
                raise star.fail(f"instance {rank} has ended.")
            if time.monotonic() > deadline:
                raise star.fail(
                    f"the instances {sorted(missing)} did not join at {where} within "
                    f"{join_seconds()} seconds. {_SET_THE_COORDINATOR} If they only start late, "
                    f"set {JOIN_TIMEOUT}."
                )
            if caller := door.next_caller():
                rank, channel = caller
                if rank in missing:
                    missing.remove(rank)
                    star.add(rank, channel)
                else:
                    channel.send_failure(
                        f"the job of {instance.instances} instances at {where} has no place for "
                        f"this instance {rank}. Check {INDEX} and {COUNT}, and give each job its "
                        f"own {SECRET}."
                    )
                    channel.socket.close()


def _call_coordinator(instance: Instance, address: Address) -> Channel:
    where, deadline = address_text(address), time.monotonic() + join_seconds()
    with waiting_for(f"instance 0 to listen at {where}"):
        while True:
            try:
                connection = socket.create_connection(address, link_seconds())
                return enter(connection, instance.rank, instance.secret)
            except OtherJob:
                raise JobError(
                    f"The coordinator at {where} belongs to another job. Give each job its own "
                    f"{COORDINATOR}. If they are one job, give every instance the same {SECRET}."
                ) from None
            except OSError as error:
                if time.monotonic() > deadline:
                    raise job_failed(
                        f"instance {instance.rank} did not reach instance 0 at {where} within "
                        f"{join_seconds()} seconds: {error}. {_SET_THE_COORDINATOR} If instance 0 "
                        f"only starts late, set {JOIN_TIMEOUT}."
                    ) from None
            if (rank := _exited(instance)) is not None:
                raise job_failed(f"instance {rank} has ended.")
            time.sleep(_RETRY_SECONDS)


def _exited(instance: Instance) -> int | None:
    """Return an instance that `poprun` has seen end. Without a link, nothing else could tell."""
    ranks = range(instance.instances) if instance.under_poprun else ()
    return next((r for r in ranks if exit_marker(os.environ[POPRUN_JOB], r).exists()), None)


def _link_all(instance: Instance, star: Links, ip: str) -> Meeting:
    """Link this instance to every other. `ip` is its address on the way to the coordinator."""
    _share(star, None, "see all instances join")  # An error before this would miss the late ones.
    links, ip = Links(instance.rank), _interface_ip(instance, star) or ip
    with Door((ip, 0), instance.secret) as door:
        cards = _share(star, [instance.instances, door.address], "say where it listens")
        _require_one_job(cards, star)
        # A connection needs no action by its target's main thread, so all can call at once.
        for rank, (_, (host, port)) in enumerate(cards[: instance.rank]):
            try:
                connection = socket.create_connection((host, port), link_seconds())
                links.add(rank, enter(connection, instance.rank, instance.secret))
            except (OSError, OtherJob) as error:
                raise star.fail(
                    f"instance {instance.rank} cannot reach instance {rank} at {host}: {error}. "
                    f"{_SET_THE_INTERFACE} A firewall must leave all ports open between them."
                ) from None
        _share(star, None, "reach the others")
        while len(links.channels) < instance.instances - 1:
            if caller := door.next_caller():
                links.add(*caller)
    return Meeting(links, ip, [channel.socket for channel in star.channels.values()])


def _interface_ip(instance: Instance, star: Links) -> str | None:
    name = os.environ.get(INTERFACE)
    if not name or instance.under_poprun or instance.coordinator.startswith(("127.", "[::1]")):
        return None
    if name not in (ips := network.interface_ips()):
        raise star.fail(
            f"{INTERFACE} is {name!r} in instance {instance.rank}, but the interfaces with an "
            f"address on its host are {list(ips)}."
        )
    return ips[name]


def _share(star: Links, own: object, purpose: str) -> list[Any]:
    """Return what each instance passes as `own`, by way of the coordinator."""
    heard = star.exchange(own, purpose)
    if star.rank:
        return star.exchange(None, purpose)[0]
    table = [own, *(heard[rank] for rank in sorted(heard))]
    star.exchange(table, purpose)
    return table


def _require_one_job(cards: list[tuple[int, Address]], star: Links) -> None:
    counts, ips = [count for count, _ in cards], [ip for _, (ip, _) in cards]
    if len(set(counts)) > 1:
        raise star.fail(f"its instances believe that there are {counts} of them. Check {COUNT}.")
    if len(set(map(network.is_loopback, ips))) > 1:
        raise star.fail(
            f"its instances would listen at {ips}, but another host cannot reach a loopback "
            f"address. {_SET_THE_INTERFACE}"
        )


def _parsed(variable: str, text: str) -> Address:
    host, port = split_address(variable, text)
    return host.strip("[]"), port
