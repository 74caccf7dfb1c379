"""Causal attention, over the tokens at hand or over a cache of keys and values."""

from collections.abc import Sequence
from typing import NamedTuple

import popxl
from popxl import Tensor, ops

# For each layer, its keys and its values, of shape (sequences, heads, positions, head size).
Cache = Sequence[Sequence[Tensor]]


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
        cache: For each layer, the variables that hold the keys and the values of earlier tokens.
        start: With a cache, the position of each sequence's first token.
        reach: For each token, how many positions it sees at most, with its own.

    Attributes:
        positions: The position of each token, of shape (sequences or 1, length).
    """

    def __init__(
        self,
        length: int,
        cache: Cache = (),
        start: Tensor | None = None,
        reach: Tensor | None = None,
    ) -> None:
        self._cache, self._start, self._reach = cache, start, reach
        self._keys = cache[0][0].shape[2] if cache else length
        self._masks: dict[int | None, Tensor | None] = {}
        self.positions = ops.arange(length).reshape((1, length))
        if start is not None:
            self.positions = self.positions + start.reshape((-1, 1))

    def cache(self, layer: int) -> list[Tensor]:
        """Return a layer's keys and values, or nothing. A graph takes them by reference."""
        return [*self._cache[layer]] if self._cache else []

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
