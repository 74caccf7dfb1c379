"""The tokenizer against `AutoTokenizer`, on files that say different things."""

import json

import pytest

from popxl_models import InputError, Tokenizer

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

TEXTS = ["a b", " ab  12\n", "<s>a</s> b<s>ab", "a<unk>é <x> b<y>a <z> ", "<|endoftext|>ab", ""]
TEXTS += ["e\N{COMBINING ACUTE ACCENT} it'S 12!\r\n\n a"]
TEMPLATE = "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}{{ pad_token }}{{ tool_token }}a"
LLAMA = {"tokenizer_class": "LlamaTokenizer"}


def sentencepiece(spaces="Prepend"):
    """Return a tokenizer like Llama 2's, which marks spaces in a normalizer or a pre-tokenizer."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{i:02X}>" for i in range(256)), *"▁ab", "▁a", "ab"]
    vocabulary, merges = {x: i for i, x in enumerate(pieces)}, [("▁", "a"), ("a", "b")]
    model = tokenizers.models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True)
    tokenizer, n, d = tokenizers.Tokenizer(model), tokenizers.normalizers, tokenizers.decoders
    if spaces == "Prepend":
        tokenizer.normalizer = n.Sequence([n.Prepend("▁"), n.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(split=False)
    tokenizer.decoder = d.Sequence(
        [d.Replace("▁", " "), d.ByteFallback(), d.Fuse(), d.Strip(" ", 1)]
    )
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 1)]
    )
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.add_tokens(["<x>"])
    return tokenizer


def byte_level():
    """Return a tokenizer like GPT-2's, but for a step that keeps digits apart."""
    p = tokenizers.pre_tokenizers
    vocabulary = {x: i for i, x in enumerate([*sorted(p.ByteLevel.alphabet()), "12", "Ġa"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("1", "2"), ("Ġ", "a")]))
    tokenizer.pre_tokenizer = p.Sequence([p.Digits(True), p.ByteLevel(add_prefix_space=False)])
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    return tokenizer


def unigram():
    pieces = [(x, -1.0) for x in ["<unk>", *"ab ", "ab", "<y>"]]
    return tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, unk_id=0))


def saved(folder, tokenizer, settings, **others):
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    files = {"config": {"model_type": "llama"}, "tokenizer_config": settings} | others
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def assert_same_as_transformers(folder):
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    ours = Tokenizer(folder)
    for text in TEXTS:
        tokens, messages = theirs.encode(text), [{"role": "user", "content": text}]
        assert ours.encode(text) == tokens
        assert ours.decode(tokens) == theirs.decode(tokens, skip_special_tokens=True)
        assert ours.encode_chat(messages) == theirs.apply_chat_template(messages, return_dict=False)


@pytest.mark.parametrize("prefix", [{}, *({"add_prefix_space": x} for x in (True, False, None))])
@pytest.mark.parametrize("legacy", [{}, *({"legacy": x} for x in (True, False, None))])
@pytest.mark.parametrize("spaces", ["Prepend", "Metaspace"])
@pytest.mark.parametrize("name", ["LlamaTokenizer", "PreTrainedTokenizerFast"])
def test_spaces_around_special_tokens(tmp_path, name, spaces, legacy, prefix):
    settings = {"tokenizer_class": name} | legacy | prefix
    assert_same_as_transformers(saved(tmp_path, sentencepiece(spaces), settings))


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "mistral", "qwen2", "qwen3"])
@pytest.mark.parametrize("place", ["config", "tokenizer_config"])
@pytest.mark.parametrize(
    ("make", "name"),
    [
        (sentencepiece, "LlamaTokenizerFast"),
        *((byte_level, name) for name in (None, "GPT2Tokenizer", "GPT2TokenizerFast")),
        *((byte_level, name) for name in ("LlamaTokenizer", "TokenizersBackend", "Qwen2Tokenizer")),
    ],
)
def test_the_class_decides_what_is_taken_from_the_file(tmp_path, make, name, place, model_type):
    files = {"config": {"model_type": model_type}, "tokenizer_config": {"add_prefix_space": True}}
    files[place] |= {"tokenizer_class": name}
    assert_same_as_transformers(saved(tmp_path, make(), {}, **files))


def listed(content, **flags):
    return {"content": content, "normalized": False, "special": False} | flags


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (sentencepiece, "LlamaTokenizer"),
        (sentencepiece, "TokenizersBackend"),
        (byte_level, "GPT2Tokenizer"),
        (byte_level, "Qwen2Tokenizer"),
        (unigram, "TokenizersBackend"),
    ],
)
@pytest.mark.parametrize(
    ("settings", "others"),
    [
        ({"pad_token": "<z>", "eos_token": "<y>", "tool_token": "<x>"}, {}),
        ({"bos_token": None, "eos_token": "ab"}, {}),
        ({"eos_token": listed("<z>", lstrip=True) | {"__type": "AddedToken"}}, {}),
        ({"additional_special_tokens": ["<z>", "<y>"]}, {}),
        ({"extra_special_tokens": ["<y>"], "additional_special_tokens": ["<z>"]}, {}),
        ({"extra_special_tokens": {"tool_token": "<y>"}}, {}),
        ({"extra_special_tokens": {}, "additional_special_tokens": ["<z>"]}, {}),
        ({"add_bos_token": False, "add_eos_token": True}, {}),
        ({"add_bos_token": True, "model_max_length": 2}, {}),
        ({"added_tokens_decoder": {"2": listed("</s>", rstrip=True, special=True)}}, {}),
        ({"added_tokens_decoder": {"901": listed("<y>"), "900": listed("<z>", lstrip=True)}}, {}),
        ({"added_tokens_decoder": {"900": listed("<y>")}, "pad_token": "<y>"}, {}),
        ({"added_tokens_decoder": {}}, {"special_tokens_map": {"eos_token": "<y>"}}),
        ({"eos_token": "<z>"}, {"special_tokens_map": {"eos_token": {"content": "<y>"}}}),
        ({}, {"special_tokens_map": {"additional_special_tokens": ["<z>"]}}),
        ({"pad_token": "<z>"}, {"added_tokens": {"<y>": 901, "<z>": 900}}),
        ({"extra_special_tokens": ["<z>"]}, {"added_tokens": {"<y>": 901, "<z>": 900}}),
        (
            {"extra_special_tokens": ["<z>"]},
            {"special_tokens_map": {"extra_special_tokens": ["<y>"]}},
        ),
    ],
)
def test_tokens_that_the_settings_add(tmp_path, make, name, settings, others):
    settings = {"tokenizer_class": name} | settings
    assert_same_as_transformers(saved(tmp_path, make(), settings, **others))


@pytest.mark.parametrize("name", ["LlamaTokenizer", "GPT2Tokenizer", "TokenizersBackend"])
def test_saved_padding_only_names_a_token(tmp_path, name):
    tokenizer = sentencepiece()
    tokenizer.enable_padding(pad_token="<y>", length=30)
    assert_same_as_transformers(saved(tmp_path, tokenizer, {"tokenizer_class": name}))


def test_the_text_of_a_bpe_model_is_not_cleaned_up(tmp_path):
    folder = saved(tmp_path, byte_level(), {"clean_up_tokenization_spaces": True})
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = theirs.encode("a , b .")
    assert Tokenizer(folder).decode(tokens) == theirs.decode(tokens)


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (
            byte_level,
            {"tokenizer_class": "GemmaTokenizer"},
            "'GemmaTokenizer'.*set tokenizer_class",
        ),
        (unigram, LLAMA, "tokenizer_class='LlamaTokenizer'"),
        (unigram, {"clean_up_tokenization_spaces": True}, "clean_up_tokenization_spaces=True"),
        (byte_level, {"split_special_tokens": True}, "split_special_tokens=True.*Remove it"),
        (byte_level, {"sanitize_control_tokens": True}, "sanitize_control_tokens=True"),
        (byte_level, {"added_tokens_decoder": ["<s>"]}, "Cannot use tokenizer.json and"),
    ],
)
def test_another_tokenizer_is_refused(tmp_path, make, settings, message):
    with pytest.raises(InputError, match=message):
        Tokenizer(saved(tmp_path, make(), settings))
