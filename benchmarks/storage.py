"""Weights and caches in remote buffers: a Llama's speed and memory, and what a transfer costs."""

import argparse
import shutil
import tempfile
import time

import numpy as np

import popxl
from benchmarks import __main__ as bench
from benchmarks import llama, model_files
from benchmarks.measure import in_fresh_process, time_steps
from benchmarks.rows import Contender, pair
from popxl import ops
from popxl._base import memory_limits

LAYERS, WIDTH, WRITES = 8, 4096, 256


def timed(ir, result):
    with ir.main_graph:
        ops.host_store(stream := popxl.d2h_stream(result.shape, result.dtype), result)
    with popxl.Session(ir, "cpu") as session:
        return time_steps(lambda: session.run()[stream].max())


def products(is_remote):
    """Pass one row through matrices that the replicas share."""
    ir, part = popxl.Ir(llama.REPLICAS), WIDTH // llama.REPLICAS
    own = {"replica_grouping": ir.replica_grouping(group_size=1)}
    w = np.resize(llama.BLOCK, (llama.REPLICAS, part, WIDTH))

    def layer(x, w):
        return ops.collectives.replicated_all_reduce(x[:, :part] @ w)

    with ir.main_graph, popxl.in_sequence():
        x = popxl.variable(np.ones((1, WIDTH), np.float16))
        if is_remote:
            table, first = popxl.remote_buffer(w.shape[1:], x.dtype, LAYERS), popxl.constant(0)
            for i in range(LAYERS):
                popxl.remote_variable(w, table, i, **own)
            body = ir.create_graph(
                lambda x, i: (layer(x, ops.remote_load(table, i)), i + 1), x, first
            )
            x, _ = ops.repeat(body, LAYERS, x, first)
        else:
            for _ in range(LAYERS):
                x = layer(x, popxl.variable(w, **own))
    return timed(ir, x)


def row_writes(rows):
    """Load an entry of so many rows, write one of them and store it, in a loop."""
    ir = popxl.Ir()

    def write(i, row):
        entry = ops.remote_load(table, i % LAYERS)
        ops.dynamic_update_(entry, (i // LAYERS).reshape((1,)), row, [0], [1], False)
        ops.remote_store(table, i % LAYERS, entry)
        return i + 1

    with ir.main_graph, popxl.in_sequence():
        table = popxl.remote_buffer((rows, WIDTH), popxl.float16, LAYERS)
        operands = popxl.constant(0), popxl.variable(llama.BLOCK[None, :WIDTH])
        ops.repeat(ir.create_graph(write, *operands), WRITES, *operands)
        written = ops.remote_load(table, 1)[1]
    return timed(ir, written)


def bandwidth():
    """Time the BLAS, on all cores, as it multiplies a vector by 1 GB. The best pass counts."""
    matrix, times = np.ones((1 << 16, 1 << 12), np.float32), []
    for _ in range(20):
        start = time.perf_counter()
        matrix @ matrix[0]
        times.append(time.perf_counter() - start)
    return {"bytes_per_second": matrix.nbytes / min(times)}


ROWS = [
    pair(
        "products",
        f"One row times {LAYERS} float16 matrices of width {WIDTH}, on {llama.REPLICAS} replicas",
        ("loaded in a loop", "storage.products", {"is_remote": True}),
        ("plain variables", "storage.products", {"is_remote": False}),
        1.1,
    ),
    pair(
        "row-writes",
        f"Load an entry, write a row and store it, {WRITES} times",
        ("entries of 32 MB", "storage.row_writes", {"rows": 4096}),
        ("of 0.5 MB", "storage.row_writes", {"rows": 64}),
        1.5,
    ),
]


def print_llama(c, sources, rounds):
    size, arguments = c.bytes(), c._asdict()
    model_files.BUILD.mkdir(parents=True, exist_ok=True)
    room = dict.fromkeys(["ram", "transformers"], memory_limits.free_bytes())
    room["files"] = shutil.disk_usage(model_files.BUILD).free
    if short := [source for source in sources if room[source] < 1.2 * size]:
        raise SystemExit(f"There is no room for {size / 1e9:.1f} GB of weights in {short[0]!r}.")
    with tempfile.TemporaryDirectory(dir=model_files.BUILD) as folder:
        if "files" in sources:
            in_fresh_process("llama.write_files", folder=folder, **arguments)
        contenders = {
            "ram": Contender("popxl, from RAM", "llama.in_popxl", arguments),
            "files": Contender(
                "popxl, from files", "llama.in_popxl", arguments | {"folder": folder}
            ),
            "transformers": Contender("transformers", "llama.in_transformers", arguments),
        }
        speeds = [in_fresh_process("storage.bandwidth")]
        samples = dict(
            zip(sources, bench.measure([contenders[x] for x in sources], rounds), strict=True)
        )
        speeds.append(in_fresh_process("storage.bandwidth"))
    speed = max(each["bytes_per_second"] for each in speeds)
    print(f"\n{c.layers} layers: {size / 1e9:.2f} GB. Memory is read at {speed / 1e9:.1f} GB/s.\n")
    print("| Llama | A token | Of transformers' (target 0.7) | Of the bandwidth, at best", end=" ")
    print("| Anonymous memory over the weights | Peak memory over the weights |")
    print("|---" * 6 + "|")
    for source, own in samples.items():
        seconds, peer = bench.median(own, "seconds"), samples.get("transformers")
        fastest = min(each["fastest"] for each in own)
        cells = [
            contenders[source].label,
            f"{seconds * 1e3:.0f} ms, at best {fastest * 1e3:.0f}",
            f"{seconds / bench.median(peer, 'seconds'):.2f}" if peer else "",
            f"{c.bytes(without='embedding') / fastest / speed:.0%}",
            *(
                f"{bench.median(own, key) * 2**20 / size:.3f}" if key in own[0] else ""
                for key in ("anonymous_mb", "total_mb")
            ),
        ]
        print("|", " | ".join(cells), "|")


def main():
    parts = [*(row.name for row in ROWS), *(sources := ["ram", "files", "transformers"])]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.storage", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; else all")
    parser.add_argument("--layers", type=int, default=4, help="of the Llama; that of 7B has 32")
    parser.add_argument("--rounds", type=int, default=3, help="processes for each contender")
    args = parser.parse_args()
    if unknown := [part for part in args.parts if part not in parts]:
        parser.error(f"there is no part {unknown[0]!r}; choose from {', '.join(parts)}")
    wanted = args.parts or parts
    if rows := [row for row in ROWS if row.name in wanted]:
        print(bench.HEADER)
    for row in rows:
        bench.print_row(row, args.rounds)
    if sources := [source for source in sources if source in wanted]:
        print_llama(llama.Config(args.layers), sources, args.rounds)


if __name__ == "__main__":
    main()
