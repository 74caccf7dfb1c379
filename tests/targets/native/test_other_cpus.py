"""Kernels for CPUs that the tests do not run on: other instructions, and many more cores."""

import math

import numpy as np
import pytest

from popxl import ops
from popxl.targets.cpu.native import library, pool, tasks
from tests.programs import run
from tests.targets.native.kinds import CPUS, KINDS, generating_for, trace
from tests.values.helpers import gradients_of

pytestmark = pytest.mark.on_a_cpu

THREADS = 64
ELF_MACHINES = {"x86_64": 62, "aarch64": 183}


def assert_is_for(cpu, code):
    machine = ELF_MACHINES[cpu.triple.partition("-")[0]]
    assert (code[:4], int.from_bytes(code[18:20], "little")) == (b"\x7fELF", machine)


@pytest.mark.long
@pytest.mark.parametrize("cpu", CPUS.values(), ids=CPUS)
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_kernel_compiles(cpu, kind):
    with generating_for(cpu) as objects:
        for name in trace(kind, objects):
            assert_is_for(cpu, objects[name])


@pytest.mark.parametrize("cpu", CPUS.values(), ids=CPUS)
def test_the_pool_compiles(cpu):
    assert_is_for(cpu, library.compiled(pool.write_pool, cpu))


@pytest.mark.parametrize("kind", KINDS)
def test_a_large_kernel_keeps_64_threads_busy_to_the_end(monkeypatch, kind):
    def count_tasks(write, target):
        return write is pool.write_pool or max(stage.tasks for stage in write.args[1])

    monkeypatch.setattr(tasks, "threads", lambda: THREADS)
    monkeypatch.setattr(library, "compiled", count_tasks)
    with generating_for(CPUS["avx512"]) as counts:
        for count in map(counts.get, trace(kind, counts)):
            assert count >= 0.75 * THREADS * math.ceil(count / THREADS) > 0


def test_the_pieces_of_a_length_are_even():
    for length, parts, multiple in np.random.default_rng(0).integers(1, [9999, 600, 65], (999, 3)):
        piece = tasks.part(length, parts, multiple)
        assert piece % multiple == 0 and piece - multiple < length / parts <= piece


@pytest.mark.long
def test_no_bit_depends_on_the_number_of_threads(monkeypatch):
    rng = np.random.default_rng(0)
    shapes = (100, 1500), (1500, 1500), (2, 300, 64)
    arrays = [rng.normal(size=shape).astype(np.float16) for shape in shapes]

    def build(x, w, heads):
        products = x[:1] @ w, x[:3] @ w.T, x @ w
        return *products, *gradients_of(lambda x: ops.attention(x, x, x, is_causal=True), heads)

    results = []
    for threads in 1, THREADS:
        monkeypatch.setattr(tasks, "threads", lambda threads=threads: threads)
        results.append([y.tobytes() for y in run(build, *arrays)])
    assert results[0] == results[1]
