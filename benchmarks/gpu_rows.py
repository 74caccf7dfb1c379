"""The comparisons that are made when there is a GPU, at sizes that fill an H100."""

from benchmarks.rows import Contender, Row, pair


def gpt(sequences, length):
    sizes = {"sequences": sequences, "length": length}
    return Row(
        f"gpu-gpt-{length}",
        f"GPU: training step of a GPT, bfloat16, {sequences} x {length} tokens",
        [
            Contender("popxl", "gpu_gpt.in_popxl", sizes),
            Contender("JAX with cuDNN attention", "gpu_gpt.in_jax", sizes, 0.9),
            Contender("PyTorch eager", "gpu_gpt.in_torch", sizes),
            Contender("torch.compile", "gpu_gpt.in_torch", sizes | {"compiled": True}, 0.9),
        ],
    )


def to_the_host(way):
    return Row(
        f"gpu-{way}",
        f"GPU: {way} of 256 MB",
        [
            Contender("popxl", "gpu.to_the_host", {"way": way}),
            Contender("the link", "gpu.to_the_host_in_jax", {"is_pinned": True}),
            Contender("`np.asarray`", "gpu.to_the_host_in_jax", {"is_pinned": False}, 1.0),
        ],
    )


GPU_ROWS = [
    gpt(8, 1024),
    gpt(1, 8192),
    Row(
        "gpu-decoding",
        "GPU: one token from a model of 1.2 billion weights, bfloat16",
        [
            Contender("popxl", "gpu_decoding.in_popxl", {}),
            Contender("JAX", "gpu_decoding.in_jax", {}),
            Contender("reading the weights and the cache", "gpu_decoding.reading", {}, 2.0),
        ],
    ),
    pair(
        "gpu-float8",
        "GPU: eight products, 8192 square",
        ("float8", "gpu.products", {"dtype": "float8_143"}),
        ("float16", "gpu.products", {"dtype": "float16"}),
        1.1,
    ),
    pair(
        "gpu-tf32",
        "GPU: eight float32 products, 8192 square",
        ("`allow_tf32`", "gpu.products", {"dtype": "float32", "allow_tf32": True}),
        ("exact", "gpu.products", {"dtype": "float32"}),
        None,
    ),
    pair(
        "gpu-remote",
        "GPU: 16 layers of 128 MB",
        ("from a remote buffer", "gpu.layers", {"is_remote": True}),
        ("resident", "gpu.layers", {"is_remote": False}),
        1.15,
    ),
    to_the_host("output"),
    to_the_host("download"),
]


def tiny(row):
    """Return `row` at a size that checks its code and its results, and measures nothing."""
    contenders = [
        each._replace(arguments=each.arguments | {"tiny": True}, target=None)
        for each in row.contenders
        if not each.arguments.get("compiled")
    ]
    return row._replace(title=f"{row.title} (shrunk)", contenders=contenders)


def without_torch(row):
    return row._replace(contenders=[c for c in row.contenders if "torch" not in c.function])
