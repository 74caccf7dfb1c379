"""Choosing the devices for a program's replicas."""

import os

import numpy as np
from jax.sharding import Mesh

from popxl.core.ir import Program
from popxl.lowering.placement import AXIS, Placement
from popxl.runtime.devices import DeviceInfo, accelerators
from popxl.runtime.jax_internals import cpu_devices


def place(
    program: Program, device: DeviceInfo, request: str | int | None
) -> tuple[Placement, Mesh]:
    """Return the placement that `request` or `POPXL_PLACEMENT` asks for, and its devices."""
    if request is None:
        text = os.environ.get("POPXL_PLACEMENT") or "auto"
        request = int(text) if text.isdecimal() else text
    replicas, gpus = program.replicas, accelerators(device)
    count = _device_count(replicas, request, len(gpus))
    if gpus and count > len(gpus):
        raise RuntimeError(
            f"The placement {request!r} needs {count} devices for {replicas} replicas, but there "
            f"are {len(gpus)} GPUs. Leave the placement out, to fold the replicas onto those."
        )
    return Placement(replicas, count), Mesh(np.array(gpus[:count] or cpu_devices(count)), (AXIS,))


def _device_count(replicas: int, request: str | int, gpus: int) -> int:
    divisors = [count for count in range(1, replicas + 1) if replicas % count == 0]
    counts: dict[str | int, int] = {
        # CPU devices share the same cores, so more of them only add copies and waiting.
        "auto": max(count for count in divisors if count <= max(gpus, 1)),
        "spread": replicas,
        "folded": 1,
        "mixed": divisors[min(1, replicas - 1)],
        **{count: count for count in divisors},
    }
    if request not in counts:
        raise ValueError(
            f"The placement is {request!r}, but must be 'auto', 'spread', 'folded', 'mixed', or a "
            f"number of devices that divides the {replicas} replicas."
        )
    return counts[request]
