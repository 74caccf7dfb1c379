"""Each family of models, and each way to store one, against `transformers`."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import popxl
import popxl_models
from popxl_models import Config, Decoder, InputError, ModelFiles, _model
from tests.models.tiny import (
    EMBEDDING,
    HEAD,
    LLAMA3,
    YARN,
    edited,
    expected_logits,
    expected_tokens,
    random_text,
    reference,
    save_model,
    torch,
    transformers,
)
from tests.programs import store

LINEAR = {"rope_type": "linear", "rope_theta": 100.0, "factor": 3.0}
WINDOWED = {"use_sliding_window": True, "sliding_window": 9}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3},
    "mistral": {"sliding_window": 7, "rope_parameters": LINEAR},
    "qwen2": WINDOWED | {"max_window_layers": 1, "tie_word_embeddings": True},
    "qwen3": {"attention_bias": True, "rope_parameters": YARN, "head_dim": 12},
}


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def logits_in_an_ir(folder, tokens, **options):
    """Return the decoder, and its scores with no cache."""
    ir = popxl.Ir()
    with ir.main_graph:
        decoder = Decoder(folder, **options)
        scores = store(decoder.logits(decoder.hidden(popxl.constant([tokens]))))
    session = popxl.Session(ir)
    decoder.load(session)
    with session:
        return decoder, session.run()[scores][0]


@pytest.mark.parametrize(
    ("family", "remote"),
    [("llama", False), ("qwen2", True), long("mistral", False), long("qwen3", False)],
)
def test_a_decoder_has_the_scores_of_transformers(family, remote, tmp_path):
    folder, text = (
        save_model(tmp_path, family, num_hidden_layers=2, **FAMILIES[family]),
        random_text(40),
    )
    _, actual = logits_in_an_ir(folder, text, dtype=popxl.float32, remote=remote)
    np.testing.assert_allclose(actual, expected_logits(reference(folder), text), atol=2e-4)


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "replicas", "placement"),
    # Two replicas do not divide the key heads, and four divide nothing.
    [
        *(("llama", 3, "folded"), ("llama", 4, "mixed"), ("mistral", 1, "auto")),
        *(("mistral", 3, "spread"), ("qwen2", 2, "folded"), ("qwen2", 3, "folded")),
        *(("qwen3", 2, "spread"), ("qwen3", 3, "folded")),
    ],
)
def test_a_model_equals_transformers_on_any_replicas(
    family, replicas, placement, tmp_path, monkeypatch
):
    monkeypatch.setenv("POPXL_PLACEMENT", placement)
    folder, text = (
        save_model(tmp_path, family, num_hidden_layers=2, **FAMILIES[family]),
        random_text(90),
    )
    theirs = reference(folder)
    expected = expected_tokens(theirs, text, 12)
    assert len(set(expected)) > 3
    with popxl_models.load(folder, "float32", replicas=replicas) as model:
        assert [*model.generate(text, 12)] == expected
        np.testing.assert_allclose(model.logits(text), expected_logits(theirs, text), atol=3e-4)


@pytest.mark.long
@pytest.mark.parametrize(("dtype", "replicas"), [("bfloat16", 3), ("float16", 1)])
def test_half_precision_is_closer_than_that_of_transformers(plain, dtype, replicas):
    text = random_text(60)
    with popxl_models.load(plain, dtype, replicas=replicas) as model:
        actual = model.logits(text)
    expected = expected_logits(reference(plain), text)
    half = transformers.AutoModelForCausalLM.from_pretrained(plain, dtype=dtype)
    theirs = half(torch.tensor([text])).logits[0].detach().float().numpy()
    assert 0 < np.abs(actual - expected).mean() < np.abs(theirs - expected).mean()


def is_mapped(path):
    return str(path) in Path("/proc/self/maps").read_text()


@pytest.mark.long
@pytest.mark.on_a_cpu
@pytest.mark.skipif(sys.platform != "linux", reason="/proc")
@pytest.mark.parametrize(
    ("replicas", "placement", "backend"),
    [(2, "folded", "cpu"), (2, "spread", "cpu"), (1, "auto", "gpu")],
)
def test_a_wide_model_runs_from_its_files(tmp_path, monkeypatch, replicas, placement, backend):
    """At this size weights and caches go by address. A GPU's program has no loop over layers."""
    monkeypatch.setenv("POPXL_PLACEMENT", placement)
    monkeypatch.setattr(_model, "jax", SimpleNamespace(default_backend=lambda: backend))
    sizes = {"hidden_size": 192, "intermediate_size": 384, "head_dim": 48, "num_hidden_layers": 3}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_window_layers": 2}
    folder = save_model(tmp_path / "theirs", "qwen3", "float32", **sizes, **WINDOWED)
    prompts, theirs = [random_text(n, seed=n) for n in (60, 3, 140)], reference(folder)
    expected = [expected_tokens(theirs, prompt, 6) for prompt in prompts]
    copy = edited(folder, tmp_path / "ours")
    with popxl_models.load(copy, replicas=replicas) as model:
        assert is_mapped(ModelFiles(copy).tensors["model.layers.2.mlp.up_proj.weight"].path)
        assert [*model.generate(prompts[0], 6)] == expected[0]
        assert np.transpose([*model.generate(prompts, 6)]).tolist() == expected


def rewritten(folder, change):
    """Replace the shards by one file, after `change(weights)`."""
    weights = {}
    for path in folder.glob("model*"):
        weights |= load_file(path) if path.suffix == ".safetensors" else {}
        path.unlink()
    change(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize(
    ("types", "expected"),
    [
        ({}, "bfloat16"),
        ({"norm": "float32"}, "bfloat16"),
        ({"": "float16"}, "float16"),
        ({"": "float32"}, "float32"),
        ({"q_proj": "float16"}, "float32"),
    ],
)
def test_the_default_dtype_holds_every_stored_weight(plain, tmp_path, types, expected):
    def convert(weights):
        for part, dtype in types.items():
            weights |= {name: w.astype(dtype) for name, w in weights.items() if part in name}

    with popxl.Ir().main_graph:
        assert Decoder(rewritten(edited(plain, tmp_path), convert)).dtype.name == expected


@pytest.mark.parametrize(
    ("head", "tables"), [("trained", 2), long("equal", 1), long("alone", 1), long("ends apart", 2)]
)
def test_a_stored_head_of_a_tied_model_is_used_and_held_once(tmp_path, head, tables):
    def change(weights):
        if head != "trained":
            weights[HEAD] = weights.pop(EMBEDDING) if head == "alone" else weights[EMBEDDING].copy()
            weights[HEAD][-1] *= 9 if head == "ends apart" else 1

    folder = edited(save_model(tmp_path / "a", vocab_size=1200), tmp_path, tie_word_embeddings=True)
    decoder, actual = logits_in_an_ir(rewritten(folder, change), [1, 2], dtype="float32")
    np.testing.assert_allclose(actual, expected_logits(reference(folder), [1, 2]), atol=2e-4)
    variables = decoder._last_norm.ir.main_graph.variables
    assert sum(variable.name in (EMBEDDING, HEAD) for variable in variables) == tables


def without(settings, key):
    return {name: value for name, value in settings.items() if name != key}


FIRST_LENGTH = "original_max_position_embeddings"


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_parameters": None, "rope_scaling": without(LLAMA3, "rope_theta"), "rope_theta": 90},
        {"rope_parameters": without(LLAMA3, FIRST_LENGTH)},
        {"rope_parameters": LLAMA3, FIRST_LENGTH: 16},
        {"rope_scaling": without(YARN, "rope_type") | {"type": "yarn"}},
        {"rope_parameters": without(YARN, FIRST_LENGTH)},
        *(
            {"rope_parameters": YARN | more}
            for more in [
                {"factor": None},
                {"factor": 0.5},
                {"truncate": False, "beta_fast": 8, "beta_slow": 2},
                {"attention_factor": 0.8},
                {"mscale": 0.7, "mscale_all_dim": 1.3},
                {"mscale": 0.7},
                {FIRST_LENGTH: 100_000, "rope_theta": 10.0},
                {"truncate": False, "beta_fast": 4, "beta_slow": 4},
            ]
        ),
    ],
)
def test_the_rotations_are_those_of_transformers(plain, tmp_path, changes):
    folder = edited(plain, tmp_path, head_dim=64, **changes)
    config = transformers.AutoConfig.from_pretrained(folder)
    theirs = transformers.LlamaForCausalLM(config).model.rotary_emb
    ours = Config.read(ModelFiles(folder)).rotary
    np.testing.assert_allclose(ours.frequencies, theirs.inv_freq, rtol=2e-6)
    assert ours.gain == pytest.approx(theirs.attention_scaling)


def test_yarn_lengthens_the_context(plain, tmp_path):
    folder = edited(plain, tmp_path, rope_parameters=YARN | {FIRST_LENGTH: 300})
    assert Config.read(ModelFiles(folder)).positions == 1200


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"num_key_value_heads": 16, "sliding_window": None, "use_sliding_window": True},
        {"sliding_window": 5, "max_window_layers": 0},
        WINDOWED | {"max_window_layers": 2},
        WINDOWED | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
    ],
)
def test_what_a_config_leaves_out_is_what_transformers_assumes(family, settings, tmp_path):
    sizes = {"vocab_size": 9, "hidden_size": 128, "intermediate_size": 9, "num_hidden_layers": 3}
    stored = {"model_type": family, "num_attention_heads": 32} | sizes | settings
    (tmp_path / "config.json").write_text(json.dumps(stored))
    ours, theirs = (
        Config.read(ModelFiles(tmp_path)),
        transformers.AutoConfig.from_pretrained(tmp_path),
    )
    for (
        key
    ) in "num_key_value_heads max_position_embeddings rms_norm_eps tie_word_embeddings".split():  # noqa: SIM905
        assert getattr(ours, key) == getattr(theirs, key)
    assert ours.head_dim == (getattr(theirs, "head_dim", None) or 4)
    window = None if family == "llama" else theirs.sliding_window
    kinds = getattr(theirs, "layer_types", None) or ["sliding_attention"] * 3
    assert ours.windows == tuple(window if "sliding" in kind else None for kind in kinds)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "model_type='gpt2'.* llama, mistral, qwen2, qwen3"),
        ({"model_type": ["llama"]}, r"model_type=\['llama'\]"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config="),
        ({"attn_logit_softcapping": 50}, "attn_logit_softcapping=50"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor=0.5"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope_type='longrope'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type='dynamic'"),
        ({"rope_parameters": {"rope_type": "linear"}}, "but not its 'factor'"),
        ({"rope_parameters": YARN | {"factor": "4"}}, "factor='4'"),
        ({"rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta=0.1"),
        ({"rope_parameters": {"rope_theta": 0}}, "rope_theta=0"),
        ({"rope_scaling": "yarn"}, "rope_scaling='yarn'"),
        ({"is_causal": False}, "is_causal=False"),
        ({"attention_chunk_size": 8}, "attention_chunk_size=8"),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights="),
        ({"sliding_window": 0}, "sliding_window=0"),
        ({"model_type": "mistral", "sliding_window": 0}, "sliding_window=0"),
        ({"layer_types": ["linear_attention"]}, "layer_types="),
        ({"model_type": "qwen2", "layer_types": ["sliding_attention"]}, "layer_types="),
        ({"hidden_size": None}, "hidden_size=None"),
        ({"rms_norm_eps": "1e-5"}, "rms_norm_eps='1e-5'"),
        ({"num_key_value_heads": 4}, "must divide"),
        ({"tie_word_embeddings": "no"}, "tie_word_embeddings='no'"),
        ({"num_hidden_layers": 2}, "lacks model.layers.1.* and 6 more"),
        ({"model_type": "qwen3"}, "lacks model.layers.0.self_attn.q_norm.weight"),
        ({"intermediate_size": 32}, r"gate_proj.weight of shape \(30, 24\) in place of \(32, 24\)"),
    ],
)
def test_another_model_is_refused(plain, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        popxl_models.load(edited(plain, tmp_path, **changes))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: w.update({"score.weight": w[HEAD]}), "also has score.weight"),
        (lambda w: w.update({HEAD: w[HEAD].astype("i1")}), r"floats .* lm_head.weight \(I8\)"),
    ],
)
def test_other_weights_are_refused(plain, tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        popxl_models.load(rewritten(edited(plain, tmp_path), change))


@pytest.mark.parametrize(
    ("pattern", "content", "message"),
    [
        ("*.index.json", None, "has neither model.safetensors nor"),
        ("*.index.json", "{}", 'has no "weight_map"'),
        ("*.index.json", '{"weight_map": {"a": "../a"}}', "no file beside it"),
        ("model-00001*", None, "Cannot read model-00001.* no such file"),
        ("model-00001*", "version https://git-lfs", "Cannot read model-00001"),
        ("config.json", None, "Cannot read config.json"),
        ("generation_config.json", "{,}", "Cannot read generation_config.json"),
    ],
)
def test_a_missing_or_damaged_file_is_named(plain, tmp_path, pattern, content, message):
    path = next(edited(plain, tmp_path).glob(pattern))
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(InputError, match=message):
        popxl_models.load(path.parent)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int8"}, "`dtype` must be one of float32, bfloat16, float16"),
        ({"quantize": 4}, "`quantize` must be None, 'int8' or 'int4'"),
        ({"context": 301}, "context is 301, but the model has 300"),
        ({"context": 0}, "`context` must be a whole number"),
        ({"replicas": 1.5}, "`replicas` must be a whole number"),
    ],
)
def test_a_bad_argument_is_named(plain, options, message):
    with pytest.raises(InputError, match=message):
        popxl_models.load(plain, **options)
