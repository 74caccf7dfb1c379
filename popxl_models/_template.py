"""Turning a conversation into text, with the Jinja template that comes with a model."""

import functools
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from popxl_models._files import ModelFiles
from popxl_models._settings import InputError, read_json, read_text


def read_template(files: ModelFiles) -> str:
    """Return the model's default template."""
    text = files.read("chat_template.jinja", read_text, required=False)
    text = text or files.read("tokenizer_config.json", _template_in, required=False)
    if not (text and isinstance(text, str)):
        raise InputError(
            f"'{files.source}' has no chat template, in chat_template.jinja or in "
            "tokenizer_config.json. Choose a model that is tuned for chat or instructions."
        )
    return text


def _template_in(path: Any) -> Any:
    found = read_json(path).get("chat_template")
    if isinstance(found, list):
        return next((x["template"] for x in found if x["name"] == "default"), None)
    return found


def render(
    template: str, messages: Sequence[Mapping[str, Any]], special_tokens: Mapping[str, str]
) -> str:
    """Return the text of `messages`, and of the opening of the answer that comes next."""
    # A template prints nothing for what is missing, so it would not notice.
    is_list = isinstance(messages, Sequence) and len(messages) > 0
    if not (is_list and all(map(_is_message, messages))):
        raise InputError(
            "`messages` must be a list of dicts like {'role': 'user', 'content': 'Hello'}."
        )
    try:
        return _compiled(template).render(
            special_tokens,
            messages=messages,
            add_generation_prompt=True,
            tools=None,
            documents=None,
        )
    except Exception as error:  # A template is a program, and can raise anything.
        raise InputError(f"The model's chat template fails: {error}") from None


def _is_message(x: object) -> bool:
    return isinstance(x, Mapping) and "role" in x and ("content" in x or "tool_calls" in x)


class _Generation(Extension):
    """`{% generation %}` marks the answers for training. It has no effect on the text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> None:
    raise ValueError(message)


# Templates are written for the dialect that `transformers` sets up. They are a stranger's code,
# hence the sandbox.
_ENVIRONMENT = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
)
_ENVIRONMENT.filters["tojson"] = lambda x, **style: json.dumps(x, **{"ensure_ascii": False} | style)
_ENVIRONMENT.globals["raise_exception"] = _refuse
_ENVIRONMENT.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
_compiled = functools.lru_cache(8)(_ENVIRONMENT.from_string)
