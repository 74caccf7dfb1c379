"""The command `popxl-chat`: talk with a Llama, Mistral or Qwen model."""

import argparse
import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from popxl_models._config import Config
from popxl_models._console import note
from popxl_models._files import ModelFiles
from popxl_models._generation import RANGES, Generation, option_of
from popxl_models._model import DEFAULT_CONTEXT, Model, load
from popxl_models._settings import InputError
from popxl_models._tokenizer import Tokenizer
from popxl_models._weights import BITS, DTYPES
from popxl_models.scripts import positive, run_script

__all__ = ["main"]

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_TOKENS = 512
# A small model that always takes the likeliest token soon repeats itself.
DEFAULT_SAMPLING = {"temperature": 0.5, "top_p": 0.9}

Message = dict[str, str]


class Conversation:
    """The messages so far. The oldest turns are forgotten when the context has no room for them."""

    def __init__(self, model: Model, system: str | None, options: dict[str, Any]) -> None:
        self._model, self._options = model, options
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[Message] = []
        self.answer_tokens: list[int] = []

    def _prompt(self, question: str) -> tuple[list[Message], list[int]]:
        """Return the latest turns that leave room for an answer, and their tokens."""
        turns, context = [*self._turns, {"role": "user", "content": question}], self._model.context
        room = min(self._options["max_tokens"], context // 2)
        while True:
            prompt = self._model.tokenizer.encode_chat(self._system + turns)
            if len(turns) == 1 or len(prompt) + room <= context:
                break
            del turns[:2]
        if len(prompt) >= context:
            raise InputError(
                f"The message takes {len(prompt)} tokens, but the context holds {context}. Shorten "
                "it, or raise --context."
            )
        if len(turns) <= len(self._turns):
            note("The context is full, so the oldest messages are forgotten.")
        return turns, prompt

    def answer(self, question: str) -> Iterator[str]:
        """Yield the answer's text, piece by piece. One that is interrupted is kept as it stands."""
        turns, prompt = self._prompt(question)
        generated = self._model.generate(prompt, **self._options)
        reply = {"role": "assistant", "content": ""}
        self._turns, self.answer_tokens = [*turns, reply], []

        def shown_tokens() -> Iterator[int]:
            for token in generated:
                self.answer_tokens.append(token)
                if token not in self._model.end_tokens:
                    yield token

        for piece in self._model.tokenizer.stream(shown_tokens()):
            reply["content"] += piece
            yield piece

    def show_answer(self, question: str) -> None:
        """Print the answer as it is made."""
        for piece in self.answer(question):
            print(piece, end="", flush=True)
        print(flush=True)
        if self._model.end_tokens.isdisjoint(self.answer_tokens[-1:]):
            note("The answer is cut short by --tokens or --context.")

    def interact(self) -> None:
        """Answer each line of the standard input, until it ends."""
        if is_terminal := sys.stdin.isatty():
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401  # It gives `input` line editing.
            note("Ctrl-C stops an answer, and Ctrl-D leaves.")
        while True:
            try:
                question = input("> " if is_terminal else "")
            except EOFError:
                return
            try:
                if question.strip():
                    self.show_answer(question)
            except InputError as error:
                print(f"error: {error}", file=sys.stderr)
            except KeyboardInterrupt:
                if not is_terminal:
                    raise
                print()


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    """Return the options, or leave with a message."""
    parser = argparse.ArgumentParser(
        description="Talk with a Llama, Mistral or Qwen model.",
        epilog="--tokens and the options for drawing default to the model's generation settings.",
    )
    add = parser.add_argument
    add("--prompt", help="answer this and leave, instead of reading questions line by line")
    add("--system", help="the system message, in place of the model's own")
    add("--model", default=DEFAULT_MODEL, help="a folder, or a name on the hub (%(default)s)")
    add("--quantize", choices=BITS, help="hold the weights in fewer bits, for speed and memory")
    add("--dtype", choices=DTYPES, help="of the weights and the cache, if not the stored one")
    add("--context", type=positive, help=f"tokens to remember, if not {DEFAULT_CONTEXT}")
    add("--replicas", type=positive, default=1, help="to split the model over")
    add("--tokens", type=positive, help=f"the most tokens in an answer, if not {DEFAULT_TOKENS}")
    add("--temperature", type=float, help="0 always takes the likeliest token")
    add("--top-p", type=float, help="the share of the probability to draw from")
    add("--top-k", type=int, help="the number of likeliest tokens to draw from, or 0 for all")
    add("--min-p", type=float, help="the least probability to draw, as a share of the highest")
    add("--repetition-penalty", type=float, help="above 1, tokens of the text become less likely")
    add("--seed", type=int, help="makes the draws repeatable")
    args = parser.parse_args(argv)
    for key, (rule, holds) in RANGES.items():
        if (value := getattr(args, key)) is not None and not holds(value):
            parser.error(f"{option_of(key)} must be {rule}")
    if args.seed is not None and args.seed < 0:
        parser.error("--seed must not be negative")
    return args


def options_for(generation: Generation, args: argparse.Namespace) -> dict[str, Any]:
    """Return the arguments of `generate`: the user's, or else the model's, or else ours."""
    stored, defaults = generation.settings, {}
    if not stored.get("do_sample"):
        defaults = {key: stored.get(key, value) for key, value in DEFAULT_SAMPLING.items()}
    if "do_sample" in stored:
        defaults.pop("temperature", None)
    chosen = defaults | {key: value for key in RANGES if (value := getattr(args, key)) is not None}
    generation.sampling(**chosen)
    max_tokens = args.tokens or generation.max_tokens or DEFAULT_TOKENS
    return chosen | {"max_tokens": max_tokens, "seed": np.random.default_rng(args.seed)}


@contextlib.contextmanager
def started(args: argparse.Namespace) -> Iterator[Conversation]:
    """Load the model, and yield an empty conversation with it."""
    # What can be refused is refused before the weights are downloaded.
    files = ModelFiles(args.model)
    Config.read(files)
    options, tokenizer = options_for(Generation.read(files), args), Tokenizer(files)
    _ = tokenizer.chat_template
    with load(
        files, args.dtype, args.quantize, args.context, args.replicas, progress=True
    ) as model:
        model.tokenizer = tokenizer
        yield Conversation(model, args.system, options)


def chat(argv: Sequence[str] | None = None) -> None:
    """Answer `--prompt`, or each line of the standard input."""
    args = parse_arguments(argv)
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    with started(args) as conversation:
        if args.prompt is None:
            conversation.interact()
        else:
            conversation.show_answer(args.prompt)


def main() -> None:
    """Run the command, with the process's arguments."""
    run_script(chat)


if __name__ == "__main__":
    main()
