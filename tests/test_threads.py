"""Building graphs from several threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import popxl
from popxl import ops
from tests.programs import store


def test_two_threads_build_an_ir_each_at_the_same_time():
    in_step = threading.Barrier(2, timeout=30)

    def build(number):
        ir = popxl.Ir()
        with popxl.name_scope(f"s{number}"), ir.main_graph, popxl.ipu(number), popxl.in_sequence():
            x = popxl.variable(number + 1, name="x")
            for _ in range(3):
                in_step.wait()
                ops.add_(x, x)
            stream = store(x)
            in_step.wait()
        with popxl.Session(ir) as session:
            return x.name, x.ipu, session.run()[stream]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(build, [0, 1])) == [("s0/x", 0, 8), ("s1/x", 1, 16)]


def test_a_helper_thread_adds_to_the_one_graph_that_is_open():
    ir = popxl.Ir()
    with ThreadPoolExecutor(1) as pool:
        with ir.main_graph, popxl.name_scope("outer"):
            x = pool.submit(popxl.variable, 1, name="x").result()
        assert (x.ir, x.name) == (ir, "outer/x")
        with pytest.raises(RuntimeError, match="No graph is current"):
            pool.submit(popxl.gcg).result()


def test_a_thread_that_has_left_its_own_graph_does_not_fall_into_another():
    def build_and_forget_to_enter():
        with popxl.Ir().main_graph:
            pass
        popxl.variable(1)

    with popxl.Ir().main_graph, ThreadPoolExecutor(1) as pool:
        with pytest.raises(RuntimeError, match="No graph is current"):
            pool.submit(build_and_forget_to_enter).result()
        assert popxl.gcg().variables == ()
