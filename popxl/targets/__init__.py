"""All that depends on the kind of device. Internal."""

import os
from dataclasses import replace

from popxl.lowering.target import Target
from popxl.targets.cpu import CPU
from popxl.targets.gpu import GPU, with_tf32

VENDOR_KERNELS = "POPXL_VENDOR_KERNELS"


def target_for(platform: str, allow_tf32: bool = False) -> Target:
    """Return the target for devices of one of JAX's platforms."""
    setting = os.environ.get(VENDOR_KERNELS) or "1"
    if setting not in ("0", "1"):
        raise ValueError(f"{VENDOR_KERNELS} is 1 to use them or 0 not to, but is {setting!r}.")
    target = CPU if platform == "cpu" else with_tf32(GPU) if allow_tf32 else GPU
    if setting == "1":
        return target
    return replace(target.without_vendor_kernels(), takes_addresses=Target.takes_addresses)
