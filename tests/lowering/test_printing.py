"""Prints happen when, and as often as, the program reaches them."""

import re

import numpy as np
import pytest

import popxl
from popxl import ops
from tests.lowering.helpers import graph_of
from tests.programs import PLACEMENTS, run


def printed(capfd):
    return [
        (title, int(n)) for title, n in re.findall(r"(\w+): \[?(-?\d+)", capfd.readouterr().err)
    ]


def printer(title, x):
    return graph_of(lambda x: ops.print_tensor(x, title) + 1, x)


def test_prints_come_in_order_through_calls_and_loops(capfd):
    def build(x):
        ops.print_tensor(x * 100, "first")
        (y,) = ops.repeat(printer("loop", x), 3, x)
        ops.repeat(printer("never", x), 0, x)
        ops.call(printer("call", x), y)
        x += 10
        ops.print_tensor(x, "last")
        return x

    run(build, np.int32(1))
    loop = [("loop", n) for n in (1, 2, 3)]
    assert printed(capfd) == [("first", 100), *loop, ("call", 4), ("last", 11)]


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_each_replica_prints_in_the_branch_that_it_takes(capfd, placement):
    def build(flag, x):
        shared = popxl.constant(9)
        return ops.conditional(flag, printer("then", x), printer("else", x), [x], [shared])

    run(build, np.arange(4) % 3 > 0, np.arange(4, dtype=np.int32), replicas=4, placement=placement)
    assert sorted(printed(capfd)) == [("else", 9), ("else", 9), ("then", 1), ("then", 2)]


def test_every_width_of_element_is_printed(capfd):
    def build(*ts):
        return [ops.print_tensor(t, "t") for t in ts]

    run(build, np.int64(2**40 + 1), np.int8(-3), np.array([True]), np.zeros(0, np.complex64))
    lines = capfd.readouterr().err.lower().splitlines()
    assert [line.split(":")[1].strip(" []") for line in lines] == [str(2**40 + 1), "-3", "true", ""]
