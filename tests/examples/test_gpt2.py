"""The GPT-2 examples against `transformers`. `POPXL_TEST_GPT2=1` adds the real weights."""

import importlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import popxl
from tests.programs import store

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

EXAMPLES = Path(__file__).parents[2] / "examples"
with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(EXAMPLES)
    gpt2, finetune = map(importlib.import_module, ("gpt2", "gpt2_finetune"))

PROMPT = "Hello, wörld"
TEXT = "The first line, café.\nThe second line is longer than the first.\n"
END = 256


def save_tiny_model(folder, layers):
    """Write a random GPT-2 with a token for each byte, and one for the end of a text."""
    vocabulary = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = transformers.GPT2Tokenizer({c: i for i, c in enumerate(vocabulary)}, [])
    assert tokenizer.eos_token_id == END
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_head": 4, "n_inner": 26, "n_positions": 32, "vocab_size": END + 1}
    config = transformers.GPT2Config(n_layer=layers, bos_token_id=END, eos_token_id=END, **sizes)
    model = transformers.GPT2LMHeadModel(config)
    for weight in model.parameters():  # Zero biases and unit gains would hide mistakes.
        weight.data += torch.randn_like(weight) * (0.5 if weight.ndim == 2 else 0.1)
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def two_layers(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("two_layers"), layers=2)


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("one_layer"), layers=1)


@pytest.fixture(autouse=True)
def executables(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("POPXL_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "gpt2_executables"))


def reference(source):
    return transformers.GPT2LMHeadModel.from_pretrained(source).eval()


def expected_tokens(source, prompt, count):
    inputs = transformers.GPT2Tokenizer.from_pretrained(source)(prompt, return_tensors="pt")
    text = reference(source).generate(**inputs, max_new_tokens=count, do_sample=False)
    return text[0, inputs.input_ids.shape[1] :].tolist()


def decoded_tokens(source, prompt, count, replicas=1):
    pretrained = gpt2.Pretrained.load(str(source))
    tokens = pretrained.tokenizer.encode(prompt)
    with gpt2.compiled(pretrained, len(tokens), count, replicas) as model:
        return [*model.generate(tokens, count, temperature=0)]


def edited(folder, copy, file="config.json", **changes):
    shutil.copytree(folder, copy)
    (copy / file).write_text(json.dumps(json.loads((copy / file).read_text()) | changes))
    return copy


@pytest.mark.long
@pytest.mark.parametrize(
    ("replicas", "placement", "model"), [(2, "spread", "one_layer"), (4, "folded", "two_layers")]
)
def test_tokens_equal_those_of_transformers(replicas, placement, model, request, monkeypatch):
    monkeypatch.setenv("POPXL_PLACEMENT", placement)
    folder = request.getfixturevalue(model)
    count = 32 - len(PROMPT.encode())
    expected = expected_tokens(folder, PROMPT, count)
    assert len(expected) == count
    assert len(set(expected)) > 3
    assert decoded_tokens(folder, PROMPT, count, replicas) == expected


@pytest.mark.long
def test_one_replica_decodes_up_to_the_end_of_the_text(one_layer, tmp_path):
    whole = expected_tokens(one_layer, "A", 8)
    end = next(token for token in whole if token != whole[0])
    folder = edited(one_layer, tmp_path / "model", eos_token_id=end)
    (folder / "generation_config.json").unlink()
    expected = expected_tokens(folder, "A", 8)
    assert len(expected) < 8
    assert decoded_tokens(folder, "A", 8) == expected


@pytest.mark.long
def test_the_text_ends_at_any_end_token_of_the_generation_config(one_layer, tmp_path):
    whole = expected_tokens(one_layer, "A", 8)
    ends = [END, next(token for token in whole if token != whole[0])]
    folder = edited(one_layer, tmp_path / "model", "generation_config.json", eos_token_id=ends)
    assert decoded_tokens(folder, "A", 8) == expected_tokens(folder, "A", 8) != whole


@pytest.mark.long
@pytest.mark.parametrize(
    "changes",
    [
        {"scale_attn_weights": False},
        {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True},
        {"num_attention_heads": 2},
        *({"activation_function": x} for x in ("gelu", "gelu_fast", "gelu_pytorch_tanh")),
        *({"activation_function": x} for x in ("relu", "silu", "swish")),
    ],
    ids=str,
)
def test_a_variant_has_the_scores_of_transformers(two_layers, tmp_path, changes):
    folder, text = edited(two_layers, tmp_path / "model", **changes), np.arange(20)[None]
    ir = popxl.Ir()
    with ir.main_graph:
        model = gpt2.GPT2(gpt2.Pretrained.load(folder), parts=1)
        scores = store(model.logits(model.hidden(popxl.constant(text))[0]))
    with popxl.Session(ir) as session:
        actual = session.run()[scores]
    expected = reference(folder)(torch.tensor(text)).logits[0].detach()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=5e-5)


def test_settings_that_are_left_out_have_the_defaults_of_transformers():
    config = gpt2.Pretrained({}, None, None, {}).config
    assert config == {key: getattr(transformers.GPT2Config(), key) for key in config}


@pytest.mark.long
def test_a_sliding_window_limits_the_new_tokens_but_not_the_prompt(two_layers, tmp_path):
    folder = edited(two_layers, tmp_path / "model", sliding_window=4)
    expected = expected_tokens(folder, PROMPT, 12)
    assert expected != expected_tokens(two_layers, PROMPT, 12)
    assert decoded_tokens(folder, PROMPT, 12) == expected


def with_head(folder, copy, head, tied=True):
    weights = load_file(edited(folder, copy, tie_word_embeddings=tied) / "model.safetensors")
    table = (weights.pop if head == "alone" else weights.get)("transformer.wte.weight")
    weights["lm_head.weight"] = (table[::-1] if head == "trained" else table).copy()
    save_file(weights, copy / "model.safetensors", {"format": "pt"})
    return copy


@pytest.mark.long
@pytest.mark.parametrize(
    ("head", "tied"), [("trained", True), ("equal", True), ("alone", True), ("equal", False)]
)
def test_a_stored_head_is_used_and_held_once(one_layer, tmp_path, head, tied):
    folder = with_head(one_layer, tmp_path / "model", head, tied)
    assert decoded_tokens(folder, PROMPT, 8, replicas=2) == expected_tokens(folder, PROMPT, 8)
    assert len(gpt2.Pretrained.load(folder).weights) == len([*reference(folder).parameters()])


@pytest.mark.long
def test_a_repetition_penalty_is_applied(one_layer, tmp_path):
    folder = edited(one_layer, tmp_path / "model", "generation_config.json", repetition_penalty=9.0)
    expected = expected_tokens(folder, PROMPT, 8)
    assert decoded_tokens(folder, PROMPT, 8) == expected != expected_tokens(one_layer, PROMPT, 8)


def test_another_way_to_decode_is_refused(one_layer, tmp_path):
    folder = edited(one_layer, tmp_path / "model", "generation_config.json", num_beams=4)
    gpt2.Pretrained.load(folder)  # It can still be trained.
    with pytest.raises(gpt2.InputError, match="generation_config.json has num_beams="):
        decoded_tokens(folder, "A", 8)


@pytest.mark.long
def test_the_continuation_is_printed(one_layer, capsys):
    gpt2.main(["--model", str(one_layer), "--prompt", PROMPT, "--tokens", "1"])
    printed = capsys.readouterr().out
    tokenizer = transformers.GPT2Tokenizer.from_pretrained(one_layer)
    assert printed == tokenizer.decode(expected_tokens(one_layer, PROMPT, 1)) + "\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--replicas", "3"], "4 heads cannot be split over 3 replicas. Use 1, 2, 4."),
        (["--prompt", ""], "The prompt is empty"),
        (["--prompt", "x" * 9], "9 tokens and 24 new ones exceed the model's 32 positions"),
        (["--prompt", "caf\udce9"], "not valid Unicode"),
        (["--model", "/no/such/folder"], "neither a folder nor a model"),
    ],
)
def test_bad_arguments_are_explained(one_layer, arguments, message):
    with pytest.raises(gpt2.InputError, match=message):
        gpt2.main(["--model", str(one_layer), "--prompt", "A", *arguments])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"activation_function": "mish"}, "activation_function='mish'.*one of gelu_new"),
        ({"tie_word_embeddings": False}, "lacks lm_head.weight"),
        ({"vocab_size": 200}, "wte.weight of shape .* vocab_size=200"),
        ({"is_causal": False}, "is_causal=False"),
        ({"quantization_config": {"bits": 4}}, "quantization_config="),
        ({"n_layer": 2}, "lacks h.1."),
    ],
)
def test_another_model_is_refused(one_layer, tmp_path, changes, message):
    with pytest.raises(gpt2.InputError, match=message):
        gpt2.Pretrained.load(edited(one_layer, tmp_path / "model", **changes))


def test_a_saved_tokenizer_does_not_truncate(one_layer, tmp_path):
    rule = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    folder = edited(one_layer, tmp_path / "model", "tokenizer.json", truncation=rule)
    assert len(gpt2.Pretrained.load(folder).tokenizer.encode("abcdef")) == 6


@pytest.mark.long
def test_a_script_shows_an_error_without_a_traceback(tmp_path):
    command = [sys.executable, EXAMPLES / "gpt2.py", "--prompt", "A", "--model", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith("error: Cannot read config.json")


@pytest.fixture
def command(one_layer, tmp_path):
    (tmp_path / "text").write_text(TEXT, "utf-8")
    paths = [tmp_path / "text", "--model", one_layer, "--output", tmp_path / "out"]
    return [*map(str, paths), "--length=8", "--micro-batch=2", "--learning-rate=0.01", "--steps=5"]


def losses_of(command, capsys):
    finetune.main(command)
    return [float(loss) for loss in re.findall(r"step \d+: loss (\S+)", capsys.readouterr().out)]


def trained_in_torch(command):
    args = finetune.parse_arguments(command)
    model, losses = reference(args.model), []
    tokens = np.array(transformers.GPT2Tokenizer.from_pretrained(args.model).encode(TEXT))
    optimizer = torch.optim.Adam(model.parameters(), args.learning_rate)
    for step in range(1, args.steps + 1):
        text = torch.tensor(finetune.draw_batch(tokens, step, args)).flatten(end_dim=-2)
        loss = torch.nn.functional.cross_entropy(model(text[:, :-1]).logits.mT, text[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return model, optimizer, losses


@pytest.mark.long
@pytest.mark.parametrize(("data", "tensor", "accumulation"), [(2, 2, 2), (1, 1, 1)])
def test_training_follows_pytorch(command, tmp_path, capsys, data, tensor, accumulation):
    command += [f"--data-parallel={data}", f"--tensor-parallel={tensor}"]
    command += [f"--accumulation={accumulation}"]
    model, optimizer, losses = trained_in_torch(command)
    np.testing.assert_allclose(losses_of(command, capsys), losses, rtol=1e-5)

    text = torch.arange(20)[None]
    saved = reference(tmp_path / "out")
    torch.testing.assert_close(saved(text).logits, model(text).logits, rtol=0, atol=1e-3)

    # Adam's steps do not show the scale of a gradient, but its moments do.
    checkpoint = load_file(tmp_path / "out" / "checkpoint.safetensors")
    for name in "ln_f.bias", "wpe.weight", "h.0.mlp.c_proj.bias":
        moment = optimizer.state[model.transformer.get_parameter(name)]["exp_avg"]
        np.testing.assert_allclose(checkpoint[f"{name}.m"], moment, atol=1e-5)


@pytest.mark.long
def test_training_keeps_a_stored_head_and_the_settings(command, one_layer, tmp_path, capsys):
    source = with_head(one_layer, tmp_path / "head", "trained")
    source = edited(source, tmp_path / "a", "tokenizer_config.json", add_prefix_space=True)
    source = edited(source, tmp_path / "b", "generation_config.json", eos_token_id=[1, 2])
    command += [f"--model={source}"]
    model, _, losses = trained_in_torch(command)
    np.testing.assert_allclose(losses_of(command, capsys), losses, rtol=1e-5)

    saved, text = reference(tmp_path / "out"), torch.arange(20)[None]
    torch.testing.assert_close(saved(text).logits, model(text).logits, rtol=0, atol=1e-3)
    assert saved.generation_config.eos_token_id == [1, 2]
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").add_prefix_space


@pytest.mark.long
def test_an_interrupted_run_resumes_to_the_same_losses(command, capsys, monkeypatch, tmp_path):
    draw_batch = finetune.draw_batch

    def interrupting(tokens, step, args):
        if step == 4:
            raise KeyboardInterrupt
        return draw_batch(tokens, step, args)

    whole = losses_of([*command, "--output", str(tmp_path / "whole")], capsys)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(finetune, "draw_batch", interrupting)
        finetune.main([*command, "--save-every=2"])
    capsys.readouterr()

    with pytest.raises(gpt2.InputError, match="holds weights. Pass --resume"):
        finetune.main(command)
    assert len(whole) == 5
    earlier = load_file(tmp_path / "out" / "checkpoint.safetensors")
    assert losses_of([*command, "--resume"], capsys) == whole[2:]

    earlier["step"] = earlier.pop("optimizer.step")
    save_file(earlier, tmp_path / "out" / "checkpoint.safetensors")
    assert losses_of([*command, "--resume"], capsys) == whole[2:]


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-8", "\r")]
)
def test_a_text_has_the_same_tokens_however_it_is_saved(one_layer, tmp_path, encoding, newline):
    (tmp_path / "text").write_text(TEXT, encoding, newline=newline)
    tokens = finetune.read_tokens(tmp_path / "text", gpt2.Pretrained.load(one_layer).tokenizer)
    assert tokens.tolist() == transformers.GPT2Tokenizer.from_pretrained(one_layer).encode(TEXT)


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        (b"", [], "has 0 tokens"),
        (b"12345678", [], "has 8 tokens, but needs more than --length, 8"),
        (TEXT.encode("latin-1"), [], "cannot be decoded.*Save it as UTF-8"),
        (TEXT.encode("utf-16"), [], "cannot be decoded.*Save it as UTF-8"),
        ("No byte order mark".encode("utf-16-le"), [], "not plain text"),
        (TEXT.encode(), ["--length=33"], "the model has 32 positions"),
        (TEXT.encode(), ["--tensor-parallel=3"], "4 heads cannot be split over 3"),
        (TEXT.encode(), ["--resume"], "There is no .* to resume from"),
    ],
    ids=["empty", "short", "latin-1", "utf-16", "utf-16-le", "length", "heads", "resume"],
)
def test_bad_training_input_is_explained(command, tmp_path, content, arguments, message):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(gpt2.InputError, match=message):
        finetune.main([*command, *arguments])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[" * 100_000, "more than 100 deep"),
        ('{"a": ' * 101 + "1" + "}" * 101, "more than 100 deep"),
        ('[["model_type", "gpt2"]]', "must hold a JSON object"),
        (None, "larger than 64 MiB"),
    ],
    ids=["deep", "101", "list", "huge"],
)
def test_a_config_beyond_the_limits_is_refused(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text or "")
    if text is None:
        os.truncate(tmp_path / "config.json", 1 << 36)  # It is sparse.
    with pytest.raises(gpt2.InputError, match=f"config.json.*{message}"):
        gpt2.Pretrained.load(tmp_path)


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("config.json", "n_layer", "1"),
        ("config.json", "n_head", 4.0),
        ("config.json", "scale_attn_weights", "false"),
        ("generation_config.json", "eos_token_id", [1, "2"]),
    ],
)
def test_a_setting_of_another_type_is_refused(one_layer, tmp_path, file, key, value):
    with pytest.raises(gpt2.InputError, match=f"has {key}="):
        decoded_tokens(edited(one_layer, tmp_path / "a", file, **{key: value}), "A", 1)


@pytest.mark.long
@pytest.mark.skipif(os.environ.get("POPXL_TEST_GPT2") != "1", reason="downloads 550 MB")
@pytest.mark.parametrize("replicas", [1, 2, 4])
def test_the_real_weights_give_the_tokens_of_transformers(replicas):
    case = gpt2.DEFAULT_MODEL, "The best way to learn how a compiler works is", 24
    assert decoded_tokens(*case, replicas) == expected_tokens(*case)
