"""Helpers that start jobs of real processes, which talk over loopback."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
POPRUN = [sys.executable, "-m", "popxl.runtime.distributed.poprun"]
TRAINING = [sys.executable, Path(__file__).with_name("training_job.py")]
PATIENCE = 90

SUMMING = """
import os, sys, time
import numpy as np
import popdist, popxl
from tests.programs import load, store

rank, ir = popdist.getInstanceIndex(), popxl.Ir("popdist")
with ir.main_graph:
    stream, x = load(np.int32(0))
    total = store(popxl.ops.collectives.replicated_all_reduce(x))
with popxl.Session(ir) as session:
    found = session.run({stream: np.int32(10**rank)})[total]
    print(f"total {found} {os.getpid()}", flush=True)
    while sys.argv[1] == "forever":
        session.run({stream: np.int32(0)})
time.sleep(rank / 2)  # Instance 0 is done first, and the others must not notice.
"""


@contextlib.contextmanager
def started(command, **variables):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    # A launcher that is killed cannot remove its temporary files.
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        subprocess.Popen(
            list(map(str, command)),
            env=os.environ
            | {"PYTHONPATH": path, "JAX_PLATFORMS": "cpu", "TMPDIR": folder}
            | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            process_group=0,
        ) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


def launch(*arguments, launcher=POPRUN, patience=PATIENCE, **variables):
    with started([*launcher, *arguments], **variables) as process:
        stdout, stderr = process.communicate(timeout=patience)
    return process.returncode, stdout, stderr


def read_until(word, process):
    """Return the next line of `process` that starts with `word`."""
    line = next((line for line in process.stdout if line.startswith(word)), None)
    assert line, process.stderr.read()
    return line


def assert_all_raise(instances, message, seconds=30, stalled=None):
    """Check that `training_job.py` ends within `seconds`, by an exception with `message`."""
    deadline = time.monotonic() + seconds
    for instance in instances:
        # `communicate` would close stdin, and so end the child that the script has forked.
        status = instance.wait(deadline - time.monotonic())
        stdout, stderr = instance.stdout.read(), instance.stderr.read()
        assert status == 1 and "cleaned up" in stdout and re.search(message, stderr), stderr
        # Only a thread that is stuck outside gloo makes a process skip them.
        assert ("ran its exit handlers" in stdout) != (instance is stalled), stdout


def pids_printed(process, count, marker):
    """Return the number that ends each of the next `count` lines with `marker`, by instance."""
    lines = (line for line in process.stdout if marker in line)
    return [int(line.split()[-1]) for line in sorted(next(lines) for _ in range(count))]


def reach_state(pids, states):
    """Return whether, within 10 s, `ps` shows one of `states` for each process that is left."""
    deadline = time.monotonic() + 10
    while time.monotonic() < deadline:
        listing = ["ps", "-o", "stat=", "-p", ",".join(map(str, pids))]
        if all(s[0] in states for s in subprocess.getoutput(" ".join(listing)).split()):
            return True
        time.sleep(0.05)
    return False


def have_ended(pids):
    return reach_state(pids, "Z")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
