"""What the tests of values share."""

import numpy as np
import pytest

import popxl
from popxl import ops
from tests.programs import run


def long(*parameters):
    """Return a set of parameters that only the long tests use."""
    return pytest.param(*parameters, marks=pytest.mark.long)


def gradients_of(function, *ts):
    """Return the gradients of the sum of all that `function` returns, as tensors."""
    graph = popxl.gir().create_graph(function, *ts)
    count = len(graph.outputs)
    info, site = popxl.transforms.autodiff(graph), ops.call_with_info(graph, *ts)
    seeds = [popxl.constant(np.ones(y.shape), y.dtype) for y in info.inputs[:count]]
    return ops.call(info.graph, *seeds, inputs_dict=info.inputs_dict(site))


def gradients(function, *arrays):
    """Like `gradients_of`, from arrays to arrays."""
    return run(lambda *ts: gradients_of(function, *ts), *arrays)
