"""The decoder of Llama, Mistral, Qwen2 and Qwen3."""

import functools
import itertools
import math
import os
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

import popxl
from popxl import Tensor, ops
from popxl_models._attention import Span, View
from popxl_models._config import MLP, QKV, Config
from popxl_models._export import export
from popxl_models._files import ModelFiles
from popxl_models._layers import Adapter, Linear
from popxl_models._rotary import Turns
from popxl_models._settings import InputError
from popxl_models._weights import Weights

Adapters = list[dict[str, Adapter]]  # For each layer, by the name of the projection.


class Block(NamedTuple):
    """The weights of one layer."""

    attention_norm: Tensor
    qkv: Linear
    head_norms: list[Tensor]  # Of the queries and of the keys, if the model has them.
    out: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear


@popxl.function(recompute=True)
def gated(gate: Tensor, up: Tensor) -> Tensor:
    """SwiGLU. Keeping its sigmoid for the gradient would add a quarter to a layer's memory."""
    return ops.silu(gate) * up


@popxl.function
def layer(
    x: Tensor,
    w: Block,
    adapters: dict[str, Adapter],
    turns: Turns,
    view: View,
    cache: list[popxl.TensorByRef],
    config: Config,
    dtype: popxl.dtype,
) -> Tensor:
    """Return the residual stream after one layer. All layers call this one graph."""

    def norm(t: Tensor, weight: Tensor) -> Tensor:
        return ops.rms_norm(t, weight, config.rms_norm_eps)

    def by_head(t: Tensor) -> Tensor:
        return t.reshape((*x.shape[:2], -1, config.head_dim)).transpose((0, 2, 1, 3))

    query, key, value = map(by_head, w.qkv(norm(x, w.attention_norm), adapters))
    if w.head_norms:
        query, key = map(norm, (query, key), w.head_norms)
    query, key, value = (
        ops.cast(t, dtype) for t in (turns.rotate(query), turns.rotate(key), value)
    )
    attended = view.attend(query, key, value, cache)
    x = x + w.out(ops.cast(attended, popxl.float32), adapters)[0]

    gate, up = w.gate_up(norm(x, w.mlp_norm), adapters)
    return x + w.down(gated(gate, up), adapters)[0]


class Decoder:
    """A pretrained model as variables of the current Ir, which `load` fills.

    The variables have their names in the model's files. The residual stream and the logits are
    float32, whatever the type of the weights.

    Args:
        source: A folder, a name on the Hugging Face hub, or their `ModelFiles`.
        dtype: Of the matrices, their operands and the attention: float32, bfloat16 or float16, by
            name or as a `popxl.dtype`. The default is the type of the stored matrices.
        quantize: `"int8"` or `"int4"` holds the matrices in that many bits.
        split: Whether the replicas share out one model. Otherwise each runs all of it.
        remote: Whether the layers' weights lie in remote buffers, and one loop goes over them. A
            CPU then compiles and loads only one layer, but a GPU reads them from the host's memory.
        progress: Whether to show on the standard error that the weights are being quantised.

    Attributes:
        config: The model's `Config`.
        files: Its `ModelFiles`.
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | ModelFiles,
        dtype: str | popxl.dtype | None = None,
        quantize: str | None = None,
        split: bool = False,
        remote: bool = False,
        progress: bool = False,
    ) -> None:
        self.files = source if isinstance(source, ModelFiles) else ModelFiles(source)
        c = self.config = Config.read(self.files)
        w = self._weights = Weights(self.files, c, dtype, quantize, split, remote, progress)
        self._embedding, self._head = w.tables()
        self._blocks = [self._block(f"model.layers.{i}") for i in range(c.num_hidden_layers)]
        self._last_norm = w.vector("model.norm.weight", c.hidden_size)
        w.check()

        self.dtype, self.vocab_size, self.remote = w.dtype, c.vocab_size, remote
        self.cache_shape = len(self._blocks), c.num_key_value_heads // w.parts("k_proj"), c.head_dim

    def _block(self, prefix: str) -> Block:
        c, w = self.config, self._weights
        attention, mlp, width = f"{prefix}.self_attn", f"{prefix}.mlp", c.hidden_size
        queries, keys = c.num_attention_heads * c.head_dim, c.num_key_value_heads * c.head_dim
        units = c.intermediate_size
        return Block(
            w.vector(f"{prefix}.input_layernorm.weight", width),
            w.linear(attention, width, q_proj=queries, k_proj=keys, v_proj=keys),
            [w.vector(f"{attention}.{x}_norm.weight", c.head_dim) for x in "qk" if c.norms_heads],
            w.linear(attention, queries, o_proj=width),
            w.vector(f"{prefix}.post_attention_layernorm.weight", width),
            w.linear(mlp, width, gate_proj=units, up_proj=units),
            w.linear(mlp, units, down_proj=width),
        )

    def hidden(
        self, tokens: Tensor, span: Span | None = None, adapters: Adapters | None = None
    ) -> Tensor:
        """Return the last layer's features, for `tokens` of shape (sequences, length).

        Args:
            tokens: Whole numbers.
            span: Where they lie. By default they are the start of each text, with no cache.
            adapters: A nest like that of `new_adapters`.
        """
        span, c = span or Span(tokens.shape[1]), self.config
        x, turns = self._embedding(tokens), c.rotary.at(span.positions)

        def apply(view: View, x: Tensor, i: Any) -> tuple[Tensor, None]:
            w = self._weights.loaded(self._blocks[0], i) if self.remote else self._blocks[i]
            with span.cache(i) as cache:
                own = adapters[i] if adapters else {}
                return layer(x, w, own, turns, view, cache, c, self.dtype), None

        for window, alike in itertools.groupby(range(len(c.windows)), c.windows.__getitem__):
            step = functools.partial(apply, span.view(window))
            if self.remote:
                x, _ = ops.scan(step, x, np.array([*alike], np.int32))
            else:
                for i in alike:
                    x, _ = step(x, i)
        return ops.rms_norm(x, self._last_norm, c.rms_norm_eps)

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the scores of the next token, for each row of `hidden`."""
        return self._head(hidden)

    def load(self, session: popxl.Session) -> None:
        """Fill the variables from the model's files. Do it before entering the Session."""
        self._weights.load(session)

    def new_adapters(
        self, rank: int = 8, targets: Collection[str] = ("q_proj", "v_proj"), seed: int = 0
    ) -> Adapters:
        """Add the float32 variables of a LoRA, and return a dict of them for each layer.

        Each of the projections `targets` gets a pair `(a, b)`, and then adds `x @ a @ b` to its
        result. `a` starts as the weight of a new linear layer does in PyTorch, and `b` as zeros.
        """
        known, random = (*QKV, "o_proj", *MLP), np.random.default_rng(seed)
        if rank < 1 or not targets or not set(targets) <= set(known):
            raise InputError(
                f"Adapters need a rank from 1 and some targets among {', '.join(known)}, not "
                f"{rank} and {targets}."
            )
        if self._weights.is_split or self.remote:
            raise InputError(
                "Adapters need the whole model on each replica. Leave `split` and `remote` out."
            )

        def adapter(layer: int, target: str) -> Adapter:
            name = _projection(layer, target)
            outputs, inputs = self.files.tensors[f"{name}.weight"].shape
            a = random.uniform(-1, 1, (inputs, rank)) / math.sqrt(inputs)
            b = np.zeros((rank, outputs))
            return popxl.variable(a, name=f"{name}.lora_a"), popxl.variable(
                b, name=f"{name}.lora_b"
            )

        layers = range(len(self._blocks))
        return [{x: adapter(i, x) for x in known if x in targets} for i in layers]

    def export(
        self, folder: str | os.PathLike[str], session: popxl.Session, adapters: Adapters
    ) -> None:
        """Write the stored model with `adapters` merged in, for `load` and for `transformers`."""
        data: dict[Any, np.ndarray] = session.get_tensors_data(
            t for own in adapters for pair in own.values() for t in pair
        )
        factors: Mapping[str, tuple[np.ndarray, np.ndarray]] = {
            f"{_projection(i, target)}.weight": (data[a], data[b])
            for i, own in enumerate(adapters)
            for target, (a, b) in own.items()
        }
        export(self.files, folder, factors)


def _projection(layer: int, name: str) -> str:
    return f"model.layers.{layer}.{'mlp' if name in MLP else 'self_attn'}.{name}"
