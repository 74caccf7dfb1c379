"""Continue a prompt with GPT-2, tensor-parallel over several replicas."""

import argparse

from gpt2_model import DEFAULT_MODEL, GPT2, Pretrained

from popxl_models import InputError, Model
from popxl_models.scripts import positive, run_script


def compiled(pretrained, prompt_length, count, replicas=1):
    """Return a `Model` whose context has room for a prompt and `count` more tokens."""
    limit = pretrained.config["n_positions"]
    if not prompt_length:
        raise InputError("The prompt is empty. Give some text to continue.")
    if prompt_length + count > limit:
        raise InputError(
            f"The prompt's {prompt_length} tokens and {count} new ones exceed the model's {limit} "
            "positions. Shorten the prompt, or ask for fewer tokens."
        )
    context = prompt_length + count
    return Model(pretrained.files, lambda: GPT2(pretrained, replicas), context, replicas)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", required=True)
    parser.add_argument("--tokens", type=positive, default=24, help="the most tokens to add")
    parser.add_argument("--replicas", type=positive, default=1, help="must divide the heads")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a folder, or a name on the hub")
    parser.add_argument("--temperature", type=float, default=0, help="0 takes the likeliest token")
    parser.add_argument("--top-p", type=float, help="the share of the probability to draw from")
    parser.add_argument("--seed", type=int, help="makes the draws repeatable")
    args = parser.parse_args(argv)

    pretrained = Pretrained.load(args.model)
    prompt = pretrained.tokenizer.encode(args.prompt)
    with compiled(pretrained, len(prompt), args.tokens, args.replicas) as model:
        tokens = model.generate(prompt, args.tokens, args.temperature, args.top_p, seed=args.seed)
        print(pretrained.tokenizer.decode(tokens))


if __name__ == "__main__":
    run_script(main)
