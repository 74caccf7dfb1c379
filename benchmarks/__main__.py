"""Run the comparisons, each contender in alternating fresh processes, and print a table."""

import argparse
import importlib.metadata
import importlib.util
import os
import platform
import statistics

import numpy as np

from benchmarks.measure import in_fresh_process
from benchmarks.rows import ROWS


def is_installed(contender):
    needs_torch = "torch" in contender.function or "transformers" in contender.function
    return not needs_torch or importlib.util.find_spec("torch") is not None


def measure(contenders, rounds):
    """Return each contender's measurements. The order turns, so that drift favours none."""
    samples = [[] for _ in contenders]
    for turn in range(rounds):
        for i in np.roll(np.arange(len(contenders)), turn):
            samples[i].append(in_fresh_process(contenders[i].function, **contenders[i].arguments))
        for contender, own in zip(contenders, samples, strict=True):
            np.testing.assert_allclose(
                own[-1].get("results", []),
                samples[0][-1].get("results", []),
                rtol=1e-5 if contender.function.startswith(("gpt2", "chat")) else 1e-3,
                err_msg=f"{contender.label} and {contenders[0].label} disagree",
            )
    return samples


def median(samples, metric):
    return statistics.median(sample[metric] for sample in samples)


def describe(contender, samples, metric):
    if metric != "seconds":
        return f"{contender.label}: {median(samples, metric):.0f} MB"
    seconds = median(samples, metric)
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{contender.label}: {seconds * scale:.3g} {unit}, {median(samples, 'peak_mb'):.0f} MB"


def print_row(row, rounds):
    contenders = list(filter(is_installed, row.contenders))
    if len(contenders) < 2:
        print(f"| {row.title} | skipped: needs PyTorch | | | |")
        return
    ours, *others = measure(contenders, rounds)
    first = f"{row.title} | {describe(contenders[0], ours, row.metric)}"
    for contender, samples in zip(contenders[1:], others, strict=True):
        ratio = median(ours, row.metric) / median(samples, row.metric)
        target = contender.target
        verdict = "" if target is None else f"{target}" + (", **missed**" * (ratio > target))
        print(
            f"| {first} | {describe(contender, samples, row.metric)} | {ratio:.2f} | {verdict} |",
            flush=True,
        )
        first = " | "


def main():
    names = [row.name for row in ROWS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(names)}; by default, all")
    parser.add_argument("--rounds", type=int, default=3, help="processes for each contender")
    args = parser.parse_args()
    if unknown := [name for name in args.rows if name not in names]:
        parser.error(f"there is no row {unknown[0]!r}; choose from {', '.join(names)}")

    gflops = in_fresh_process("overheads.matmul_speed")["gflops"]
    print(
        f"Python {platform.python_version()}, jax {importlib.metadata.version('jax')}, "
        f"{os.cpu_count()} cores, float32 matmul at {gflops:.0f} GFLOP/s\n"
    )
    print("| Workload | Median, peak memory | Against | Ratio | Target |\n|---|---|---|---|---|")
    for row in ROWS:
        if row.name in (args.rows or names):
            print_row(row, args.rounds)


if __name__ == "__main__":
    main()
