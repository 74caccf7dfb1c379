"""Measuring one contender, in a process of its own."""

import importlib
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

CHECKED_STEPS = 3


def time_steps(step, seconds=1.5):
    """Return the median and least time of `step`, and its first results for comparisons."""
    results = [float(step()) for _ in range(CHECKED_STEPS)]
    times, end = [], time.perf_counter() + seconds
    while len(times) < 5 or time.perf_counter() < end:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return {"seconds": statistics.median(times), "fastest": min(times), "results": results}


def check_agreement(contender, sample, first):
    """Raise unless a contender's results are those of its row's first. A limit computes none."""
    if sample.get("is_a_limit"):
        return
    compares_tokens = contender.function.startswith(("gpt2", "chat"))
    np.testing.assert_allclose(
        sample.get("results", []),
        first.get("results", []),
        rtol=sample.get("tolerance", 1e-5 if compares_tokens else 1e-3),
        err_msg=f"{contender.label} disagrees with the first of its row",
    )


def memory_mb(field="VmHWM"):
    """Return this process's peak resident memory, or with `VmRSS` its current one."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def in_fresh_process(function, **arguments):
    """Return the dict of `module.function(**arguments)`, with that process's peak memory."""
    command = [sys.executable, "-m", __name__, function, json.dumps(arguments)]
    # The other comparisons are between CPUs, also on a host that has a GPU.
    variables = os.environ | ({} if function.startswith("gpu") else {"JAX_PLATFORMS": "cpu"})
    folder = Path(__file__).parents[1]
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{function}({arguments}) failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


if __name__ == "__main__":
    module, name = sys.argv[1].split(".")
    function = getattr(importlib.import_module(f"benchmarks.{module}"), name)
    measured = function(**json.loads(sys.argv[2]))
    print(json.dumps({"peak_mb": memory_mb()} | measured))
