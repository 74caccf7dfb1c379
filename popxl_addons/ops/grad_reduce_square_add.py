"""A gradient's share of the global norm."""

from popxl import Tensor, ops
from popxl.ops._shared.numbers import as_number
from popxl_addons.ops._float32 import float32_scalar

__all__ = ["grad_reduce_square_add"]


def grad_reduce_square_add(t: Tensor, loss_scaling: float | Tensor) -> Tensor:
    """Return the sum of the squares of `t / loss_scaling` on this replica, as a float32 scalar.

    Autodiff refuses it.
    """
    if isinstance(loss_scaling, Tensor):
        scale = float32_scalar("loss_scaling", loss_scaling)
        return ops.lamb_square(t) * (1 / (scale * scale))
    if as_number("loss_scaling", loss_scaling) == 0:
        raise ValueError("`loss_scaling` must not be 0. Use 1 for a loss that is not scaled.")
    return ops.lamb_square(t) * (1 / float(loss_scaling) ** 2)
