"""A float16 Llama with random weights, written as Graphcore's is, and the same in `transformers`.

Four replicas share each matrix. One graph runs in a loop over the layers, and loads that layer's
weights and caches from remote buffers. A token attends to the whole cache, under a mask.
"""

import itertools
import math
import zlib
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import popxl
import popxl_addons as addons
from benchmarks.measure import memory_mb, time_steps
from popxl import float16, float32, ops
from popxl_addons.layers import Embedding, Linear
from popxl_addons.ops.replicated_all_reduce_TP import replicated_all_reduce
from popxl_addons.ops.rotary_pos_embed import rotary_pos_embed, trig_table_constants

REPLICAS, EPSILON = 4, 1e-6
# A prime, so that no two rows of a matrix that is tiled with it are alike.
BLOCK = np.random.default_rng(0).normal(0, 0.02, 100_003).astype(np.float16)


class Config(NamedTuple):
    """By default, that of Llama 2 7B."""

    layers: int = 32
    width: int = 4096
    hidden: int = 11008
    heads: int = 32
    vocabulary: int = 32000
    context: int = 1024

    @property
    def head(self):
        return self.width // self.heads

    @property
    def matrices(self):
        """The shape of each replica's part of each matrix, by its variable's name."""
        width, hidden, words = (n // REPLICAS for n in (self.width, self.hidden, self.vocabulary))
        layer = {"qkv": (self.width, 3 * width), "output": (width, self.width)}
        layer |= {"gate": (self.width, hidden), "up": (self.width, hidden)}
        layer |= {"down": (hidden, self.width)}
        shapes = {f"{i}.{key}": shape for i in range(self.layers) for key, shape in layer.items()}
        return shapes | {"embedding": (words, self.width), "head.scores": (self.width, words)}

    def bytes(self, without=None):
        sizes = (math.prod(shape) for name, shape in self.matrices.items() if name != without)
        return 2 * REPLICAS * sum(sizes)

    def weights(self, name):
        """Return a matrix, with a part for each replica."""
        start = zlib.crc32(name.encode()) % len(BLOCK)
        return np.resize(np.roll(BLOCK, start), (REPLICAS, *self.matrices[name]))


class RmsNorm(addons.Module):
    def build(self, x):
        weight = self.add_variable_input("weight", partial(np.ones, x.shape[-1]), x.dtype)
        wide = ops.cast(x, float32)
        wide = wide / ops.sqrt(ops.mean(wide * wide, -1, keepdims=True) + EPSILON)
        return weight * ops.cast(wide, x.dtype)


def sharded(columns):
    return Linear(columns, bias=False, replica_grouping=popxl.gir().replica_grouping(group_size=1))


class Layer(addons.Module):
    def __init__(self, c):
        super().__init__()
        self.c, self.first_norm, self.second_norm = c, RmsNorm(), RmsNorm()
        self.qkv, self.output = sharded(3 * c.width // REPLICAS), sharded(c.width)
        self.gate, self.up = sharded(c.hidden // REPLICAS), sharded(c.hidden // REPLICAS)
        self.down = sharded(c.width)

    def build(self, x, position, keys: popxl.TensorByRef, values: popxl.TensorByRef):
        attended = self.attend(self.qkv(self.first_norm(x)), position, keys, values)
        x = x + replicated_all_reduce(self.output(attended))
        normed = self.second_norm(x)
        return x + replicated_all_reduce(self.down(ops.swish(self.gate(normed)) * self.up(normed)))

    def attend(self, qkv, position, keys, values):
        c = self.c
        query, key, value = (t.reshape((1, 1, -1, c.head)) for t in ops.split(qkv, 3, axis=-1))
        tables = trig_table_constants(c.context, c.head, dtype=float16)
        sin, cos = (ops.gather(table, position) for table in tables)
        ops.dynamic_update_(keys, position, rotary_pos_embed(key, sin, cos), [1], [1], False)
        ops.dynamic_update_(values, position, value, [1], [1], False)
        query = rotary_pos_embed(query, sin, cos).transpose((0, 2, 1, 3))
        scores = query @ keys.transpose((0, 2, 3, 1)) * c.head**-0.5
        is_later = ops.greater(popxl.constant(np.arange(c.context), popxl.int32), position)
        shares = ops.softmax(scores - 1e4 * ops.cast(is_later, float16), -1)
        return (shares @ values.transpose((0, 2, 1, 3))).reshape((1, -1))


class Head(addons.Module):
    def __init__(self, c):
        super().__init__()
        self.norm, self.scores = RmsNorm(), sharded(c.vocabulary // REPLICAS)

    def build(self, x):
        return ops.collectives.replicated_all_gather(self.scores(self.norm(x)))


def build(c, folder):
    """Return the Ir, its streams and its matrices. These are the files in `folder`, or zeros."""
    ir, matrices = popxl.Ir(REPLICAS), {}

    def in_remote_buffers(factories, names):
        buffers = addons.named_variable_buffers(factories, len(names), shard_over_dict=False)
        for (entry, name), (key, factory) in itertools.product(
            enumerate(names), factories.to_dict().items()
        ):
            is_a_matrix = len(factory.shape) == 2
            options = {"empty": True, "memmap_dir": folder, "read_only_if_exists": True}
            full_name = f"{name}.{key}".removesuffix(".weight")
            variable = factory.create_remote_tensor(
                buffers[key], entry, full_name, **(options if is_a_matrix else {})
            )
            matrices.update({full_name: variable} if is_a_matrix else {})
        return buffers

    def loading(module, names, *specs):
        """Return a function that calls `module` with the weights in one entry."""
        factories, graph = module.create_graph(*specs)
        load, keys = addons.load_remote_graph(in_remote_buffers(factories, names))
        return lambda entry, *inputs: graph.bind(
            addons.NamedTensors.pack(keys, load.call(entry))
        ).call(*inputs)[0]

    with ir.main_graph, popxl.in_sequence():
        inputs = [popxl.h2d_stream((1,), popxl.int32) for _ in range(2)]
        (word, position), first = map(ops.host_load, inputs), popxl.constant(0)
        embedding = Embedding(float16, c.vocabulary, c.width, 0, ir.replica_grouping(group_size=1))
        x = replicated_all_reduce(loading(embedding, ["embedding"], word)(first, word))

        cache = popxl.TensorSpec((1, c.context, c.heads // REPLICAS, c.head), float16)
        caches = [popxl.remote_buffer(cache.shape, float16, c.layers) for _ in range(2)]
        layer = loading(Layer(c), [*map(str, range(c.layers))], x, position, cache, cache)

        def next_layer(x, number, position):
            loaded = [ops.remote_load(buffer, number) for buffer in caches]
            x = layer(number, x, position, *loaded)
            for buffer, updated in zip(caches, loaded, strict=True):
                ops.remote_store(buffer, number, updated)
            return x, number + 1

        x, _ = ops.repeat(
            ir.create_graph(next_layer, x, first, position), c.layers, x, first, position
        )
        output = addons.host_store(loading(Head(c), ["head"], x)(first, x))
    return ir, inputs, output, matrices


def write_files(folder, **config):
    c = Config(**config)
    for name in c.matrices:
        c.weights(name).tofile(Path(folder, f"{name}.npy"))
    return {}


def time_tokens(c, scores_after):
    """Time the tokens of a fixed text. The highest scores of the first ones are compared."""
    positions = itertools.cycle(range(c.context))

    def step():
        position = next(positions)
        return scores_after((7919 * position + 1) % c.vocabulary, position).max()

    return time_steps(step, seconds=max(3, c.layers / 2)) | {"tolerance": 0.01}


def in_popxl(folder=None, **config):
    """The memory is what the process takes beyond its imports: at its peak, and in the end."""
    c, before = Config(**config), {field: memory_mb(field) for field in ("VmRSS", "RssAnon")}
    ir, (words, positions), output, matrices = build(c, folder)
    offsets = Embedding.get_offsets(c.vocabulary, REPLICAS)[:, None].astype(np.int32)

    def scores_after(word, position):
        return session.run({words: word - offsets, positions: 0 * offsets + position})[output][0]

    session = popxl.Session(ir, "cpu")
    # The largest come first, so that the array which each is written from adds little to the peak.
    for name, variable in [] if folder else sorted(matrices.items(), key=lambda x: -x[1].nelms):
        session.write_variable_data(variable, c.weights(name))
    with session:
        return time_tokens(c, scores_after) | {
            "anonymous_mb": memory_mb("RssAnon") - before["RssAnon"],
            "total_mb": memory_mb() - before["VmRSS"],
        }


def in_transformers(**config):
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig

    c = Config(**config)
    settings = LlamaConfig(
        vocab_size=c.vocabulary,
        hidden_size=c.width,
        intermediate_size=c.hidden,
        num_hidden_layers=c.layers,
        num_attention_heads=c.heads,
        rms_norm_eps=EPSILON,
    )
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(settings, dtype=torch.float16)
    model.model.rotary_emb = type(model.model.rotary_emb)(settings)
    model.load_state_dict(dict(state_for_transformers(c)), assign=True)
    cache = DynamicCache()

    def scores_after(word, position):
        if not position:
            cache.reset()
        return model(torch.tensor([[word]]), past_key_values=cache).logits

    with torch.inference_mode():
        return time_tokens(c, scores_after)


def state_for_transformers(c):
    import torch

    def parts(name):
        return torch.from_numpy(c.weights(name))

    def by_columns(parts):
        return parts.mT.reshape(-1, c.width)

    def in_halves(matrix):
        """It turns a feature with that half a head further on, and the add-ons with the next."""
        return matrix.reshape(c.heads, -1, 2, c.width).transpose(1, 2).reshape(-1, c.width)

    ones = torch.ones(c.width, dtype=torch.float16)
    yield "model.embed_tokens.weight", parts("embedding").reshape(-1, c.width)
    yield "model.norm.weight", ones
    yield "lm_head.weight", by_columns(parts("head.scores"))
    for i in range(c.layers):
        query, key, value = map(by_columns, parts(f"{i}.qkv").chunk(3, -1))
        layer = {
            "input_layernorm": ones,
            "self_attn.q_proj": in_halves(query),
            "self_attn.k_proj": in_halves(key),
            "self_attn.v_proj": value,
            "self_attn.o_proj": parts(f"{i}.output").flatten(0, 1).T,
            "post_attention_layernorm": ones,
            "mlp.gate_proj": by_columns(parts(f"{i}.gate")),
            "mlp.up_proj": by_columns(parts(f"{i}.up")),
            "mlp.down_proj": parts(f"{i}.down").flatten(0, 1).T,
        }
        yield from (
            (f"model.layers.{i}.{name}.weight", w.contiguous()) for name, w in layer.items()
        )
