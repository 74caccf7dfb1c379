"""The chat example against `transformers`. `POPXL_TEST_CHAT=1` adds the real model."""

import importlib
import io
import itertools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import popxl
from tests.programs import load, store

torch = pytest.importorskip("torch")
safetensors_torch = pytest.importorskip("safetensors.torch")
transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

EXAMPLES = Path(__file__).parents[2] / "examples"
with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(EXAMPLES)
    chat = importlib.import_module("chat")

TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% if message.content == "!" %}{{ raise_exception("No shouting.") }}{% endif %}
{{ message.role[0] }}:{% generation %}{{ message.content }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}a:{% endif %}"""
QUESTIONS = ["Hello, wörld. This question is longer than a chunk.", "And then?"]
END = 256
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}


def save_tiny_model(folder, **changes):
    """Write a random Llama in several shards, with a token for each byte and one for the end."""
    vocabulary = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = transformers.GPT2Tokenizer({c: i for i, c in enumerate(vocabulary)}, [])
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 24, "intermediate_size": 30, "vocab_size": END + 2, "head_dim": 8}
    sizes |= {"num_attention_heads": 6, "num_key_value_heads": 3, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(
        **sizes | changes, max_position_embeddings=300, bos_token_id=END, eos_token_id=END
    )
    model = transformers.LlamaForCausalLM(config)
    for weight in model.parameters():  # Zero biases and unit gains would hide mistakes.
        weight.data += torch.randn_like(weight) * (0.4 if weight.ndim == 2 else 0.1)
    model.to(torch.bfloat16).save_pretrained(folder, max_shard_size="10KB")
    assert not (folder / "model.safetensors").exists()
    return folder


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="module", autouse=True)
def executables(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("POPXL_CACHE_DIR", str(tmp_path_factory.mktemp("executables")))
        yield


def edited(folder, tmp_path, file="config.json", **changes):
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / file).write_text(json.dumps(json.loads((copy / file).read_text()) | changes))
    return copy


def options(source, *others):
    return [f"--model={source}", "--temperature=0", "--tokens=12", *others]


def started(source, *others):
    return chat.started(chat.parse_arguments(options(source, *others)))


def expected_answers(source, questions, count=12):
    """Return the tokens and the text of each answer in one conversation with `transformers`."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32")
    tokenizer, messages, answers = transformers.AutoTokenizer.from_pretrained(source), [], []
    for question in questions:
        messages.append({"role": "user", "content": question})
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        text = model.generate(**inputs, max_new_tokens=count, do_sample=False)
        tokens = text[0, inputs.input_ids.shape[1] :].tolist()
        answers.append((tokens, tokenizer.decode(tokens, skip_special_tokens=True)))
        messages.append({"role": "assistant", "content": answers[-1][1]})
    return answers


def answers(conversation, questions):
    texts = ("".join(conversation.answer(question)) for question in questions)
    return [(conversation.answer_tokens, text) for text in texts]


BIASED = {"attention_bias": True, "mlp_bias": True, "num_hidden_layers": 2}
LINEAR = {"rope_type": "linear", "rope_theta": 100.0, "factor": 3.0}


@pytest.mark.long
@pytest.mark.parametrize(
    ("replicas", "placement", "changes"),
    [
        (1, "auto", {}),
        (3, "folded", BIASED | {"rope_parameters": LLAMA3}),
        pytest.param(3, "spread", {"tie_word_embeddings": True}, marks=pytest.mark.long),
        # Two replicas divide neither the key heads nor the vocabulary.
        pytest.param(
            2, "folded", {"vocab_size": 257, "rope_parameters": LINEAR}, marks=pytest.mark.long
        ),
    ],
)
def test_two_turns_equal_those_of_transformers(replicas, placement, changes, tmp_path, monkeypatch):
    monkeypatch.setenv("POPXL_PLACEMENT", placement)
    expected = expected_answers(save_tiny_model(tmp_path, **changes), QUESTIONS)
    assert len(set(expected[1][0])) > 3
    with started(tmp_path, f"--replicas={replicas}") as conversation:
        assert answers(conversation, QUESTIONS) == expected


def test_the_older_layout_of_the_files_means_the_same(plain, tmp_path):
    rope = {key: value for key, value in LLAMA3.items() if key != "rope_theta"}
    folder = edited(plain, tmp_path, rope_parameters=None, rope_scaling=rope, rope_theta=500)
    (folder / "chat_template.jinja").unlink()
    special = {"content": "<|endoftext|>"}
    (folder / "special_tokens_map.json").write_text(json.dumps({"bos_token": special}))
    settings = {"eos_token": special, "chat_template": [{"name": "default", "template": TEMPLATE}]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))

    files, messages = chat.ModelFiles(folder), [{"role": "user", "content": "Hi"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(plain)
    expected = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )
    assert chat.ChatTemplate(files).encode(messages) == expected
    model = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(folder))
    frequencies = model.model.rotary_emb.inv_freq
    np.testing.assert_allclose(chat.Config.read(files).frequencies, frequencies, rtol=1e-6)


def test_an_answer_ends_at_any_of_the_end_tokens(plain, tmp_path):
    ((whole, _),) = expected_answers(plain, ["A"])
    folder = edited(plain, tmp_path, "generation_config.json", eos_token_id=[END, whole[4]])
    with started(folder) as conversation:
        ((tokens, _),) = answers(conversation, ["A"])
    assert tokens == whole[: whole.index(whole[4]) + 1] and not conversation.was_cut_short()


def test_the_end_token_is_that_of_the_file_that_transformers_reads(plain, tmp_path):
    folder = edited(plain, tmp_path, eos_token_id=[3, 4])

    def assert_same():
        ids = transformers.AutoModelForCausalLM.from_pretrained(
            folder
        ).generation_config.eos_token_id
        assert chat.ChatTemplate(chat.ModelFiles(folder)).end_tokens == set(ids or [])

    (folder / "generation_config.json").write_text('{"bos_token_id": 1}')
    assert_same()
    (folder / "generation_config.json").unlink()
    assert_same()


EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.mark.parametrize(
    ("head", "tables", "replicas"),
    [
        ("trained", 2, 1),
        *(
            pytest.param(*case, marks=pytest.mark.long)
            for case in [("equal", 1, 1), ("alone", 1, 3), ("differs at the end", 2, 3)]
        ),
    ],
)
def test_a_stored_head_of_a_tied_model_is_used_and_held_once(tmp_path, head, tables, replicas):
    folder = edited(
        save_tiny_model(tmp_path / "a", vocab_size=1200), tmp_path, tie_word_embeddings=True
    )
    if head != "trained":  # That one stays in shards.
        weights = {}
        for path in folder.glob("model*"):
            if path.suffix == ".safetensors":
                weights |= safetensors_torch.load(path.read_bytes())
            path.unlink()
        weights[HEAD] = weights.pop(EMBEDDING) if head == "alone" else weights[EMBEDDING].clone()
        weights[HEAD][-1] *= 9 if head == "differs at the end" else 1
        safetensors_torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with started(folder, f"--replicas={replicas}") as conversation:
        assert answers(conversation, ["A"]) == expected_answers(folder, ["A"])
        variables = conversation.generator.session.ir.main_graph.variables
    assert sum(variable.name in (EMBEDDING, HEAD) for variable in variables) == tables


@pytest.mark.parametrize("window", [5, pytest.param(26, marks=pytest.mark.long)])
def test_a_sliding_window_limits_the_answer_but_not_the_prompt(tmp_path, window):
    folder = save_tiny_model(tmp_path / "a", num_hidden_layers=2)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    folder = edited(folder, tmp_path, sliding_window=window)
    windowed = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")

    def expected(model, text):
        return model.generate(torch.tensor([text]), max_new_tokens=16)[0, len(text) :].tolist()

    # The cache holds the start of the second prompt, and all but one token of the third.
    first = list(range(20))
    second = first + expected(windowed, first) + [7]
    assert expected(windowed, second) != expected(model, second)
    with started(folder) as conversation:
        for text in first, second, second:
            tokens = conversation.generator.continuation(text)
            assert list(itertools.islice(tokens, 16)) == expected(windowed, text)


@pytest.mark.parametrize(
    ("changes", "settings"),
    [
        ({"layer_types": ["full_attention"]}, {}),
        ({"layer_types": ["sliding_attention"]}, {}),
        ({"use_sliding_window": False, "use_cache": False}, {}),
        ({}, {"use_cache": False}),
    ],
)
def test_the_window_is_off_where_transformers_has_it_off(plain, tmp_path, changes, settings):
    folder = edited(plain, tmp_path, sliding_window=4, **changes)
    (folder / "generation_config.json").write_text(json.dumps(settings | {"eos_token_id": END}))
    is_off = expected_answers(folder, ["A"]) == expected_answers(plain, ["A"])
    assert chat.Generation.read(chat.ModelFiles(folder)).window == (None if is_off else 4)


@pytest.mark.parametrize("length", [{}, {"original_max_position_embeddings": 16}])
@pytest.mark.parametrize("own_length", [{}, {"original_max_position_embeddings": 64}])
def test_llama3_finds_its_first_training_length(plain, tmp_path, length, own_length):
    rope = {key: value for key, value in LLAMA3.items() if "original" not in key} | own_length
    folder = edited(plain, tmp_path, rope_parameters=rope, **length)
    model = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(folder))
    actual = chat.Config.read(chat.ModelFiles(folder)).frequencies
    np.testing.assert_allclose(actual, model.model.rotary_emb.inv_freq, rtol=1e-6)


@pytest.mark.long
def test_the_repetition_penalty_of_the_model_is_applied(plain, tmp_path):
    folder = edited(plain, tmp_path, "generation_config.json", repetition_penalty=1.8)
    expected = expected_answers(folder, QUESTIONS)
    assert expected != expected_answers(plain, QUESTIONS)
    with started(folder, "--replicas=3") as conversation:
        assert answers(conversation, QUESTIONS) == expected


@pytest.mark.long
@pytest.mark.parametrize(
    "settings",
    [
        {"do_sample": True, "temperature": 9.0},
        {
            "do_sample": True,
            "temperature": 2.0,
            "top_k": 9,
            "top_p": 0.7,
            "repetition_penalty": 2.0,
        },
        {"do_sample": False, "temperature": 2.0},
    ],
)
def test_draws_follow_the_sampling_settings_of_the_model(plain, tmp_path, settings):
    folder, draws = edited(plain, tmp_path, "generation_config.json", **settings), 1000
    model, text = (
        transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32"),
        [*range(99)],
    )
    outputs = {"output_scores": True, "return_dict_in_generate": True}
    (scores,) = model.generate(torch.tensor([text]), max_new_tokens=1, **outputs).scores[0]
    expected = (
        scores.softmax(0) if settings["do_sample"] else 1.0 * (scores == scores.max())
    ).numpy()
    with chat.started(chat.parse_arguments([f"--model={folder}", "--seed=0"])) as conversation:
        drawn = [next(conversation.generator.continuation(text)) for _ in range(draws)]
    errors = np.bincount(drawn, minlength=len(expected)) - draws * expected
    assert (abs(errors) <= 4 * np.sqrt(draws * expected * (1 - expected))).all()


def test_an_option_overrides_the_model():
    generation = chat.Generation({}, {"do_sample": True, "top_p": 0.5, "top_k": -1, "min_p": 0.1})
    args = chat.parse_arguments(["--temperature=0", "--top-k=3"])
    assert chat.Sampling.read(generation, args) == chat.Sampling(0, 0.5, 3, 1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_beams": 2}, "generation_config.json has num_beams=2.*Remove it"),
        ({"no_repeat_ngram_size": 3}, "no_repeat_ngram_size=3"),
        ({"forced_eos_token_id": 0}, "forced_eos_token_id=0"),
        ({"suppress_tokens": [0]}, "suppress_tokens="),
        ({"stop_strings": ["."]}, "stop_strings="),
        ({"cache_implementation": "quantized"}, "cache_implementation='quantized'"),
        ({"cache_implementation": "static"}, "cache_implementation='static'.*sliding_window"),
        ({"prefill_chunk_size": 8}, "prefill_chunk_size=8.*sliding_window"),
        ({"do_sample": True, "min_p": 0.1}, "min_p=0.1.*Pass --temperature 0"),
        ({"top_k": "many"}, "top_k='many'.*Pass --top-k"),
    ],
)
def test_another_way_to_decode_is_refused(plain, tmp_path, settings, message):
    folder = edited(plain, tmp_path, sliding_window=4)
    (folder / "generation_config.json").write_text(json.dumps(settings))
    with pytest.raises(chat.InputError, match=message):
        chat.main([f"--model={folder}", "--prompt=A"])


def test_the_defaults_of_transformers_are_not_refused():
    # Older versions wrote all of them into config.json.
    settings = transformers.GenerationConfig._get_default_generation_params()
    chat.Sampling.read(chat.Generation(settings, None), chat.parse_arguments(["--temperature=1"]))


def test_tokens_are_streamed_and_the_cache_is_kept_up_to_its_last_position(plain):
    model = transformers.AutoModelForCausalLM.from_pretrained(plain, dtype="float32")
    with started(plain) as conversation:
        generator, runs = conversation.generator, []
        run = generator.session.run
        generator.session.run = lambda x, entry_point: (
            runs.append(entry_point) or run(x, entry_point=entry_point)
        )
        text = np.random.default_rng(0).integers(256, size=294).tolist()
        next(generator.continuation(text[:280]))
        runs.clear()
        tokens = generator.continuation(text)
        first = next(tokens)
        assert runs == ["prefill", "choose"]
        expected = model.generate(torch.tensor([text]), max_length=300, do_sample=False)
        assert [first, *tokens] == expected[0, 294:].tolist()


def test_each_line_is_a_turn_and_old_turns_make_room(plain, capsys, monkeypatch):
    lines = ["a" * 150, "", "!", "x" * 300, "b" * 150]
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
    expected = [expected_answers(plain, [line])[0][1] for line in (lines[0], lines[-1])]
    capsys.readouterr()
    chat.main(options(plain))
    out, err = capsys.readouterr()
    assert out == "\n".join(expected) + "\n"
    for message in "No shouting.", "but the context holds 300", "oldest messages are forgotten":
        assert err.count(message) == 1


def test_a_character_is_shown_only_once_it_is_whole(plain):
    template = chat.ChatTemplate(chat.ModelFiles(plain))
    tokens = [*template.codec.encode("a€b"), END, 0]
    generator = SimpleNamespace(context=99, continuation=lambda prompt: iter(tokens))
    assert [*filter(None, chat.Conversation(template, generator, 99).answer("?"))] == [*"a€b"]


@pytest.mark.long
def test_top_p_draws_from_the_nucleus_in_proportion():
    probabilities, draws = np.array([0.15, 0.4, 0.06, 0.3, 0.09]), 3000
    nuclei = {0.8: [1, 1, 0, 1, 0], 1: [1] * 5, 1e-9: [0, 1, 0, 0, 0]}
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        (stream, seed), logits = load(np.zeros(2, "u4")), popxl.constant(np.log(probabilities))
        tokens = store(popxl.ops.stack([chat.sample(seed, logits, top_p) for top_p in nuclei]))
    with popxl.Session(ir) as session:
        drawn = np.array([session.run({stream: np.uint32([7, i])})[tokens] for i in range(draws)])
    for column, kept in zip(drawn.T, nuclei.values(), strict=True):
        expected = probabilities * kept / (probabilities @ kept)
        errors = np.bincount(column, minlength=5) - draws * expected
        assert (abs(errors) <= 4 * np.sqrt(draws * expected * (1 - expected))).all()


@pytest.mark.long
@pytest.mark.parametrize(("dtype", "replicas"), [("bfloat16", 3), ("float16", 1)])
def test_half_precision_gives_nearly_the_same_scores(plain, dtype, replicas):
    text = list(range(60))
    model = transformers.AutoModelForCausalLM.from_pretrained(plain, dtype="float32")
    with started(plain, f"--dtype={dtype}", f"--replicas={replicas}") as conversation:
        generator = conversation.generator
        tokens = generator.continuation(text)
        text = [*text, next(tokens)]
        next(tokens)
        (logits,) = [v for v in generator.session.ir.main_graph.variables if v.name == "logits"]
        actual = generator.session.get_tensor_data(logits)
    expected = model(torch.tensor([text])).logits[0, -1].detach().numpy()
    tolerance = 8 * torch.finfo(getattr(torch, dtype)).eps * abs(expected).max()
    np.testing.assert_allclose(actual, expected, atol=tolerance)


@pytest.mark.long
def test_a_seed_repeats_a_sampled_answer_on_any_number_of_replicas(plain):
    def answer(*others):
        with started(plain, "--temperature=1.5", *others) as conversation:
            return answers(conversation, ["A"])

    assert answer("--seed=1") == answer("--seed=1", "--replicas=3") != answer("--seed=2")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "model_type='gpt2', not 'llama'"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu', not 'silu'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config="),
        ({"rope_parameters": {"rope_type": "yarn"}}, "the type is 'yarn'"),
        ({"rope_parameters": {"rope_type": "linear"}}, "rope settings.*factor"),
        ({"is_causal": False}, "is_causal=False"),
        ({"attention_chunk_size": 8}, "attention_chunk_size=8"),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights="),
        ({"sliding_window": 0}, "sliding_window=0"),
        ({"layer_types": ["sliding_attention", "full_attention"]}, "layer_types="),
        ({"hidden_size": None}, "hidden_size=None"),
        ({"num_key_value_heads": 4}, "must divide"),
        ({"tie_word_embeddings": "no"}, "tie_word_embeddings='no'"),
        *(
            pytest.param(*case, marks=pytest.mark.long)
            for case in [
                ({"num_hidden_layers": 2}, "lacks model.layers.1.* and 6 more"),
                ({"intermediate_size": 32}, "gate_proj.weight' is float32 of shape"),
            ]
        ),
    ],
)
def test_another_model_is_refused(plain, tmp_path, changes, message):
    with pytest.raises(chat.InputError, match=message):
        chat.main(options(edited(plain, tmp_path, **changes)))


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("*.jinja", "has no chat template"),
        ("*.index.json", "has neither model.safetensors nor"),
        ("model-00001*", "Cannot read model-00001"),
        ("tokenizer.json", "Cannot read tokenizer.json"),
    ],
)
def test_a_missing_file_is_named(plain, tmp_path, pattern, message):
    next(edited(plain, tmp_path).glob(pattern)).unlink()
    with pytest.raises(chat.InputError, match=message):
        chat.main(options(tmp_path / "copy"))


@pytest.mark.parametrize(
    "option",
    [
        "--temperature=-1",
        "--temperature=nan",
        "--top-p=1.5",
        "--top-k=-1",
        "--repetition-penalty=0",
    ],
)
def test_a_bad_option_is_named(option, capsys):
    with pytest.raises(SystemExit):
        chat.parse_arguments([option])
    assert f"error: {option.split('=')[0]} must" in capsys.readouterr().err


@pytest.mark.long
def test_the_script_answers_without_torch(plain, tmp_path):
    for name in "torch", "transformers":
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    path = os.pathsep.join([str(tmp_path), str(EXAMPLES.parent)])
    command = [sys.executable, "-X", "utf8", EXAMPLES / "chat.py", *options(plain, "--prompt=A")]
    done = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONPATH": path})
    assert done.stdout.decode() == expected_answers(plain, ["A"])[0][1] + "\n", done.stderr


@pytest.mark.long
@pytest.mark.skipif(os.environ.get("POPXL_TEST_CHAT") != "1", reason="downloads 270 MB")
@pytest.mark.parametrize("replicas", [1, 3])
def test_the_real_model_gives_the_tokens_of_transformers(replicas):
    questions = ["What is the capital of France?", "And what is 1234 + 56? Say it in 日本語."]
    with started(chat.DEFAULT_MODEL, "--tokens=24", f"--replicas={replicas}") as conversation:
        actual = answers(conversation, questions)
    assert actual == expected_answers(chat.DEFAULT_MODEL, questions, 24)
