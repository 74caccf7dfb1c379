"""Answering with SmolLM2: the time from a prompt's tokens to the first new one, and between others.

Each answer starts from an empty key/value cache. With no `token` to time, only memory is of
interest, and popxl compiles instead of using its cache of executables.
"""

import itertools
import os
import statistics
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MESSAGES = [{"role": "user", "content": "Explain in a few sentences how a compiler works."}]
TOKENS, ANSWERS = 12, 4


def measured(answer, dtype, token):
    """`answer(tick)` returns the tokens. It calls `tick` when it starts, and after each one."""
    seconds = {"first": [], "later": []}
    for turn in range(ANSWERS if token else 1):
        times = []
        tokens = answer(lambda times=times: times.append(time.perf_counter()))
        first, *later = (end - start for start, end in itertools.pairwise(times))
        if turn:
            seconds["first"].append(first)
            seconds["later"] += later
    # In half precision, rounding can decide between two tokens.
    results = {"results": tokens} if dtype == "float32" else {}
    return results | ({"seconds": statistics.median(seconds[token])} if token else {})


def in_popxl(dtype, token=None, temperature=0):
    os.environ["POPXL_CACHE_DIR"] = str(ROOT / "build" / "executables") if token else ""
    import popxl_models

    model = popxl_models.load(MODEL, dtype)
    prompt = model.tokenizer.encode_chat(MESSAGES)

    def answer(tick):
        next(model.generate([0]))  # The cache then holds nothing of the prompt.
        tokens = []
        tick()
        for new in model.generate(prompt, TOKENS, temperature, top_p=0.9, stop=(), seed=0):
            tick()
            tokens.append(new)
        return tokens

    return measured(answer, dtype, token)


def in_transformers(dtype, token=None):
    from types import SimpleNamespace

    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    inputs = AutoTokenizer.from_pretrained(MODEL).apply_chat_template(
        MESSAGES, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )

    def answer(tick):
        # A streamer is given the prompt once `generate` has set itself up, and then each token.
        streamer = SimpleNamespace(put=lambda tokens: tick(), end=lambda: None)
        text = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False, streamer=streamer)
        return text[0, inputs.input_ids.shape[1] :].tolist()

    return measured(answer, dtype, token)
