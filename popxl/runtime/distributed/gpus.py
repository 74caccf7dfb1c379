"""Sharing a host's GPUs among the instances on it. NCCL cannot use one GPU from two processes."""

import os
import re
from pathlib import Path

from popxl._base.instance import Instance

_DEVICE_IDS = "JAX_LOCAL_DEVICE_IDS"


def visible_gpus() -> list[str]:
    """Return the GPUs that this process may use, as `CUDA_VISIBLE_DEVICES` would name them."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        return re.findall(r"[^,\s]+", visible)
    present = [path for path in Path("/dev").glob("nvidia*") if path.name[6:].isdecimal()]
    return [str(number) for number in range(len(present))]


def own_gpus(instance: Instance) -> str | None:
    """Return the positions among the visible GPUs that `instance` keeps to, or None for all."""
    if numbers := os.environ.get(_DEVICE_IDS, "").replace(" ", ""):
        if not re.fullmatch(r"\d+(,\d+)*", numbers):
            raise ValueError(f"{_DEVICE_IDS} is {numbers!r}, but must be like '0' or '2,3'.")
        return numbers
    if instance.local_rank is None or os.environ.get("SLURM_GPUS_PER_TASK"):
        return None  # The launcher shows each instance only the GPUs that are its own.
    # Other ways of binding GPUs to tasks leave no mark, except that fewer GPUs are visible.
    count = len(visible_gpus())
    return str(instance.local_rank % count if count else instance.local_rank)
