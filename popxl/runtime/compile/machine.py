"""What XLA takes from the machine as it compiles."""

import functools
import os
import platform
from typing import Any

from popxl._base.jax_internals import cuda_versions


@functools.cache
def machine_of(client: Any) -> tuple[object, ...]:
    """Describe what a backend compiles for. Ask as soon as it is made, since the answer is kept."""
    details = _threads(client) if client.platform == "cpu" else cuda_versions()
    return client.platform_version, _processor(), details


def _threads(client: Any) -> tuple[object, ...]:
    """Return what sets the size of a CPU backend's thread pool, for which kernels are split."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return cores, client.local_device_count(), *map(os.environ.get, ("PJRT_NPROC", "NPROC"))


def _processor() -> str:
    """Describe the instruction set, since XLA compiles for exactly this one."""
    try:
        with open("/proc/cpuinfo") as lines:
            return next(line for line in lines if line.startswith(("flags", "Features")))
    except (OSError, StopIteration):
        # Where the CPU's features cannot be read, an executable is reused only on this machine.
        return f"{platform.machine()} {platform.node()}"
