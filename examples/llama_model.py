"""The Llama architecture for `chat.py`: its configuration, and the model split over replicas."""

import contextlib
import math
from dataclasses import MISSING, dataclass, fields

import numpy as np
from pretrained import InputError, read_json
from safetensors import safe_open

import popxl
from popxl import ops
from popxl.ops import collectives

# The variant that is written out below. A configuration that asks for another is refused.
ARCHITECTURE = {"hidden_act": "silu", "partial_rotary_factor": 1}

EMBEDDING, HEAD, LAST_NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"


@dataclass
class Config:
    """The part of config.json that shapes the model, with the defaults of `transformers`."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int = 0
    head_dim: int = 0
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    frequencies: np.ndarray | None = None

    @classmethod
    def read(cls, files):
        """Return the configuration of `files`, or explain why that model cannot be run."""
        stored, given = files.config("llama", ARCHITECTURE), {}
        for field in fields(cls):
            value = stored.get(field.name)
            if value is None and field.default is not MISSING:
                continue
            if type(value) not in (field.type, int) or (value <= 0 and field.type is int):
                raise InputError(f"config.json of '{files.source}' has {field.name}={value!r}.")
            given[field.name] = value
        config = cls(**given)
        config.num_key_value_heads = config.num_key_value_heads or config.num_attention_heads
        config.head_dim = config.head_dim or config.hidden_size // config.num_attention_heads
        if config.num_attention_heads % config.num_key_value_heads or config.head_dim % 2:
            raise InputError(
                f"In config.json of '{files.source}', num_key_value_heads must divide "
                "num_attention_heads, and head_dim must be even."
            )
        try:
            config.frequencies = rotary_frequencies(stored, config.head_dim)
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(f"Cannot use the rope settings of '{files.source}': {error}") from None
        return config


def rotary_frequencies(config, head_dim):
    """Return the angle by which each pair of a head's features turns from a token to the next."""
    # Version 5 of `transformers` gathered these settings under a new name.
    rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    kind = rope.get("rope_type", rope.get("type", "default"))
    base = rope.get("rope_theta", config.get("rope_theta", 10_000))
    frequencies = 1 / (float(base) ** (np.arange(0, head_dim, 2) / head_dim)).astype(np.float32)
    if kind not in ("default", "linear", "llama3"):
        raise ValueError(
            f"the type is {kind!r}, but only default, linear and llama3 are supported."
        )
    if rope.get("partial_rotary_factor", 1) != 1:
        raise ValueError("partial_rotary_factor is not supported.")
    if kind == "default":
        return frequencies
    slowed = frequencies / rope["factor"]
    if kind == "linear":
        return slowed
    # Pairs that turned often within the first training length stay as they are, and those that
    # hardly turned are slowed down.
    key = "original_max_position_embeddings"
    length = config.get(key, rope.get(key, config.get("max_position_embeddings", 2048)))
    turns = frequencies * length / (2 * math.pi)
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return (kept * frequencies + (1 - kept) * slowed).astype(np.float32)


def table_names(path, is_tied):
    """Return the names in the files at `path` of the embedding and of the head.

    A tied model shares whichever of the two is stored. If both are, it shares them only if they
    are equal: `transformers` takes a head that differs for one that was trained.
    """
    if not is_tied:
        return EMBEDDING, HEAD
    # Loading explains what is wrong with a file. Two tables are right whenever both are stored.
    with contextlib.suppress(Exception), contextlib.ExitStack() as stack:
        shards = (
            {*read_json(path)["weight_map"].values()} if path.suffix == ".json" else [path.name]
        )
        tables = {}
        for shard in shards:
            file = stack.enter_context(safe_open(path.with_name(shard), "numpy"))
            tables |= {name: file.get_slice(name) for name in {EMBEDDING, HEAD} & {*file.keys()}}
        if [*tables] == [HEAD]:
            return HEAD, HEAD
        if HEAD not in tables or _are_equal(*tables.values()):
            return EMBEDDING, EMBEDDING
    return EMBEDDING, HEAD


def _are_equal(a, b, step=1024):
    """Compare two stored matrices, `step` rows at a time so that neither is copied whole."""
    rows = a.get_shape()[0]
    blocks = (slice(start, min(start + step, rows)) for start in range(0, rows, step))
    return a.get_shape() == b.get_shape() and all(np.array_equal(a[x], b[x]) for x in blocks)


class Llama:
    """The variables of a model and of one sequence's cache, in the current Ir.

    The replicas share out the key heads, the MLP's units and the vocabulary. Where their number
    does not divide one of those, each replica holds that whole.
    """

    def __init__(self, config, path, dtype, context):
        self.config, self.path, self.dtype, self.context = config, path, dtype, context
        replicas = popxl.gir().replication_factor
        sizes = config.num_key_value_heads, config.intermediate_size, config.vocab_size
        self.head_parts, self.unit_parts, self.vocabulary_parts = (
            1 if size % replicas else replicas for size in sizes
        )
        self.split_axes = {}

        table = (config.vocab_size, config.hidden_size), 0, self.vocabulary_parts
        embedding, head = table_names(path, config.tie_word_embeddings)
        self.embedding = self._weight(embedding, *table)
        self.head = self.embedding if head == embedding else self._weight(head, *table)
        self.last_norm = self._weight(LAST_NORM, (config.hidden_size,))
        self.layers = [self._layer_variables(i) for i in range(config.num_hidden_layers)]

    def _weight(self, name, shape, axis=None, parts=1):
        """Add zeros for `load` to fill, with a part of `axis` on each replica if it has several."""
        grouping = None
        if axis is not None and parts > 1:
            self.split_axes[name] = axis
            grouping = popxl.gir().replica_grouping(group_size=1)
            shape = (parts, *shape[:axis], shape[axis] // parts, *shape[axis + 1 :])
        zeros = np.zeros(shape, self.dtype.as_numpy())
        return popxl.variable(zeros, name=name, replica_grouping=grouping)

    def _layer_variables(self, index):
        """Return the keys and the values of one layer's cache, and a dict of its weights."""
        c, prefix = self.config, f"model.layers.{index}"
        width, units = c.hidden_size, c.intermediate_size
        queries, keys = c.num_attention_heads * c.head_dim, c.num_key_value_heads * c.head_dim
        # Each has the shape (outputs, inputs), and is split along one of those axes.
        attention = {"q": ((queries, width), 0), "k": ((keys, width), 0), "v": ((keys, width), 0)}
        attention["o"] = (width, queries), 1
        mlp = {"gate": ((units, width), 0), "up": ((units, width), 0), "down": ((width, units), 1)}

        w = {}
        for norm in "input_layernorm", "post_attention_layernorm":
            w[norm] = self._weight(f"{prefix}.{norm}.weight", (width,))
        for block, projections, parts, has_bias in [
            ("self_attn", attention, self.head_parts, c.attention_bias),
            ("mlp", mlp, self.unit_parts, c.mlp_bias),
        ]:
            for key, (shape, axis) in projections.items():
                name = f"{prefix}.{block}.{key}_proj"
                w[key] = self._weight(f"{name}.weight", shape, axis, parts)
                if has_bias:
                    bias_axis = 0 if axis == 0 else None
                    w[f"{key}_bias"] = self._weight(f"{name}.bias", shape[:1], bias_axis, parts)

        shape = (c.num_key_value_heads // self.head_parts, self.context, c.head_dim)
        empty = np.zeros(shape, self.dtype.as_numpy())
        return [popxl.variable(empty, name=f"cache.{index}.{x}") for x in ("keys", "values")], w

    def load(self, session):
        """Fill the weights from Hugging Face's files, which may hold any float type."""

        def rename(name):
            is_derived = name.endswith("inv_freq") or (name == HEAD and self.head.name != HEAD)
            return None if is_derived else name

        try:
            missing, unused = session.load_variables(
                self.path, strict=False, rename=rename, convert=True, split_axes=self.split_axes
            )
        except ValueError as error:
            raise InputError(str(error)) from None
        lacking = [name for name in missing if name.startswith(("model.", HEAD))]
        for names, problem in (lacking, "lacks"), ([*filter(rename, unused)], "also has"):
            if names:
                raise InputError(
                    f"{self.path} does not fit its config.json: it {problem} {', '.join(names[:3])}"
                    + (f" and {len(names) - 3} more." if len(names) > 3 else ".")
                )

    def hidden(self, tokens, start, window=None):
        """Add `tokens` to the cache from position `start` on, and return a row for each.

        With a `window`, each sees only that many positions, the last of which is its own.
        """
        positions = (popxl.constant(np.arange(len(tokens))) + start).reshape((-1, 1))
        known = popxl.constant(np.arange(self.context))
        is_seen = ops.less_equal(known, positions)
        if window:
            is_seen = is_seen & ops.greater(known, positions - window)
        angles = ops.cast(positions, popxl.float32) * self.config.frequencies
        cos, sin = (f(angles).reshape((len(tokens), 1, 1, -1)) for f in (ops.cos, ops.sin))
        shared = start, is_seen, cos, ops.concat([-sin, sin], axis=2)

        if self.vocabulary_parts > 1:
            # A token in another replica's part of the vocabulary gives zeros.
            tokens = tokens - ops.replica_index() * len(self.embedding)
        x = self._sum(ops.gather(self.embedding, tokens, zero_OOR=True), self.vocabulary_parts)

        cache, w = self.layers[0]
        layer = popxl.gir().create_graph(self._layer, x, *shared, cache, **w)
        for cache, w in self.layers:
            (x,) = ops.call(layer, x, *shared, *cache, *w.values())
        return x

    def logits(self, hidden):
        """Return the float32 scores of the whole vocabulary, for one row of `hidden`."""
        own = (self._norm(hidden, self.last_norm) @ self.head.T).flatten()
        if self.vocabulary_parts > 1:
            own = collectives.replicated_all_gather(own, axis=0)
        return ops.cast(own, popxl.float32)

    @popxl.in_sequence()
    def _layer(self, x, start, is_seen, cos, sin, cache: list[popxl.TensorByRef], **w):
        def linear(name, t, parts=1):
            product = self._sum(t @ w[name].T, parts)
            return product + w[f"{name}_bias"] if f"{name}_bias" in w else product

        def by_head(t):
            return t.reshape((len(x), -1, self.config.head_dim)).transpose((1, 0, 2))

        def rotated(t):
            """Turn each feature in a head's first half together with its twin in the second."""
            halves = ops.cast(t, popxl.float32).reshape((len(x), -1, 2, self.config.head_dim // 2))
            return ops.cast(halves * cos + halves[:, :, ::-1] * sin, self.dtype)

        normed = self._norm(x, w["input_layernorm"])
        query, key, value = (linear(name, normed) for name in "qkv")
        query, key, value = map(by_head, (rotated(query), rotated(key), value))
        for stored, new in zip(cache, (key, value), strict=True):
            ops.dynamic_update_(stored, start, new, axes=[1], sizes=[len(x)], no_overlap=True)
        attended = ops.attention(query, *cache, is_seen)
        x = x + linear("o", attended.transpose((1, 0, 2)).reshape((len(x), -1)), self.head_parts)

        normed = self._norm(x, w["post_attention_layernorm"])
        units = ops.swish(linear("gate", normed)) * linear("up", normed)
        return x + linear("down", units, self.unit_parts)

    def _norm(self, x, weight):
        return ops.rms_norm(x, weight, self.config.rms_norm_eps)

    def _sum(self, term, parts):
        return collectives.replicated_all_reduce(term) if parts > 1 else term
