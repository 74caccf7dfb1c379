"""This process's part in a job of several, as its launcher describes it in the environment."""

import os
from typing import NamedTuple

COUNT = "POPXL_NUM_INSTANCES"
INDEX = "POPXL_INSTANCE_INDEX"
REPLICAS = "POPXL_NUM_REPLICAS"
COORDINATOR = "POPXL_COORDINATOR"
POPRUN_JOB = "POPXL_POPRUN_JOB"


class _Launcher(NamedTuple):
    """The variables that one launcher sets. Those in `job` say where the instances meet."""

    cluster: str | None
    sign: str
    instances: str
    rank: str
    job: tuple[str, ...]


# Innermost first: `poprun` may run under `mpirun`, and either in a Slurm allocation.
_LAUNCHERS = (
    _Launcher(None, sign=COUNT, instances=COUNT, rank=INDEX, job=(COORDINATOR,)),
    _Launcher(
        "ompi",
        sign="OMPI_COMM_WORLD_SIZE",
        instances="OMPI_COMM_WORLD_SIZE",
        rank="OMPI_COMM_WORLD_RANK",
        job=("OMPI_MCA_orte_hnp_uri",),
    ),
    _Launcher(
        "slurm",
        sign="SLURM_STEP_NODELIST",  # The others are set for a whole batch script too.
        instances="SLURM_NTASKS",
        rank="SLURM_PROCID",
        job=("SLURM_JOB_ID", "SLURM_STEP_NODELIST"),
    ),
)


class Instance(NamedTuple):
    """One of the processes that run the same script.

    Attributes:
        replicas: The number over all instances.
        job: Text that is the same for the instances of one job, and only for them.
        coordinator: The `host:port` at which the instances meet, unless `cluster` implies it.
        cluster: JAX's name for the launcher, if it is not ours.
        under_poprun: Whether the launcher runs the coordinator. Otherwise instance 0 does.
    """

    rank: int = 0
    instances: int = 1
    replicas: int = 1
    job: str | None = None
    coordinator: str | None = None
    cluster: str | None = None
    under_poprun: bool = False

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
    launcher = next((each for each in _LAUNCHERS if os.environ.get(each.sign)), None)
    if launcher and _number(launcher.instances, 1) > 1:
        instance = _one_of_several(launcher)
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


def _one_of_several(launcher: _Launcher) -> Instance:
    rank, instances = _number(launcher.rank, 0), _number(launcher.instances, 1)
    if rank >= instances:
        raise ValueError(f"{launcher.rank} is {rank}, but there are only {instances} instances.")
    coordinator = os.environ.get(COORDINATOR) or None
    if coordinator is None and not all(map(os.environ.get, launcher.job)):
        raise ValueError(
            f"This is one of {instances} instances, but nothing says where they meet. Set "
            f"{COORDINATOR} to the host of instance 0 and a free port, as in 'node1:5000'."
        )
    host, _, port = (coordinator or "").rpartition(":")
    if coordinator and not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise ValueError(f"{COORDINATOR} is {coordinator!r}, but must be like 'node1:5000'.")
    job = " ".join(os.environ.get(name, "") for name in (POPRUN_JOB, COORDINATOR, *launcher.job))
    return Instance(
        rank, instances, instances, job, coordinator, launcher.cluster, POPRUN_JOB in os.environ
    )


def _number(variable: str, lowest: int) -> int:
    text = os.environ.get(variable, "")
    if not text.isdecimal() or int(text) < lowest:
        raise ValueError(f"{variable} must be a whole number from {lowest} up, but is {text!r}.")
    return int(text)
