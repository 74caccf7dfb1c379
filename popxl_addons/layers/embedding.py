"""The table of token embeddings, whole or sharded over replicas."""

import numpy as np

import popxl
from popxl import ReplicaGrouping, Tensor, ops
from popxl_addons.layers._variables import add_variable, truncated_normal
from popxl_addons.module import Module

__all__ = ["Embedding"]

_ROW_MULTIPLE = 16


class Embedding(Module):
    """Looks up rows of a random `weight` of shape `(vocab_shard_size, hidden_size)`.

    Each group of `replica_grouping` holds one shard of the vocabulary. With several, the caller
    subtracts the shard's entry of `offsets` from the ids, and sums the results over the shards:
    an id that belongs to another shard gives zeros. Without a grouping, a run raises for an id
    outside the table.
    """

    def __init__(
        self,
        dtype: popxl.dtype,
        vocab_size: int,
        hidden_size: int,
        axis: int = 0,
        replica_grouping: ReplicaGrouping | None = None,
    ) -> None:
        super().__init__()
        self.dtype = dtype
        self.vocab_size = vocab_size
        self.hidden_size = hidden_size
        self.axis = axis
        self.replica_grouping = replica_grouping
        self.n_shards = 1 if replica_grouping is None else replica_grouping.num_groups
        self.vocab_shard_size = self.get_vocab_shard_size(vocab_size, self.n_shards)
        self.offsets = self.get_offsets(vocab_size, self.n_shards)

    @staticmethod
    def get_vocab_shard_size(vocab_size: int, n_shards: int) -> int:
        """Return the number of rows of each shard. It is a multiple of 16, even for one shard."""
        return int(-(-vocab_size // (n_shards * _ROW_MULTIPLE))) * _ROW_MULTIPLE

    @staticmethod
    def get_offsets(vocab_size: int, n_shards: int) -> np.ndarray:
        """Return the id of each shard's first row."""
        shard_size = Embedding.get_vocab_shard_size(vocab_size, n_shards)
        return np.arange(n_shards, dtype=np.int64) * shard_size

    def build(self, indices: Tensor) -> Tensor:
        """Return the embedding of each of `indices`. The graph's input is kept as `weight`."""
        shape = self.vocab_shard_size, self.hidden_size
        self.weight = add_variable(
            self, "weight", truncated_normal, shape, self.dtype, self.replica_grouping
        )
        is_sharded = self.replica_grouping is not None
        return ops.gather(self.weight, indices, self.axis, zero_OOR=is_sharded or None)
