import dataclasses
import functools
import gc
import weakref

import numpy as np
import pytest

import popxl
from popxl import ops
from tests.programs import run, store
from tests.transforms.against_torch import normal


def test_one_graph_for_each_signature():
    traces = []

    @popxl.function
    def scaled(p, factor=2, *, table=None):
        """Its own words."""
        traces.append(factor)
        return p["x"] * factor

    for _ in range(2):
        with popxl.Ir().main_graph as main:
            x, y, half = popxl.variable(1.0), popxl.constant(2.0), popxl.constant(1, popxl.float16)
            for t in x, y, half:
                scaled({"x": t}), scaled({"x": t}, 2), scaled(factor=2, p={"x": t})
            scaled({"x": x}, 2.0), scaled({"x": x}, 0.0), scaled({"x": x}, -0.0)
            for table in np.ones(2), np.ones(2), np.zeros(2):
                scaled({"x": x}, table=table)
        assert len(main.called_graphs) == 7
    assert (len(traces), scaled.__doc__) == (14, "Its own words.")
    ir, main, x, y, half, t = weakref.ref(main.ir), *[None] * 5
    gc.collect()
    assert ir() is None


def test_results_arguments_and_what_is_closed_over():
    class Layer:
        def __init__(self, w):
            self.w = popxl.variable(w)

        @popxl.function(recompute=True)
        def __call__(self, x):
            return {"y": (x * self.w, None), "size": x.nelms}

    class Shift(popxl.Module):
        def build(self, x, by):
            return x + by

    @popxl.function
    def bump(copied, shared: dict[str, popxl.TensorByRef]):
        copied += 1
        shared["t"] += 1

    def build(x):
        a, b, total = popxl.variable(0), popxl.variable(0), popxl.variable(0.0)
        assert bump(a, {"t": b}) is None

        @popxl.function
        def add_twice(y):
            for _ in range(2):
                popxl.function(ops.add_)(total, y)  # An argument is a copy.
                popxl.function(lambda: ops.add_(total, y))()
            return total

        results = [layer(x) for layer in (Layer(2.0), Layer(3.0))]
        assert (results[0]["size"], results[0]["y"][1]) == (1, None)
        shifted = popxl.function(Shift())(popxl.function(functools.partial(ops.add, x))(x), by=1)
        return a, b, *(result["y"][0] for result in results), add_twice(x), total, shifted

    assert run(build, np.float32(5)) == [0, 1, 10, 15, 10, 10, 11]


def test_it_is_built_again_where_its_tensors_are_out_of_reach():
    ir, streams = popxl.Ir(), {}
    with ir.main_graph:
        w = popxl.variable(2.0)
    shifted, weighted = popxl.function(lambda x: x + shift), popxl.function(lambda x: x * w)
    for name, number in {"a": 1.0, "b": 10.0}.items():
        with ir.entry_point(name):
            shift = popxl.constant(number) * 1
            graph = ir.create_graph(lambda x: weighted(shifted(x)), shift)
            streams[name] = store(ops.repeat(graph, 2, shift)[0])
    assert sum("lambda" in name for name in ir._program.bodies) == 2 + 2 + 1
    with popxl.Session(ir) as session:
        assert [session.run(entry_point=name)[s] for name, s in streams.items()] == [10, 100]


def test_errors():
    @dataclasses.dataclass
    class Settings:
        size: int

    with popxl.Ir().main_graph:
        w = popxl.variable([1.0, 2.0], name="w")
        view, negated = ops.slice_(w, 0, 1), popxl.function(lambda x, settings=None: -x)
        with pytest.raises(TypeError, match="Settings, which has no hash"):
            negated(w, Settings(1))
        with pytest.raises(TypeError, match="missing a required argument"):
            negated()
        with pytest.raises(TypeError, match="recompute="):
            popxl.function(True)
        with pytest.raises(ValueError, match="writes 'w', but reaches it twice"):
            popxl.function(lambda: ops.add_(w, w) + view)()
        with pytest.raises(ValueError, match="not in the current graph"):
            popxl.gir().create_graph(lambda x: x + w, w)


def deep_network(recompute, kind):
    @popxl.function(recompute=recompute)
    def block(x, w):
        h = ops.tanh(ops.tanh(x @ w) @ w.T)
        if kind == "with a loop":
            h, _ = ops.scan(lambda h, _: (ops.tanh(h), None), h, length=2)
        return x + h

    def loss(weights, x):
        if kind == "scanned":
            return ops.mean(ops.scan(lambda x, w: (block(x, w), None), x, ops.stack(weights))[0])
        return ops.mean(functools.reduce(block, weights, x))

    ir = popxl.Ir()
    with ir.main_graph:
        weights = [popxl.variable(normal(16, 128, seed=i) / 8) for i in range(8)]
        _, grads = popxl.value_and_grad(loss)(weights, popxl.variable(normal(1024, 16)))
        stream = store(ops.stack(grads))
    with popxl.Session(ir, "cpu") as session:
        return session.report().temporary_bytes, session.run()[stream]


@pytest.mark.long
@pytest.mark.parametrize("kind", ["called", "scanned", "with a loop"])
def test_recomputing_saves_memory_and_changes_no_gradient(kind):
    (kept, expected), (temporaries, grads) = (deep_network(flag, kind) for flag in (False, True))
    assert temporaries < 0.5 * kept
    np.testing.assert_allclose(grads, expected, rtol=1e-4, atol=1e-7)
