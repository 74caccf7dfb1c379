"""Run the comparisons, each contender in alternating fresh processes, and print a table."""

import argparse
import fnmatch
import importlib.metadata
import importlib.util
import os
import platform
import statistics

import numpy as np

from benchmarks import gpu_rows
from benchmarks.kernel_rows import KERNEL_ROWS
from benchmarks.language_rows import LANGUAGE_ROWS
from benchmarks.measure import check_agreement, in_fresh_process
from benchmarks.rows import ROWS

HEADER = "| Workload | Median, peak memory | Against | Ratio | Target |\n|---|---|---|---|---|"
# The packages that a contender needs, by a word in its function's name.
NEEDS = {
    "llama_cpp": ["llama_cpp", "gguf"],
    "onnxruntime": ["torch", "onnx", "onnxruntime"],
    "openvino": ["torch", "onnx", "openvino"],
    "torch": ["torch"],
    "transformers": ["torch"],
}


def is_installed(contender):
    needed = (name for word, names in NEEDS.items() if word in contender.function for name in names)
    return all(map(importlib.util.find_spec, needed))


def measure(contenders, rounds):
    """Return each contender's measurements. The order turns, so that drift favours none."""
    samples = [[] for _ in contenders]
    for turn in range(rounds):
        for i in np.roll(np.arange(len(contenders)), turn):
            samples[i].append(in_fresh_process(contenders[i].function, **contenders[i].arguments))
        for contender, own in zip(contenders, samples, strict=True):
            check_agreement(contender, own[-1], samples[0][-1])
    return samples


def median(samples, metric):
    return statistics.median(sample[metric] for sample in samples)


def describe(contender, samples, metric):
    if metric == "divergence":
        return f"{contender.label}: {median(samples, metric):.2g}"
    if metric != "seconds":
        return f"{contender.label}: {median(samples, metric):.0f} MB"
    seconds = median(samples, metric)
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{contender.label}: {seconds * scale:.3g} {unit}, {median(samples, 'peak_mb'):.0f} MB"


def print_row(row, rounds):
    contenders = list(filter(is_installed, row.contenders))
    if len(contenders) < 2:
        print(f"| {row.title} | skipped: its peer is not installed | | | |")
        return
    ours, *others = measure(contenders, rounds)
    first = f"{row.title} | {describe(contenders[0], ours, row.metric)}"
    for contender, samples in zip(contenders[1:], others, strict=True):
        ratio = median(ours, row.metric) / median(samples, row.metric)
        target, margin, verdict = contender.target, contender.margin, ""
        if target is not None:
            is_missed = ratio > target + margin / median(samples, row.metric)
            verdict = f"{target}" + f", plus {margin}" * bool(margin) + ", **missed**" * is_missed
        print(
            f"| {first} | {describe(contender, samples, row.metric)} | {ratio:.2f} | {verdict} |",
            flush=True,
        )
        first = " | "


def rows_for_the_gpu(wanted, is_tiny):
    """Return the GPU rows among `wanted`, or all of them, that this host can run."""
    rows = [row for row in gpu_rows.GPU_ROWS if row.name in wanted or not wanted]
    if is_tiny or not rows:
        return list(map(gpu_rows.tiny, rows))
    gpu = in_fresh_process("gpu.find")
    if not gpu["name"]:
        if wanted:
            raise SystemExit(f"The row {rows[0].name} needs a GPU. Pass --tiny to check it here.")
        return []
    print(f"GPU: {gpu['name']}" + ", which PyTorch cannot use" * (not gpu["has_torch"]))
    return rows if gpu["has_torch"] else list(map(gpu_rows.without_torch, rows))


def main():
    names = [row.name for row in (*gpu_rows.GPU_ROWS, *ROWS, *KERNEL_ROWS, *LANGUAGE_ROWS)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(names)}, or patterns; else all")
    parser.add_argument("--rounds", type=int, default=3, help="processes for each contender")
    parser.add_argument("--tiny", action="store_true", help="shrink the GPU rows, for any device")
    args = parser.parse_args()
    if unknown := [name for name in args.rows if not fnmatch.filter(names, name)]:
        parser.error(f"there is no row {unknown[0]!r}; choose from {', '.join(names)}")
    args.rows = [name for pattern in args.rows for name in fnmatch.filter(names, pattern)]

    on_the_gpu = rows_for_the_gpu(args.rows, args.tiny)
    gflops = in_fresh_process("overheads.matmul_speed")["gflops"]
    print(
        f"Python {platform.python_version()}, jax {importlib.metadata.version('jax')}, "
        f"{os.cpu_count()} cores, float32 matmul at {gflops:.0f} GFLOP/s\n"
    )
    print(HEADER)
    for row in (*on_the_gpu, *ROWS, *KERNEL_ROWS, *LANGUAGE_ROWS):
        if row.name in (args.rows or names):
            print_row(row, args.rounds)


if __name__ == "__main__":
    main()
