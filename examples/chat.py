"""Chat with a model of the Llama architecture."""

import argparse
import contextlib
import itertools
import sys
from dataclasses import dataclass

import numpy as np
from chat_template import ChatTemplate
from llama_model import Config, Llama
from pretrained import Generation, InputError, ModelFiles, positive, run_script

import popxl
from popxl import ops

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_CONTEXT = 2048
CHUNK = 48  # The tokens of a prompt that one run reads.

SAMPLING_LIMITS = {"min_p": 0, "top_h": None, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0}
# Each setting of `Sampling`: what it must be, and the test for that.
RANGES = {
    "temperature": ("0, or between 1e-6 and 1e6", lambda x: x == 0 or 1e-6 <= x <= 1e6),
    "top_p": ("above 0, and at most 1", lambda x: 0 < x <= 1),
    "top_k": ("a whole number, and not negative", lambda x: type(x) is int and x >= 0),
    "repetition_penalty": ("between 1e-6 and 1e6", lambda x: 1e-6 <= x <= 1e6),
}


@dataclass
class Sampling:
    """How the next token is chosen. The defaults are for a model that does not say."""

    temperature: float = 0.5
    top_p: float = 0.9
    top_k: int = 0
    repetition_penalty: float = 1

    @classmethod
    def read(cls, generation, args):
        """Take each setting from the command line, or else from the model."""
        stored = generation.settings
        chosen = {key: stored[key] for key in RANGES if key in stored}
        if stored.get("do_sample"):  # The model then counts on the defaults of `transformers`.
            chosen = {"temperature": 1, "top_p": 1, "top_k": 50} | chosen
        elif "do_sample" in stored:
            chosen["temperature"] = 0
        chosen |= {key: value for key in RANGES if (value := getattr(args, key)) is not None}
        for key, value in chosen.items():
            rule, holds = RANGES[key]
            if type(value) not in (int, float) or not holds(value):
                raise InputError(
                    f"{generation.where} has {key}={value!r}, but it must be {rule}. "
                    f"Pass {option_of(key)}."
                )
        sampling = cls(**chosen)
        if sampling.temperature:
            way_out = "Pass --temperature 0, or remove it from a copy of the model."
            generation.refuse_others(SAMPLING_LIMITS, way_out=way_out)
        return sampling

    def choose(self, logits, seed, is_repeat=None):
        """Return the next token. A penalty needs `is_repeat`, which marks the text's tokens."""
        if (penalty := self.repetition_penalty) != 1:
            lowered = ops.where(ops.less(logits, 0), logits * penalty, logits / penalty)
            logits = ops.where(is_repeat, lowered, logits)
        if not self.temperature:
            return ops.argmax(logits)
        if 0 < self.top_k < len(logits):
            best, _ = ops.topk(logits, self.top_k, axis=0, largest=True, sorted=True)
            logits = ops.where(ops.less(logits, best[-1]), -np.inf, logits)
        return sample(seed, (logits - ops.max(logits)) / self.temperature, self.top_p)


def option_of(setting):
    return "--" + setting.replace("_", "-")


def sample(seed, logits, top_p):
    """Draw a token from the fewest likeliest ones that make up `top_p` of the probability.

    Sorting the vocabulary would be slow. So a token is drawn, and rejected if likelier ones make
    up `top_p` without it. The next draw is among those. On average that takes `1 / top_p` draws
    or fewer.
    """

    def draw(again, token, seed, candidates, probabilities):
        seed, own_seed = ops.split_random_seed(seed)
        token = ops.random_categorical(own_seed, candidates)
        is_likelier = ops.greater(candidates, candidates[token])
        ahead = ops.sum(ops.where(is_likelier, probabilities, 0))
        again = ops.greater(ahead, 0) & ops.greater_equal(ahead, top_p)
        return again, token, seed, ops.where(is_likelier, candidates, -np.inf)

    inputs = popxl.constant(True), popxl.constant(0), seed, logits, ops.softmax(logits, axis=0)
    return ops.repeat_while(popxl.gir().create_graph(draw, *inputs), *inputs)[1]


class Generator:
    """Continues texts. It is three entry points over one copy of the weights and of the cache.

    "prefill" reads a chunk of tokens and "decode" reads one. Both leave the scores of the next
    token in a variable, and "choose" picks from those.
    """

    def __init__(self, files, args):
        config, generation = Config.read(files), Generation.read(files)
        sampling = Sampling.read(generation, args)
        self.context = args.context or min(DEFAULT_CONTEXT, config.max_position_embeddings)
        if self.context > config.max_position_embeddings:
            raise InputError(
                f"--context is {self.context}, but the model has {config.max_position_embeddings} "
                "positions."
            )
        weights = files.weights()
        self.cached = []  # The tokens whose keys and values the cache holds.
        # A window that is as long as the context hides nothing.
        self._window = generation.window if (generation.window or np.inf) < self.context else None
        self._reusable = self.context  # How many of `cached` a new prompt can start from.
        self._has_penalty = sampling.repetition_penalty != 1
        self._vocabulary, self._replicas = config.vocab_size, args.replicas
        self._lengths = {"prefill": min(CHUNK, self.context), "decode": 1}
        self._random = np.random.default_rng(args.seed)

        ir = popxl.Ir(args.replicas)
        with ir.main_graph:
            model = Llama(config, weights, popxl.dtype.from_name(args.dtype), self.context)
            logits = popxl.variable(np.zeros(config.vocab_size), name="logits")
        self._inputs = {}
        for name, length in self._lengths.items():
            with ir.entry_point(name), popxl.in_sequence():
                tokens, start, last = self._load(name, popxl.int32, (length,), (), (1,))
                window = self._window if name == "decode" else None
                hidden = ops.gather(model.hidden(tokens, start, window), last)
                ops.var_updates.copy_var_update_(logits, model.logits(hidden))
        with ir.entry_point("choose"), popxl.in_sequence():
            inputs = self._load("choose", popxl.uint32, (2,))
            if self._has_penalty:
                inputs += self._load("choose", popxl.bool, (config.vocab_size,))
            token = sampling.choose(logits, *inputs)
            self._token = popxl.d2h_stream((), popxl.int32, "token")
            ops.host_store(self._token, token)

        self.session = popxl.Session(ir, "auto", weights_to_host_on_exit=False)
        model.load(self.session)

    def _load(self, entry_point, dtype, *shapes):
        streams = [popxl.h2d_stream(shape, dtype) for shape in shapes]
        self._inputs.setdefault(entry_point, []).extend(streams)
        return [ops.host_load(stream) for stream in streams]

    def _run(self, entry_point, *data):
        """Run an entry point, with the same `data` on every replica."""
        inputs = {
            stream: np.array([x] * self._replicas if self._replicas > 1 else x, stream.dtype.name)
            for stream, x in zip(self._inputs[entry_point], data, strict=True)
        }
        return self.session.run(inputs, entry_point=entry_point)

    def _read(self, text, is_prompt):
        """Make the cache hold `text`. What it shares with the last text is not read again."""
        pairs = zip(self.cached, text[:-1], strict=False)
        del self.cached[sum(1 for _ in itertools.takewhile(lambda p: p[0] == p[1], pairs)) :]
        while unread := len(text) - len(self.cached):
            # "decode" looks through the window, which a prompt must not.
            entry_point = "prefill" if unread > 1 or (is_prompt and self._window) else "decode"
            length = self._lengths[entry_point]
            # A chunk must end within the cache. Its padding is overwritten before it can be seen.
            start = min(len(self.cached), self.context - length)
            chunk = text[start : start + length]
            self._run(entry_point, chunk + [0] * (length - len(chunk)), start, [len(chunk) - 1])
            self.cached[start:] = chunk

    def continuation(self, prompt):
        """Yield the tokens that follow `prompt`, one at a time, until the context is full."""
        if not prompt or max(prompt) >= self._vocabulary:
            raise InputError(
                "The prompt has no tokens, or one that is beyond the model's vocab_size."
            )
        text = list(prompt)
        if self._window:
            # The last answer was read through the window. As part of a prompt it is read again.
            del self.cached[self._reusable :]
            self._reusable = max(len(prompt), self._window)
        while len(text) < self.context:
            self._read(text, is_prompt=len(text) == len(prompt))
            inputs = [self._random.integers(2**32, size=2)]
            if self._has_penalty:
                inputs.append(np.bincount(text, minlength=self._vocabulary) > 0)
            outputs = self._run("choose", *inputs)
            text.append(int(outputs[self._token].flat[0]))
            yield text[-1]


class Conversation:
    """The messages so far. The oldest are forgotten when the context has no room for them."""

    def __init__(self, template, generator, most_tokens):
        self.template, self.generator, self.most_tokens = template, generator, most_tokens
        self.messages, self.answer_tokens = [], []

    def _prompt(self, question):
        """Return the latest messages that leave room for an answer, and their tokens."""
        messages, context = (
            [*self.messages, {"role": "user", "content": question}],
            self.generator.context,
        )
        while True:
            prompt = self.template.encode(messages)
            if len(messages) == 1 or len(prompt) + min(self.most_tokens, context // 2) <= context:
                break
            del messages[:2]
        if len(prompt) >= context:
            raise InputError(
                f"The message takes {len(prompt)} tokens, but the context holds {context}. Shorten "
                "it, or raise --context."
            )
        if len(messages) <= len(self.messages):
            note("The context is full, so the oldest messages are forgotten.")
        return messages, prompt

    def answer(self, question):
        """Yield the answer's text, piece by piece. One that is interrupted is kept as it stands."""
        messages, prompt = self._prompt(question)
        reply, tokens = {"role": "assistant", "content": ""}, []
        self.messages, self.answer_tokens = [*messages, reply], tokens

        def new_text(text):
            shown, reply["content"] = len(reply["content"]), max(text, reply["content"], key=len)
            return text[shown:]

        text = ""
        for token in itertools.islice(self.generator.continuation(prompt), self.most_tokens):
            tokens.append(token)
            if token in self.template.end_tokens:
                break
            text = self.template.codec.decode(tokens)
            # A token may end in the middle of a character, which then waits for the next.
            yield new_text(text.rstrip("\N{REPLACEMENT CHARACTER}"))
        yield new_text(text)

    def was_cut_short(self):
        """Whether the last answer reached a limit before the model had ended it."""
        return self.template.end_tokens.isdisjoint(self.answer_tokens[-1:])


def note(text):
    print(f"[{text}]", file=sys.stderr, flush=True)


def show_answer(conversation, question):
    for piece in conversation.answer(question):
        print(piece, end="", flush=True)
    print(flush=True)
    if conversation.was_cut_short():
        note("The answer is cut short by --tokens or --context.")


def interact(conversation):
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
                show_answer(conversation, question)
        except InputError as error:
            print(f"error: {error}", file=sys.stderr)
        except KeyboardInterrupt:
            if not is_terminal:
                raise
            print()


def parse_arguments(argv):
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="The temperature, top-p, top-k and penalty are the model's unless you give them.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--prompt", help="answer this and leave, instead of reading questions line by line")
    add("--model", default=DEFAULT_MODEL, help="a folder, or a name on the hub")
    add("--tokens", type=positive, default=512, help="the most tokens in an answer")
    add("--temperature", type=float, help="0 always takes the likeliest token")
    add("--top-p", type=float, help="the share of the probability to draw from")
    add("--top-k", type=int, help="the number of likeliest tokens to draw from, or 0 for all")
    add("--repetition-penalty", type=float, help="above 1, tokens of the text become less likely")
    add("--seed", type=int, help="makes the draws repeatable")
    add("--dtype", choices=["float32", "bfloat16", "float16"], default="float32", help="to work in")
    add("--replicas", type=positive, default=1, help="to split the model over")
    add("--context", type=positive, help=f"tokens to remember, if not {DEFAULT_CONTEXT}")
    args = parser.parse_args(argv)
    for key, (rule, holds) in RANGES.items():
        if (value := getattr(args, key)) is not None and not holds(value):
            parser.error(f"{option_of(key)} must be {rule}")
    if args.seed is not None and args.seed < 0:
        parser.error("--seed must not be negative")
    return args


@contextlib.contextmanager
def started(args):
    """Load and compile the model, and yield an empty conversation with it."""
    files = ModelFiles(args.model)
    template, generator = ChatTemplate(files), Generator(files, args)
    with generator.session:
        yield Conversation(template, generator, args.tokens)


def main(argv=None):
    args = parse_arguments(argv)
    sys.stdout.reconfigure(errors="replace")
    if sys.stderr.isatty():
        note(f"Loading and compiling {args.model}.")
    with started(args) as conversation:
        if args.prompt is None:
            interact(conversation)
        else:
            show_answer(conversation, args.prompt)


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        run_script(main)
