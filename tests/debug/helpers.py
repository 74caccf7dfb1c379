"""What the tests of the debugger share."""

import numpy as np
import pytest

from popxl import ops
from tests.lowering.helpers import graph_of
from tests.programs import load, store


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


FOLDED_AND_LONG = ["folded", long("spread"), long("mixed")]


def counting_down(ir):
    """Count down to 0 and sum the roots. Return the Ir, its stream, and the count in the loop."""

    def step(goes_on, x, total):
        left = x - 1
        return ops.greater(left, 0), left, total + ops.sqrt(left)

    with ir.main_graph:
        stream, x = load(np.float32(0))
        goes_on = ops.greater(x, 0)
        graph = graph_of(step, goes_on, x, x)
        store(ops.repeat_while(graph, goes_on, x, x)[2])
    return ir, stream, graph.outputs[1]
