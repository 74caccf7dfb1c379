"""The one step that calls back into Python."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import io_callback

from popxl.core.op import Op, OpTable
from popxl.lowering.replicas.axes import row_of
from popxl.ssa.ir import SHARED, FoldOp, Varying


class Printing(NamedTuple):
    """How an op prints."""

    show: Callable[..., None]  # `(array, **attrs)`, called with each replica's first operand.
    silent: Op  # The same op without the printing, for computing its result a second time.


PRINTING_OPS = OpTable[Printing]()


def _show(
    varying: Varying,
    token: Array,
    active: Array,
    x: Array,
    *,
    show: Callable[..., None],
    attrs: dict[str, Any],
    fold: int,
) -> Array:
    """Show `x` for each active replica. Threading `token` keeps prints alive and in order."""
    shape, dtype = x.shape, x.dtype

    def on_host(token: Any, active: Any, raw: Any) -> np.ndarray:
        array = np.asarray(raw).view(dtype).reshape(shape)
        for replica in range(fold):
            if np.ravel(active)[row_of(varying[1], replica)]:
                show(array[row_of(varying[2], replica), ...] if varying[2] else array, **attrs)
        return np.zeros((), np.int32)

    # As bytes, because the callback's thread is not in 64-bit mode and would narrow the values.
    raw = x.ravel().view(jnp.uint8)
    return io_callback(on_host, jax.ShapeDtypeStruct((), jnp.int32), token, active, raw)


SHOW = FoldOp("show", _show, lambda varying, **attrs: (SHARED,))
