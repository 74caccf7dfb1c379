"""The layers that hold weights. They hide how those are stored and split from the decoder.

Each is a nest of tensors, so it can be the argument of a graph. All take and give float32.
"""

from collections.abc import Mapping
from typing import NamedTuple

import popxl
from popxl import Tensor, ops
from popxl.ops import collectives

Adapter = tuple[Tensor, Tensor]  # Its layer adds `x @ a @ b`.


class Dense(NamedTuple):
    """Matrices with the axes (outputs, inputs), as they are stored, so that they can be mapped."""

    weights: list[Tensor]

    def multiply(self, x: Tensor) -> list[Tensor]:
        """Return the product with each matrix."""
        x = ops.cast(x, self.weights[0].dtype)
        return [ops.matmul(x, weight.T, output_type=popxl.float32) for weight in self.weights]


class Packed(NamedTuple):
    """Quantised matrices side by side, with zero rows after them up to a whole group."""

    codes: Tensor
    scales: Tensor
    widths: list[int]
    padding: int

    def multiply(self, x: Tensor) -> list[Tensor]:
        """Return the product with each matrix."""
        if self.padding:
            x = ops.concat([x, ops.zeros((*x.shape[:-1], self.padding))], axis=-1)
        return ops.split(ops.quantized_matmul(x, self.codes, self.scales), self.widths, axis=-1)


class Linear(NamedTuple):
    """One or more projections of the same input."""

    names: list[str]
    matrices: Dense | Packed
    biases: dict[str, Tensor]
    is_partial: bool  # Each replica has some of the inputs, and so one term of each output.

    def __call__(self, x: Tensor, adapters: Mapping[str, Adapter]) -> list[Tensor]:
        """Return the result of each projection."""
        results = []
        for name, y in zip(self.names, self.matrices.multiply(x), strict=True):
            if self.is_partial:
                y = collectives.replicated_all_reduce(y)
            if name in adapters:
                y = y + x @ adapters[name][0] @ adapters[name][1]
            results.append(y + self.biases[name] if name in self.biases else y)
        return results


class Embedding(NamedTuple):
    """A row for each token, or for this replica's part of the vocabulary."""

    table: Tensor
    is_split: bool

    def __call__(self, tokens: Tensor) -> Tensor:
        """Look up `tokens`."""
        if not self.is_split:
            return ops.cast(ops.gather(self.table, tokens), popxl.float32)
        own = ops.gather(self.table, tokens - ops.replica_index() * len(self.table), zero_OOR=True)
        return collectives.replicated_all_reduce(ops.cast(own, popxl.float32))


class Head(NamedTuple):
    """A score for each token, or for this replica's part of the vocabulary."""

    matrices: Dense | Packed
    is_split: bool

    def __call__(self, x: Tensor) -> Tensor:
        """Return the scores of the whole vocabulary."""
        (own,) = self.matrices.multiply(x)
        return collectives.replicated_all_gather(own, axis=own.rank - 1) if self.is_split else own
