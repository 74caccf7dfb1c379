"""`popxl_models` against llama.cpp, on all cores, with a context of 2048 and greedy decoding.

The libraries are imported late, since the time to the first token includes that.
"""

import itertools
import os
import random
import statistics
import tempfile
import time

from benchmarks import model_files
from benchmarks.measure import in_fresh_process

CONTEXT, PROMPT, TOKENS, REPEATS = 2048, 512, 32, 3
QUESTION = "Explain in a few sentences how a compiler works."
CACHE = model_files.BUILD / "cache"


class Popxl:
    def __init__(self, model, kind, cache=CACHE):
        os.environ["POPXL_CACHE_DIR"] = str(cache)
        import popxl_models

        self.model = popxl_models.load(
            model_files.folder(model), quantize=None if kind == "bfloat16" else kind
        )
        self.scores = self.model.logits

    def generate(self, prompt):
        return self.model.generate(prompt, stop=())

    def answer(self, messages):
        return "".join(self.model.chat(messages, max_tokens=1))


class LlamaCpp:
    def __init__(self, model, kind, **options):
        import llama_cpp

        cores = len(os.sched_getaffinity(0))
        options |= {"n_threads": cores, "n_threads_batch": cores, "n_ctx": CONTEXT}
        path = str(model_files.gguf_file(model, kind))
        self.model = llama_cpp.Llama(path, flash_attn=True, verbose=False, **options)
        self._last_scores = lambda: llama_cpp.llama_get_logits_ith(self.model.ctx, -1)

    def generate(self, prompt):
        import numpy as np

        self.model.reset()
        while True:
            self.model.eval(prompt)
            scores = np.ctypeslib.as_array(self._last_scores(), [self.model.n_vocab()])
            prompt = [int(scores.argmax())]
            yield prompt[0]

    def scores(self, tokens):
        self.model.reset()
        self.model.eval(tokens)
        return self.model.scores[: len(tokens)].copy()

    def answer(self, messages):
        answer = self.model.create_chat_completion(messages, max_tokens=1, temperature=0)
        return answer["choices"][0]["message"]["content"]


def random_tokens(count, seed):
    """Return tokens that share no start with those of another seed, so that none is cached."""
    return [100 + seed, *random.Random(seed).choices(range(100, 40_000), k=count - 1)]


def seconds_for_each(steps, count):
    times = [time.perf_counter(), *(time.perf_counter() for _ in itertools.islice(steps, count))]
    return [end - start for start, end in itertools.pairwise(times)]


def speed(engine, position):
    """Return the time of a prompt of 512 or, with a `position`, of each token around there."""
    if position is None:
        prompts = [random_tokens(PROMPT, seed) for seed in range(1 + REPEATS)]
        times = [seconds_for_each(engine.generate(prompt), 1)[0] for prompt in prompts]
    else:
        times = seconds_for_each(
            engine.generate(random_tokens(position - TOKENS // 2, 0)), 1 + TOKENS
        )
    return {"seconds": statistics.median(times[1:])}


def speed_of_popxl(model, kind, position=None):
    return speed(Popxl(model, kind), position)


def speed_of_llama_cpp(model, kind, position=None):
    return speed(LlamaCpp(model, kind), position)


def batch_in_popxl(model, kind, rows):
    """Return the time for each token of `rows` texts, whose prompts have 32 to 96 tokens."""
    lengths = [64] if rows == 1 else [32 + 64 * i // (rows - 1) for i in range(rows)]
    steps = Popxl(model, kind).generate([*map(random_tokens, lengths, range(rows))])
    return {"seconds": statistics.median(seconds_for_each(steps, 1 + TOKENS)[1:]) / rows}


def divergence(engine):
    """Return the mean KL divergence from the float32 model of `transformers`."""
    import numpy as np
    from scipy.special import log_softmax

    text, means = np.load(model_files.real_text()), []
    for tokens, exact in zip(text["tokens"].tolist(), text["scores"], strict=True):
        p, q = (log_softmax(x.astype(np.float64), axis=1) for x in (exact, engine.scores(tokens)))
        means.append((np.exp(p) * (p - q)).sum(axis=1).mean())
    return {"divergence": statistics.mean(means)}


def divergence_of_popxl(kind):
    return divergence(Popxl("135M", kind))


def divergence_of_llama_cpp(kind):
    return divergence(LlamaCpp("135M", kind, logits_all=True))


def first_token(make, then_read):
    """Return the time from before the imports to the first token's text.

    For the peak memory, `then_read` more tokens are read afterwards.
    """
    start = time.perf_counter()
    engine = make()
    engine.answer([{"role": "user", "content": QUESTION}])
    seconds = time.perf_counter() - start
    if then_read:
        seconds_for_each(engine.generate(random_tokens(then_read, 0)), TOKENS)
    return {"seconds": seconds}


def start_popxl(model, kind, is_cached, then_read=0, cache=None):
    model_files.folder(model)
    with tempfile.TemporaryDirectory() as empty:
        if is_cached:
            arguments = {"model": model, "kind": kind, "then_read": then_read, "cache": str(CACHE)}
            in_fresh_process("language.start_popxl", is_cached=False, **arguments)
        cache = CACHE if is_cached else cache or empty
        return first_token(lambda: Popxl(model, kind, cache), then_read)


def start_llama_cpp(model, kind, then_read=0):
    model_files.gguf_file(model, kind)
    return first_token(lambda: LlamaCpp(model, kind), then_read)


def size_of_weights(model, kind):
    """Return, as a peak memory, the matrices that each token reads."""
    variables = Popxl(model, kind).model.session.ir.main_graph.variables
    matrices = [v for v in variables if v.name.endswith((".codes", ".scales"))]
    matrices = matrices or [v for v in variables if v.rank == 2]
    return {"peak_mb": sum(v.nelms * (1 if v.dtype.is_int else 2) for v in matrices) / 2**20}
