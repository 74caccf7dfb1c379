import builtins
import io
import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import yaml

import popxl
from examples_utils.parsing.simple_parsing_tools import (
    Choice,
    Config,
    parse_args_with_config_file,
    parse_args_with_presets,
)
from tests.applications.configs import Model, Precision, Settings

PRESETS = Path(__file__).with_name("presets.yml")
TINY = {
    "model": {
        "layers": 2,
        "eval": True,
        "cache": True,
        "precision": "float32",
        "attention": {"heads": 4, "rotary_dim": None, "name": "causal"},
    },
    "training": {"steps": 10, "optimizer": {"name": "adamw", "learning_rate": {"maximum": 5e-6}}},
    "execution": {"available_memory_proportion": [0.4, 0.25], "name": "phased", "stages": 2},
    "checkpoint": {"save": "runs/tiny", "load": None, "steps": 0},
}


def parse(line, file=PRESETS, custom=None):
    return parse_args_with_presets(Settings, file, "release", "tiny", custom, line.split())


def at(config, path):
    for name in path.split("."):
        config = getattr(config, name)
    return config


def nested(path, text):
    return "{" + ": {".join(path.split(".")) + f": {text}" + "}" * (path.count(".") + 1)


def test_a_preset_overlays_the_defaults_and_custom_options_come_back():
    config, args = parse("--wandb no", custom=lambda parser: parser.add_argument("--wandb"))
    assert (config.to_dict(), vars(args)) == (TINY, {"config": "tiny", "wandb": "no"})
    large, args = parse("--config large")
    assert (args.config, large.training.steps) == ("large", 10)
    assert large.model == Model(layers=28, attention=Model.Attention(heads=8))


def test_each_call_gives_new_objects_at_every_level():
    for make in (lambda: Settings.from_dict({}), lambda: parse_args_with_config_file(Settings, [])):
        config = make()
        assert config == Settings()
        config.training.optimizer.learning_rate.maximum = config.model.attention.heads = 3
        assert (make().model.attention.heads, Model.attention.heads) == (8, 8)
        assert Settings().training.optimizer.learning_rate.maximum == 1e-4


@pytest.mark.parametrize(
    ("line", "path", "expected"),
    [
        ("--layers 3", "model.layers", 3),
        ("--lay=3", "model.layers", 3),
        ("--maximum 1", "training.optimizer.learning_rate.maximum", 1.0),
        ("--training.steps 5", "training.steps", 5),
        ("--checkpoint.steps 5", "checkpoint.steps", 5),
        ("--name x", "execution.name", "x"),
        ("--optimizer.name x", "training.optimizer.name", "x"),
        ("--attention.name x", "model.attention.name", "x"),
        ("--eval no", "model.eval", False),
        ("--config large --eval", "model.eval", True),
        ("--cache", "model.cache", True),
        ("--cache False", "model.cache", False),
        ("--precision float16", "model.precision", Precision.float16),
        ("--rotary_dim 4", "model.attention.rotary_dim", 4),
        ("--save", "checkpoint.save", None),
        ("--available_memory_proportion 1 .5", "execution.available_memory_proportion", (1.0, 0.5)),
    ],
)
def test_the_command_line_wins(line, path, expected):
    assert repr(at(parse(line)[0], path)) == repr(expected)


@pytest.mark.parametrize(
    "line", ["--steps 1", "--model.layers 1", "--layers 1.5", "--precision int8", "--config huge"]
)
def test_a_bad_option_exits_with_status_2(line, capsys):
    with pytest.raises(SystemExit) as caught:
        parse(line)
    assert caught.value.code == 2
    assert line.split()[0] in capsys.readouterr().err.splitlines()[-1]


def test_the_arguments_of_a_notebooks_kernel_are_ignored(monkeypatch):
    monkeypatch.setattr(builtins, "__IPYTHON__", True, raising=False)
    monkeypatch.setattr(sys, "argv", ["kernel", "--e=kernel.json", "--layers", "5"])
    assert parse_args_with_presets(Settings, PRESETS, "release", "tiny")[0].model.layers == 5


@pytest.mark.parametrize(
    ("path", "text", "expected"),
    [
        ("model.layers", "'010'", 10),
        ("model.layers", "2.0", 2),
        ("model.layers", "1e3", 1000),
        ("model.layers", "'1_000'", 1000),
        ("model.eval", "ON", True),
        ("model.precision", "single", Precision.float32),
        ("model.attention.rotary_dim", "None", None),
        ("model.attention", "", Model.Attention(heads=8)),
        ("training.optimizer.learning_rate.maximum", "-.inf", -np.inf),
        ("execution.available_memory_proportion", "1", (1.0,)),
        ("checkpoint.save", "'1.10'", "1.10"),
        ("checkpoint.save", "2024", "2024"),
        ("checkpoint.save", "2023-01-02", "2023-01-02"),
    ],
)
def test_the_fields_type_decides_what_text_means(tmp_path, path, text, expected):
    (tmp_path / "a.yml").write_text(nested(path, text), encoding="utf-8-sig")
    assert repr(at(Settings.load(tmp_path / "a.yml"), path)) == repr(expected)


@pytest.mark.parametrize(
    ("path", "text", "shown"),
    [
        ("model.layers", "2.5", "2.5, but must be a whole number"),
        ("model.layers", "", "None, but must be a whole number"),
        ("model.layers", "true", "True, but must be a whole number"),
        ("model.eval", "maybe", "'maybe', but must be true or false"),
        ("model.precision", "int8", "'int8', but must be one of float32, float16"),
        ("model.attention", "4", "4, but must be a map"),
        ("execution.available_memory_proportion", "[1, x]", "[1, 'x'], but must be a list"),
        ("checkpoint.save", "[a]", "['a'], but must be text"),
        ("checkpoint.save", "1.10", "1.1, but must be text in quotes"),
        ("checkpoint.save", "no", "False, but must be text in quotes"),
    ],
)
def test_a_bad_value_names_the_file_the_key_and_itself(tmp_path, path, text, shown):
    file = tmp_path / "a.yml"
    file.write_text(nested(f"release.tiny.{path}", text))
    with pytest.raises(ValueError, match=re.escape(f"{file}: `release.tiny.{path}` is {shown}")):
        parse("", file)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.toml", "", "must be a .yml"),
        ("a.yml", "", "`release` must be a map"),
        ("a.yml", "release: [tiny]", "`release` must be a map"),
        ("a.yml", "release: {small: {}}", "no preset 'tiny'.*small"),
        ("a.yml", "a: 1\n\tb: 2", "(?s)not valid YAML.*line 2"),
        ("a.yml", "a: !!python/name:os.getcwd", "not valid YAML"),
        ("a.yml", "a: !!bool maybe", "not valid YAML"),
        ("a.yml", "a:\xa01\nb: 2", "no-break spaces"),
        ("a.json", "{", "not valid JSON"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, text, message):
    (tmp_path / name).write_text(text, encoding="utf-8")
    with pytest.raises(ValueError, match=message) as caught:
        parse("", tmp_path / name)
    assert name in str(caught.value)


def doubling(pattern):
    """Return 40 lines, each of which uses the one before it twice."""
    lines = [f"l{i + 1}: &l{i + 1} " + pattern.replace("*", f"*l{i}") for i in range(40)]
    return "\n".join(["l0: &l0 {a: 1}", *lines])


BEYOND_A_LIMIT = {
    "aliases.yml": (doubling("[*, *]"), "expand to over 1,000,000"),
    "merges.yml": (doubling("{<<: [*, *]}"), "expand to over 1,000,000"),
    "words.yml": (f"a: &a {'x' * 20_000}\nb: [{'*a, ' * 50}]", "expand to over 1,000,000"),
    "cycle.yml": ("a: &a [*a]", "more than 100 deep"),
    "101.yml": ("{a: " * 101 + "}" * 101, "more than 100 deep"),
    "deep.yml": ("- " * 50_000, "more than 100 deep"),
    "101.json": ("[" * 101 + "]" * 101, "more than 100 deep"),
    "deep.json": ("[" * 100_000, "more than 100 deep"),
    "large.yml": ("#" * 262_145, "larger than 256 KiB"),
}


@pytest.mark.parametrize("name", BEYOND_A_LIMIT)
def test_a_file_beyond_a_limit_is_refused(tmp_path, name):
    text, message = BEYOND_A_LIMIT[name]
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        Settings.load(tmp_path / name)


@pytest.mark.parametrize("name", ["a.yml", "a.json"])
def test_a_file_at_the_limits_is_read(tmp_path, name):
    text = '{"model": {"layers": 3}, "x": ' + '{"a": ' * 99 + "1" + "}" * 100
    (tmp_path / name).write_text(text.ljust(262_144))
    assert Settings.load(tmp_path / name).model.layers == 3


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_yaml_in_another_encoding_is_refused(tmp_path, encoding):
    (tmp_path / "a.yml").write_text("checkpoint: {save: café}", encoding)
    with pytest.raises(ValueError, match="a.yml cannot be decoded.*Save it as UTF-8"):
        Settings.load(tmp_path / "a.yml")


def test_an_unknown_key_is_dropped_with_a_warning(tmp_path, caplog):
    (tmp_path / "a.yml").write_text("model:\n  layer: 9\n  eval: yes\n")
    assert Settings.load(tmp_path / "a.yml").model == Model(eval=True)
    assert caplog.messages == [
        f"{tmp_path}/a.yml: `model.layer` is not a setting, so it is ignored."
    ]


def test_an_optional_section_exists_only_if_something_is_given_for_it():
    @dataclass
    class Outer(Config):
        model: Model | None = None

    assert parse_args_with_config_file(Outer, []).model is None
    assert parse_args_with_config_file(Outer, ["--layers", "2"]).model == Model(layers=2)
    assert Outer.from_dict({"model": {}}).model == Model()


def test_what_is_written_is_read_back(tmp_path, monkeypatch):
    config, stream = Settings.from_dict(TINY), io.StringIO()
    config.checkpoint.save, config.model.layers = Path("runs/tiny"), np.int64(2)
    config.dump_yaml(stream)
    config.dump_yaml(tmp_path / "a.yml")
    assert stream.getvalue() == config.dumps_yaml() == yaml.safe_dump(TINY, sort_keys=True)
    monkeypatch.setattr(sys, "argv", ["run.py", "--config", str(tmp_path / "a.yml")])
    assert parse_args_with_config_file(Settings).to_dict() == TINY
    (tmp_path / "a.json").write_text(json.dumps({"release": {"tiny": TINY}}))
    assert parse("", tmp_path / "a.json")[0].to_dict() == TINY


def test_choices_hold_dtypes_and_other_types_get_what_yaml_reads(tmp_path):
    class Dtype(Choice):
        float16 = popxl.float16

    @dataclass
    class Other(Config):
        seed: int
        dtype: Dtype = None
        extra: dict = None

    (tmp_path / "a.yml").write_text("{seed: 1, dtype: float16, extra: {1: [2.5, no, '3']}}")
    assert Other.load(tmp_path / "a.yml") == Other(1, Dtype(popxl.float16), {1: [2.5, False, "3"]})
    with pytest.raises(ValueError, match="`seed` of Other has no default"):
        Other.from_dict({"dtype": popxl.float16})
