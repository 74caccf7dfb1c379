"""The op that XLA moves no work across."""

from jax import lax

from popxl.ssa.ir import FoldOp

# Returns its inputs, but none before all are there.
BARRIER = FoldOp(
    "barrier", lambda varying, *arrays: lax.optimization_barrier(arrays), lambda varying: varying
)
