"""Holds functions of tensors, and their gradients, against PyTorch in float64."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest

import popxl
from popxl import ops
from tests.programs import run

torch = pytest.importorskip("torch")


@dataclass
class Row:
    """One function, and what to hold it against.

    Attributes:
        build: Takes a tensor for each operand. It is passed straight to `create_graph`.
        reference: The same for torch tensors. With replicas, each has a leading replica axis.
        operands: Arrays. The floating-point ones are converted to each dtype that is tested.
        wrt: The operands that get a gradient.
        backward: `(g, *operands)` to the gradients, where they are not those of `reference`.
        slack: Multiplies the tolerance.
    """

    name: str
    build: Callable
    reference: Callable
    operands: Sequence[np.ndarray]
    wrt: Sequence[int] = (0,)
    backward: Callable | None = None
    slack: float = 1


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def as_torch(array):
    is_int = array.dtype.kind in "iu"
    return torch.from_numpy(np.array(array, np.int64 if is_int else np.float64))


def assert_rounds_to(actual, expected, dtype, slack=1, label=""):
    """Half precision is rounded just once. Float32 may have the error of its sums."""
    expected = expected.detach().numpy()
    assert (actual.shape, actual.dtype) == (expected.shape, dtype), label
    info, largest = ml_dtypes.finfo(dtype), np.abs(expected).max()
    rtol = slack * float(info.eps) * 0.51
    atol = slack * (2e-6 * largest + float(info.smallest_subnormal))
    if slack > 1:
        atol += rtol * largest
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol, atol, err_msg=label)


def with_gradients(build, wrt, g, *tensors):
    """Add `build(*tensors)` and its gradients for `g` to the current graph."""
    graph = popxl.gir().create_graph(build, *tensors)
    assert len(graph.outputs) == 1
    if not wrt:
        return ops.call(graph, *tensors)
    info = popxl.transforms.autodiff(graph, grads_required=[graph.inputs[i] for i in wrt])
    site = ops.call_with_info(graph, *tensors)
    return [site.outputs[0], *ops.call(info.graph, g, inputs_dict=info.inputs_dict(site))]


def _expected(row, dtype):
    """Return the arrays to run with, the incoming gradient first, and what they must give."""
    arrays = [a.astype(dtype) if a.dtype.kind == "f" else a for a in row.operands]
    operands = [as_torch(a).requires_grad_(i in row.wrt) for i, a in enumerate(arrays)]
    y = row.reference(*operands)
    g = normal(*y.shape, seed=1).astype(dtype)
    if row.backward:
        grads = row.backward(as_torch(g), *operands)
    elif row.wrt:
        grads = torch.autograd.grad(y, [operands[i] for i in row.wrt], as_torch(g))
    else:
        grads = []
    return [g, *arrays], [y, *grads]


def check(rows, dtypes, replicas=1, placement=None):
    """Run every row in every dtype, in one Session."""
    jobs = [(row, dtype, *_expected(row, dtype)) for row in rows for dtype in dtypes]

    def build(*tensors):
        remaining, results = iter(tensors), []
        for row, _, arrays, _ in jobs:
            results += with_gradients(row.build, row.wrt, *(next(remaining) for _ in arrays))
        return results

    arrays = [array for _, _, arrays, _ in jobs for array in arrays]
    outputs = iter(run(build, *arrays, replicas=replicas, placement=placement))
    for row, dtype, _, expected in jobs:
        for i, wanted in enumerate(expected):
            label = f"{row.name}, {np.dtype(dtype)}, {f'gradient {i}' if i else 'result'}"
            assert_rounds_to(next(outputs), wanted, dtype, row.slack, label)
