"""What the tests of the GPU target share: a way to run it on a CPU, and some programs."""

import dataclasses

import numpy as np

import popxl
from popxl import ops
from popxl.runtime import entry_points
from popxl.targets import GPU
from tests.programs import load, store

FLOAT8 = (popxl.float8_143, popxl.float8_152)
REPLICAS, ENTRIES, WIDTH = 4, 7, 3

# XLA's CPU compiler takes the GPU's program, but not its options.
GPU_ON_A_CPU = dataclasses.replace(GPU, shares_host_memory=True, xla_options=lambda main: {})


def use_target(monkeypatch, target):
    monkeypatch.setattr(entry_points, "target_for", lambda platform, allow_tf32: target)


def use_the_gpu_target(monkeypatch, request):
    """With `--gpu` it is in use anyway. Otherwise the CPU runs its programs."""
    if not request.config.getoption("--gpu"):
        use_target(monkeypatch, GPU_ON_A_CPU)


def program(build, *arrays, replicas=1):
    """Return the Ir that streams in tensors like `arrays`, and streams out what `build` returns."""
    ir = popxl.Ir(replicas)
    with ir.main_graph, popxl.in_sequence():
        results = build(*(load(np.asarray(array))[1] for array in arrays))
        for t in [results] if isinstance(results, popxl.Tensor) else results:
            store(t)
    return ir


class Bump:
    """Each replica adds its `offset + 1` to that entry twice, unless it is 0. Entry 2 is saved."""

    def __init__(self):
        self.ir = ir = popxl.Ir(REPLICAS)
        with ir.main_graph, popxl.in_sequence():
            buffer, fixed = (popxl.remote_buffer((WIDTH,), popxl.int32, ENTRIES) for _ in "ab")
            self.saved = popxl.remote_variable(
                np.full(WIDTH, 10), buffer, 2, retrieval_mode="all_replicas"
            )
            popxl.remote_variable(np.arange(WIDTH), fixed, 1)

            def bump(offset):
                ops.remote_store(buffer, offset, ops.remote_load(buffer, offset) + offset + 1)

            self.offsets, offset = load(np.int32(0))
            bumping, idle = ir.create_graph(bump, offset), ir.create_graph(lambda: None)

            def maybe_bump(offset):
                ops.conditional(ops.cast(offset, popxl.bool), bumping, idle, [offset])

            ops.repeat(ir.create_graph(maybe_bump, offset), 2, offset)
            self.own = store(ops.remote_load(buffer, offset) + ops.remote_load(fixed, offset))
