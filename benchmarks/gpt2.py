"""Greedy decoding with the real GPT-2: the time from a prompt's tokens to all the new ones."""

import sys
from pathlib import Path

from benchmarks.measure import time_steps

MODEL = "openai-community/gpt2"
PROMPT = "The best way to learn how a compiler works is"


def measured(generate):
    return {"seconds": time_steps(lambda: len(generate()))["seconds"], "results": generate()}


def in_popxl(tokens=24, replicas=1):
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
    from gpt2 import Pretrained, generator

    pretrained = Pretrained.load(MODEL)
    prompt = pretrained.tokenizer.encode(PROMPT)
    with generator(pretrained, len(prompt), tokens, replicas) as generate:
        return measured(lambda: generate(prompt))


def in_transformers(tokens=24):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL)
    inputs = AutoTokenizer.from_pretrained(MODEL)(PROMPT, return_tensors="pt")

    def generate():
        text = model.generate(**inputs, max_new_tokens=tokens, do_sample=False)
        return text[0, inputs.input_ids.shape[1] :].tolist()

    return measured(generate)
