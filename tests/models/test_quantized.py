"""Quantised models, and the folder that keeps their weights and executables."""

import functools
import os

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import popxl
import popxl_models
from popxl_models import Decoder, InputError, _quantized, _weights
from popxl_models._folders import cache_folder
from tests.models.tiny import edited, expected_logits, random_text, reference, save_model, torch


def rounded(model, bits, parts, rounds_inputs):
    """Give each linear layer the weights that its codes stand for. Each part has its own groups."""
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            own_bits = _weights.HEAD_BITS if name == "lm_head" else bits
            pieces = np.split(
                layer.weight.detach().numpy().T,
                parts if name.endswith(("o_proj", "down_proj")) else 1,
            )
            padded = [np.pad(piece, [(0, -len(piece) % 32), (0, 0)]) for piece in pieces]
            exact = [
                popxl.dequantize(*popxl.quantize(x, own_bits))[: len(pieces[0])] for x in padded
            ]
            layer.weight = torch.nn.Parameter(torch.tensor(np.concatenate(exact).T))
            if rounds_inputs:
                layer.register_forward_pre_hook(functools.partial(round_inputs, len(pieces)))
    return model


def round_inputs(parts, layer, inputs):
    return torch.cat([*map(in_int8, inputs[0].chunk(parts, -1))], -1)


def in_int8(x):
    groups = torch.nn.functional.pad(x, (0, -x.shape[-1] % 32)).unflatten(-1, (-1, 32))
    steps = groups.abs().amax(-1, keepdim=True) / 127
    return ((groups / steps).round() * steps).flatten(-2)[..., : x.shape[-1]]


@pytest.mark.long
@pytest.mark.parametrize(
    ("bits", "replicas", "width"),
    [(4, 3, 96), (4, 1, 1024), (8, 3, 1024)],  # The wider are mapped.
)
def test_scores_are_those_of_the_rounded_weights(tmp_path, monkeypatch, bits, replicas, width):
    monkeypatch.setattr(_quantized, "BLOCK_COLUMNS", 32)  # Blocks then straddle joined matrices.
    sizes = {"hidden_size": width, "intermediate_size": 150 * width // 96 // 3 * 3}
    sizes |= {"tie_word_embeddings": True, "num_hidden_layers": 2}
    folder, text = save_model(tmp_path, "qwen2", **sizes), random_text(30)
    with popxl_models.load(folder, "float32", f"int{bits}", 30, replicas) as model:
        actual = model.logits(text)
    with popxl_models.load(folder, "float32", f"int{bits}", 30, replicas) as cached:
        np.testing.assert_array_equal(cached.logits(text), actual)
    # A kernel may round the activations to int8. Four-bit weights move the scores by 30%.
    models = [rounded(reference(folder), bits, replicas, rounds) for rounds in (False, True)]
    error = min(np.abs(actual - expected_logits(theirs, text)).mean() for theirs in models)
    assert error < 0.01 * np.abs(actual).mean()


@pytest.fixture
def load(tmp_path, monkeypatch):
    """A function that loads a quantised decoder, and returns its codes and whether it made them."""
    monkeypatch.setenv("POPXL_CACHE_DIR", str(tmp_path / "cache"))
    calls, quantize = [], popxl.quantize
    monkeypatch.setattr(popxl, "quantize", lambda *args: calls.append(1) or quantize(*args))

    def load(folder, bits="int8"):
        calls.clear()
        ir = popxl.Ir()
        with ir.entry_point("never compiled", lazy=True):
            decoder = Decoder(folder, quantize=bits)
            popxl.ops.zeros(1)
        decoder.load(session := popxl.Session(ir))
        codes = session.get_tensor_data("model.layers.0.mlp.down_proj.weight.codes")
        return codes.tobytes(), bool(calls)

    return load


def change_down_proj(folder, change):
    for path in folder.glob("*.safetensors"):
        weights = load_file(path)
        save_file({k: change(w) if "down_proj" in k else w for k, w in weights.items()}, path)


def test_weights_are_quantised_once_until_they_change(plain, tmp_path, load):
    folder = edited(plain, tmp_path)
    codes, _ = load(folder)
    assert load(folder) == (codes, False)
    assert load(folder, "int4")[1]
    change_down_proj(folder, np.negative)
    new, is_made = load(folder)
    assert is_made and new != codes
    assert len([*(tmp_path / "cache" / "quantized").iterdir()]) == 2


@pytest.mark.parametrize("damage", [lambda x: x[:-9], lambda x: x[:-1] + bytes([x[-1] ^ 1])])
def test_a_damaged_file_is_made_again(plain, tmp_path, load, damage):
    codes, _ = load(plain)
    (path,) = (tmp_path / "cache" / "quantized").iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert [load(plain), load(plain)] == [(codes, True), (codes, False)]


def test_a_cache_that_cannot_be_written_costs_a_warning(plain, tmp_path, load):
    (tmp_path / "cache").touch()
    with pytest.warns(UserWarning, match="cannot be kept"):
        assert load(plain)[1]


def test_a_weight_that_is_not_finite_is_named(plain, tmp_path, load):
    change_down_proj(folder := edited(plain, tmp_path), lambda w: np.full_like(w, np.nan))
    with pytest.raises(InputError, match="Cannot quantise model.layers.0.mlp.down_proj.*NaN"):
        load(folder)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, "home/.cache/popxl"),
        ({"XDG_CACHE_HOME": "x"}, "x/popxl"),
        ({"POPXL_CACHE_DIR": "a", "POPART_CACHE_DIR": "b"}, "a"),
        ({"POPART_CACHE_DIR": "~/b"}, "home/b"),
        ({"POPXL_CACHE_DIR": ""}, "None"),
    ],
)
def test_the_cache_is_on_unless_its_name_is_empty(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", {"HOME": "home"} | variables)
    assert str(cache_folder()) == expected


@pytest.mark.long
def test_a_second_start_compiles_nothing_whatever_the_umask(plain, tmp_path, monkeypatch):
    monkeypatch.delenv("POPXL_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    umask = os.umask(0o002)
    try:
        models = [popxl_models.load(plain, quantize="int8") for _ in range(2)]
    finally:
        os.umask(umask)
    assert [model.session.report("read 1").cache_hit for model in models] == [False, True]
    assert len({tuple(model.generate([1, 2], 5)) for model in models}) == 1
