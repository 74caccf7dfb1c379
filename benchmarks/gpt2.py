"""Greedy decoding with the real GPT-2: the time from a prompt's tokens to all the new ones."""

import itertools
import sys
from pathlib import Path

from benchmarks.measure import time_steps

MODEL = "openai-community/gpt2"
# They take turns, so that neither is found in the cache of keys and values.
PROMPTS = [f"{word} best way to learn how a compiler works is" for word in ("The", "One")]


def measured(generate, prompts):
    turns = itertools.cycle(prompts)
    seconds = time_steps(lambda: len(generate(next(turns))))["seconds"]
    return {"seconds": seconds, "results": generate(prompts[0])}


def in_popxl(tokens=24, replicas=1):
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
    from gpt2 import Pretrained, compiled

    pretrained = Pretrained.load(MODEL)
    prompts = [*map(pretrained.tokenizer.encode, PROMPTS)]
    with compiled(pretrained, len(prompts[0]), tokens, replicas) as model:
        return measured(lambda prompt: [*model.generate(prompt, tokens)], prompts)


def in_transformers(tokens=24):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def generate(inputs):
        text = model.generate(**inputs, max_new_tokens=tokens, do_sample=False)
        return text[0, inputs.input_ids.shape[1] :].tolist()

    return measured(generate, [tokenizer(prompt, return_tensors="pt") for prompt in PROMPTS])
