"""Continue a prompt with GPT-2, greedily, tensor-parallel over several replicas."""

import argparse
import contextlib

import numpy as np
from gpt2_model import DEFAULT_MODEL, GPT2, Pretrained
from pretrained import InputError, positive, run_script

import popxl
from popxl import ops


def decode(model, prompt, count, window=None):
    """Return a tensor with the `count` tokens that follow the tensor `prompt`.

    A `window` limits what the new tokens see, but not what those of the prompt do.
    """

    def next_token(w, tokens, start, cache, window=None):
        hidden = model.hidden(w, tokens.reshape((1, -1)), start, cache, window)
        return ops.argmax(model.logits(w, hidden[-1:]), dim=1)

    @popxl.in_sequence()
    def step(token, position, text: popxl.TensorByRef, cache: list[popxl.TensorByRef], **w):
        token, position = next_token(w, token, position, cache, window), position + 1
        ops.dynamic_update_(text, position - len(prompt), token, [0], [1], True)
        return token, position

    # The prompt fills the cache in one pass. Each later pass takes the token of the one before.
    cache = model.new_cache(len(prompt) + count)
    token = next_token(model.weights, prompt, popxl.constant(0), cache)
    text = ops.concat([token] * count)
    position = popxl.constant(len(prompt))
    graph = popxl.gir().create_graph(step, token, position, text, cache, **model.weights)
    ops.repeat(graph, count - 1, token, position, text, *cache, *model.weights.values())
    return text


@contextlib.contextmanager
def generator(pretrained, prompt_length, count, replicas=1):
    """Compile, and yield a function from a prompt's tokens to the at most `count` next ones."""
    limit = pretrained.config["n_positions"]
    if not prompt_length:
        raise InputError("The prompt is empty. Give some text to continue.")
    if prompt_length + count > limit:
        raise InputError(
            f"The prompt's {prompt_length} tokens and {count} new ones exceed the model's {limit} "
            "positions. Shorten the prompt, or ask for fewer tokens."
        )
    generation = pretrained.generation()
    generation.refuse_others({"repetition_penalty": 1})
    ir = popxl.Ir(replicas)
    with ir.main_graph, popxl.in_sequence():
        prompt_stream = popxl.h2d_stream((prompt_length,), popxl.int32, "prompt")
        text_stream = popxl.d2h_stream((count,), popxl.int32, "text")
        model = GPT2(pretrained, parts=replicas)
        text = decode(model, ops.host_load(prompt_stream), count, generation.window)
        ops.host_store(text_stream, text)

    def generate(prompt):
        prompts = np.array([prompt] * replicas if replicas > 1 else prompt)
        text = session.run({prompt_stream: prompts})[text_stream].reshape(-1, count)[0].tolist()
        # The loop has a fixed count, so drop what follows the end of the text.
        ends = (i + 1 for i, token in enumerate(text) if token in generation.end_tokens)
        return text[: next(ends, count)]

    with popxl.Session(ir, "auto", weights_to_host_on_exit=False) as session:
        yield generate


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", required=True)
    parser.add_argument("--tokens", type=positive, default=24, help="the most tokens to add")
    parser.add_argument("--replicas", type=positive, default=1, help="must divide the heads")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a folder, or a name on the hub")
    args = parser.parse_args(argv)

    pretrained = Pretrained.load(args.model)
    prompt = pretrained.tokenizer.encode(args.prompt)
    with generator(pretrained, len(prompt), args.tokens, args.replicas) as generate:
        print(pretrained.tokenizer.decode(generate(prompt)))


if __name__ == "__main__":
    run_script(main)
