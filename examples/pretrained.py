"""What the language model examples share: a model's files, its tokenizer, and user errors."""

import json
import re
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from tokenizers import Tokenizer


class InputError(Exception):
    """A problem that the user can put right, to be shown without a traceback."""


def positive(text):
    """Parse a count on the command line."""
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def run_script(main):
    """Call `main`, and show what the user can put right as one message."""
    try:
        main()
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")


def read_json(path):
    return dict(json.loads(Path(path).read_bytes()))


class TextCodec:
    """A `tokenizer.json`, which neither pads nor truncates whatever it was saved with."""

    def __init__(self, path):
        self.json = json.dumps(read_json(path) | {"padding": None, "truncation": None})
        tokenizer = Tokenizer.from_str(self.json)
        # From version 1 on, `tokenizers` has a separate step between reading and using.
        self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer

    def encode(self, text, add_special_tokens=True):
        if re.search(r"[\ud800-\udfff]", text):  # How Python keeps bytes that it cannot decode.
            raise InputError("The text is not valid Unicode. Check your terminal's encoding.")
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, tokens):
        return self._tokenizer.decode(tokens, skip_special_tokens=True)


class ModelFiles:
    """The model in the folder `source`, or else the one of that name on huggingface.co."""

    def __init__(self, source):
        self.source, self._folder = str(source), Path(source).expanduser()

    def read(self, name, parse=Path, required=True):
        """Return `parse` of a file's path. A file that is neither there nor required is None."""
        try:
            if self._folder.is_dir():
                path = self._folder / name
                path.stat()
            else:
                path = hf_hub_download(self.source, name)
            return parse(str(path))
        except Exception as error:  # The libraries have no narrower class in common.
            if not required and isinstance(error, FileNotFoundError | EntryNotFoundError):
                return None
            raise InputError(
                f"Cannot read {name} of '{self.source}', which must be a folder or a model on "
                f"huggingface.co: {error}"
            ) from None

    def config(self, model_type, variant):
        """Return config.json, unless it has another type, or other values than `variant`."""
        config = self.read("config.json", read_json)
        for key, supported in {"model_type": model_type, **variant}.items():
            found = config.get(key, variant.get(key))
            if found != supported:
                raise InputError(
                    f"'{self.source}' has {key}={found!r}, not {supported!r}, in its config.json. "
                    "This example does not support that."
                )
        return config

    def weights(self):
        """Return the path for `Session.load_variables`, having downloaded every shard."""
        if whole := self.read("model.safetensors", required=False):
            return whole
        index = "model.safetensors.index.json"
        shards = self.read(index, lambda path: {*read_json(path)["weight_map"].values()}, False)
        if shards is None:
            raise InputError(
                f"'{self.source}' has neither model.safetensors nor {index}. Weights in other "
                "formats cannot be read: convert them with `save_pretrained` of transformers."
            )
        for shard in sorted(shards, key=str):
            self.read(shard)
        return self.read(index)
