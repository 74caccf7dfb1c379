"""Loops and branches write a cache where it lies, even for replicas that disagree."""

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.ops import collectives
from tests.lowering.helpers import graph_of, scratch_bytes
from tests.programs import load, store


def read(cache, at):
    return ops.sum(ops.dynamic_slice(cache, at, [1], [8], True))


def append(cache: popxl.TensorByRef, at):
    row = collectives.replicated_all_reduce(ops.dynamic_slice(cache, at - 1, [1], [1], True) + 1)
    ops.dynamic_update_(cache, at, row, [1], [1], True)
    ops.add_(ops.slice_(cache, 0, 1, axis=1), popxl.constant(1.0))
    return read(cache, at)


def branch(cache: popxl.TensorByRef, at, otherwise=read):
    sides = graph_of(append, cache, at), graph_of(otherwise, cache, at)
    return ops.conditional(
        ops.greater(at % 3, 0), *sides, [cache, at], [cache, at], allow_by_ref=True
    )[0]


def loop(cache, at, body=append):
    def step(go_on, at, total, cache: popxl.TensorByRef):
        return ops.greater(at, 1), at - 1, total + body(cache, at)

    arguments = popxl.constant(True), at, popxl.constant(0.0), cache
    return ops.repeat_while(graph_of(step, *arguments), *arguments)[2]


PROGRAMS = {
    "loop": loop,
    "one side writes": branch,
    "both sides write": lambda cache, at: branch(cache, at, append),
    "branch in a loop": lambda cache, at: loop(cache, at, branch),
}


@pytest.mark.parametrize(
    ("replicas", "devices"), [(2, 1), *(pytest.param(n, n, marks=pytest.mark.long) for n in (1, 2))]
)
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_cache_that_is_passed_by_reference_is_not_copied(program, replicas, devices):
    ir, content = popxl.Ir(replicas), np.zeros((4, 4096, 64), np.float32)
    with ir.main_graph, popxl.in_sequence():
        store(PROGRAMS[program](popxl.variable(content), load(np.int32(0))[1]))
    assert scratch_bytes(ir, devices) < content.nbytes / 50
