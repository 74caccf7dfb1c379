"""The tokenizer that `transformers` would make of a model's files, without `transformers`."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import tokenizers

from popxl_models._files import ModelFiles
from popxl_models._settings import InputError, Settings, read_json, refuse_others
from popxl_models._template import read_template, render

TOKEN_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]

# The only value that is supported, for each of these settings.
TOKENIZER_LIMITS = {
    "split_special_tokens": False,
    "sanitize_control_tokens": False,
    "fix_mistral_regex": False,
    "fast_tokenizer_files": [],
}
DEFAULT_CLASSES = {"gpt2": "GPT2Tokenizer", "qwen3": "Qwen2Tokenizer"}
# For these types of model, `transformers` overrules the class that the files name.
FIXED_CLASSES = {"mistral": "TokenizersBackend", "qwen2": "Qwen2Tokenizer"}
PLAIN_SPECIAL = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
PLAIN_SPECIAL["special"] = True
QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# The steps of a class, its options for BPE, and its default special tokens.
Recipe = tuple[Settings, Settings, Settings]


class Tokenizer:
    """The tokenizer that `AutoTokenizer` makes of a model's files. It neither pads nor truncates.

    That is not always the one in tokenizer.json. The classes for Llama, Qwen and GPT-2 take only
    the vocabulary and the post-processor from there, and the rest from tokenizer_config.json.

    Args:
        source: A folder, a name on the Hugging Face hub, or their `ModelFiles`.
    """

    def __init__(self, source: str | os.PathLike[str] | ModelFiles) -> None:
        files = self._files = source if isinstance(source, ModelFiles) else ModelFiles(source)
        try:
            tokenizer = tokenizers.Tokenizer.from_str(json.dumps(self._describe(files)))
        except (InputError, OSError):
            raise
        except Exception as error:  # `tokenizers` raises nothing narrower.
            raise InputError(
                f"Cannot use tokenizer.json and tokenizer_config.json of '{files.source}': "
                f"{error!r}"
            ) from None
        # From version 1 on, `tokenizers` has a separate step between reading and using.
        self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer

    def _describe(self, files: ModelFiles) -> Settings:
        """Return the tokenizer in the format of tokenizer.json, and set `_special_tokens`."""
        spec, config = (files.read(name, read_json) for name in ("tokenizer.json", "config.json"))
        settings = _optional_json(files, "tokenizer_config.json")
        where = f"tokenizer_config.json of '{files.source}'"
        refuse_others(settings, TOKENIZER_LIMITS, where)
        # `transformers` leaves the text of a BPE model alone, unless a second setting insists.
        is_bpe, clean_up = "merges" in spec["model"], "clean_up_tokenization_spaces"
        if not is_bpe or settings.get(f"{clean_up}_for_bpe_even_though_it_will_corrupt_output"):
            refuse_others(settings, {clean_up: False}, where)

        stored = {token["id"]: token for token in spec.get("added_tokens", [])}
        if "added_tokens_decoder" in settings:
            listed = {int(i): token for i, token in settings["added_tokens_decoder"].items()}
        else:
            settings, listed = _older_layout(files, settings)
            listed |= stored

        family = config.get("model_type")
        name = settings.get("tokenizer_class") or config.get("tokenizer_class")
        name = FIXED_CLASSES.get(family) or name or DEFAULT_CLASSES.get(family, "TokenizersBackend")
        kind = name.removesuffix("Fast")
        if kind == "LlamaTokenizer" and '"ByteLevel"' in json.dumps(spec):
            kind = "TokenizersBackend"  # A Llama 3 under the name of its forerunner.
        if kind in REBUILT_TOKENIZERS and is_bpe:
            steps, options, default_tokens = REBUILT_TOKENIZERS[kind](settings)
            model = {"type": "BPE", **options} | {x: spec["model"][x] for x in ("vocab", "merges")}
            spec |= {"normalizer": None, "model": model, **steps}
            settings, stored = default_tokens | settings, {}
        elif kind not in ("TokenizersBackend", "PreTrainedTokenizer"):
            raise InputError(
                f"'{files.source}' has tokenizer_class={name!r}, which is not "
                "supported with that tokenizer.json. To use the file as it stands, set "
                "tokenizer_class to 'TokenizersBackend' in tokenizer_config.json."
            )
        if spec.get("padding"):
            settings.setdefault("pad_token", spec["padding"]["pad_token"])

        named, unnamed = _special_tokens(settings)
        self._special_tokens = {role: token["content"] for role, token in named.items()}
        added = _added_tokens(spec["model"]["vocab"], stored, listed, [*named.values()], unnamed)
        if kind == "Qwen2Tokenizer":  # It adds its special tokens again, by their text alone.
            again = {token["content"] for token in (*named.values(), *unnamed)}
            added = [
                token | PLAIN_SPECIAL if token["content"] in again else token for token in added
            ]
        return spec | {"added_tokens": added, "padding": None, "truncation": None}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Return the tokens of `text`, by default with those that the model puts round a text."""
        if re.search(r"[\ud800-\udfff]", text):  # How Python keeps bytes that it cannot decode.
            raise InputError("The text is not valid Unicode. Check your terminal's encoding.")
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, tokens: Iterable[int]) -> str:
        """Return the text of `tokens`, without the special ones."""
        return self._tokenizer.decode([*tokens], skip_special_tokens=True)

    def stream(self, tokens: Iterable[int]) -> Iterator[str]:
        """Yield the text of `tokens` as they arrive. A character waits until it is whole."""
        seen, shown, text = [], 0, ""
        for token in tokens:
            seen.append(token)
            text = self.decode(seen)
            if piece := text.rstrip("\N{REPLACEMENT CHARACTER}")[shown:]:
                shown += len(piece)
                yield piece
        if text[shown:]:
            yield text[shown:]

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """Return the tokens of a conversation, and of the opening of the answer that comes next."""
        text = render(self.chat_template, messages, self._special_tokens)
        return self.encode(text, add_special_tokens=False)

    @cached_property
    def chat_template(self) -> str:
        """The Jinja template for conversations. It raises an InputError if the model has none."""
        return read_template(self._files)


def _optional_json(files: ModelFiles, name: str) -> Settings:
    return files.read(name, read_json, required=False) or {}


def _llama_tokenizer(settings: Settings) -> Recipe:
    decoders: list[Settings] = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    scheme = "never"
    if settings.get("add_prefix_space") in (None, True):
        # "always" also puts a space after each special token, and "first" only before the text.
        scheme = "always" if settings.get("legacy") else "first"
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    steps = {"pre_tokenizer": spaces, "decoder": {"type": "Sequence", "decoders": decoders}}
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return steps, {"byte_fallback": True, "fuse_unk": True}, tokens


def _gpt2_tokenizer(settings: Settings) -> Recipe:
    step = {"type": "ByteLevel", "trim_offsets": True, "use_regex": True}
    step["add_prefix_space"] = bool(settings.get("add_prefix_space"))
    tokens = dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>")
    return {"pre_tokenizer": step, "decoder": step}, {}, tokens | {"pad_token": None}


def _qwen2_tokenizer(settings: Settings) -> Recipe:
    steps, options, _ = _gpt2_tokenizer(settings)
    split = {"type": "Split", "pattern": {"Regex": QWEN_WORDS}, "behavior": "Isolated"}
    words = [split | {"invert": False}, steps["pre_tokenizer"] | {"use_regex": False}]
    steps["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": words}
    tokens = dict.fromkeys(["eos_token", "unk_token", "pad_token"], "<|endoftext|>")
    return steps | {"normalizer": {"type": "NFC"}}, options, tokens | {"bos_token": None}


REBUILT_TOKENIZERS = {
    "LlamaTokenizer": _llama_tokenizer,
    "GPT2Tokenizer": _gpt2_tokenizer,
    "Qwen2Tokenizer": _qwen2_tokenizer,
}


def _older_layout(files: ModelFiles, settings: Settings) -> tuple[Settings, dict[int, Settings]]:
    """Return `settings` under those of special_tokens_map.json, and added_tokens.json by id."""
    older, key = _optional_json(files, "special_tokens_map.json"), "extra_special_tokens"
    extra = settings.get(key) or settings.get("additional_special_tokens")
    if isinstance(extra, list):
        older[key] = [*extra, *older.get(key, [])]
    settings = settings | older
    named = [*map(settings.get, TOKEN_ROLES), *(settings.get(key) or [])]
    special = {token["content"] if isinstance(token, dict) else token for token in named}
    ids = _optional_json(files, "added_tokens.json")
    return settings, {i: {"content": text, "special": text in special} for text, i in ids.items()}


def _special_tokens(settings: Settings) -> tuple[dict[str, Settings], list[Settings]]:
    """Return the special tokens that have a role, such as "bos_token", and a list of the others."""

    def as_dict(token: Any) -> Settings:
        return {"special": True} | (token if isinstance(token, dict) else {"content": token})

    named = dict.fromkeys(TOKEN_ROLES) | {k: v for k, v in settings.items() if k.endswith("_token")}
    others = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    if isinstance(others, dict):
        named, others = named | others, []
    roles = {role: as_dict(token) for role, token in named.items() if isinstance(token, str | dict)}
    return roles, [*map(as_dict, others)]


def _added_tokens(
    vocabulary: Any,
    stored: dict[int, Settings],
    listed: dict[int, Settings],
    named: list[Settings],
    unnamed: list[Settings],
) -> list[Settings]:
    """Return the tokens that are cut out of a text before the rest is split.

    `stored` and `listed` are those of tokenizer.json and of the settings, by id. Special tokens
    that are in neither come last. A token outside the vocabulary takes the next free id.
    """
    if isinstance(vocabulary, list):  # A unigram model has a list of pairs with scores.
        vocabulary = {piece: i for i, (piece, _) in enumerate(vocabulary)}
    ids, roles = dict(vocabulary), {token["content"] for token in named}
    added: dict[str, Settings] = {}

    def add(token: Settings, may_promote: bool = True) -> None:
        text, special = token["content"], token.get("special", False)
        flags = dict.fromkeys(["single_word", "lstrip", "rstrip"], False)
        flags |= {"special": special, "normalized": not special}
        flags = {flag: token.get(flag, default) for flag, default in flags.items()}
        entry = {"id": ids.setdefault(text, len(ids)), "content": text, **flags}
        if entry != added.get(text):
            # A role makes a token special, unless tokenizer.json has it just as it is listed.
            added[text] = entry | {"special": special or (may_promote and text in roles)}

    for i in sorted(stored):
        add(stored[i], may_promote=False)
    for i in sorted(listed):
        add(listed[i])
    for token in named + unnamed:
        if token["content"] not in added:
            add(token)
    return sorted(added.values(), key=lambda token: token["id"])
