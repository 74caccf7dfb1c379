"""The comparisons of language models with llama.cpp, and of LoRA with PyTorch."""

from benchmarks.model_files import GGUF_TYPES
from benchmarks.rows import Contender, Row, pair

TITLES = {"135M": "SmolLM2-135M", "1B": "A random 1B model"}
# For a prompt of 512, a token at 64 and a token at 2000.
TARGETS = {"bfloat16": (0.7, 1.0, 0.75), "int8": (0.5, 0.65, 0.5), "int4": (0.5, 0.6, 0.5)}


def rows_of(model, kind):
    which, theirs = {"model": model, "kind": kind}, f"llama.cpp {GGUF_TYPES[kind]}"

    def row(name, what, *contenders, metric="seconds"):
        return Row(
            f"llm-{model}-{kind}-{name}", f"{TITLES[model]}, {kind}, {what}", [*contenders], metric
        )

    def ours(function, label="popxl", target=None, **arguments):
        return Contender(label, f"language.{function}", which | arguments, target)

    for position, target in zip((None, 64, 2000), TARGETS[kind], strict=True):
        yield row(
            f"at{position}" if position else "prompt",
            f"a token at {position}" if position else "a prompt of 512",
            ours("speed_of_popxl", position=position),
            ours("speed_of_llama_cpp", theirs, target, position=position),
        )
    yield row(
        "batch",
        "each token",
        ours("batch_in_popxl", "8 texts", rows=8),
        ours("batch_in_popxl", "1 text", 0.25, rows=1),
    )
    yield row(
        "start",
        "from the start to the first token",
        ours("start_popxl", "popxl, cached", is_cached=True),
        ours("start_popxl", "popxl, cold", is_cached=False),
        ours("start_llama_cpp", theirs),
    )
    yield row(
        "memory",
        "peak memory with a prompt of 512",
        ours("start_popxl", "popxl, cached", is_cached=True, then_read=512),
        ours("size_of_weights", "its weights", 1)._replace(margin=300),
        ours("start_popxl", "popxl, cold", is_cached=False, then_read=512),
        ours("start_llama_cpp", theirs, then_read=512),
        metric="peak_mb",
    )
    if model == "135M":
        yield row(
            "quality",
            "KL divergence from float32",
            Contender("popxl", "language.divergence_of_popxl", {"kind": kind}),
            Contender(theirs, "language.divergence_of_llama_cpp", {"kind": kind}, 1.1, 0.001),
            metric="divergence",
        )


def lora(name, what, target, metric, dtype="bfloat16"):
    ours, theirs = ((x, f"lora.in_{x}", {"dtype": dtype}) for x in ("popxl", "transformers"))
    return pair(name, f"LoRA on SmolLM2-135M, {dtype}, {what}", ours, theirs, target, metric)


LANGUAGE_ROWS = [
    *(row for model in TITLES for kind in TARGETS for row in rows_of(model, kind)),
    lora("lora", "a step", 0.6, "seconds"),
    lora("lora-memory", "peak memory, compiling included", 1, "peak_mb"),
    # Without bfloat16 instructions, PyTorch is far faster in float32.
    lora("lora-float32", "a step", None, "seconds", "float32"),
]
