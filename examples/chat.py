"""Chat with a model of the Llama architecture."""

import argparse
import contextlib
import itertools
import sys

import numpy as np
from chat_template import ChatTemplate
from llama_model import Config, Llama
from pretrained import InputError, ModelFiles, positive, run_script

import popxl
from popxl import ops

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_CONTEXT = 2048
CHUNK = 48  # The tokens of a prompt that one run reads.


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
        config = Config.read(files)
        self.context = args.context or min(DEFAULT_CONTEXT, config.max_position_embeddings)
        if self.context > config.max_position_embeddings:
            raise InputError(
                f"--context is {self.context}, but the model has {config.max_position_embeddings} "
                "positions."
            )
        weights = files.weights()
        self.cached = []  # The tokens whose keys and values the cache holds.
        self._vocabulary, self._replicas = config.vocab_size, args.replicas
        self._lengths = {"prefill": min(CHUNK, self.context), "decode": 1}
        self._random = np.random.default_rng(args.seed)

        ir = popxl.Ir(args.replicas)
        with ir.main_graph:
            model = Llama(config, popxl.dtype.from_name(args.dtype), self.context)
            logits = popxl.variable(np.zeros(config.vocab_size), name="logits")
        self._inputs = {}
        for name, length in self._lengths.items():
            with ir.entry_point(name), popxl.in_sequence():
                tokens, start, last = self._load(name, popxl.int32, (length,), (), (1,))
                hidden = ops.gather(model.hidden(tokens, start), last)
                ops.var_updates.copy_var_update_(logits, model.logits(hidden))
        with ir.entry_point("choose"), popxl.in_sequence():
            (seed,) = self._load("choose", popxl.uint32, (2,))
            if args.temperature:
                token = sample(seed, (logits - ops.max(logits)) / args.temperature, args.top_p)
            else:
                token = ops.argmax(logits)
            self._token = popxl.d2h_stream((), popxl.int32, "token")
            ops.host_store(self._token, token)

        self.session = popxl.Session(ir, "ipu_hw", weights_to_host_on_exit=False)
        model.load(self.session, weights)

    def _load(self, entry_point, dtype, *shapes):
        self._inputs[entry_point] = [popxl.h2d_stream(shape, dtype) for shape in shapes]
        return [ops.host_load(stream) for stream in self._inputs[entry_point]]

    def _run(self, entry_point, *data):
        """Run an entry point, with the same `data` on every replica."""
        inputs = {
            stream: np.array([x] * self._replicas if self._replicas > 1 else x, stream.dtype.name)
            for stream, x in zip(self._inputs[entry_point], data, strict=True)
        }
        return self.session.run(inputs, entry_point=entry_point)

    def _read(self, text):
        """Make the cache hold `text`. What it shares with the last text is not read again."""
        pairs = zip(self.cached, text[:-1], strict=False)
        del self.cached[sum(1 for _ in itertools.takewhile(lambda p: p[0] == p[1], pairs)) :]
        while unread := len(text) - len(self.cached):
            entry_point = "prefill" if unread > 1 else "decode"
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
        while len(text) < self.context:
            self._read(text)
            outputs = self._run("choose", self._random.integers(2**32, size=2))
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
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--prompt", help="answer this and leave, instead of reading questions line by line")
    add("--model", default=DEFAULT_MODEL, help="a folder, or a name on the hub")
    add("--tokens", type=positive, default=512, help="the most tokens in an answer")
    add("--temperature", type=float, default=0.5, help="0 always takes the likeliest token")
    add("--top-p", type=float, default=0.9, help="the share of the probability to draw from")
    add("--seed", type=int, help="makes the draws repeatable")
    add("--dtype", choices=["float32", "bfloat16", "float16"], default="float32", help="to work in")
    add("--replicas", type=positive, default=1, help="to split the model over")
    add("--context", type=positive, help=f"tokens to remember, if not {DEFAULT_CONTEXT}")
    args = parser.parse_args(argv)
    if not (args.temperature == 0 or 1e-6 <= args.temperature <= 1e6):
        parser.error("--temperature must be 0, or between 1e-6 and 1e6")
    if not 0 < args.top_p <= 1:
        parser.error("--top-p must be above 0, and at most 1")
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
