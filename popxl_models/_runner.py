"""Running a network over texts, with a cache of the keys and values of what it has read.

The programs are entry points of one Ir, over one copy of the weights.

| Entry point | Does |
|---|---|
| `read N` | Adds N tokens to the cache of one text, and scores the token after one of them |
| `score` | The same, but scores the token after each |
| `copy` | Copies some positions of that cache into a row of the batch's cache |
| `step` | Adds one token to each row of the batch's cache, and scores the next ones |

So the prompts of a batch are read one by one, with no padding to the longest, and what they have
in common is read once.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

import popxl
from popxl import Tensor, ops
from popxl_models._attention import Cache, Span
from popxl_models._console import stage
from popxl_models._folders import cache_folder

# The numbers of tokens that one run reads, and whether each is compiled before its first use.
LENGTHS = {1: True, 16: False, 48: True, 256: False}
RUN_COST = 16  # What it costs to read the weights once more, in tokens.
SCORED_LENGTH, COPIED_LENGTH = 64, 128


class Network(Protocol):
    """What a `Model` needs of an architecture. `Decoder` is one.

    Attributes:
        vocab_size: The number of tokens.
        cache_shape: The layers, and the key heads and head size of one replica.
        dtype: The type of the keys and values.
        remote: Whether to keep them in remote buffers, so that a tensor can choose the layer.
    """

    vocab_size: int
    cache_shape: tuple[int, int, int]
    dtype: popxl.dtype
    remote: bool

    def hidden(self, tokens: Tensor, span: Span) -> Tensor:
        """Return features for `tokens` (sequences, length), attending through the `span`."""

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the float32 scores of the whole vocabulary, for each row of `hidden`."""

    def load(self, session: popxl.Session) -> None:
        """Fill the variables, if they were made empty."""


class Text(NamedTuple):
    """Some tokens, of which the first `prompt_length` were given, and the others generated."""

    tokens: list[int]
    prompt_length: int


class Runner:
    """Scores texts. It reads only what a text does not share with the last, so any can follow any.

    `window` is how many positions a generated token sees. Those of a prompt see all.
    """

    def __init__(
        self,
        build: Callable[[], Network],
        context: int,
        replicas: int,
        window: int | None,
        progress: bool,
    ) -> None:
        self._context, self._progress = context, progress
        self._window = window if window and window < context else None
        self._lengths = sorted({min(length, context) for length in LENGTHS}, reverse=True)
        self._lock, self._attachment = threading.Lock(), contextlib.ExitStack()
        self._caches: dict[int, Cache] = {}
        self._lazy: list[str] = []

        ir = self._ir = popxl.Ir(replicas)
        if folder := cache_folder():
            ir.options.enableEngineCaching, ir.options.cachePath = True, str(folder)
        with ir.main_graph:
            self.network = build()
        for length in self._lengths:
            with self._entry_point(f"read {length}", lazy=not LENGTHS.get(length, False)):
                hidden = self._hidden(1, length)
                self._store_scores(ops.gather(hidden, _load("last", 1), axis=1))
        with self._entry_point("score", lazy=True):
            self._store_scores(self._hidden(1, min(SCORED_LENGTH, context)))
        self._start(rows=0, is_first=True)

    # Building.

    @contextlib.contextmanager
    def _entry_point(self, name: str, lazy: bool = False) -> Iterator[None]:
        self._lazy += [name] * lazy
        with self._ir.entry_point(name, replace=True, lazy=lazy), popxl.in_sequence():
            yield

    def _cache(self, rows: int) -> Cache:
        if rows not in self._caches:
            layers, heads, head_size = self.network.cache_shape
            shape = rows, heads, self._context, head_size
            with popxl.name_scope(f"rows{rows}"):
                self._caches[rows] = Cache(layers, shape, self.network.dtype, self.network.remote)
        return self._caches[rows]

    def _hidden(self, rows: int, length: int) -> Tensor:
        reach = _load("reach", rows, length) if self._window else None
        span = Span(length, self._cache(rows), _load("start", rows), reach)
        return self.network.hidden(_load("tokens", rows, length), span)

    def _store_scores(self, hidden: Tensor) -> None:
        scores = self.network.logits(hidden.reshape((-1, hidden.shape[-1])))
        ops.host_store(popxl.d2h_stream(scores.shape, scores.dtype, "scores"), scores)

    def _add_batch(self, rows: int) -> None:
        """Replace the entry points for a batch, and so the Session. The weights stay loaded."""
        with self._entry_point("step"):
            self._store_scores(self._hidden(rows, 1))
        with self._entry_point("copy"):
            corner, length = _load("corner", 2), min(COPIED_LENGTH, self._context)
            for layer in range(self.network.cache_shape[0]):
                with self._cache(rows).updating(layer) as targets:
                    for source, target in zip(self._cache(1).read(layer), targets, strict=True):
                        part = ops.dynamic_slice(source, corner[1:], [2], [length], no_overlap=True)
                        ops.dynamic_update_(target, corner, part, [0, 2], [1, length], True)
        self._start(rows)

    def _start(self, rows: int, is_first: bool = False) -> None:
        with stage("Compiling", self._progress):
            session = popxl.Session(self._ir, "auto", weights_to_host_on_exit=False)
        if is_first:
            self.network.load(session)
        self._attachment.close()
        self._held, self._rows = Text([], 0), [Text([], 0)] * rows  # What the caches hold.
        self._uncompiled = set(self._lazy)
        self.session: popxl.Session = self._attachment.enter_context(session)

    def close(self) -> None:
        """Free the device."""
        with self._lock:
            self._attachment.close()

    # Running.

    def next_scores(self, texts: Sequence[Text]) -> np.ndarray:
        """Return the scores of the token after each text."""
        with self._turn():
            if len(texts) == 1:
                return self._read(texts[0])
            if len(texts) != len(self._rows):
                self._add_batch(len(texts))
            for row, text in enumerate(texts):
                if self._shared(self._rows[row], text) < len(text.tokens) - 1:
                    self._fill(row, Text(text.tokens[:-1], text.prompt_length))
            self._rows = [Text([], 0)] * len(texts)  # In case the run is interrupted.
            scores = self._run("step", **self._inputs(texts, [len(t.tokens) - 1 for t in texts], 1))
            self._rows = [Text([*tokens], prompt_length) for tokens, prompt_length in texts]
            return scores

    def all_scores(self, tokens: list[int]) -> np.ndarray:
        """Return the scores of the token after each of `tokens`."""
        text, length = Text(tokens, len(tokens)), min(SCORED_LENGTH, self._context)
        scores = np.empty((len(tokens), self.network.vocab_size), np.float32)
        with self._turn():
            self._held = Text([], len(tokens))
            while len(self._held.tokens) < len(tokens):
                start, rows = self._extend("score", text, length)
                scores[start : start + length] = rows[: len(tokens) - start]
        return scores

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        with self._lock:
            if not self.session.is_attached:
                raise ValueError("The model is closed. Load it again.")
            yield

    def _read(self, text: Text) -> np.ndarray:
        """Make the cache hold `text`, and return one row of scores."""
        self._held = Text(text.tokens[: self._shared(self._held, text)], text.prompt_length)
        while unread := len(text.tokens) - len(self._held.tokens):
            length = _cheapest_runs(unread, self._lengths)[0]
            _, scores = self._extend(f"read {length}", text, length)
        return scores

    def _shared(self, held: Text, text: Text) -> int:
        """Return how many tokens need not be read again. The last is always read."""
        count = min(len(held.tokens), len(text.tokens) - 1)
        if self._window and held.prompt_length != text.prompt_length:
            count = min(count, held.prompt_length, text.prompt_length)
        if held.tokens[:count] == text.tokens[:count]:
            return count
        return next(i for i in range(count) if held.tokens[i] != text.tokens[i])

    def _extend(self, entry_point: str, text: Text, length: int) -> tuple[int, np.ndarray]:
        """Read up to `length` more tokens of `text`. Return where they start, and the scores."""
        # A run must end within the cache. Its padding is overwritten before it can be seen.
        start = min(len(self._held.tokens), self._context - length)
        new, inputs = text.tokens[start : start + length], self._inputs([text], [start], length)
        if entry_point != "score":
            inputs["last"] = [len(new) - 1]
        scores = self._run(entry_point, **inputs)
        self._held.tokens[start:] = new
        return start, scores

    def _fill(self, row: int, text: Text) -> None:
        """Make one row of the batch's cache hold `text`."""
        self._read(text)
        self._rows[row], length = Text([], 0), min(COPIED_LENGTH, self._context)
        for start in range(0, len(text.tokens), length):
            self._run("copy", corner=[row, min(start, self._context - length)])

    def _inputs(self, texts: Sequence[Text], starts: list[int], length: int) -> dict[str, Any]:
        chunks = [t.tokens[start : start + length] for t, start in zip(texts, starts, strict=True)]
        inputs: dict[str, Any] = {"start": starts}
        inputs["tokens"] = [chunk + [0] * (length - len(chunk)) for chunk in chunks]
        if self._window:
            is_given = np.add.outer(starts, range(length)) < [[t.prompt_length] for t in texts]
            inputs["reach"] = np.where(is_given, self._context, self._window)
        return inputs

    def _run(self, entry_point: str, **inputs: Any) -> Any:
        """Run with the same inputs on every replica, and return the first one's scores."""
        if entry_point in self._uncompiled:
            with stage("Compiling", self._progress):
                self.session.report(entry_point)
            self._uncompiled.remove(entry_point)
        replicas = self._ir.instance_replication_factor
        arrays = {
            k: np.array([x] * replicas if replicas > 1 else x, "i4") for k, x in inputs.items()
        }
        for scores in self.session.run(arrays, entry_point=entry_point).values():
            return scores[0] if replicas > 1 else scores


def _cheapest_runs(tokens: int, lengths: Sequence[int]) -> list[int]:
    """Return runs that cover `tokens`, from `lengths`, which fall to 1. The last may be padded."""
    whole, left = divmod(tokens, lengths[0])
    if not left:
        return [lengths[0]] * whole
    ends = [lengths[0]], _cheapest_runs(left, lengths[1:])
    return [lengths[0]] * whole + min(ends, key=lambda runs: sum(runs) + RUN_COST * len(runs))


def _load(name: str, *shape: int) -> Tensor:
    return ops.host_load(popxl.h2d_stream(shape, popxl.int32, name))
