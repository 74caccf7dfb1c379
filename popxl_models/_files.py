"""The files of a pretrained model, in Hugging Face's layout."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from popxl_models._hub import HubModel
from popxl_models._settings import InputError, Settings, read_bytes, read_json, refuse_others

WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"
COMPANIONS = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]
COMPANIONS += ["added_tokens.json", "chat_template.jinja", "generation_config.json"]

# The only value that is supported, for settings that any architecture may have.
MODEL_LIMITS: Settings = {
    "is_causal": True,
    "per_layer_config": {},
    "transformers_weights": WHOLE,
    **dict.fromkeys(["quantization_config", "attention_chunk_size", "kv_sharing_modes"]),
}


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a safetensors file. Index it with slices to read that part as an array.

    Attributes:
        path: The file.
        name: Its key there.
        shape: Its shape.
        dtype: The format's name for its type, such as `"BF16"`.
    """

    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str

    def __getitem__(self, slices: Any) -> np.ndarray:
        # The file is mapped while it is open, and the pages that were read count as our memory.
        with safe_open(self.path, "numpy") as file:
            return file.get_slice(self.name)[slices]

    def equals(self, other: "StoredTensor") -> bool:
        """Compare the bits of two matrices, without holding either whole."""
        rows, step = self.shape[0], 4096
        blocks = (slice(start, min(start + step, rows)) for start in range(0, rows, step))
        return (self.shape, self.dtype) == (other.shape, other.dtype) and all(
            self[x].tobytes() == other[x].tobytes() for x in blocks
        )


class ModelFiles:
    """The model in the folder `source`, or else the one of that name on the Hugging Face hub.

    A file is downloaded when it is first needed. After that the model needs no network.
    """

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self.source, self._folder = os.fspath(source), Path(os.path.expanduser(source))
        self._hub = None if self._folder.is_dir() else HubModel(self.source)
        if self._hub and self._folder.exists():
            raise InputError(f"'{self.source}' is a file. Give the folder that has config.json.")

    def __repr__(self) -> str:
        return f"ModelFiles({self.source!r})"

    def read(self, name: str, parse: Callable[[Path], Any] = Path, required: bool = True) -> Any:
        """Return `parse` of a file's path. A file that is neither there nor required is None."""
        path = self._find(name, required)
        if path is None and not required:
            return None
        try:
            if path is None:
                raise FileNotFoundError("there is no such file")
            return parse(path)
        except Exception as error:  # The libraries have no narrower class in common.
            raise InputError(f"Cannot read {name} of '{self.source}': {error}") from None

    def _find(self, name: str, required: bool) -> Path | None:
        if self._hub is None:
            return self._folder / name if os.path.lexists(self._folder / name) else None
        is_optional = not required and name not in (WHOLE, INDEX)
        try:
            return self._hub.find(name, is_optional)
        except ConnectionError:
            # Another program may have filled the cache, and not noted what the model lacks.
            if is_optional and self._cached_checkpoint():
                return None
            raise

    def _cached_checkpoint(self) -> Path | None:
        return (self._hub.cached(WHOLE) or self._hub.cached(INDEX)) if self._hub else None

    def config(self, model_types: Collection[str]) -> Settings:
        """Return config.json, unless it is of another type, or asks for what no model here does."""
        config, where = self.read("config.json", read_json), f"config.json of '{self.source}'"
        if (found := config.get("model_type")) not in [*model_types]:
            raise InputError(
                f"{where} has model_type={found!r}, which is not supported here. Choose a model "
                f"of type {', '.join(model_types)}."
            )
        refuse_others(config, MODEL_LIMITS, where, "Choose a model without it.")
        return config

    def companions(self) -> dict[str, bytes]:
        """Return the tokenizer's files and the generation settings, which a trained copy needs."""
        found = {name: self.read(name, read_bytes, required=False) for name in COMPANIONS}
        return {name: data for name, data in found.items() if data is not None}

    @cached_property
    def checkpoint(self) -> Path:
        """The file of weights, or the index of their shards."""
        if path := self._cached_checkpoint():
            return path
        for name in COMPANIONS:  # They come first, so that a model with its weights is complete.
            self._find(name, required=False)
        if path := self.read(WHOLE, required=False) or self.read(INDEX, required=False):
            return path
        raise InputError(
            f"'{self.source}' has neither {WHOLE} nor {INDEX}. Weights in other formats cannot be "
            "read: convert them with `save_pretrained` of transformers."
        )

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        """The stored weights by name. Every shard is downloaded, but none is read."""
        if self.checkpoint.name == WHOLE:
            return self.read(WHOLE, _tensors_in)
        shard_of = self.read(INDEX, _read_index)
        shards = {name: self.read(name, _tensors_in) for name in sorted({*shard_of.values()})}
        for key, name in shard_of.items():
            if key not in shards[name]:
                raise InputError(
                    f"{INDEX} of '{self.source}' puts {key} in {name}, which lacks it."
                )
        return {key: shards[name][key] for key, name in shard_of.items()}

    def tables(self, embedding: str, head: str, is_tied: bool) -> tuple[str, str]:
        """Return the names of the stored tensors to use as the embedding and as the head.

        A tied model shares whichever of the two is stored. If both are, it shares them only if they
        are equal: `transformers` takes a head that differs for one that was trained.
        """
        if is_tied and embedding not in self.tensors and head in self.tensors:
            return head, head
        if is_tied and (
            head not in self.tensors or self.tensors[head].equals(self.tensors[embedding])
        ):
            return embedding, embedding
        return embedding, head


def _tensors_in(path: Path) -> dict[str, StoredTensor]:
    with safe_open(path, "numpy") as file:
        parts = {name: file.get_slice(name) for name in [*file.keys()]}
        return {
            n: StoredTensor(path, n, (*x.get_shape(),), x.get_dtype()) for n, x in parts.items()
        }


def _read_index(path: Path) -> dict[str, str]:
    shard_of = read_json(path).get("weight_map")
    if not isinstance(shard_of, dict):
        raise ValueError('it has no "weight_map" from the names of tensors to their files')
    for key, name in shard_of.items():
        if not isinstance(name, str) or Path(name).name != name:
            raise ValueError(f"it puts {key} in {name!r}, which is no file beside it")
    return shard_of
