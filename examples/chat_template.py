"""Turning a conversation into tokens, with the Jinja template that comes with a model."""

import json
from datetime import datetime

from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment
from pretrained import Generation, InputError, TextCodec, read_text


class ChatTemplate:
    """A model's tokenizer, its template, and the tokens that end an answer."""

    def __init__(self, files):
        self.codec = TextCodec(files)
        text = files.read("chat_template.jinja", read_text, required=False)
        text = text or files.optional_json("tokenizer_config.json").get("chat_template")
        if isinstance(text, list):
            text = next((x["template"] for x in text if x["name"] == "default"), None)
        if not text:
            raise InputError(
                f"'{files.source}' has no chat template, in chat_template.jinja or in "
                "tokenizer_config.json. Choose a model that is tuned for chat or instructions."
            )
        self._text = text
        self.end_tokens = Generation.read(files).end_tokens

    def encode(self, messages):
        """Return the tokens of `messages`, and of the opening of the answer that comes next."""
        try:
            text = _ENVIRONMENT.from_string(self._text).render(
                self.codec.special_tokens,
                messages=messages,
                add_generation_prompt=True,
                tools=None,
                documents=None,
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise InputError(f"The model's chat template fails: {error}") from None
        return self.codec.encode(text, add_special_tokens=False)


class _Generation(Extension):
    """`{% generation %}` marks the answers for training. It has no effect on the text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser):
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message):
    raise ValueError(message)


# Templates are written for the dialect that `transformers` sets up. They are a stranger's code,
# hence the sandbox.
_ENVIRONMENT = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
)
_ENVIRONMENT.filters["tojson"] = lambda x, **style: json.dumps(x, **{"ensure_ascii": False} | style)
_ENVIRONMENT.globals["raise_exception"] = _refuse
_ENVIRONMENT.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
