"""What the language model examples share: a model's files, settings and tokenizer, and errors."""

import contextlib
import json
import re
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from tokenizers import Tokenizer

LARGEST_FILE_BYTES, DEEPEST_JSON = 64 << 20, 100
OTHER_MODEL = "Choose a model without it."
TOKEN_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]

# Each table of this kind has the only value that is supported. See `refuse_others`.
TOKENIZER_LIMITS = {
    "split_special_tokens": False,
    "sanitize_control_tokens": False,
    "fix_mistral_regex": False,
    "fast_tokenizer_files": [],
}
MODEL_LIMITS = {
    "quantization_config": None,
    "is_causal": True,
    "attention_chunk_size": None,
    "kv_sharing_modes": None,
    "per_layer_config": {},
    "transformers_weights": "model.safetensors",
}
GENERATION_LIMITS = {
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
# With a sliding window, these change which tokens `transformers` reads through the window.
WINDOW_LIMITS = {
    "cache_implementation": "dynamic",
    **dict.fromkeys(["prefill_chunk_size", "prompt_lookup_num_tokens", "assistant_early_exit"]),
}


class InputError(Exception):
    """A problem that the user can put right, to be shown without a traceback."""


def positive(text):
    """Parse a count on the command line."""
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def run_script(main):
    """Call `main`, and show what the user can put right as one message."""
    try:
        main()
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")


def read_text(path):
    try:
        return Path(path).read_text("utf-8-sig")
    except UnicodeError as error:
        raise InputError(f"'{path}' cannot be decoded: {error}. Save it as UTF-8.") from None


def read_bytes(path):
    """Return the content of one of a model's files other than its weights."""
    with open(path, "rb") as file:
        if len(data := file.read(LARGEST_FILE_BYTES + 1)) > LARGEST_FILE_BYTES:
            raise ValueError(f"it is larger than {LARGEST_FILE_BYTES >> 20} MiB")
    return data


def parse_json(data):
    """Return the object in `data`, unless its depth could exhaust the stack later on."""
    with contextlib.suppress(RecursionError):
        level = [content := json.loads(data)]
        if not isinstance(content, dict):
            raise ValueError("it must hold a JSON object")
        for _ in range(DEEPEST_JSON):
            items = (item for x in level for item in (x.values() if type(x) is dict else x))
            level = [item for item in items if type(item) in (dict, list)]
        if not level:
            return content
    raise ValueError(f"it is nested more than {DEEPEST_JSON} deep")


def read_json(path):
    return parse_json(read_bytes(path))


def refuse_others(settings, supported, where, way_out="Remove it from a copy of the model."):
    """Refuse a setting that is there, and has neither null nor its value in `supported`."""
    for key, value in supported.items():
        if settings.get(key) not in (None, value):
            raise InputError(
                f"{where} has {key}={settings[key]!r}, which this example does not support. "
                + way_out
            )


class Generation:
    """How a model asks to be decoded: `stored` is its generation_config.json, if it has one.

    That file is used alone. Only without it do the same settings count in `config`.
    """

    def __init__(self, config, stored):
        self.where = "The model's " + (
            "config.json" if stored is None else "generation_config.json"
        )
        settings = config if stored is None else stored
        self.settings = {key: value for key, value in settings.items() if value is not None}
        self.refuse_others(GENERATION_LIMITS)
        if self.settings.get("cache_implementation") == "quantized":
            self.refuse_others({"cache_implementation": None})
        ids = self.settings.get("eos_token_id", [])
        ends = ids if isinstance(ids, list) else [ids]
        if any(type(end) is not int for end in ends):
            raise InputError(f"{self.where} has eos_token_id={ids!r}. Tokens are whole numbers.")
        self.end_tokens = set(ends)
        self.window = self._window(config)

    @classmethod
    def read(cls, files):
        stored = files.read("generation_config.json", read_json, required=False)
        return cls(files.read("config.json", read_json), stored)

    def refuse_others(self, supported, **options):
        refuse_others(self.settings, supported, self.where, **options)

    def _window(self, config):
        """Return how many positions a generated token sees, with its own, or None for all.

        In `transformers`, the masks of Llama and GPT-2 have no window, but the cache drops old
        entries. So a prompt is read whole, and `sliding_window` limits only the tokens after it.
        """
        window, kinds = config.get("sliding_window"), set(config.get("layer_types") or [])
        if kinds not in (set(), {"full_attention"}, {"sliding_attention"}):
            refuse_others(config, {"layer_types": None}, "The model's config.json")
        if window is None or "full_attention" in kinds or not self.settings.get("use_cache", True):
            return None
        if type(window) is not int or window < 2:
            refuse_others(config, {"sliding_window": None}, "The model's config.json")
        self.refuse_others(WINDOW_LIMITS, way_out="Remove it, or sliding_window in config.json.")
        return window


class TextCodec:
    """The tokenizer that `AutoTokenizer` makes of a model's files. It neither pads nor truncates.

    That is not always the one in tokenizer.json. The classes for Llama and GPT-2 take only the
    vocabulary and the post-processor from there, and the rest from tokenizer_config.json.
    """

    def __init__(self, files):
        try:
            tokenizer = Tokenizer.from_str(json.dumps(self._describe(files)))
        except InputError:
            raise
        except Exception as error:  # `tokenizers` raises nothing narrower.
            raise InputError(
                f"Cannot use tokenizer.json and tokenizer_config.json of '{files.source}': "
                f"{error!r}"
            ) from None
        # From version 1 on, `tokenizers` has a separate step between reading and using.
        self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer

    def _describe(self, files):
        """Return the tokenizer in the format of tokenizer.json, and set `special_tokens`."""
        spec, config = (files.read(name, read_json) for name in ("tokenizer.json", "config.json"))
        settings = files.optional_json("tokenizer_config.json")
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

        name = settings.get("tokenizer_class") or config.get("tokenizer_class")
        name = name or (
            "GPT2Tokenizer" if config.get("model_type") == "gpt2" else "TokenizersBackend"
        )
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
                f"'{files.source}' has tokenizer_class={name!r}, which this example does not "
                "support with that tokenizer.json. To use the file as it stands, set "
                "tokenizer_class to 'TokenizersBackend' in tokenizer_config.json."
            )
        if spec.get("padding"):
            settings.setdefault("pad_token", spec["padding"]["pad_token"])

        named, unnamed = _special_tokens(settings)
        self.special_tokens = {role: token["content"] for role, token in named.items()}
        added = _added_tokens(spec["model"]["vocab"], stored, listed, [*named.values()], unnamed)
        return spec | {"added_tokens": added, "padding": None, "truncation": None}

    def encode(self, text, add_special_tokens=True):
        if re.search(r"[\ud800-\udfff]", text):  # How Python keeps bytes that it cannot decode.
            raise InputError("The text is not valid Unicode. Check your terminal's encoding.")
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, tokens):
        return self._tokenizer.decode(tokens, skip_special_tokens=True)


def _llama_tokenizer(settings):
    """Return the steps, the BPE options and the default special tokens of `LlamaTokenizer`."""
    decoders = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}]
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


def _gpt2_tokenizer(settings):
    """Return the steps, the BPE options and the default special tokens of `GPT2Tokenizer`."""
    step = {"type": "ByteLevel", "trim_offsets": True, "use_regex": True}
    step["add_prefix_space"] = bool(settings.get("add_prefix_space"))
    tokens = dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>")
    return {"pre_tokenizer": step, "decoder": step}, {}, tokens | {"pad_token": None}


REBUILT_TOKENIZERS = {"LlamaTokenizer": _llama_tokenizer, "GPT2Tokenizer": _gpt2_tokenizer}


def _older_layout(files, settings):
    """Return `settings` under those of special_tokens_map.json, and added_tokens.json by id."""
    older, key = files.optional_json("special_tokens_map.json"), "extra_special_tokens"
    extra = settings.get(key) or settings.get("additional_special_tokens")
    if isinstance(extra, list):
        older[key] = [*extra, *older.get(key, [])]
    settings = settings | older
    special = [*map(settings.get, TOKEN_ROLES), *(settings.get(key) or [])]
    special = {token["content"] if isinstance(token, dict) else token for token in special}
    ids = files.optional_json("added_tokens.json")
    return settings, {i: {"content": text, "special": text in special} for text, i in ids.items()}


def _special_tokens(settings):
    """Return the special tokens that have a role, such as "bos_token", and a list of the others."""

    def as_dict(token):
        return {"special": True} | (token if isinstance(token, dict) else {"content": token})

    named = dict.fromkeys(TOKEN_ROLES) | {k: v for k, v in settings.items() if k.endswith("_token")}
    others = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    if isinstance(others, dict):
        named, others = named | others, []
    named = {role: as_dict(token) for role, token in named.items() if isinstance(token, str | dict)}
    return named, [*map(as_dict, others)]


def _added_tokens(vocabulary, stored, listed, named, unnamed):
    """Return the tokens that are cut out of a text before the rest is split.

    `stored` and `listed` are those of tokenizer.json and of the settings, by id. Special tokens
    that are in neither come last. A token outside the vocabulary takes the next free id.
    """
    if isinstance(vocabulary, list):  # A unigram model has a list of pairs with scores.
        vocabulary = {piece: i for i, (piece, _) in enumerate(vocabulary)}
    ids, added, roles = dict(vocabulary), {}, {token["content"] for token in named}

    def add(token, may_promote=True):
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


class ModelFiles:
    """The model in the folder `source`, or else the one of that name on huggingface.co."""

    def __init__(self, source):
        self.source, self._folder = str(source), Path(source).expanduser()

    def read(self, name, parse=Path, required=True):
        """Return `parse` of a file's path. A file that is neither there nor required is None."""
        try:
            if self._folder.is_dir():
                path = self._folder / name
                path.stat()
            else:
                path = hf_hub_download(self.source, name)
            return parse(str(path))
        except Exception as error:  # The libraries have no narrower class in common.
            if not required and isinstance(error, FileNotFoundError | EntryNotFoundError):
                return None
            raise InputError(
                f"Cannot read {name} of '{self.source}', which must be a folder or a model on "
                f"huggingface.co: {error}"
            ) from None

    def optional_json(self, name):
        return self.read(name, read_json, required=False) or {}

    def config(self, model_type, variant):
        """Return config.json, unless it has another type, or other values than `variant`."""
        config = self.read("config.json", read_json)
        for key, supported in {"model_type": model_type, **variant}.items():
            found = config.get(key, variant.get(key))
            if found != supported:
                raise InputError(
                    f"'{self.source}' has {key}={found!r}, not {supported!r}, in its config.json. "
                    "This example does not support that."
                )
        refuse_others(config, MODEL_LIMITS, f"config.json of '{self.source}'", OTHER_MODEL)
        return config

    def weights(self):
        """Return the path for `Session.load_variables`, having downloaded every shard."""
        if whole := self.read("model.safetensors", required=False):
            return whole
        index = "model.safetensors.index.json"
        shards = self.read(index, lambda path: {*read_json(path)["weight_map"].values()}, False)
        if shards is None:
            raise InputError(
                f"'{self.source}' has neither model.safetensors nor {index}. Weights in other "
                "formats cannot be read: convert them with `save_pretrained` of transformers."
            )
        for shard in sorted(shards, key=str):
            self.read(shard)
        return self.read(index)
