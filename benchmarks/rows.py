"""The comparisons, and the ratio that each aims for."""

from typing import NamedTuple


class Contender(NamedTuple):
    """A function of this package, and the most that the row's first may take relative to it."""

    label: str
    function: str
    arguments: dict
    target: float | None = None
    margin: float = 0  # What the first may take beyond that, in the row's unit.


class Row(NamedTuple):
    """Contenders that compute the same results. Ratios are the first over each of the others."""

    name: str
    title: str
    contenders: list[Contender]
    metric: str = "seconds"


def training(name, title, jax, eager=None, **model):
    return Row(
        name,
        f"Training step: {title}",
        [
            Contender("popxl", "in_popxl.train", model),
            Contender("JAX", "in_jax.train", model, jax),
            Contender("PyTorch eager", "in_torch.train", model, eager),
            Contender("torch.compile", "in_torch.train", model | {"compiled": True}),
        ],
    )


def replicated(replicas, placement=None):
    arguments = {"model": "mlp", "replicas": replicas}
    return Contender("popxl", "in_popxl.train", arguments | {"placement": placement})


def pair(name, title, first, second, target, metric="seconds"):
    return Row(name, title, [Contender(*first), Contender(*second, target)], metric)


def dispatch(name, title, variables, target=None):
    arguments = {"variables": variables}
    ours, bare = ("popxl", "overheads.run_in_popxl"), ("bare jitted call", "overheads.run_in_jax")
    return pair(name, f"`Session.run`, {title}", (*ours, arguments), (*bare, arguments), target)


def remote(dtype):
    large, small = (
        (label, "overheads.remote_entries", {"megabytes": megabytes, "dtype": dtype})
        for label, megabytes in (("1 GB", 1024), ("10 MB", 10))
    )
    return pair(f"remote-{dtype}", f"Swapping remote entries, {dtype}", large, small, 1.5)


def recomputation(name, title, recomputed):
    again, kept = (
        (label, "attention.block_temporaries", {"recomputed": how})
        for label, how in (("recomputed", recomputed), ("not recomputed", None))
    )
    return pair(name, f"Temporaries of 8 blocks, recomputed {title}", again, kept, 0.5, "added_mb")


def scaling(name, what, metric):
    large, small = ((f"{n:,} ops", "startup.front_end", {"count": n}) for n in (100_000, 10_000))
    return pair(name, f"Building to functionalisation, {what}", large, small, 12, metric)


def data_and_tensor(name, what, target, metric="seconds"):
    many, one = (
        (label, "tensor_parallel.train", {"data": data, "tensor": tensor})
        for label, data, tensor in (("16 replicas", 8, 2), ("1 replica", 1, 1))
    )
    return pair(name, f"8 data x 2 tensor replicas, {what}", many, one, target, metric)


def chat(dtype):
    def row(name, what, target, metric="seconds", **arguments):
        ours, theirs = (
            (label, f"chat.in_{label}", {"dtype": dtype, **arguments})
            for label in ("popxl", "transformers")
        )
        title = f"SmolLM2-135M, {dtype}, {what}"
        return pair(f"chat-{name}-{dtype}", title, ours, theirs, target, metric)

    return [
        row("first", "first token", 0.7, token="first"),
        row("later", "each later token", 0.7, token="later"),
        row("memory", "peak memory, compiling included", 1, "peak_mb"),
    ]


def scan(name, title, **arguments):
    ours, theirs = ("popxl", "scans.in_popxl", arguments), ("`lax.scan`", "scans.in_jax", arguments)
    return pair(name, f"`ops.scan`, {title}", ours, theirs, 1.0)


SHARD_MAP = Contender("`shard_map`", "in_jax.train", {"model": "mlp", "replicas": 8})

ROWS = [
    training("mlp", "MLP", 1.0, 1.0, model="mlp"),
    training("transformer", "transformer", 1.0, 1.0, model="transformer"),
    training("conv", "conv net", 0.5, 1.0, model="conv"),
    training("conv-loop", "conv net, 4 in a loop", 0.5, 1.0, model="conv", loop=4),
    training("grouped", "grouped and depthwise", 0.5, model="grouped"),
    training("grouped-loop", "grouped and depthwise, 4 in a loop", 0.5, model="grouped", loop=4),
    Row(
        "replicas-8",
        "MLP on 8 replicas",
        [
            replicated(8),
            SHARD_MAP._replace(target=0.5),
            replicated(1)._replace(label="1 replica", target=1.25),
        ],
    ),
    Row(
        "spread-8",
        'MLP on 8 replicas, `placement="spread"`',
        [replicated(8, "spread"), SHARD_MAP._replace(target=1.05)],
    ),
    Row(
        "replicas-64",
        "MLP on 64 replicas, same total batch",
        [replicated(64), replicated(1)._replace(label="1 replica", target=1.25)],
    ),
    data_and_tensor("tensor-parallel", "time", 1.25),
    data_and_tensor("tensor-parallel-bytes", "variables", 1, "variables_mb"),
    pair(
        "attention",
        "Causal attention with its gradient, 2048 tokens, written out",
        ("popxl", "attention.in_popxl", {"tokens": 2048}),
        ("PyTorch's fused kernel", "attention.in_torch", {"tokens": 2048}),
        1.2,
    ),
    Row(
        "attention-memory",
        "Its temporaries at 4096 tokens",
        [
            Contender("popxl", "attention.temporaries", {"tokens": 4096}),
            Contender("one float32 score tensor", "attention.score_tensor", {"tokens": 4096}, 0.25),
            Contender("2048 tokens", "attention.temporaries", {"tokens": 2048}, 2.1),
        ],
        "added_mb",
    ),
    recomputation("recompute-by-hand", "by hand", "by hand"),
    recomputation("recompute-graph", "by `recompute_graph`", "graph"),
    scan("scan", "a GRU", cell="gru", with_gradient=False),
    scan("scan-gradient", "a GRU with its gradient", cell="gru", with_gradient=True),
    scan("scan-long", "a moving average with its gradient", cell="average", with_gradient=True),
    dispatch("run-tiny", "tiny model", 1),
    dispatch("run-500", "500 variables", 500, 1.5),
    remote("float32"),
    remote("float8_143"),
    pair(
        "cache-hit",
        "`Session(...)` of the transformer",
        ("cache hit", "startup.cached_popxl", {"hit": True, "with_building": False}),
        ("compiling", "startup.cached_popxl", {"hit": False, "with_building": False}),
        0.15,
    ),
    pair(
        "cache-start",
        "Building the transformer, and a cache hit",
        ("popxl", "startup.cached_popxl", {"hit": True, "with_building": True}),
        ("JAX", "startup.cached_jax", {"hit": True}),
        0.6,
    ),
    pair(
        "autodiff",
        "Building and differentiating 48 layers",
        ("popxl", "startup.differentiate_in_popxl", {"layers": 48}),
        ("`jax.make_jaxpr`", "startup.differentiate_in_jax", {"layers": 48}),
        0.5,
    ),
    scaling("scaling-time", "time", "seconds"),
    scaling("scaling-memory", "memory", "added_mb"),
    pair(
        "memory",
        "Peak memory added by 1 GB of variables",
        ("popxl", "overheads.variable_memory", {"megabytes": 1024}),
        ("two copies", "overheads.two_copies", {"megabytes": 1024}),
        1.05,
        "added_mb",
    ),
    pair(
        "gpt2",
        "GPT-2, greedy decoding",
        ("popxl", "gpt2.in_popxl", {}),
        ("transformers", "gpt2.in_transformers", {}),
        1.0,
    ),
    *chat("float32"),
    *chat("bfloat16"),
    pair(
        "chat-top-p",
        "SmolLM2-135M, bfloat16, each later token",
        ("top-p", "chat.in_popxl", {"dtype": "bfloat16", "token": "later", "temperature": 1}),
        ("greedy", "chat.in_popxl", {"dtype": "bfloat16", "token": "later"}),
        1.1,
    ),
]
