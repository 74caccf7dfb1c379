"""What a Session runs on, in PopART's terms.

An IPU is a unit of account here. A device of `n` IPUs is the CPU, or up to `n` of the host's GPUs.
"""

from __future__ import annotations

import itertools
import math
import operator
import os
import sys
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol
from urllib.parse import quote

from jax.sharding import Mesh

from popxl._base.jax_internals import local_gpus, refuse_forked_child
from popxl._base.log import Logger
from popxl.runtime.devices.locks import LOCK_DIR, LockFile, try_lock, unlock
from popxl.runtime.distributed import job

HW_DEVICE_CONNECTION_TIMEOUT = 10_000

_TIMEOUT = "POPXL_DEVICE_TIMEOUT"
_OFFLINE = "POPXL_OFFLINE_DEVICE"
_POLL_SECONDS = 0.1
_HARDWARE = ("ipu_hw", "gpu", "auto")
_KINDS = ("cpu", "ipu_model", *_HARDWARE)

_log = Logger("devicex")


class Tenant(Protocol):
    """A Session that has state on a device."""

    def keep(self, is_failing: bool) -> None:
        """Download what the end of a `with` block does. An exception may be ending that."""

    def release(self) -> None:
        """Free the state."""


class DeviceInfo:
    """A kind of device and a number of IPUs. Get one from `popart.DeviceManager`."""

    def __init__(self, kind: str, num_ipus: int, index: int = 0, offline: bool = False) -> None:
        if isinstance(num_ipus, bool) or operator.index(num_ipus) < 1:
            raise ValueError(f"A device has at least one IPU, but {num_ipus!r} were asked for.")
        self._kind, self._num_ipus, self._index, self._offline = kind, int(num_ipus), index, offline
        self._locks: list[LockFile] | None = None
        self._tenants: weakref.WeakSet[Tenant] = weakref.WeakSet()

    @property
    def isAttached(self) -> bool:
        """Whether this process holds the device."""
        return self._locks is not None

    @property
    def numIpus(self) -> int:
        """The size that was asked for. It does not limit the number of replicas."""
        return self._num_ipus

    @property
    def id(self) -> int:
        """The position among the host's devices of this size."""
        return self._index

    def attach(self) -> bool:
        """Take the device if it is free, and return whether it is now attached."""
        return not self._offline and self._try_attach(self._lock_names(accelerators(self)))

    def tryAttachUntilTimeout(self) -> bool:
        """Like `attach`, but wait for up to `POPXL_DEVICE_TIMEOUT` seconds (default 10000)."""
        names = self._lock_names(accelerators(self))
        return not self._offline and _wait(names, lambda late: (self._try_attach(names), late))

    def detach(self) -> None:
        """Give the device up. What Sessions keep on it is freed, and not downloaded."""
        for tenant in list(self._tenants):
            tenant.release()
        self._tenants.clear()
        unlock(self._locks or ())
        self._locks = None

    @property
    def _identity(self) -> tuple[str, int, int]:
        return self._kind, self._num_ipus, self._index

    def _lock_names(self, gpus: Sequence[Any]) -> list[str]:
        if self._kind not in _HARDWARE or not os.environ.get(LOCK_DIR):
            return []
        return [_host_wide_name(gpu) for gpu in gpus] or ["cpu"]

    def _try_attach(self, names: Sequence[str]) -> bool:
        if not self.isAttached:
            self._locks = try_lock(names) if names else []
        return self.isAttached

    def __repr__(self) -> str:
        return f"DeviceInfo({self._kind!r}, numIpus={self._num_ipus}, id={self._index})"


class DeviceManager:
    """Makes the `DeviceInfo`s that `popxl.Session` accepts in place of a string."""

    def enumerateDevices(self, numIpus: int = 1) -> list[DeviceInfo]:
        """Return the host's hardware as detached devices: runs of `numIpus` GPUs, or the CPU."""
        first = DeviceInfo("ipu_hw", numIpus)
        others = range(1, len(local_gpus()) // numIpus)
        return [first, *(DeviceInfo("ipu_hw", numIpus, index) for index in others)]

    def acquireAvailableDevice(self, numIpus: int = 1) -> DeviceInfo:
        """Return the first of `enumerateDevices` that is free, attached. It does not wait."""
        for device in self.enumerateDevices(numIpus):
            if device.attach():
                return device
        raise RuntimeError(
            f"Failed to acquire a device of {numIpus} IPUs: other processes hold them all. To "
            "wait, call `tryAttachUntilTimeout` on one from `enumerateDevices`."
        )

    def createIpuModelDevice(self, options: Mapping[str, Any] | None = None) -> DeviceInfo:
        """Return a detached `"ipu_model"` device. Of the options, only `"numIPUs"` is used."""
        return DeviceInfo("ipu_model", int((options or {}).get("numIPUs", 1)))

    def createCpuDevice(self) -> DeviceInfo:
        """Return a detached `"cpu"` device."""
        return DeviceInfo("cpu", 1)


def device_for(description: str, num_ipus: int) -> DeviceInfo:
    """Return the detached device that a string names."""
    offline = bool(os.environ.get(_OFFLINE))
    if description in _KINDS:
        return DeviceInfo(description, num_ipus, offline=offline)
    if offline and isinstance(description, str):
        return DeviceInfo("ipu_hw", num_ipus, offline=True)
    raise ValueError(
        f"Incorrect device type provided: {description!r}. Use one of "
        f"{', '.join(map(repr, _KINDS))}, or a `popart.DeviceInfo`."
    )


def accelerators(device: DeviceInfo) -> list[Any]:
    """Return this process's GPUs that `device` stands for. With none, it is the CPU."""
    if device._kind not in _HARDWARE:
        return []
    gpus = local_gpus()
    if not gpus and device._kind == "gpu":
        raise RuntimeError(
            'The device is "gpu", but JAX finds none. Install this package with its `cuda` extra '
            '(`pip install ".[cuda]"`), or use "auto" to fall back to the CPU.'
        )
    return gpus[device.id * device.numIpus :][: device.numIpus]


def acquire(device: DeviceInfo, compiled_for: DeviceInfo, mesh: Mesh) -> None:
    """Attach `device` for an executable that runs on `mesh`, or raise RuntimeError."""
    refuse_forked_child()
    require_compatible(device, compiled_for)
    if device._offline:
        raise RuntimeError(
            f"This Session was made with {_OFFLINE} set, so it compiles but cannot run. Unset the "
            "variable and make a new Session, which finds the executable if the cache is on."
        )
    own = mesh.local_devices
    names = device._lock_names([each for each in own if each.platform != "cpu"])

    def attempt(late: bool) -> tuple[bool, bool]:
        attached = device._try_attach(names)
        if len(own) < mesh.size:
            # The instances attach together or not at all. Otherwise two jobs could each hold some
            # of the devices, and wait for each other for ever.
            votes = job.exchange("enter a Session", [attached, late])
            attached, late = all(vote[0] for vote in votes), any(vote[1] for vote in votes)
            if not attached:
                device.detach()
        return attached, late

    if not _wait(names, attempt):
        raise RuntimeError(
            f"Could not attach to {device} within {_timeout():g} seconds: another process holds "
            f"its locks in {os.environ.get(LOCK_DIR)}. Set {_TIMEOUT} to wait longer."
        )
    _log.info(f"Attached to {device}: {', '.join(f'{each} ({each.device_kind})' for each in own)}")


def require_compatible(device: DeviceInfo, compiled_for: DeviceInfo) -> None:
    """Raise unless what was compiled for one device runs on the other."""
    if device._identity != compiled_for._identity:
        raise RuntimeError(
            f"The Session was compiled for {compiled_for}, so it cannot run on {device}. Make a "
            "new Session for that device."
        )


def _host_wide_name(gpu: Any) -> str:
    """Return a name for `gpu` that is the same whatever `CUDA_VISIBLE_DEVICES` hides."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    number = visible.split(",")[gpu.local_hardware_id] if visible else str(gpu.local_hardware_id)
    return f"gpu-{quote(number.strip(), safe='')}"


def _timeout() -> float:
    text = os.environ.get(_TIMEOUT) or HW_DEVICE_CONNECTION_TIMEOUT
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise ValueError(f"{_TIMEOUT} is {text!r}, but must be a number of seconds.")
    return seconds


def _wait(names: Sequence[str], attempt: Callable[[bool], tuple[bool, bool]]) -> bool:
    """Poll until a device is attached or time is up, and return whether it is attached.

    `attempt` is told whether this process's time is up. It returns whether it attached the device,
    and whether to give up, which the instances of a job must agree on.
    """
    start, timeout, shown = time.monotonic(), _timeout(), -1
    for polls in itertools.count():
        waited = time.monotonic() - start
        attached, give_up = attempt(waited >= timeout)
        if attached or give_up:
            if polls:
                outcome = "Acquired the device" if attached else "Gave up"
                print(f"\n{outcome} after {waited:.0f} s.", file=sys.stderr, flush=True)
            break
        if int(waited) > shown:
            shown = int(waited)
            line = f"\rWaiting for a device. Matching: {', '.join(names)}. Waited: {shown} s"
            print(line, end="", file=sys.stderr, flush=True)
        time.sleep(_POLL_SECONDS)
    return attached
