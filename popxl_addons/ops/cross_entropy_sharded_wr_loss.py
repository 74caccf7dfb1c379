"""The softmax cross-entropy of logits whose classes are spread over the IPUs of one replica."""

from collections.abc import Sequence

import popxl
from popxl import Tensor, ops
from popxl._build.emit import check_operands
from popxl.errors import UndefinedValue
from popxl.ops._shared.rules import require_same_dtype
from popxl_addons.ops.cross_entropy_sharded_loss import check_block, cross_entropy_sharded_loss

__all__ = ["cross_entropy_sharded_wr_loss"]


def cross_entropy_sharded_wr_loss(
    logits: Sequence[Tensor], indices: Sequence[Tensor], ipus: Sequence[int] | None = None
) -> Tensor:
    """Return the `(N,)` losses of the blocks `logits`, joined in order, on the first block's IPU.

    Args:
        logits: The blocks of classes, each of shape `(N, C_i)`.
        indices: A copy of the `N` labels for each block. They index the joined blocks.
        ipus: The IPU of each block. By default it is read from `logits`.
    """
    _check_blocks(logits, indices)
    try:
        ipus = [block.ipu for block in logits] if ipus is None else ipus
    except UndefinedValue as error:
        raise ValueError(f"Could not infer the IPUs. {error} Please specify `ipus`.") from None
    if len(ipus) != len(logits):
        raise ValueError(f"There are {len(logits)} blocks, but `ipus` has {len(ipus)} entries.")

    home = ipus[0]
    blocks = [ops.ipu_copy(block, home, ipu) for block, ipu in zip(logits, ipus, strict=True)]
    labels = ops.ipu_copy(indices[0], home, home)
    alone = popxl.gir().replica_grouping(group_size=1)
    with popxl.ipu(home):
        return cross_entropy_sharded_loss(ops.concat(blocks, 1), labels, None, alone, "none")


def _check_blocks(logits: Sequence[Tensor], indices: Sequence[Tensor]) -> None:
    if isinstance(logits, Tensor) or isinstance(indices, Tensor):
        raise TypeError("`logits` and `indices` must be lists, with a Tensor for each block.")
    if not logits or len(logits) != len(indices):
        raise ValueError(
            "`logits` and `indices` must have one entry for each block, and at least one, but have "
            f"{len(logits)} and {len(indices)}."
        )
    for block, labels in zip(logits, indices, strict=True):
        check_operands(logits=block, indices=labels)
        check_block(block._value, labels._value)
        check_block(block._value, indices[0]._value)
        require_same_dtype(logits[0]._value, block._value)
        require_same_dtype(indices[0]._value, labels._value)
