"""A hint about where an IPU keeps a tensor's elements."""

from popxl import Tensor, ops

__all__ = ["linear_layout"]


def linear_layout(t: Tensor, bs: int = 1) -> Tensor:
    """Return a copy of `t`. XLA chooses the layout, so `bs` has no effect."""
    return ops.identity(t)
