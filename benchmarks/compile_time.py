"""Making a Session for programs that are large in one respect."""

import time

import jax
import numpy as np

import popxl
from benchmarks.measure import memory_mb
from popxl import ops


def _session_for(build):
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        result = build()
        ops.host_store(popxl.d2h_stream(result.shape, result.dtype), result)
    jax.devices()
    before, start = memory_mb("VmRSS"), time.perf_counter()
    popxl.Session(ir, "cpu")
    return {"seconds": time.perf_counter() - start, "added_mb": memory_mb() - before}


def variables(count):
    """Update each of `count` variables."""

    def build():
        step = popxl.variable(np.ones(16, np.float32))
        for _ in range(count):
            ops.add_(popxl.variable(np.zeros(16, np.float32)), step)
        return step

    return _session_for(build)


def remote_transfers(count):
    """Load, change and store each of the `count` entries of a remote buffer."""

    def build():
        buffer = popxl.remote_buffer((256,), popxl.float32, count)
        total = popxl.variable(np.ones(256, np.float32))
        for entry in range(count):
            total = total + ops.remote_load(buffer, entry)
            ops.remote_store(buffer, entry, total)
        return total

    return _session_for(build)


def softmax_of(kind):
    """Take the softmax of a "constant" or a "variable" of 4 MB."""
    table = np.random.default_rng(0).standard_normal((1024, 1024), np.float32)
    return _session_for(lambda: ops.softmax(getattr(popxl, kind)(table), 1))
