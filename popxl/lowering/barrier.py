"""Keeping XLA from moving work across a point, where that makes an update in place go wrong.

| Between | Without it, XLA may |
|---|---|
| reading a row and the table's next use | delay the read past a write, and copy the table for it |
| a patch and its next reader | repeat the patch inside the reader, and copy the whole for it |
| computing a patch and applying it | fuse the two, and read elements that it has overwritten |
"""

from collections.abc import Callable

from jax import lax

from popxl.core.op import Op, OpTable
from popxl.ssa.ir import FoldOp

# Returns its inputs, but none before all are there.
BARRIER = FoldOp(
    "barrier", lambda varying, *arrays: lax.optimization_barrier(arrays), lambda varying: varying
)

# The first pass would remove the barriers before copies are inserted. The second makes one kernel
# of a small loop, and aborts the process if that has a barrier.
CPU_PASSES_THAT_BREAK_BARRIERS = "cse_barrier_expander,small-while-loop-hoisting"

PATCHES = OpTable[int]("patches")


def patches_with(operand: int) -> Callable[[Op], Op]:
    """Declare the operand of an op that replaces, or is combined with, a part of a larger one."""
    return PATCHES.declare(operand)
