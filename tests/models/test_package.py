"""`popxl_models` as it is shipped, and with a real model."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import popxl_models
from popxl_models import chat
from tests.models.test_chat import answers, expected_answers, options
from tests.models.tiny import expected_logits, reference
from tests.test_layers import imports

ROOT = Path(__file__).parents[2]


def test_it_uses_only_the_public_api():
    trees = [ast.parse(path.read_text("utf-8")) for path in (ROOT / "popxl_models").glob("*.py")]
    names = {name for tree in trees for name in imports(tree) if re.match(r"popxl(\.|$)", name)}
    assert names == {"popxl", "popxl.Tensor", "popxl.ops", "popxl.ops.collectives"}
    attributes = [x for tree in trees for x in ast.walk(tree) if isinstance(x, ast.Attribute)]
    private = [ast.unparse(x) for x in attributes if re.match("_[^_]", x.attr)]
    assert [name for name in private if not name.startswith("self.")] == []


@pytest.mark.long
def test_the_script_answers_without_torch(plain, tmp_path):
    for name in "torch", "transformers":
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    path = os.pathsep.join([str(tmp_path), str(ROOT)])
    command = [
        sys.executable,
        "-X",
        "utf8",
        ROOT / "examples/chat.py",
        *options(plain, "--prompt=A"),
    ]
    done = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONPATH": path})
    assert done.stdout.decode() == expected_answers(plain, ["A"])[0][1] + "\n", done.stderr


@pytest.fixture(scope="module")
def real():
    if os.environ.get("POPXL_TEST_CHAT") != "1":
        pytest.skip("downloads 270 MB")
    try:
        return popxl_models.ModelFiles(chat.DEFAULT_MODEL).checkpoint.parent
    except (OSError, popxl_models.InputError) as error:
        pytest.skip(str(error))


@pytest.mark.long
@pytest.mark.parametrize("replicas", [1, 3])
def test_the_real_model_gives_the_tokens_of_transformers(real, replicas):
    questions = ["What is the capital of France?", "And what is 1234 + 56? Say it in 日本語."]
    arguments = options(chat.DEFAULT_MODEL, "--tokens=24", f"--replicas={replicas}")
    assert answers(arguments, questions) == expected_answers(real, questions, 24)


@pytest.mark.long
@pytest.mark.parametrize(("quantize", "limit"), [(None, 0.0011), ("int4", 0.25)])
def test_the_real_model_stays_close_to_float32(real, quantize, limit):
    with popxl_models.load(real, quantize=quantize) as model:
        text = model.tokenizer.encode(TEXT)
        scores = expected_logits(reference(real), text), model.logits(text)
    exact, ours = (x - np.logaddexp.reduce(x.astype("f8"), 1, keepdims=True) for x in scores)
    assert (np.exp(exact) * (exact - ours)).sum(1).mean() < limit


TEXT = (
    "A compiler translates a program from one language into another. It first reads the source and "
    "builds a tree, then checks that the names and types agree, and at last writes instructions "
    "for a machine. Most of its time goes into making those instructions fast, since a program is "
    "compiled once and run many times."
)


@pytest.mark.long
def test_the_examples_of_the_manual_run(real, capsys):
    page = (ROOT / "docs" / "chat.md").read_text("utf-8")
    blocks = re.findall(r"^```py\n(.*?)^```$", page, re.M | re.S)
    exec("\n".join(blocks), {})
    printed = capsys.readouterr().out
    promises = re.findall(r"print\(.*\)  # (.*)", "\n".join(blocks))
    assert promises and [promise for promise in promises if promise not in printed] == []
