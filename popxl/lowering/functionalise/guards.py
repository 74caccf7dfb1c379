"""Keeping an op that could do harm from running for a replica that does not take its branch.

Replicas that disagree on a branch all run both sides, and the wrong side's results are dropped.
That is safe for arithmetic, but not for an op that calls back to the host or loops on its data.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from popxl.core.op import Op, OpTable
from popxl.lowering.replicas.axes import looped
from popxl.ssa.ir import FoldOp, Varying, union

NEEDS_A_GUARD = OpTable[bool]()


def _guarded(varying: Varying, *arrays: Array, op: Op, attrs: dict[str, Any], results: int) -> Any:
    compute = functools.partial(op.compute, **attrs)

    def skip(*operands: Array) -> Any:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(compute, *operands))

    def if_active(active: Array, *operands: Array) -> Any:
        return lax.cond(active, compute, skip, *operands)

    # `vmap` would run both sides of the `cond` again.
    return looped(if_active, varying, arrays)


# Takes the mask `ACTIVE` and then the operands of `op`. Where the mask is false it gives zeros.
GUARDED = FoldOp(
    "guarded", _guarded, lambda varying, *, results, **attrs: (union(varying),) * results
)
