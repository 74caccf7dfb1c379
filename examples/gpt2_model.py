"""GPT-2 for `gpt2.py` and `gpt2_finetune.py`: its files, and the model split over replicas."""

import json
import math
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import popxl
from popxl import ops
from popxl.ops import collectives
from popxl_models import InputError, ModelFiles, Span, Tokenizer

DEFAULT_MODEL = "openai-community/gpt2"

EMBEDDING, HEAD = "wte.weight", "lm_head.weight"

# What `transformers` assumes where config.json is silent, and the other names that it accepts.
DEFAULTS = {"vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12}
DEFAULTS |= {"activation_function": "gelu_new", "layer_norm_epsilon": 1e-5}
DEFAULTS |= {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False}
DEFAULTS |= {"tie_word_embeddings": True}
ALIASES = {"hidden_size": "n_embd", "max_position_embeddings": "n_positions"}
ALIASES |= {"num_attention_heads": "n_head", "num_hidden_layers": "n_layer"}

ACTIVATIONS = dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], ops.gelu)
ACTIVATIONS |= {"gelu": ops.geluerf, "relu": ops.relu, "silu": ops.swish, "swish": ops.swish}

# The axis along which a weight is split, by the end of its name. Other weights stay whole.
SPLIT_AXES = {EMBEDDING: 0, HEAD: 0, "c_proj.weight": 0} | dict.fromkeys(
    ["c_attn.weight", "c_attn.bias", "c_fc.weight", "c_fc.bias"], -1
)


@dataclass
class Pretrained:
    """A model as Hugging Face stores it."""

    config: dict
    files: ModelFiles
    tokenizer: Tokenizer
    weights: dict[str, np.ndarray]
    companions: dict[str, bytes] = field(default_factory=dict)

    def __post_init__(self):
        aliased = {
            name: self.config[alias] for alias, name in ALIASES.items() if alias in self.config
        }
        self.config = DEFAULTS | self.config | aliased

    @classmethod
    def load(cls, source):
        """Read the model in the folder `source`, or download the one of that name."""
        files = ModelFiles(source)
        model = cls(files.config(["gpt2"]), files, Tokenizer(files), {}, files.companions())
        if (activation := model.config["activation_function"]) not in [*ACTIVATIONS]:
            raise InputError(
                f"'{source}' has activation_function={activation!r} in its config.json. Choose a "
                f"model with one of {', '.join(ACTIVATIONS)}."
            )
        for key, default in DEFAULTS.items():
            if type(model.config[key]) not in (type(default), int):
                raise InputError(
                    f"'{source}' has {key}={model.config[key]!r} in its config.json, but needs a "
                    f"value like {json.dumps(default)}."
                )
        model.weights = read_weights(files, model.config)
        model.config["tie_word_embeddings"] = HEAD not in model.weights
        return model

    def save(self, folder):
        """Write a folder that `load` and `transformers` can read."""
        Path(folder, "config.json").write_text(json.dumps(self.config | {"dtype": "float32"}))
        for name, content in self.companions.items():
            Path(folder, name).write_bytes(content)
        save_file(self.weights, Path(folder, "model.safetensors"), metadata={"format": "pt"})


def read_weights(files, config):
    """Return the weights in float32. They include a head only if it is not the embedding."""
    prefix = "transformer." * any(name.startswith("transformer.") for name in files.tensors)
    embedding, head = files.tables(prefix + EMBEDDING, HEAD, config["tie_word_embeddings"])
    stored = {name.removeprefix(prefix): tensor for name, tensor in files.tensors.items()}
    if embedding == HEAD:
        stored[EMBEDDING] = stored[HEAD]
    names = weight_names(config["n_layer"]) + [HEAD] * (head != embedding)
    where = f"{files.checkpoint.name} of '{files.source}'"
    if missing := [name for name in names if name not in stored]:
        raise InputError(f"{where} lacks {', '.join(missing[:4])}.")
    for name, key in (EMBEDDING, "vocab_size"), (HEAD, "vocab_size"), ("wpe.weight", "n_positions"):
        if name in names and stored[name].shape != (config[key], config["n_embd"]):
            raise InputError(
                f"{where} has {name} of shape {stored[name].shape}, but config.json has "
                f"{key}={config[key]} and n_embd={config['n_embd']}. Make them agree."
            )
    return {name: stored[name][...].astype(np.float32, copy=False) for name in names}


def weight_names(depth):
    block = ["ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"]
    layers = [*(f"h.{i}.{layer}" for i in range(depth) for layer in block), "ln_f"]
    return [EMBEDDING, "wpe.weight", *(f"{x}.{y}" for x in layers for y in ("weight", "bias"))]


def split_axis(name):
    return next((axis for end, axis in SPLIT_AXES.items() if name.endswith(end)), None)


def owned_indices(name, size, parts):
    """Return a row for each part: its indices on the split axis, rounded up to equal parts."""
    sections = 3 if "c_attn" in name else 1  # Queries, keys and values lie side by side.
    indices = np.arange(size + -size % parts).reshape(sections, parts, -1)
    return indices.swapaxes(0, 1).reshape(parts, -1)


class GPT2:
    """The model in the current Ir, split over each `parts` consecutive replicas.

    Each of them holds some of the attention heads, of the MLP's units and of the vocabulary.
    It is a `popxl_models.Network`. For a gradient, the methods take the weights as a dict `w`.
    """

    def __init__(self, pretrained, parts):
        self.config, self.pretrained, self.parts = pretrained.config, pretrained, parts
        heads = self.config["n_head"]
        if heads % parts:
            counts = ", ".join(str(n) for n in range(1, heads + 1) if heads % n == 0)
            raise InputError(f"{heads} heads cannot be split over {parts} replicas. Use {counts}.")
        self.heads, self.head_size = heads // parts, self.config["n_embd"] // heads
        self.group = popxl.gir().replica_grouping(group_size=parts)
        self.weights = {name: self._variable(name) for name in pretrained.weights}
        self.vocab_size, self.dtype, self.remote = self.config["vocab_size"], popxl.float32, False
        self.cache_shape = self.config["n_layer"], self.heads, self.head_size

    def _variable(self, name):
        array, axis = self.pretrained.weights[name], split_axis(name)
        if axis is None or self.parts == 1:
            return popxl.variable(array, name=name)
        if padding := -array.shape[axis] % self.parts:
            array = np.insert(array, [array.shape[axis]] * padding, 0, axis)
        rows = owned_indices(name, array.shape[axis], self.parts)
        parts = np.stack([array.take(row, axis) for row in rows])
        return popxl.variable(parts, name=name, replica_grouping=self.group.transpose())

    def trained(self, session):
        """Return the model with the weights that `session` has now, joined again."""
        weights = {}
        for name, variable in self.weights.items():
            array, axis = session.get_tensor_data(variable), split_axis(name)
            if axis is not None and self.parts > 1:
                size = self.pretrained.weights[name].shape[axis]
                order = owned_indices(name, size, self.parts).argsort(axis=None)
                array = np.concatenate(array, axis).take(order[:size], axis)
            weights[name] = array
        return replace(self.pretrained, weights=weights)

    def load(self, session):
        """Do nothing: the variables were made with their values."""

    def hidden(self, tokens, span=None, w=None):
        """Return the features of `tokens` (sequences, length). With no `span`, at position 0."""
        span, w = span or Span(tokens.shape[1]), w or self.weights
        activation = ACTIVATIONS[self.config["activation_function"]]

        # A token in another replica's part of the vocabulary is out of range, which gives zeros.
        first = ops.replica_index(self.group) * w[EMBEDDING].shape[0]
        x = self._sum(ops.gather(w[EMBEDDING], tokens - first, zero_OOR=True))
        x = x + ops.gather(w["wpe.weight"], span.positions)
        for i in range(self.config["n_layer"]):
            qkv = self._widen(w, f"h.{i}.attn.c_attn", self._norm(w, f"h.{i}.ln_1", x))
            q, k, v = map(self._by_head, ops.split(qkv, 3, axis=2))
            with span.cache(i) as cache:
                attended = span.view().attend(q, k, v, cache, 1 / self._score_divisor(i))
            x = x + self._narrow(w, f"h.{i}.attn.c_proj", attended)

            units = self._widen(w, f"h.{i}.mlp.c_fc", self._norm(w, f"h.{i}.ln_2", x))
            x = x + self._narrow(w, f"h.{i}.mlp.c_proj", activation(units))
        return self._norm(w, "ln_f", x)

    def logits(self, hidden, w=None):
        """Return the scores of the whole vocabulary, for each row of `hidden`."""
        w = w or self.weights
        own = hidden @ w.get(HEAD, w[EMBEDDING]).T
        padded = collectives.replicated_all_gather(own, axis=1, group=self.group)
        return padded[:, : self.config["vocab_size"]]

    def _score_divisor(self, layer):
        divisor = math.sqrt(self.head_size) if self.config["scale_attn_weights"] else 1
        return divisor * (layer + 1 if self.config["scale_attn_by_inverse_layer_idx"] else 1)

    def _by_head(self, t):
        return t.reshape((*t.shape[:2], self.heads, self.head_size)).transpose((0, 2, 1, 3))

    def _widen(self, w, layer, x):
        """A linear layer split by columns: each replica computes its own outputs."""
        return x @ w[f"{layer}.weight"] + w[f"{layer}.bias"]

    def _narrow(self, w, layer, x):
        """A linear layer split by rows: each replica computes one term of every output."""
        return self._sum(x @ w[f"{layer}.weight"]) + w[f"{layer}.bias"]

    def _norm(self, w, layer, x):
        epsilon = self.config["layer_norm_epsilon"]
        return ops.layer_norm(x, w[f"{layer}.weight"], w[f"{layer}.bias"], epsilon, flatten=False)

    def _sum(self, t):
        return collectives.replicated_all_reduce(t, group=self.group)
