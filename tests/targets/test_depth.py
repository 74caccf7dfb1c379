"""A block costs the same at any depth, and a step of a loop's gradient at any length."""

import re

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.runtime.compile.compiler import obtain_executable
from tests.lowering.helpers import computation, graph_of, per_replica
from tests.programs import load, run, store
from tests.values.helpers import gradients_of

pytestmark = pytest.mark.on_a_cpu
long = pytest.mark.long
ROWS, WIDTH = 64, 128
FLOATS = [popxl.float32, *(pytest.param(t, marks=long) for t in (popxl.float16, popxl.bfloat16))]


def hlo_of(build, replicas=1):
    ir = popxl.Ir(replicas)
    with ir.main_graph:
        store(build())
    return obtain_executable(ir._program, computation(ir)).compiled.as_text()


def pre_norm(x, w):
    return x + ops.layer_norm(x, w[0], w[1]) @ w + w[2]


def post_norm(x, w):
    return ops.layer_norm(x + x @ w, w[0], w[1])


def centring(x, w):
    return x * w[0] + x - ops.mean(x, axis=1, keepdims=True)


def most_operands(hlo):
    """Return how many whole activations the greediest kernel reads."""
    headers = re.findall(r"^%fused_computation\S* \((.*)\) ->", hlo, re.M)
    return max(header.count(f"[{ROWS},{WIDTH}]") for header in headers)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("how", ["flat", "called", pytest.param("differentiated", marks=long)])
@pytest.mark.parametrize(
    "block", [pre_norm, *(pytest.param(b, marks=long) for b in (post_norm, centring))]
)
def test_no_kernel_adds_up_the_blocks_before_it(block, how, dtype):
    def stack(x, *weights):
        graph = graph_of(block, x, weights[0])
        for w in weights:
            x = ops.call(graph, x, w)[0] if how == "called" else block(x, w)
        return x

    def build():
        x = load(np.zeros((ROWS, WIDTH), dtype.as_numpy()))[1]
        weights = [popxl.variable(np.ones((WIDTH, WIDTH)), dtype) for _ in range(16)]
        return (
            gradients_of(stack, x, *weights)[0] if how == "differentiated" else stack(x, *weights)
        )

    assert most_operands(hlo_of(build)) <= 8


def by_a_window(xs, i):
    return ops.dynamic_slice(xs, i, [0], [1], True)


def by_a_gather(xs, i):
    return ops.gather(xs, i.reshape((1,)))


def running_sums(read):
    def cell(i, h, ys, xs):
        h = h + read(xs, i)
        return i + 1, h, ops.dynamic_update(ys, i, h, [0], [1], True)

    def scan(xs):
        start = popxl.constant(0), ops.init((1, WIDTH), xs.dtype), ops.init(xs.shape, xs.dtype), xs
        return ops.repeat(graph_of(cell, *start), len(xs), *start)[2]

    return scan


@pytest.mark.parametrize("replicas", [1, pytest.param(2, marks=long)])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("read", [by_a_window, by_a_gather])
def test_the_gradient_of_a_scan_touches_only_a_row_in_each_step(read, dtype, replicas):
    def gradient(xs):
        return gradients_of(running_sums(read), xs)[0]

    data = np.zeros((replicas, 100, WIDTH)).squeeze()
    hlo = hlo_of(lambda: gradient(per_replica(data, dtype)), replicas)
    bodies = [text for text in hlo.split("\n\n") if re.match(r"%\S*region", text)]
    passes = [
        line
        for line in "\n".join(bodies).splitlines()
        if re.search(rf"= \w+\[(2,)?100,{WIDTH}\]\S* (copy|fusion)\(", line)
        and not re.search("dynamic.update.slice|scatter", line.partition("metadata")[0])
    ]
    assert bodies and passes == []
    found = run(gradient, data.astype(dtype.as_numpy()), replicas=replicas)
    assert (found.astype("f") == np.arange(100, 0, -1)[:, None]).all()


def test_a_lookup_in_a_table_of_a_formula_is_not_made_while_compiling():
    hlo = hlo_of(lambda: ops.histogram(load(np.zeros(5000, "f"))[1], [0, 1, 2, 3, 4], False))
    assert not re.search(r"f32\[5000(,1)?\]\S* constant", hlo)
