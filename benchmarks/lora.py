"""A step of `examples/lora.py` with its defaults, against PyTorch with `transformers`."""

import math
import os
import sys
from pathlib import Path

import numpy as np

from benchmarks import model_files
from benchmarks.measure import time_steps

BATCH, LENGTH, RANK, STEPS, WARMUP, RATE = 4, 128, 8, 100, 10, 1e-3


def measured(step, dtype):
    text = np.load(model_files.real_text())["tokens"][:BATCH, : LENGTH + 1]
    # The adapters start from other random numbers, which hardly shows in three steps.
    return time_steps(lambda: step(text)) | {"tolerance": 0.02 if dtype == "bfloat16" else 0.01}


def in_popxl(dtype):
    os.environ["POPXL_CACHE_DIR"] = ""  # So the peak memory includes compiling.
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
    import lora

    settings = {"batch": BATCH, "length": LENGTH, "rank": RANK, "steps": STEPS, "warmup": WARMUP}
    options = [
        f"--{k}={v}" for k, v in (settings | {"learning-rate": RATE, "dtype": dtype}).items()
    ]
    trainer = lora.Trainer(model_files.folder("135M"), lora.parse_arguments(["-", *options]))
    with trainer.session:
        return measured(lambda text: trainer.run(text[None]), dtype)


def in_transformers(dtype):
    import torch
    from transformers import AutoModelForCausalLM

    class Adapted(torch.nn.Module):
        def __init__(self, frozen):
            super().__init__()
            self.frozen, self.a = frozen, torch.nn.Linear(frozen.in_features, RANK, bias=False)
            self.b = torch.nn.Parameter(torch.zeros(RANK, frozen.out_features))

        def forward(self, x):
            return self.frozen(x) + (self.a(x.float()) @ self.b).to(x.dtype)

    model = AutoModelForCausalLM.from_pretrained(model_files.folder("135M"), dtype=dtype)
    for name, layer in [*model.requires_grad_(False).named_modules()]:
        if name.endswith(("q_proj", "v_proj")):
            model.set_submodule(name, Adapted(layer))
    adapters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(adapters, RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda i: min((i + 1) / WARMUP, (1 + math.cos(math.pi * i / STEPS)) / 2)
    )

    def step(text):
        text = torch.from_numpy(text)
        logits = model(text[:, :-1], use_cache=False).logits.flatten(end_dim=1).float()
        loss = torch.nn.functional.cross_entropy(logits, text[:, 1:].flatten())
        del logits
        loss.backward()
        torch.nn.utils.clip_grad_norm_(adapters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        return loss.item()

    return measured(step, dtype)
