"""Check popxl on this host's GPU: first values, then speed. Nothing is installed or downloaded.

Every check runs in a process of its own, so one that crashes or hangs ends only itself. Each result
goes to the report as it comes. Paste that into a bug report.
"""

import argparse
import contextlib
import importlib.metadata
import json
import os
import platform
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import numpy as np

from benchmarks import gpu_rows
from benchmarks.measure import check_agreement

ROOT = Path(__file__).parents[1]
QUICK = ["-m", "not long"]
# Arguments for pytest. Those that matter most come first, since time may run out.
TESTS = [
    ["tests/targets/test_gpu.py"],
    ["tests/targets/test_gpu_attention.py"],
    ["tests/values/test_rewrites.py", "tests/values/test_between_ops.py", *QUICK],
    ["tests/targets/test_gpu_prefetch.py"],
    ["tests/values/test_inside_ops.py", "tests/values/test_removed_nan.py", *QUICK],
    ["tests/values/test_saturation.py", "tests/values/test_ordering.py", *QUICK],
    ["tests/examples/test_digits.py", "tests/test_parallel_training.py", *QUICK],
    ["tests/lowering/test_limits.py", *QUICK],
    ["tests/ops/test_table.py", *QUICK],
]
PACKAGES = (
    "jax jaxlib jax-cuda12-plugin jax-cuda13-plugin nvidia-cudnn-cu12 nvidia-cudnn-cu13 torch"
)
# The shares of the time: for all the tests, and the most for any one process.
FOR_TESTS, FOR_ONE = 0.4, 0.25
QUOTED_LINES = 25


class Report:
    def __init__(self, path):
        self.file, self.failures = path.open("w", encoding="utf-8"), 0

    def write(self, line, failure=None):
        """Add a line. `failure` is the output of a process, whose end is quoted below it."""
        if failure is not None:
            self.failures += 1
        if failure:
            quoted = [each[:200] for each in failure.strip().splitlines()[-QUOTED_LINES:]]
            line += "".join(f"\n  {each}" for each in ("```", *quoted, "```"))
        for file in (self.file, sys.stdout):
            print(line, file=file, flush=True)


def in_a_process(arguments, seconds):
    """Run Python. Return what went wrong, if anything, then its output and its errors."""
    paths = [ROOT, ROOT / "compat", *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | dict(os.environ)
    variables |= {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PYTHONUNBUFFERED": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "errors": "replace"}
    command, problem = [sys.executable, "-m", *arguments], None
    with subprocess.Popen(command, cwd=ROOT, env=variables, process_group=0, **pipes) as process:
        try:
            process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            problem = f"stopped after {seconds:.0f} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        output, errors = process.communicate()
    if process.returncode and not problem:
        is_a_crash = process.returncode < 0
        problem = f"crashed ({signal.strsignal(-process.returncode)})" if is_a_crash else "failed"
    return problem, output, errors


def measured(function, arguments, seconds):
    """Return what went wrong and its text, or None and the measurement."""
    command = ["benchmarks.measure", function, json.dumps(arguments)]
    problem, output, errors = in_a_process(command, seconds)
    return (problem, errors) if problem else (None, json.loads(output.splitlines()[-1]))


def describe_host(report):
    versions = [f"Python {platform.python_version()}"]
    for name in PACKAGES.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{name} {importlib.metadata.version(name)}")
    report.write(f"# popxl on a GPU\n\n- {', '.join(versions)}, on {platform.platform()}")
    for command in (
        "git describe --always --dirty",
        "nvidia-smi --query-gpu=name,driver_version,memory.total --format=csv,noheader",
    ):
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            text = subprocess.check_output(command.split(), cwd=ROOT, text=True, timeout=20)
            report.write(f"- `{command.split()[0]}`: {'; '.join(text.splitlines())}")
    if flags := os.environ.get("XLA_FLAGS"):
        report.write(f"- `XLA_FLAGS={flags}`")


def check_values(report, groups, options, seconds_left):
    def run(group):
        if (seconds := seconds_left()) <= 0:
            return None
        return in_a_process(["pytest", "-v", "--tb=line", "-rfE", *options, *group], seconds)

    report.write("\n## Values\n")
    pool = ThreadPoolExecutor(min(max((os.cpu_count() or 1) // 2, 1), 6))
    try:
        running = {pool.submit(run, group): group for group in groups}
        for done in as_completed(running):
            name = ", ".join(Path(each).stem for each in running[done] if each.endswith(".py"))
            if done.result() is None:
                report.write(f"- {name}: no time was left")
            else:
                report_tests(report, name, *done.result())
    finally:
        pool.shutdown(cancel_futures=True)


def report_tests(report, name, problem, output, errors):
    started = re.findall(r"^(\S+::.*?) (PASSED|FAILED|ERROR|SKIPPED|XFAIL|$)", output, re.MULTILINE)
    outcomes = [outcome.lower() for _, outcome in started if outcome]
    counts = [f"{outcomes.count(each)} {each}" for each in dict.fromkeys(outcomes)]
    line = f"- {name}: {', '.join(counts) or 'no test ran'}"
    if not problem:
        report.write(line)
    elif problem == "failed":
        report.write(f"{line}, **failed**", output + errors)
    else:
        failed = [
            f"{outcome} {test}" for test, outcome in started if outcome in ("FAILED", "ERROR")
        ]
        where = f" in `{started[-1][0]}`" if started else ""
        report.write(
            f"{line}, **{problem}**{where}", "\n".join([*errors.splitlines()[:15], *failed])
        )


def check_speed(report, rows, seconds_left):
    report.write("\n## Speed\n\nOne process each. A ratio is the row's first time over this one.\n")
    turns = [(row, contender) for row in rows for contender in row.contenders]
    firsts = {}
    # PyTorch is slow to start and to compile, so it gets the time that is left.
    for row, contender in sorted(turns, key=lambda turn: "torch" in turn[1].function):
        line = f"- {row.name}, {contender.label}: "
        if (seconds := seconds_left()) <= 0:
            report.write(f"{line}no time was left")
            continue
        problem, sample = measured(contender.function, contender.arguments, seconds)
        if problem:
            report.write(f"{line}**{problem}**", sample)
            continue
        line += f"{sample['seconds'] * 1e3:.3g} ms"
        if contender is row.contenders[0]:
            firsts[row.name] = sample
        elif first := firsts.get(row.name):
            line += f", ratio {first['seconds'] / sample['seconds']:.2f}"
            line += f" (the goal is {contender.target})" * (contender.target is not None)
        try:
            assert np.isfinite(sample.get("results", [])).all(), sample["results"]
            check_agreement(contender, sample, firsts.get(row.name, sample))
        except AssertionError as error:
            report.write(f"{line}, **wrong results**", str(error))
        else:
            report.write(line)


def main(argv=None):
    """Return 0 if all that ran has passed. A goal that is missed is no failure."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--minutes", type=float, default=10, help="the time for all of it")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"), help="where to write")
    parser.add_argument("--tiny", action="store_true", help="do a little of it, on any device")
    args = parser.parse_args(argv)
    if not 0 < args.minutes < np.inf:
        parser.error("--minutes must be above 0")
    start, total = time.monotonic(), args.minutes * 60

    def seconds_until(share):
        return lambda: min(start + share * total - time.monotonic(), FOR_ONE * total)

    try:
        report = Report(args.report)
    except OSError as error:
        parser.error(f"cannot write the report: {error}")
    with report.file:
        describe_host(report)
        if args.tiny:
            groups, options, rows = TESTS[:1], QUICK, list(map(gpu_rows.tiny, gpu_rows.GPU_ROWS))
        else:
            groups, options, rows = TESTS, ["--gpu"], gpu_rows.GPU_ROWS
        problem, gpu = measured("gpu.find", {}, max(FOR_ONE * total, 60))
        if problem or not (gpu["name"] or args.tiny):
            advice = 'Install `".[cuda]"` for this Python, or pass `--tiny`.'
            report.write(
                f"\n**JAX finds no GPU** in {sys.executable}. {advice}", gpu if problem else ""
            )
            return 1
        if args.tiny:
            report.write("- `--tiny`: the sizes are shrunk, so the times measure nothing")
        if not gpu["has_torch"]:
            rows = list(map(gpu_rows.without_torch, rows))
        check_values(report, groups, options, seconds_until(FOR_TESTS))
        check_speed(report, rows, seconds_until(1))
        report.write(f"\n{report.failures} failures in {time.monotonic() - start:.0f} s.")
    print(f"The report is {args.report}.")
    return int(report.failures > 0)


if __name__ == "__main__":
    sys.exit(main())
