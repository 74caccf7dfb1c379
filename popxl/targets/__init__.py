"""All that depends on the kind of device. Internal."""

from popxl.lowering.target import Target
from popxl.targets.cpu import CPU
from popxl.targets.gpu import GPU


def target_for(platform: str) -> Target:
    """Return the target for devices of one of JAX's platforms."""
    return CPU if platform == "cpu" else GPU
