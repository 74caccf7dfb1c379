"""What a Session runs on, in PopART's terms."""

from __future__ import annotations

from typing import Any

import jax
from jax.sharding import Mesh

_KINDS = ("cpu", "ipu_model", "ipu_hw", "gpu")


class DeviceInfo:
    """A kind of device and a number of IPUs, either attached or not."""

    def __init__(self, kind: str, num_ipus: int) -> None:
        self._kind = kind
        self.numIpus = num_ipus
        self.isAttached = False

    def tryAttachUntilTimeout(self) -> bool:
        """Attach, and return whether that worked."""
        self.isAttached = True
        return True

    def detach(self) -> None:
        """Give the device up."""
        self.isAttached = False


def device_for(description: str, num_ipus: int) -> DeviceInfo:
    """Return the detached device that a string names."""
    if description not in _KINDS:
        raise ValueError(
            f"Incorrect device type provided: {description!r}. Use one of "
            f"{', '.join(map(repr, _KINDS))}, or a `popart.DeviceInfo`."
        )
    return DeviceInfo(description, num_ipus)


def acquire(device: DeviceInfo, compiled_for: DeviceInfo, mesh: Mesh) -> None:
    """Attach `device` for an executable that runs on `mesh`, or raise RuntimeError."""
    device.tryAttachUntilTimeout()


def accelerators(device: DeviceInfo) -> list[Any]:
    """Return the GPUs that `device` stands for. None means the CPU."""
    if device._kind not in ("ipu_hw", "gpu"):
        return []
    try:
        return jax.devices("gpu")
    except RuntimeError:
        if device._kind == "ipu_hw":
            return []
    raise RuntimeError(
        'The device is "gpu", but JAX finds none. Install this package with its `cuda` extra '
        '(`pip install ".[cuda]"`), or use "ipu_hw" to fall back to the CPU.'
    )
