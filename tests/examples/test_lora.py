"""The LoRA example against the same training in PyTorch."""

import importlib
import math
import re
from pathlib import Path

import numpy as np
import pytest

import popxl
from popxl_models import Decoder, InputError, ModelFiles, Tokenizer
from tests.models.tiny import expected_logits, reference, save_model, torch, transformers

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(Path(__file__).parents[2] / "examples")
    lora = importlib.import_module("lora")

TEXT = "The first line, café.\nThe second line is longer than the first.\n" * 4


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    return save_model(folder, "mistral", "float32", num_hidden_layers=2, sliding_window=6)


@pytest.fixture
def command(base, tmp_path, monkeypatch):
    monkeypatch.setenv("POPXL_CACHE_DIR", str(base.parent / "lora_executables"))
    (tmp_path / "text").write_text(TEXT, "utf-8")
    paths = [tmp_path / "text", "--model", base, "--output", tmp_path / "out"]
    sizes = ["--length=12", "--batch=2", "--rank=2", "--steps=6", "--warmup=2", "--save-every=2"]
    return [*map(str, paths), *sizes, "--learning-rate=0.02", "--clip=0.5", "--dtype=float32"]


def losses_of(command, capsys):
    lora.main(command)
    pairs = re.findall(r"loss (\S+), validation loss (\S+)", capsys.readouterr().out)
    return np.array(pairs, float).tolist()


class Adapted(torch.nn.Module):
    def __init__(self, frozen, a, b):
        super().__init__()
        self.frozen, self.a, self.b = frozen, *(torch.nn.Parameter(torch.tensor(x)) for x in (a, b))

    def forward(self, x):
        return self.frozen(x) + x @ self.a @ self.b


def trained_in_torch(command):
    args, ir = lora.parse_arguments(command), popxl.Ir()
    with ir.main_graph:
        Decoder(args.model).new_adapters(args.rank, args.targets, args.seed)
        popxl.ops.zeros(1)  # A Session needs an op.
    first, model = popxl.Session(ir).get_tensor_data, reference(args.model).requires_grad_(False)
    for name, layer in [*model.named_modules()]:
        if name.endswith(tuple(args.targets)):
            model.set_submodule(
                name, Adapted(layer, first(f"{name}.lora_a"), first(f"{name}.lora_b"))
            )
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, losses = torch.optim.AdamW(trained, args.learning_rate), []
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda i: min((i + 1) / args.warmup, (1 + math.cos(math.pi * i / args.steps)) / 2),
    )

    def loss_of(windows):
        text = torch.tensor(windows).long().flatten(end_dim=-2)
        return torch.nn.functional.cross_entropy(model(text[:, :-1]).logits.mT, text[:, 1:])

    training, validation = lora.split_text(np.array(Tokenizer(args.model).encode(TEXT)), args)
    for step in range(1, args.steps + 1):
        optimizer.zero_grad()
        (loss := loss_of(lora.draw_batch(training, step, args))).backward()
        assert torch.nn.utils.clip_grad_norm_(trained, args.clip) > args.clip
        optimizer.step()
        schedule.step()
        losses.append([loss.item(), loss_of(validation).item()])
    return model, losses[1::2]


@pytest.mark.long
@pytest.mark.parametrize(
    "more", [[], ["--replicas=3", "--targets", "k_proj", "o_proj", "down_proj"]]
)
def test_training_follows_pytorch_and_exports_what_it_trained(command, tmp_path, capsys, more):
    model, losses = trained_in_torch(command + more)
    np.testing.assert_allclose(losses_of(command + more, capsys), losses, rtol=1e-4)
    exported, text = reference(tmp_path / "out"), range(20)
    np.testing.assert_allclose(
        expected_logits(exported, text), expected_logits(model, text), atol=2e-3
    )
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template


@pytest.mark.long
def test_training_in_bfloat16_over_int8_weights_stays_close(command, capsys):
    actual = losses_of([*command, "--dtype=bfloat16", "--quantize=int8"], capsys)
    np.testing.assert_allclose(actual, trained_in_torch(command)[1], rtol=0.03)


@pytest.mark.long
def test_an_interrupted_run_resumes_to_the_same_losses(command, capsys, monkeypatch, tmp_path):
    draw_batch = lora.draw_batch

    def interrupting(tokens, step, args):
        if step == 4:
            raise KeyboardInterrupt
        return draw_batch(tokens, step, args)

    whole = losses_of([*command, "--output", str(tmp_path / "whole")], capsys)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(lora, "draw_batch", interrupting)
        lora.main(command)
    capsys.readouterr()

    with pytest.raises(InputError, match="holds weights. Pass --resume"):
        lora.main(command)
    with pytest.raises(InputError, match="needs the same --model, --rank and --targets"):
        lora.main([*command, "--resume", "--targets", "q_proj"])
    assert losses_of([*command, "--resume"], capsys) == whole[1:] != []


def test_an_export_replaces_an_earlier_one_but_never_its_source(base, tmp_path):
    ir = popxl.Ir()
    with ir.main_graph:
        adapters = (decoder := Decoder(base)).new_adapters()
        popxl.ops.zeros(1)  # A Session needs an op.
    session = popxl.Session(ir)
    (tmp_path / "model.safetensors").write_text("An earlier export, in one file.")
    decoder.export(tmp_path, session, adapters)
    assert ModelFiles(tmp_path).tensors.keys() == ModelFiles(base).tensors.keys()
    with pytest.raises(InputError, match="holds the model that was trained from"):
        decoder.export(base, session, adapters)


def test_no_token_of_the_evaluation_is_trained_on():
    args = lora.parse_arguments(["text", "--length=9", "--replicas=3", "--batch=2"])
    for count in 20, 101, 5000:
        training, validation = lora.split_text(np.arange(count), args)
        assert lora.draw_batch(training, 1, args).max() <= training.max() < validation.min()
        assert validation.shape[1:] == (3, 2, 10) and 1 <= len(validation) <= args.eval_batches


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        ("x" * 25, [], "has 25 tokens, but needs 26"),
        (TEXT, ["--length=301"], "the model has 300 positions"),
        (TEXT, ["--targets", "query"], "targets among q_proj, k_proj"),
        (TEXT, ["--resume"], "There is no .* to resume from"),
    ],
    ids=["short", "length", "targets", "resume"],
)
def test_bad_input_is_explained(command, tmp_path, content, arguments, message):
    (tmp_path / "text").write_text(content, "utf-8")
    with pytest.raises(InputError, match=message):
        lora.main([*command, *arguments])
