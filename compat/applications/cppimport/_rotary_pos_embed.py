"""The rotary embedding of Llama and Dolly, which pairs each feature with one of the other half."""

import functools
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from cppimport import add_op
from popxl._build.emit import emit
from popxl.core.gradient import STOP, by_hand
from popxl.core.ir import Value
from popxl.core.op import define_op
from popxl.errors import PopartError
from popxl.ops._shared.precision import widened
from popxl.ops._shared.rules import broadcast_shapes, listed, require_floats

__all__ = ["RotaryPosEmbedOp"]


def _infer(t: Value, sin: Value, cos: Value, *, rotary_dim: int) -> Value:
    require_floats(t, sin, cos)
    if (t.rank, sin.rank, cos.rank) != (4, 3, 3):
        raise PopartError(f"{listed(t, sin, cos)} must have 4, 3 and 3 axes.")
    if rotary_dim % 2 or not 0 <= rotary_dim <= t.shape[-1]:
        raise PopartError(f"`rotary_dim` is {rotary_dim}, but must be even and fit into {t}.")
    table = (*t.shape[:2], rotary_dim // 2)
    if broadcast_shapes(table, sin.shape, cos.shape) != table:
        raise PopartError(f"the tables {listed(sin, cos)} must broadcast to {table}.")
    return t


def _rotated(t: Array, sin: Array, cos: Array, rotary_dim: int) -> Array:
    a, b, rest = jnp.split(widened(t), [rotary_dim // 2, rotary_dim], -1)
    sin, cos = sin[:, :, None], cos[:, :, None]
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], -1).astype(t.dtype)


def _rotated_back(grad: Array, t: Any, sin: Array, cos: Array, *, rotary_dim: int) -> Array:
    return _rotated(grad, -sin, cos, rotary_dim)


@define_op(infer=_infer, grad=(by_hand(_rotated_back, 1, 2), STOP))
def _rotary_pos_embed_halves(t: Array, sin: Array, cos: Array, *, rotary_dim: int) -> Array:
    return _rotated(t, sin, cos, rotary_dim)


class RotaryPosEmbedOp:
    """What the compiled module exports."""

    @staticmethod
    def createOpInGraph(
        graph: Any,
        inputs: Mapping[int, str],
        outputs: Mapping[int, str],
        rotary_dim: int,
        settings: object,
    ) -> Any:
        """Add the op. Its inputs are the tensor to rotate, the sines and the cosines."""
        rotate = functools.partial(emit, _rotary_pos_embed_halves, rotary_dim=int(rotary_dim))
        return add_op(graph, inputs, outputs, rotate)
