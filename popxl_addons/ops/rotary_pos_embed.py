"""Rotary position embedding, in the form that pairs neighbouring features."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import DTypeLike

import popxl
from popxl import Tensor
from popxl._build.emit import check_operands, emit
from popxl.core.gradient import STOP, by_hand
from popxl.core.ir import Value
from popxl.core.op import define_op
from popxl.errors import PopartError
from popxl.ops._shared.numbers import as_int
from popxl.ops._shared.rules import broadcast_shapes, listed, require_floats, require_same_dtype

__all__ = ["rotary_pos_embed", "trig_table_constants", "trig_tables"]


def trig_tables(
    seq_len: int, rotary_dim: int, base: float = 10000, np_dtype: DTypeLike = "float32"
) -> tuple[np.ndarray, np.ndarray]:
    """Return `(sin, cos)` of `p / base ** (2i / rotary_dim)`, for position `p` and pair `i`.

    Each step is rounded to float32, as in PyTorch's GPT-J, unless `np_dtype` is wider.
    """
    working: Any = np.float64 if np.dtype(np_dtype).itemsize > 4 else np.float32
    exponents = np.arange(0, rotary_dim, 2, dtype=working) / working(rotary_dim)
    # The last bit of NumPy's float32 power depends on the processor, and late positions magnify it.
    powers = np.power(base, exponents, dtype=np.float64).astype(working)
    angles = np.outer(np.arange(seq_len, dtype=working), 1 / powers)
    return np.sin(angles).astype(np_dtype), np.cos(angles).astype(np_dtype)


def trig_table_constants(
    seq_len: int, rotary_dim: int, base: float = 10000, dtype: popxl.dtype = popxl.float32
) -> tuple[Tensor, Tensor]:
    """Return `trig_tables` as constants of the current graph."""
    sin, cos = trig_tables(seq_len, rotary_dim, base, dtype.as_numpy())
    return popxl.constant(sin, dtype, "sin"), popxl.constant(cos, dtype, "cos")


def _rotated(t: Array, sin: Array, cos: Array, rotary_dim: int) -> Array:
    pairs = t[..., :rotary_dim].reshape(*t.shape[:-1], rotary_dim // 2, 2)
    a, b = pairs[..., 0], pairs[..., 1]
    sin, cos = sin[..., None, :], cos[..., None, :]
    first, second = a * cos - b * sin, b * cos + a * sin
    turned = jnp.stack([first, second], -1).reshape(*t.shape[:-1], rotary_dim)
    return jnp.concatenate([turned, t[..., rotary_dim:]], -1)


def _rotated_back(grad: Array, t: Any, sin: Array, cos: Array, *, rotary_dim: int) -> Array:
    return _rotated(grad, -sin, cos, rotary_dim)


def _infer(t: Value, sin: Value, cos: Value, *, rotary_dim: int) -> Value:
    if rotary_dim % 2:
        raise PopartError(f"features turn in pairs, so `rotary_dim` cannot be {rotary_dim}.")
    return t


def _check(t: Value, sin: Value, cos: Value, *, rotary_dim: int) -> None:
    require_floats(t)
    require_same_dtype(t, sin, cos)
    if not 0 <= rotary_dim <= t.shape[-1]:
        raise PopartError(f"`rotary_dim` is {rotary_dim}, but {t} has {t.shape[-1]} features.")
    shape = (*t.shape[:2], rotary_dim // 2)
    if broadcast_shapes(shape, sin.shape, cos.shape) != shape:
        raise PopartError(
            f"the tables {listed(sin, cos)} must broadcast to {shape}: the batch and the sequence "
            f"of {t}, and half of `rotary_dim`."
        )


@define_op(infer=_infer, check=_check, grad=(by_hand(_rotated_back, 1, 2), STOP))
def _rotary_pos_embed(t: Array, sin: Array, cos: Array, *, rotary_dim: int) -> Array:
    return _rotated(t, sin, cos, rotary_dim)


def rotary_pos_embed(t: Tensor, sin: Tensor, cos: Tensor, rotary_dim: int | None = None) -> Tensor:
    """Turn each pair of neighbouring features `(a, b)` into `(a*cos - b*sin, b*cos + a*sin)`.

    Each product is rounded before the sum, which gives the bits that PyTorch gives.

    Args:
        t: Of shape `(batch, seq, heads, d)`. Only it gets a gradient.
        sin: Of shape `(seq, rotary_dim / 2)`, perhaps behind a batch axis. See `trig_tables`.
        cos: Like `sin`.
        rotary_dim: How many features turn; the rest pass through. None or 0 is all of them.
    """
    check_operands(t=t, sin=sin, cos=cos)
    if t.rank != 4 or not {sin.rank, cos.rank} <= {2, 3}:
        raise AssertionError(
            "`t` must have the axes (batch, seq, heads, d), and each table two or three axes, but "
            f"they are {listed(t._value, sin._value, cos._value)}."
        )
    rotary_dim = as_int("rotary_dim", rotary_dim or t.shape[-1])
    return emit(_rotary_pos_embed, t, sin, cos, rotary_dim=rotary_dim)
