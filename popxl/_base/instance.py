"""This process's part in a job of several, as its launcher describes it in the environment."""

import os
import re
import zlib
from collections.abc import Callable
from typing import NamedTuple

COUNT = "POPXL_NUM_INSTANCES"
INDEX = "POPXL_INSTANCE_INDEX"
REPLICAS = "POPXL_NUM_REPLICAS"
COORDINATOR = "POPXL_COORDINATOR"
SECRET = "POPXL_JOB_SECRET"
JOIN_TIMEOUT = "POPXL_JOIN_TIMEOUT"
LINK_TIMEOUT = "POPXL_LINK_TIMEOUT"
POPRUN_JOB = "POPXL_POPRUN_JOB"
INTERFACE = "GLOO_SOCKET_IFNAME"
BIND_ADDRESS = "JAX_COORDINATOR_BIND_ADDRESS"
LOOPBACK = "127.0.0.1"


def _first_slurm_host() -> str | None:
    """Return the first name in a list such as `rack[2-3]n[07,09],login`, which is `rack2n07`."""
    hosts = re.sub(r"\[(\d+)[^]]*]", r"\1", os.environ["SLURM_STEP_NODELIST"])
    return hosts.split(",")[0]


def _slurm_spans_hosts() -> bool:
    return bool(re.search(r",|\[[^]]*-", os.environ["SLURM_STEP_NODELIST"]))


def _mpirun_spans_hosts() -> bool | None:
    local = os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE")
    return local != os.environ["OMPI_COMM_WORLD_SIZE"] if local else None


def _mpirun_host() -> str | None:
    """Return the host of `mpirun`. Open MPI 5 does not tell, so it must be the only host."""
    uri = os.environ.get("OMPI_MCA_orte_hnp_uri", "")  # noqa: SIM112
    if found := re.search(r"tcp://([^,:]+)", uri):
        return found[1]
    if found := re.search(r"tcp6://\[([^],]+)", uri):
        return f"[{found[1]}]"
    return LOOPBACK if _mpirun_spans_hosts() is False else None


class _Launcher(NamedTuple):
    """The names of the variables that one launcher sets.

    Attributes:
        marker: Is set only in a process that this launcher started.
        instances: The first of these that is set holds the number of processes.
        local_rank: Holds the process's position among those on its host.
        job: Together these tell the job from others.
        first_host: Returns the host of instance 0, if the variables show it.
        spans_hosts: Returns whether the job has several hosts, if the variables show it.
    """

    marker: str
    instances: tuple[str, ...]
    rank: str
    local_rank: str = ""
    job: tuple[str, ...] = ()
    first_host: Callable[[], str | None] = lambda: None
    spans_hosts: Callable[[], bool | None] = lambda: None


# Innermost first: `poprun` may run under `mpirun`, and either in a Slurm allocation.
_LAUNCHERS = (
    _Launcher(marker=COUNT, instances=(COUNT,), rank=INDEX, job=(POPRUN_JOB,)),
    _Launcher(
        marker="OMPI_COMM_WORLD_SIZE",
        instances=("OMPI_COMM_WORLD_SIZE",),
        rank="OMPI_COMM_WORLD_RANK",
        local_rank="OMPI_COMM_WORLD_LOCAL_RANK",
        job=("OMPI_MCA_orte_hnp_uri", "PMIX_NAMESPACE"),
        first_host=_mpirun_host,
        spans_hosts=_mpirun_spans_hosts,
    ),
    _Launcher(
        marker="SLURM_STEP_NODELIST",  # The others are set for a whole batch script too.
        # The shell of `salloc -n 4` is a step of one task, in an allocation of four.
        instances=("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"),
        rank="SLURM_PROCID",
        local_rank="SLURM_LOCALID",
        job=("SLURM_JOB_ID", "SLURM_STEP_ID"),
        first_host=_first_slurm_host,
        spans_hosts=_slurm_spans_hosts,
    ),
)


class Instance(NamedTuple):
    """One of the processes that run the same script.

    Attributes:
        replicas: The number over all instances.
        job: Text that is the same for the instances of one job, and only for them.
        coordinator: The `host:port` at which the others call instance 0.
        local_rank: The position among the instances on this host, under Slurm or Open MPI.
        under_poprun: Whether `poprun` is the launcher.
        spans_hosts: Whether the launcher says that the job has several hosts.
        secret: What an instance must know to join. Unlike `job`, it is never written down.
    """

    rank: int = 0
    instances: int = 1
    replicas: int = 1
    job: str | None = None
    coordinator: str = ""
    local_rank: int | None = None
    under_poprun: bool = False
    spans_hosts: bool = False
    secret: str = ""

    @property
    def local_replicas(self) -> int:
        """The number of replicas in this instance."""
        return self.replicas // self.instances

    @property
    def first_replica(self) -> int:
        """The index of the first replica in this instance. The others follow it."""
        return self.rank * self.local_replicas

    def with_replicas(self, replicas: int) -> "Instance":
        """Return this instance's part in a program of `replicas` in all."""
        if replicas < 1 or replicas % self.instances:
            raise ValueError(
                f"{replicas} replicas cannot be shared equally by {self.instances} instances. Use "
                "a positive multiple of the number of instances."
            )
        return self._replace(replicas=replicas)


def launched() -> Instance | None:
    """Return this process's settings, or None if it was not started as an instance."""
    launcher = next((each for each in _LAUNCHERS if os.environ.get(each.marker)), None)
    if launcher and (instances := _count(launcher)) > 1:
        instance = _one_of_several(launcher, instances)
    elif os.environ.get(COUNT) or os.environ.get(REPLICAS):
        instance = Instance()
    else:
        return None  # A cluster starts ordinary programs as jobs of one task too.
    return instance.with_replicas(
        _number(REPLICAS, 1) if os.environ.get(REPLICAS) else instance.instances
    )


def this_instance() -> Instance:
    """Return this process's settings. Without a launcher it is one instance of one replica."""
    return launched() or Instance()


def join_seconds() -> int:
    """Return how long an instance waits for the others to start."""
    return _number(JOIN_TIMEOUT, 1) if os.environ.get(JOIN_TIMEOUT) else 600


def link_seconds() -> int:
    """Return how long the network between two instances may be down before the job ends."""
    # Linux takes no interval between probes that is longer than 9 hours.
    return min(_number(LINK_TIMEOUT, 1), 24 * 3600) if os.environ.get(LINK_TIMEOUT) else 20


def split_address(variable: str, address: str) -> tuple[str, int]:
    """Return the host and the port in `address`, which is the value of `variable`."""
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise ValueError(f"{variable} is {address!r}, but must be like 'node1:5000'.")
    return host, int(port)


def _count(launcher: _Launcher) -> int:
    return _number(next(filter(os.environ.get, launcher.instances), launcher.instances[0]), 1)


def _one_of_several(launcher: _Launcher, instances: int) -> Instance:
    rank = _number(launcher.rank, 0)
    if rank >= instances:
        raise ValueError(f"{launcher.rank} is {rank}, but there are only {instances} instances.")
    job = " ".join(os.environ.get(name, "") for name in launcher.job)
    address = _coordinator(launcher, job)
    if address is None:
        raise ValueError(
            f"This is one of {instances} instances, but nothing says where they meet. Set "
            f"{COORDINATOR} to the host of instance 0 and a free port, as in 'node1:5000'."
        )
    host, port = address
    spans_hosts = launcher.spans_hosts()
    if host == "localhost" or (spans_hosts is False and not os.environ.get(BIND_ADDRESS)):
        host = LOOPBACK
    return Instance(
        rank=rank,
        instances=instances,
        replicas=instances,
        job=f"{job} {host}:{port}",
        coordinator=f"{host}:{port}",
        local_rank=_number(launcher.local_rank, 0) if launcher.local_rank in os.environ else None,
        under_poprun=POPRUN_JOB in os.environ,
        spans_hosts=bool(spans_hosts),
        secret=os.environ.get(SECRET) or job,
    )


def _coordinator(launcher: _Launcher, job: str) -> tuple[str, int] | None:
    for variable in (COORDINATOR, "JAX_COORDINATOR_ADDRESS"):
        if address := os.environ.get(variable):
            return split_address(variable, address)
    host = launcher.first_host()
    if host is None:
        return None
    if os.environ.get("JAX_COORDINATOR_PORT"):
        return host, _number("JAX_COORDINATOR_PORT", 1)
    if address := os.environ.get(BIND_ADDRESS):
        return host, split_address(BIND_ADDRESS, address)[1]
    # Linux hands out none of the last 4096 ports by itself, so one of those is likely to be free.
    return host, 2**16 - 1 - zlib.crc32(os.fsencode(job)) % 4096


def _number(variable: str, lowest: int) -> int:
    text = os.environ.get(variable, "")
    if not text.isdecimal() or int(text) < lowest:
        raise ValueError(f"{variable} must be a whole number from {lowest} up, but is {text!r}.")
    return int(text)
