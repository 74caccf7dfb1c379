"""The cache key: all that a compiled executable depends on, found without tracing."""

import functools
import hashlib
import os
import platform
import sys

import jax
import jaxlib
import ml_dtypes
import numpy as np

from popxl._base.version import PACKAGE_FOLDER, __version__
from popxl.core.fingerprint import fingerprint
from popxl.core.ir import Program
from popxl.lowering.entry import Entry


def cache_key(program: Program, entry: Entry) -> bytes:
    """Return 32 bytes that differ whenever the executable could."""
    devices = list(entry.mesh.devices.flat)
    facts = (
        entry.lowered.placement,
        entry.target.name,
        _signature(entry),
        [(device.id, device.device_kind) for device in devices],
        devices[0].client.platform_version,
        [module.__version__ for module in (jax, jaxlib, ml_dtypes, np)],
        sys.version_info[:2],
        os.environ.get("XLA_FLAGS"),
        jax.config.read("jax_disable_most_optimizations"),
        _processor(),
    )
    return hashlib.sha256(fingerprint(program) + _own_source() + repr(facts).encode()).digest()


def _signature(entry: Entry) -> list[object]:
    """Name the arguments and results in order. Two of one type could swap unnoticed."""
    lowered = entry.lowered
    homes = [state.home.id for state in (*lowered.written, *lowered.read)]
    return [homes, [stream.id for stream in (*lowered.inputs, *lowered.outputs)]]


@functools.cache
def _own_source() -> bytes:
    digest = hashlib.sha256(__version__.encode())
    for folder, _, names in sorted(os.walk(PACKAGE_FOLDER)):
        for name in sorted(names):
            if name.endswith(".py"):
                with open(os.path.join(folder, name), "rb", buffering=0) as file:
                    digest.update(file.read())
    return digest.digest()


@functools.cache
def _processor() -> str:
    """Describe the instruction set, since XLA compiles for exactly this one."""
    try:
        with open("/proc/cpuinfo") as lines:
            return next(line for line in lines if line.startswith(("flags", "Features")))
    except (OSError, StopIteration):
        # With no list of features, only the same machine is sure to have them.
        return f"{platform.machine()} {platform.node()}"
