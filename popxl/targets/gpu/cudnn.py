"""Calling cuDNN's attention, `softmax(scale * q @ k.T + bias) @ v`."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from popxl._base.jax_internals import cudnn_attention, cudnn_attention_grads, local_gpus
from popxl.core.op import Shape

_OLDEST_ARCHITECTURE = 8.0
_PROBED_TOKENS = 128


class Layout:
    """Between `(*batch, tokens, depth)` and cuDNN's `(sequences, tokens, heads, depth)`.

    The heads of a group stay together.
    """

    def __init__(self, query: Shape, key: Shape) -> None:
        batch = range(len(query) - 2)
        own = [axis for axis in batch if key[axis] > 1]
        order = [*own, *(axis for axis in batch if axis not in own)]
        split = max(len(own) - 1, 0)
        self._query, self._sequences, self._heads = query, order[:split], order[split:]
        self._order = [*self._sequences, len(batch), *self._heads, len(batch) + 1]

    def is_the_same_for_all_heads(self, shape: Shape) -> bool:
        """Whether that holds of a side of this shape."""
        return all(shape[axis] == 1 for axis in self._heads)

    def merged(self, x: Array) -> Array:
        """Return `x` in cuDNN's layout."""
        sequences = math.prod(x.shape[axis] for axis in self._sequences)
        return x.transpose(self._order).reshape(sequences, x.shape[-2], -1, x.shape[-1])

    def merged_side(self, side: Array) -> Array:
        """Like `merged`. The sequences, and the heads, must be broadcast wholly or not at all."""
        shape = list(side.shape)
        for axes in self._sequences, self._heads:
            if any(side.shape[axis] > 1 for axis in axes):
                for axis in axes:
                    shape[axis] = self._query[axis]
        return self.merged(jnp.broadcast_to(side, shape))

    def apart(self, x: Array, batch: Shape) -> Array:
        """Undo `merged`."""
        shape = np.take([*batch, x.shape[1], x.shape[-1]], self._order).tolist()
        return x.reshape(shape).transpose(np.argsort(self._order).tolist())


class Call(NamedTuple):
    """What cuDNN is given besides the query, the key and the value. All are in its layout.

    Attributes:
        bias: Its depth is the keys. It may have one sequence, or one head.
        lengths: For each sequence or for all, the number of keys that count.
    """

    scale: float
    is_causal: bool
    bias: Array | None = None
    lengths: Array | None = None

    def forward(self, factors: Sequence[Array]) -> tuple[Array, Array]:
        """Return the result, and the log-sum-exps as `(sequences, heads, queries)`."""
        return cudnn_attention(*self._arguments(factors))

    def backward(self, factors: Sequence[Array], *saved: Array) -> list[Array]:
        """Return the factors' gradients, given the log-sum-exps, the result and its gradient."""
        return cudnn_attention_grads(*self._arguments(factors), saved)

    def _arguments(self, factors: Sequence[Array]) -> tuple[Any, Any, Any, float, bool]:
        bias, lengths = None if self.bias is None else self.bias.swapaxes(1, 2), None
        if self.lengths is not None:
            sequences, queries, _, _ = factors[0].shape
            both = np.int32(queries), self.lengths.ravel()
            lengths = [jnp.broadcast_to(x, [sequences]) for x in both]
        return factors, bias, lengths, self.scale, self.is_causal


def check_architecture() -> None:
    """Raise if a GPU is too old, which JAX does not ask."""
    for device in _one_device_of_each_kind():
        if float(getattr(device, "compute_capability", "inf")) < _OLDEST_ARCHITECTURE:
            raise NotImplementedError(f"{device.device_kind} is older than Ampere.")


@functools.cache
def probe(dtype: np.dtype, depths: tuple[int, int], has_gradient: bool) -> None:
    """Run a tiny attention with each kind of mask, and raise unless its values are right.

    XLA loads cuDNN's plans in the first run of a program, when it is too late to do without them.
    """
    tokens, half = _PROBED_TOKENS, _PROBED_TOKENS // 2
    key = np.zeros((1, tokens, 1, depths[0]), dtype)
    column = np.arange(tokens) / tokens
    value = np.broadcast_to(column[:, None, None], (1, tokens, 1, depths[1])).astype(dtype)
    first_half = np.broadcast_to(np.arange(tokens) < half, (tokens, tokens))
    bias = np.where(first_half, 0, -1e4)[None, :, None].astype(dtype)

    @jax.jit
    def attend(key: Array, value: Array, bias: Array, lengths: Array) -> list[Array]:
        found, factors = [], (key, key, value)
        for call in Call(1.0, True), Call(1.0, False, lengths=lengths), Call(1.0, False, bias):
            result, logs = call.forward(factors)
            found.append(result)
            if has_gradient:
                found.append(call.backward(factors, logs, result, value)[2])
        return [x[0, :half, 0, 0] for x in found]

    # All scores are equal, so each query takes the mean of the values that it sees.
    expected = []
    for visible in np.tri(tokens), first_half, first_half:
        weights = visible / visible.sum(-1, keepdims=True)
        expected += [weights @ column, *[column @ weights] * has_gradient]
    for device in _one_device_of_each_kind():
        found = attend(*jax.device_put((key, value, bias, np.full(1, half, np.int32)), device))
        if not np.allclose(np.float32(found), np.array(expected)[:, :half], rtol=0.02, atol=1e-3):
            raise RuntimeError(f"cuDNN's attention gives wrong values on {device.device_kind}.")


def _one_device_of_each_kind() -> list[Any]:
    devices = local_gpus() or jax.local_devices()
    return list({device.device_kind: device for device in reversed(devices)}.values())
