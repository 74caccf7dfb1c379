"""The convolution of images."""

from collections.abc import Sequence

import numpy as np

from popxl import ReplicaGrouping, Tensor, ops
from popxl.ops._shared.numbers import as_ints
from popxl.ops.conv import PadType
from popxl_addons.layers._variables import add_variable, torch_mapping, truncated_normal
from popxl_addons.module import Module

__all__ = ["Conv2D"]


class Conv2D(Module):
    """`popxl.ops.conv` with a random `weight`, plus a `bias` of shape `(1, out_channels, 1, 1)`.

    `kernel_size` is a number or `(height, width)`. `paddings` is `(top, left, bottom, right)`, or
    a `pad_type`. The other arguments are those of the op.
    """

    def __init__(
        self,
        out_channels: int,
        kernel_size: int | Sequence[int],
        strides: Sequence[int] | None = (1, 1),
        paddings: Sequence[int] | PadType | None = (0, 0, 0, 0),
        dilations: Sequence[int] | None = (1, 1),
        groups: int = 1,
        bias: bool = True,
        available_memory_proportions: Sequence[float] | None = None,
        partials_types: Sequence[str] | None = None,
        enable_conv_dithering: Sequence[int] | None = None,
        replica_grouping: ReplicaGrouping | None = None,
    ) -> None:
        super().__init__()
        kernel = as_ints("kernel_size", kernel_size)
        if len(kernel) not in (1, 2):
            raise ValueError(f"`kernel_size` must be a number or a pair, but is {kernel_size}.")
        self.out_channels = out_channels
        self.k_h, self.k_w = kernel[0], kernel[-1]
        self.strides = strides
        self.paddings = (0, 0, 0, 0) if isinstance(paddings, str) else paddings
        self.pad_type: PadType = paddings if isinstance(paddings, str) else "not_set"
        self.dilations = dilations
        self.groups = groups
        self.bias: bool | Tensor = bias
        self.available_memory_proportions = available_memory_proportions
        self.partial_types = partials_types
        self.enable_conv_dithering = enable_conv_dithering
        self.replica_grouping = replica_grouping

    def build(self, x: Tensor) -> Tensor:
        """Convolve `x`, of shape `(N, C, H, W)`. The inputs are kept as `weight` and `bias`."""
        if x.rank != 4:
            raise AssertionError(f"`Conv2D` takes images of shape (N, C, H, W), not {x._value}.")
        if self.groups < 1 or x.shape[1] % self.groups:
            raise ValueError(f"The channels of {x._value} do not form {self.groups} equal groups.")
        shape = self.out_channels, x.shape[1] // self.groups, self.k_h, self.k_w
        self.weight = add_variable(
            self, "weight", truncated_normal, shape, x.dtype, self.replica_grouping
        )
        y = ops.conv(
            x,
            self.weight,
            self.strides,
            self.paddings,
            self.dilations,
            self.groups,
            self.pad_type,
            self.available_memory_proportions,
            self.partial_types,
            self.enable_conv_dithering,
        )
        if not (isinstance(self.bias, Tensor) or self.bias):
            return y
        shape = 1, self.out_channels, 1, 1
        self.bias = add_variable(self, "bias", np.zeros, shape, x.dtype, self.replica_grouping)
        return y + self.bias

    torch_mapping = staticmethod(torch_mapping)
