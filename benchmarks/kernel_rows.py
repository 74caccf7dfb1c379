"""The comparisons that hold the CPU's kernels, and the time to compile large programs."""

from benchmarks.rows import Contender, Row, pair


def against_dtype(name, title, function, dtype, other, target, **arguments):
    first, second = ((each, function, arguments | {"dtype": each}) for each in (dtype, other))
    return pair(name, title, first, second, target)


def against_torch(name, title, prefix, target, **arguments):
    ours, theirs = (f"{prefix}in_{framework}" for framework in ("popxl", "torch"))
    return pair(
        name, title, ("popxl", ours, arguments), ("PyTorch eager", theirs, arguments), target
    )


def decoding(dtype, rows=1, transposed=False):
    name = f"decode-{dtype}" + f"-{rows}" * (rows > 1) + "-transposed" * transposed
    tokens = "one token" if rows == 1 else f"{rows} tokens at once"
    title = f"Decoding {tokens}" + ", weights transposed" * transposed
    arguments = {"rows": rows, "transposed": transposed}
    return against_dtype(name, title, "kernels.decode", dtype, "float32", 1.0, **arguments)


def row_writes(dtype):
    title = "Writing rows of a large variable"
    return against_dtype(f"write-{dtype}", title, "kernels.write_rows", dtype, "float16", 1.5)


def selection(op, dtype):
    title = f"`{op}` on a vocabulary, {dtype}"
    return against_torch(f"{op}-{dtype}", title, "kernels.select_", 3, op=op, dtype=dtype)


def model(name, title, target, **arguments):
    return [
        against_torch(name, f"{title}, inference", "models.", target, **arguments),
        against_torch(
            f"{name}-train", f"{title}, training step", "models.", target, train=True, **arguments
        ),
    ]


def training(model, title, dtype):
    name, title = f"{model}-train-{dtype}", f"{title}, training step, {dtype}"
    return against_torch(name, title, "models.", 0.8, model=model, dtype=dtype, train=True, batch=4)


def against_engines(model, title, dtype, batch):
    arguments = {"model": model, "batch": batch}
    contenders = [
        Contender("popxl", "models.in_popxl", arguments | {"dtype": dtype}),
        Contender("OpenVINO", "engines.in_openvino", arguments | {"dtype": dtype}, 1.0),
        Contender("ONNX Runtime", "engines.in_onnxruntime", arguments, 1.0),
    ]
    name, title = f"{model}-{dtype}-{batch}", f"{title} inference, {dtype}, batch {batch}"
    return Row(name, title, contenders if dtype == "float32" else contenders[:2])


def four_bits(dim, direction):
    first = "four bits", "kernels.one_row", {"dim": dim}
    title = f"One row times `LinearGQ`'s weights, in groups {direction}"
    return pair(
        f"four-bits-{direction.split()[-1]}", title, first, ("float16", *first[1:2], {}), 0.4
    )


def saturation(model):
    arguments = {"model": model, "dtype": "float16", "train": True}
    saturating, plain = (
        (f'"{device}"', "models.in_popxl", arguments | {"device": device})
        for device in ("ipu_hw", "cpu")
    )
    return pair(f"saturation-{model}", f"float16 {model}, training step", saturating, plain, 1.05)


def growth(name, what, function, count):
    large, small = ((f"{n:,}", function, {"count": n}) for n in (count, count // 10))
    return pair(name, f"`Session(...)` for many {what}", large, small, 12)


MOBILENET = "mobilenet", "MobileNetV2"
KERNEL_ROWS = [
    *(
        against_engines(*model, dtype, batch)
        for model in (("resnet50", "ResNet-50"), MOBILENET, ("bert", "BERT-base"))
        for dtype in ("float32", "bfloat16")
        for batch in (1, 8)
    ),
    four_bits(0, "of inputs"),
    four_bits(-1, "of outputs"),
    pair(
        "one-query",
        "One query against a half-filled cache of 2048",
        ("attention", "kernels.one_query", {}),
        ("reading the filled part", "kernels.filled_part", {}),
        1.3,
    ),
    decoding("float16"),
    decoding("bfloat16"),
    decoding("float16", transposed=True),
    decoding("bfloat16", transposed=True),
    decoding("float16", rows=4),
    decoding("float16", rows=4, transposed=True),
    *model(
        "layers-bfloat16", "bfloat16 transformer layers", 1.0, model="transformer", dtype="bfloat16"
    ),
    against_dtype(
        "layers-float16-train",
        "Transformer layers, training step",
        "models.in_popxl",
        "float16",
        "float32",
        1.15,
        model="transformer",
        train=True,
    ),
    saturation("transformer"),
    saturation("resnet"),
    against_torch("resnet", "ResNet-18, inference", "models.", 0.9, model="resnet"),
    *(
        training(*model, dtype)
        for model in (("resnet", "ResNet-18"), MOBILENET)
        for dtype in ("float32", "bfloat16")
    ),
    *(
        selection(op, dtype)
        for op in ("topk", "median", "cumsum", "argmax")
        for dtype in ("float32", "float16", "bfloat16", "float64")
    ),
    against_dtype("matmul-int8", "A square matmul", "kernels.square_matmul", "int8", "float32", 2),
    row_writes("bfloat16"),
    row_writes("float8_143"),
    growth("compile-variables", "variables", "compile_time.variables", 5000),
    growth("compile-remote", "remote loads and stores", "compile_time.remote_transfers", 800),
    pair(
        "compile-constant",
        "`Session(...)` for a softmax of 4 MB",
        *((kind, "compile_time.softmax_of", {"kind": kind}) for kind in ("constant", "variable")),
        4,
    ),
]
