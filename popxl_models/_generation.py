"""How a model asks to be decoded, and choosing a token from its scores."""

import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from popxl_models._files import ModelFiles
from popxl_models._settings import InputError, Settings, read_json, refuse_others

# Each table of this kind has the only value that is supported.
GENERATION_LIMITS: Settings = {
    **dict.fromkeys(["num_beams", "guidance_scale", "encoder_repetition_penalty"], 1),
    **dict.fromkeys(["min_length", "min_new_tokens", "penalty_alpha"], 0),
    **dict.fromkeys(["no_repeat_ngram_size", "encoder_no_repeat_ngram_size"], 0),
    **dict.fromkeys(["token_healing", "remove_invalid_values", "use_mtp"], False),
    **{key: [] for key in ("suppress_tokens", "begin_suppress_tokens")},
    **dict.fromkeys(["bad_words_ids", "sequence_bias", "force_words_ids", "constraints"]),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "stop_strings", "max_time"]),
    **dict.fromkeys(["exponential_decay_length_penalty", "watermarking_config", "dola_layers"]),
    "force_bos_token_to_be_generated": False,
}
SAMPLING_LIMITS = {"top_h": None, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0}
# With a window on the answer, these change which tokens `transformers` reads through it.
WINDOW_LIMITS = {
    "cache_implementation": "dynamic",
    **dict.fromkeys(["prefill_chunk_size", "prompt_lookup_num_tokens", "assistant_early_exit"]),
}

# Each setting of `Sampling`: what it must be, and the test for that.
RANGES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "temperature": ("0, or between 1e-6 and 1e6", lambda x: x == 0 or 1e-6 <= x <= 1e6),
    "top_p": ("above 0, and at most 1", lambda x: 0 < x <= 1),
    "top_k": ("a whole number, and not negative", lambda x: is_count(x)),
    "min_p": ("from 0 to 1", lambda x: 0 <= x <= 1),
    "repetition_penalty": ("between 1e-6 and 1e6", lambda x: 1e-6 <= x <= 1e6),
}


def is_count(x: Any) -> bool:
    """Whether `x` is a whole number, and not negative."""
    return isinstance(x, numbers.Integral) and not isinstance(x, bool) and int(x) >= 0


def option_of(setting: str) -> str:
    """Return a setting's name on the command line."""
    return "--" + setting.replace("_", "-")


@dataclass(frozen=True)
class Sampling:
    """How the next token is chosen. The steps and their order are those of `transformers`."""

    temperature: float = 0
    top_p: float = 1
    top_k: int = 0
    min_p: float = 0
    repetition_penalty: float = 1

    def choose(self, scores: np.ndarray, text: Sequence[int], random: np.random.Generator) -> int:
        """Return the token to add to `text`."""
        if (penalty := self.repetition_penalty) != 1:
            seen, scores = np.array(text), scores.copy()
            scores[seen] *= np.where(scores[seen] < 0, penalty, 1 / penalty)
        best = int(scores.argmax())  # That is the first NaN, if there is one.
        if not np.isfinite(scores[best]):
            raise InputError(
                f"The model gives a score of {scores[best]}. Its weights may be damaged, or its "
                "activations too large for float16: try the dtype bfloat16."
            )
        if not self.temperature:
            return best
        tokens, weights = self._candidates(scores, scores[best])
        ends = weights.cumsum(dtype=np.float64)
        return int(tokens[ends.searchsorted(random.random() * ends[-1], side="right")])

    def _candidates(self, scores: np.ndarray, highest: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the tokens that may be drawn, and weights in proportion to their probabilities."""
        # The limit keeps subnormal numbers away, which are slow. Such a weight is never drawn.
        weights = np.exp(np.maximum((scores - highest) / np.float32(self.temperature), -80))
        if 0 < self.top_k < len(scores):
            weights[scores < np.partition(scores, -self.top_k)[-self.top_k]] = 0
        least = self.min_p
        if self.top_p < 1:
            total = float(weights.sum())
            # All tokens below this have less than 1 - top_p together, so they need no sorting.
            likely = np.sort(weights[weights >= (1 - self.top_p) * total / len(weights) / 2])[::-1]
            last = likely.cumsum(dtype=np.float64).searchsorted(self.top_p * total)
            least = max(least, likely[min(int(last), len(likely) - 1)])
        tokens = np.flatnonzero(weights >= least if least else weights)
        return tokens, weights[tokens]


class Generation:
    """A model's settings for decoding: `stored` is its generation_config.json, if it has one.

    That file is used alone. Only without it do the same settings count in `config`.
    """

    def __init__(self, config: Settings, stored: Settings | None) -> None:
        self.where = f"The model's {'' if stored is None else 'generation_'}config.json"
        settings = config if stored is None else stored
        self.settings = {key: value for key, value in settings.items() if value is not None}
        refuse_others(self.settings, GENERATION_LIMITS, self.where)
        if self.settings.get("cache_implementation") == "quantized":
            refuse_others(self.settings, {"cache_implementation": None}, self.where)
        if type(self.settings.get("do_sample", False)) not in (bool, int):
            refuse_others(self.settings, {"do_sample": True}, self.where, "Make it true or false.")

        ids = self.settings.get("eos_token_id", [])
        ends = ids if isinstance(ids, list) else [ids]
        if any(type(end) is not int for end in ends):
            raise InputError(f"{self.where} has eos_token_id={ids!r}. Tokens are whole numbers.")
        self.end_tokens = frozenset(ends)
        self.max_tokens: int | None = self.settings.get("max_new_tokens")
        if not (self.max_tokens is None or is_count(self.max_tokens)):
            refuse_others(self.settings, {"max_new_tokens": None}, self.where, "Make it a count.")
        self.window = self._window(config)

    @classmethod
    def read(cls, files: ModelFiles) -> Self:
        """Return the settings of a model."""
        config = files.read("config.json", read_json)
        return cls(config, files.read("generation_config.json", read_json, required=False))

    def sampling(self, **chosen: Any) -> Sampling:
        """Take each setting from `chosen`, unless it is None there, and else from the model."""
        chosen = {key: value for key, value in chosen.items() if value is not None}
        stored = {key: self.settings[key] for key in RANGES if key in self.settings}
        if self.settings.get("do_sample"):  # The model counts on the defaults of `transformers`.
            stored = {"temperature": 1, "top_k": 50} | stored
        else:
            stored["temperature"] = 0
        for key, value in (stored | chosen).items():
            rule, holds = RANGES[key]
            if isinstance(value, numbers.Real) and not isinstance(value, bool) and holds(value):
                continue
            if key in chosen:
                raise InputError(f"`{key}` must be {rule}, not {value!r}.")
            raise InputError(
                f"{self.where} has {key}={value!r}, but it must be {rule}. Pass {option_of(key)}, "
                f"or `{key}` in Python."
            )
        sampling = Sampling(**stored | chosen)
        if sampling.temperature:
            way_out = "Pass a temperature of 0, or remove it from a copy of the model."
            refuse_others(self.settings, SAMPLING_LIMITS, self.where, way_out)
        return sampling

    def _window(self, config: Settings) -> int | None:
        """Return how many positions a generated token sees, with its own, or None for all.

        In `transformers`, the masks of Llama and GPT-2 have no window, but the cache drops old
        entries. So a prompt is read whole, and `sliding_window` limits only the tokens after it.
        """
        if config.get("model_type") not in ("llama", "gpt2"):
            return None
        window, kinds = config.get("sliding_window"), {*map(str, config.get("layer_types") or [])}
        if kinds not in (set(), {"full_attention"}, {"sliding_attention"}):
            refuse_others(config, {"layer_types": None}, "The model's config.json")
        if window is None or "full_attention" in kinds or not self.settings.get("use_cache", True):
            return None
        if type(window) is not int or window < 2:
            refuse_others(config, {"sliding_window": None}, "The model's config.json")
        way_out = "Remove it, or sliding_window in config.json."
        refuse_others(self.settings, WINDOW_LIMITS, self.where, way_out)
        return window
