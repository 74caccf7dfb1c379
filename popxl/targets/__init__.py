"""All that depends on the kind of device. Internal."""

from popxl.lowering.target import Target
from popxl.targets.cpu import CPU
from popxl.targets.gpu import GPU, with_tf32


def target_for(platform: str, allow_tf32: bool = False) -> Target:
    """Return the target for devices of one of JAX's platforms."""
    if platform == "cpu":
        return CPU
    return with_tf32(GPU) if allow_tf32 else GPU
