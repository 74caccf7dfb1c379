"""Choosing the devices for a program's replicas."""

import os
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from popxl._base.instance import this_instance
from popxl._base.jax_internals import cpu_devices
from popxl.core.ir import Program
from popxl.lowering.replicas.placement import AXIS, Placement
from popxl.runtime.devices.info import DeviceInfo, accelerators
from popxl.runtime.distributed import job


def select_devices(
    program: Program, device: DeviceInfo, request: str | int | None
) -> tuple[Placement, Mesh]:
    """Return the placement that `request` or `POPXL_PLACEMENT` asks for, and its devices."""
    if request is None:
        text = os.environ.get("POPXL_PLACEMENT") or "auto"
        request = int(text) if text.isdecimal() else text
    instances = _instances(program)
    if instances == 1:
        gpus = accelerators(device)
        count = _device_count(program, request, len(gpus))
        devices = gpus[:count] or cpu_devices(count)
    else:
        job.join()
        gpus = accelerators(device)
        offers = job.exchange("make a Session", [gpu.id for gpu in gpus])
        count = _device_count(program, request, min(map(len, offers)))
        devices = _job_gpus(offers, count) if any(offers) else _job_cpus(instances, count)
    placement = Placement(program.replicas, len(devices), instances)
    return placement, Mesh(np.array(devices), (AXIS,))


def _instances(program: Program) -> int:
    replicas, local = program.replicas, program.local_replicas
    if replicas == local:
        return 1
    instances = this_instance().instances
    if replicas != local * instances:
        raise RuntimeError(
            f"The Ir has {local} of its {replicas} replicas in this process, which is one of "
            f'{instances}. Make it with `popxl.Ir("popdist")`, and start the script with `poprun`.'
        )
    return instances


def _device_count(program: Program, request: str | int, gpus: int) -> int:
    """Return how many devices each instance uses."""
    replicas, instances = program.local_replicas, program.replicas // program.local_replicas
    divisors = [count for count in range(1, replicas + 1) if replicas % count == 0]
    counts: dict[str | int, int] = {
        # CPU devices share the same cores, so more of them only add copies and waiting.
        "auto": max(count for count in divisors if count <= max(gpus, 1)),
        "spread": replicas,
        "folded": 1,
        "mixed": divisors[min(1, replicas - 1)],
        **{count * instances: count for count in divisors},
    }
    if request not in counts:
        shared = f" and is a multiple of the {instances} instances" * (instances > 1)
        raise ValueError(
            f"The placement is {request!r}, but must be 'auto', 'spread', 'folded', 'mixed', or a "
            f"number of devices that divides the {program.replicas} replicas{shared}."
        )
    if 0 < gpus < counts[request]:
        raise RuntimeError(
            f"The placement {request!r} needs {counts[request]} devices for {replicas} replicas, "
            f"but there are {gpus} GPUs. Leave the placement out, to fold the replicas onto those."
        )
    return counts[request]


def _job_gpus(offers: list[list[int]], count: int) -> list[Any]:
    if not all(offers):
        raise RuntimeError(
            f"The instances have {[len(ids) for ids in offers]} GPUs. Give each at least one, or "
            'use the device "cpu".'
        )
    by_id = {gpu.id: gpu for gpu in jax.devices("gpu")}
    chosen = [number for ids in offers for number in ids[:count]]
    if len(set(chosen)) < len(chosen):
        raise RuntimeError(
            "JAX started before this instance joined the others, so their GPUs cannot reach each "
            "other. Call `popdist.init()` at the top of the script."
        )
    return [by_id[number] for number in chosen]


def _job_cpus(instances: int, count: int) -> list[Any]:
    devices = job.cpu_devices()
    owned = [[each for each in devices if each.process_index == i] for i in range(instances)]
    if count > (fewest := min(map(len, owned))):
        raise RuntimeError(
            f"The placement needs {count} devices in each instance, but the job was started with "
            f"{fewest}. Leave the placement out, or launch the job with more replicas."
        )
    return [each for own in owned for each in own[:count]]
