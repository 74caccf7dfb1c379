"""The script of a job that runs until something stops it. Its argument says what instance 0 does.

Each instance prints a line after its second run, and instance 0 another just before it fails.
"""

import atexit
import ctypes
import os
import sys
import time

import jax
import numpy as np

import popdist
import popxl
from popxl import ops
from tests.programs import load, store

RANK = popdist.getInstanceIndex()
ACT = sys.argv[1] if RANK == 0 else "nothing"
step = 0
atexit.register(print, "ran its exit handlers")


def during_a_run(x):
    if step == 2 and ACT in ("raise in a run", "stall in a run"):
        print("acting", flush=True)
        time.sleep(600) if ACT == "stall in a run" else 1 / 0
    if step == 0 and ACT == "be slow":
        time.sleep(32)  # Longer than gloo waits for a group to connect.
    return x


def between_runs():
    if ACT == "exit":
        print("acting", flush=True)
        sys.exit(3)
    if ACT == "be slow":
        ctypes.PyDLL(None).sleep(5)  # This holds the GIL.


ir = popxl.Ir("popdist")
with ir.main_graph, popxl.in_sequence():
    stream, x = load(np.int32(0))
    x = popxl.custom_op(lambda x: jax.pure_callback(during_a_run, x, x))(x)
    total = popxl.variable(0)
    total += ops.collectives.replicated_all_reduce(x)
    output = store(total)

try:
    with popxl.Session(ir, weights_to_host_on_exit=False) as session:
        if not os.fork():  # As a data loader does. It lives until the test closes our stdin.
            os.closerange(1, 3)
            os.read(0, 1)
            os._exit(0)
        while sys.argv[1] not in ("be slow", "finish") or step < 3:
            if step == 2:
                between_runs()
            found = session.run({stream: np.int32(10**RANK)})[output]
            if (step := step + 1) == 2:
                print(f"running {found}", flush=True)
        print(f"total {session.get_tensor_data(total)}")
finally:
    print("cleaned up", flush=True)
