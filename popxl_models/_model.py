"""A language model that is ready to generate."""

import itertools
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import jax
import numpy as np

import popxl
from popxl_models._config import Config
from popxl_models._decoder import Decoder
from popxl_models._files import ModelFiles
from popxl_models._generation import Generation, Sampling, is_count
from popxl_models._runner import Network, Runner, Text
from popxl_models._settings import InputError
from popxl_models._tokenizer import Tokenizer

DEFAULT_CONTEXT = 2048


def load(
    name_or_folder: str | os.PathLike[str] | ModelFiles,
    dtype: str | popxl.dtype | None = None,
    quantize: str | None = None,
    context: int | None = None,
    replicas: int = 1,
    progress: bool = False,
) -> "Model":
    """Return a Llama, Mistral, Qwen2 or Qwen3 model, compiled for the GPUs or else the CPU.

    Executables and quantised weights are kept in `POPXL_CACHE_DIR`, or else in `~/.cache/popxl`.

    Args:
        name_or_folder: A folder, or a name on the Hugging Face hub.
        dtype: `"float32"`, `"bfloat16"` or `"float16"`. The default is the stored type.
        quantize: `"int8"` or `"int4"` holds the matrices in that many bits.
        context: The most tokens in a text. The default is 2048, or the model's limit if lower.
        replicas: How many replicas share out the model.
        progress: Whether to show on the standard error what takes long.

    Raises:
        InputError: If the model or an argument is not supported.
        ConnectionError: If a file must be downloaded, and the hub cannot be reached.
    """
    files = name_or_folder if isinstance(name_or_folder, ModelFiles) else ModelFiles(name_or_folder)
    positions = Config.read(files).positions
    context = min(DEFAULT_CONTEXT, positions) if context is None else context
    if is_count(context) and context > positions:
        raise InputError(f"The context is {context}, but the model has {positions} positions.")
    remote = jax.default_backend() == "cpu"
    return Model(
        files,
        lambda: Decoder(files, dtype, quantize, split=True, remote=remote, progress=progress),
        context,
        replicas,
        progress,
    )


class Model:
    """A compiled language model, on its device until it is closed or dropped.

    `load` makes one. The constructor is for an architecture of your own. Calls from several threads
    take turns, and what a text shares with the one before is not read again.

    Args:
        files: Where the tokenizer and the generation settings are.
        build: Makes the `Network`. It is called in the main graph of a new Ir.
        context: The most tokens in a text.
        replicas: The Ir's replicas, which all get the same tokens.
        progress: Whether to show on the standard error that it is compiling.

    Attributes:
        context: The most tokens in a text, the generated ones included.
        end_tokens: The tokens that end a text.
    """

    def __init__(
        self,
        files: ModelFiles,
        build: Callable[[], Network],
        context: int,
        replicas: int = 1,
        progress: bool = False,
    ) -> None:
        for name, count in ("context", context), ("replicas", replicas):
            if not (is_count(count) and count):
                raise InputError(f"`{name}` must be a whole number from 1, not {count!r}.")
        self._files, self._generation = files, Generation.read(files)
        self.context, self.end_tokens = int(context), self._generation.end_tokens
        window = self._generation.window
        self._runner = Runner(build, self.context, int(replicas), window, progress)

    def __repr__(self) -> str:
        return f"<Model {self._files.source!r} with a context of {self.context} tokens>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the device. Leaving a `with` block does too."""
        self._runner.close()

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer, which is read when it is first needed."""
        return Tokenizer(self._files)

    @property
    def session(self) -> popxl.Session:
        """The Session that runs the model, for its reports. A new size of batch replaces it."""
        return self._runner.session

    def logits(self, token_ids: Iterable[int]) -> np.ndarray:
        """Return a float32 row for each token, with the scores of the one that follows it."""
        return self._runner.all_scores(self._checked(token_ids, room=0))

    def generate(
        self,
        token_ids: Iterable[int] | Iterable[Iterable[int]],
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        stop: Iterable[int] | None = None,
        *,
        top_k: int | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | np.random.Generator | None = None,
    ) -> Iterator[Any]:
        """Yield the tokens that follow a prompt, until one stops it or the context is full.

        For a list of prompts, of any lengths, each step yields a list with a token for each, or
        None for those that have ended. A setting that is left out comes from the model's
        generation_config.json.

        Args:
            token_ids: A prompt, or a list of prompts.
            max_tokens: The most tokens to add to each.
            temperature: 0 takes the likeliest token, as does a model that asks for no sampling.
            top_p: Draw from the fewest likeliest tokens that have this much probability.
            stop: The tokens that end a text, as its last. By default `end_tokens`; `()` is none.
            top_k: Draw from this many likeliest tokens. 0 is no limit.
            min_p: Draw from the tokens that have this share of the likeliest one's probability.
            repetition_penalty: Above 1, tokens that the text has already become less likely.
            seed: Makes the draws repeatable.
        """
        given = _as_list(token_ids)
        is_batch = bool(given) and np.iterable(given[0]) and not isinstance(given[0], str)
        prompts = [self._checked(prompt, room=1) for prompt in (given if is_batch else [given])]
        sampling = self._generation.sampling(
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
        )
        max_tokens = self._generation.max_tokens if max_tokens is None else max_tokens
        if not (max_tokens is None or is_count(max_tokens)):
            raise InputError(f"`max_tokens` must be a whole number from 0, not {max_tokens!r}.")
        if not (is_count(seed) or isinstance(seed, np.random.Generator | None)):
            raise InputError(f"`seed` must be a whole number from 0 or a Generator, not {seed!r}.")
        randoms = np.random.default_rng(seed).spawn(len(prompts))
        steps = itertools.islice(
            self._steps(prompts, sampling, self._stops(stop), randoms), max_tokens
        )
        return steps if is_batch else (token for (token,) in steps)

    def chat(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> Iterator[str]:
        """Yield the text of the answer to a conversation, piece by piece.

        Args:
            messages: Dicts with a `"role"`, such as `"system"` or `"user"`, and a `"content"`.
            **options: Those of `generate`.
        """
        stops = self._stops(options.pop("stop", None))
        tokens = self.generate(self.tokenizer.encode_chat(messages), stop=stops, **options)
        return self.tokenizer.stream(token for token in tokens if token not in stops)

    def _steps(
        self,
        prompts: list[list[int]],
        sampling: Sampling,
        stops: Collection[int],
        randoms: list[np.random.Generator],
    ) -> Iterator[list[int | None]]:
        texts = [Text(prompt, len(prompt)) for prompt in prompts]
        going = set(range(len(texts)))
        while going:
            scores = self._runner.next_scores(texts)
            step: list[int | None] = [None] * len(texts)
            for row in sorted(going):
                tokens = texts[row].tokens
                step[row] = token = sampling.choose(scores[row], tokens, randoms[row])
                tokens.append(token)
                if token in stops or len(tokens) == self.context:
                    going.remove(row)
                    del tokens[1:]  # The row idles on one token, whose attention costs nothing.
            yield step

    def _stops(self, stop: Iterable[int] | None) -> Collection[int]:
        return self.end_tokens if stop is None else frozenset(_whole_numbers(stop, "`stop`"))

    def _checked(self, token_ids: Any, room: int) -> list[int]:
        """Return the tokens of one text, which must leave `room` in the context."""
        tokens, size = _whole_numbers(token_ids, "A prompt"), self._runner.network.vocab_size
        if not tokens:
            raise InputError("The prompt is empty. Give it at least one token.")
        if outside := [token for token in tokens if not 0 <= token < size]:
            raise InputError(f"The token {outside[0]} is outside the model's vocab_size, {size}.")
        if len(tokens) + room > self.context:
            raise InputError(
                f"The prompt has {len(tokens)} tokens, but the context holds {self.context}"
                f"{', the answer included' * room}. Shorten it, or load with a longer context."
            )
        return tokens


def _as_list(x: Any) -> Any:
    """Return a list for any iterable but text. Arrays of any library become Python's numbers."""
    x = x.tolist() if hasattr(x, "tolist") else x
    return list(x) if np.iterable(x) and not isinstance(x, str | bytes) else [x]


def _whole_numbers(given: Any, what: str) -> list[int]:
    items = _as_list(given)
    if strays := [x for x in items if not isinstance(x, int | np.integer) or isinstance(x, bool)]:
        raise InputError(
            f"{what} must be token ids, but has {strays[0]!r}. Encode text with the tokenizer."
        )
    return [*map(int, items)]
