"""The op that XLA moves no work across."""

from collections.abc import Sequence

from jax import Array, lax

from popxl.ssa.ir import FoldOp, Varying


def _barrier(varying: Varying, *arrays: Array) -> Sequence[Array]:
    return lax.optimization_barrier(arrays)


# Returns its inputs, but none before all are there.
BARRIER = FoldOp("barrier", _barrier, lambda varying: varying)
