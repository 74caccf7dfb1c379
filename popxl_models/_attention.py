"""Causal attention, over the tokens at hand or over a cache of keys and values."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import popxl
from popxl import Tensor, ops


class Cache:
    """The keys and the values of each layer, of `shape` (sequences, heads, positions, head size).

    They are variables, or else entries of remote buffers, which a loop can choose between.
    """

    def __init__(
        self, layers: int, shape: tuple[int, ...], dtype: popxl.dtype, remote: bool
    ) -> None:
        self.positions, kinds = shape[2], ("keys", "values")
        self._buffers = [popxl.remote_buffer(shape, dtype, layers) for _ in kinds if remote]
        self._variables = [
            [popxl.variable(shape=shape, dtype=dtype, name=f"cache.{i}.{kind}") for kind in kinds]
            for i in range(0 if remote else layers)
        ]

    def read(self, layer: int | Tensor) -> list[Tensor]:
        """Return a layer's keys and values."""
        if self._buffers:
            return [ops.remote_load(buffer, layer) for buffer in self._buffers]
        assert isinstance(layer, int), "Only remote buffers take a tensor as the layer."
        return [*self._variables[layer]]

    @contextlib.contextmanager
    def updating(self, layer: int | Tensor) -> Iterator[list[Tensor]]:
        """Yield the same, and keep what the block writes to them. A CPU copies only that."""
        with popxl.in_sequence():
            yield (tensors := self.read(layer))
            for buffer, tensor in zip(self._buffers, tensors, strict=False):
                ops.remote_store(buffer, layer, tensor)


class View(NamedTuple):
    """What a layer's attention sees. It is a nest, so it can be the argument of a graph."""

    mask: Tensor | None
    start: Tensor | None

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: Sequence[Tensor],
        scale: float | None = None,
    ) -> Tensor:
        """Add `key` and `value` to the layer's `cache`, if any, and attend to all that is visible.

        The operands have the axes (sequences, heads, tokens, head size). The result has the heads
        side by side: (sequences, tokens, features).
        """
        sequences, _, tokens, _ = query.shape
        with popxl.in_sequence():
            if self.start is not None:
                key, value = (
                    ops.dynamic_update_(stored, self.start, new, [2], [tokens], no_overlap=True)
                    for stored, new in zip(cache, (key, value), strict=True)
                )
            heads = ops.attention(
                query, key, value, self.mask, is_causal=self.mask is None, scale=scale
            )
        return heads.transpose((0, 2, 1, 3)).reshape((sequences, tokens, -1))


class Span:
    """Where the tokens that a network is given lie in their texts.

    `Span(length)` is the start of each text, with no cache, as in training. A `Model` passes the
    other arguments.

    Args:
        length: The number of tokens of each sequence.
        cache: The keys and the values of earlier tokens.
        start: With a cache, the position of each sequence's first token.
        reach: For each token, how many positions it sees at most, with its own.

    Attributes:
        positions: The position of each token, of shape (sequences or 1, length).
    """

    def __init__(
        self,
        length: int,
        cache: Cache | None = None,
        start: Tensor | None = None,
        reach: Tensor | None = None,
    ) -> None:
        self._cache, self._start, self._reach = cache, start, reach
        self._keys = cache.positions if cache else length
        self._masks: dict[int | None, Tensor | None] = {}
        self.positions = ops.arange(length).reshape((1, length))
        if start is not None:
            self.positions = self.positions + start.reshape((-1, 1))

    def cache(self, layer: int | Tensor) -> contextlib.AbstractContextManager[list[Tensor]]:
        """Open a layer's keys and values, or an empty list. A graph takes them by reference."""
        return self._cache.updating(layer) if self._cache else contextlib.nullcontext([])

    def view(self, window: int | None = None) -> View:
        """Return what a layer sees. A `window` is that many positions, with the token's own."""
        window = window if window and window < self._keys else None
        if window not in self._masks:
            self._masks[window] = self._mask(window) if window or self._cache else None
        return View(self._masks[window], self._start)

    def _mask(self, window: int | None) -> Tensor:
        def by_query(t: Tensor) -> Tensor:
            return t.reshape((len(t), 1, -1, 1))

        distances = by_query(self.positions) - ops.arange(self._keys)
        mask = ops.greater_equal(distances, 0)
        if window:
            mask = mask & ops.less(distances, window)
        if self._reach is not None:
            mask = mask & ops.less(distances, by_query(self._reach))
        return mask
