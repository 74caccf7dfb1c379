"""A forward pass that is run again for its gradient must not be merged with its first run."""

import numpy as np
import pytest
import torch

import popxl
from benchmarks.attention import BLOCKS, blocks_program
from popxl import ops
from popxl.lowering.recomputation import keep_recomputation
from popxl.ssa.ir import all_steps
from tests.lowering.helpers import lowered, scratch_bytes
from tests.programs import PLACEMENTS, load, run, store


def barriers(ir):
    return sum(
        step.op.name == "recompute" for step in all_steps(keep_recomputation(lowered(ir).function))
    )


@pytest.mark.parametrize(("recomputed", "count"), [(None, 0), ("by hand", BLOCKS), ("graph", 1)])
def test_only_calls_that_recompute_get_a_barrier(recomputed, count):
    assert barriers(blocks_program(recomputed, rows=4, width=4)[0]) == count


def chain(x, w, make_graph):
    """Return the gradient of `w` in three layers of `tanh(x @ w)`, each of which is recomputed."""
    graph = popxl.gir().create_graph(lambda x, w: ops.tanh(x @ w * 0.5), x, w)
    info, inputs = popxl.transforms.autodiff(graph), []
    first = (
        popxl.gir().create_graph(lambda x, w: ops.tanh(x @ w * 0.5), x, w) if make_graph else graph
    )
    for _ in range(3):
        inputs.append(x)
        x = ops.call(first, x, w)[0]
    grad, total = x, w * 0
    for x in reversed(inputs):
        site = ops.call_with_info(graph, x, w)
        grad, term = ops.call(info.graph, grad, inputs_dict=info.inputs_dict(site))
        total = total + term
    return total


def test_the_first_run_may_be_of_another_graph_that_does_the_same():
    ir = popxl.Ir()
    with ir.main_graph:
        store(chain(load(np.ones((2, 2), "f4"))[1], popxl.variable(np.eye(2)), make_graph=True))
    assert barriers(ir) == 3


@pytest.mark.long
@pytest.mark.parametrize(
    "placement", [PLACEMENTS[1], pytest.param(PLACEMENTS[2], marks=pytest.mark.long)]
)
def test_gradients_on_replicas(placement):
    generator = np.random.default_rng(0)
    x, w = generator.normal(size=(4, 3, 5)), generator.normal(size=(5, 5))

    def build(x):
        return ops.collectives.replicated_all_reduce(chain(x, popxl.variable(w), make_graph=False))

    y, weight = torch.tensor(x), torch.tensor(w, requires_grad=True)
    for _ in range(3):
        y = torch.tanh(y @ weight * 0.5)
    (y.square().sum() / 2).backward()
    found = run(build, np.float32(x), replicas=4, placement=placement)
    np.testing.assert_allclose(found[0], weight.grad, rtol=1e-4, atol=1e-5)


@pytest.mark.long
def test_recomputing_halves_the_temporaries_and_changes_no_gradient():
    def measured(recomputed):
        ir, streams = blocks_program(recomputed, rows=512, width=32)
        with popxl.Session(ir, "cpu") as session:
            outputs = session.run()
            return session.report().temporary_bytes, [outputs[stream] for stream in streams]

    kept, expected = measured(None)
    for recomputed in ("by hand", "graph"):
        temporaries, grads = measured(recomputed)
        assert temporaries <= 0.5 * kept
        for grad, wanted in zip(grads, expected, strict=True):
            np.testing.assert_allclose(grad, wanted, rtol=1e-4, atol=1e-6)


@pytest.mark.on_a_cpu
def test_a_block_that_is_not_recomputed_keeps_no_more_than_its_gradient_needs():
    """That is two hidden arrays, and a few that are a quarter as wide."""
    rows, width = 512, 32
    hidden = rows * 4 * width * 4
    assert scratch_bytes(blocks_program(None, rows, width)[0]) < 3.5 * hidden * BLOCKS
