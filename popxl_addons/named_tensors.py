"""Trees of tensors, and of their data."""

from collections.abc import Mapping
from typing import Self

import numpy as np

from popxl import Tensor, ops
from popxl_addons.dot_tree import DotTree

TensorMap = Mapping[Tensor, Tensor]


class NamedTensorData(DotTree[np.ndarray]):
    """A tree of host arrays."""


class NamedTensors(DotTree[Tensor]):
    """A tree of tensors."""

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """The leaves, sorted by `Tensor.name` rather than by key."""
        return tuple(sorted(self.values_flat(), key=lambda t: t.name))

    @property
    def named_tensors(self) -> dict[str, Tensor]:
        """The leaves by dotted key."""
        return dict(self.to_dict())

    def remap(self, mapping: TensorMap) -> Self:
        """Return a tree of the same form, with each leaf looked up in `mapping`."""
        return self._as(type(self), mapping.__getitem__)


def print_named_tensors(named_tensors: NamedTensors) -> NamedTensors:
    """Print each leaf at run time under its key, and return the results of those ops."""
    leaves = named_tensors.to_dict().items()
    return NamedTensors.from_dict({key: ops.print_tensor(t, key) for key, t in leaves})
