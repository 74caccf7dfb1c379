"""Nests and keywords as the arguments of graphs and of the sites that run them."""

from collections import namedtuple

import numpy as np
import pytest

import popxl
import popxl_addons
from popxl import TensorByRef, ops
from tests.programs import run

SPEC = popxl.TensorSpec((), popxl.float32)
Pair = namedtuple("Pair", "w b")


def test_each_leaf_becomes_an_input():
    def fn(p, rows, pair, **rest):
        assert (type(p["b"]), type(rows), type(rows[0]), type(pair)) == (tuple, list, list, Pair)

    p, rows = {"w": SPEC, "b": (SPEC, {7: SPEC})}, ([SPEC], [])
    graph = popxl.Ir().create_graph(fn, p, rows, Pair(SPEC, SPEC), z={"y": SPEC})
    names = ["p_w", "p_b_0", "p_b_1_7", "rows_0_0", "pair_0", "pair_1", "z_y"]
    assert [t.name for t in graph.inputs] == names


def test_dicts_are_matched_by_key_and_keywords_by_parameter():
    def affine(x, p, **rest):
        return x * p["w"] + p["b"][0] - p["b"][1] + rest["c"]

    def swap(state, counts: list[dict[str, TensorByRef]]):
        for count in counts:
            count["n"] += 1
        return {"b": state["a"] + state["b"], "a": state["b"]}

    def build(one, two, five):
        ir = popxl.gir()
        graph = ir.create_graph(affine, one, {"w": one, "b": [one, one]}, c=one)
        p = {"b": (five, one), "w": two}
        yield from ops.call(graph, five, p, one)
        yield from ops.call(graph, c=1.0, p=p, x=five)
        yield from ops.call(graph, [five, p], {"c": one})
        yield from ops.call(graph, five, two, [five, one], inputs_dict={graph.inputs[4]: one})
        yield from popxl_addons.function(affine)(five, p, c=one)
        yield from ops.conditional(one > 0, graph, graph, [five, p, one], [one, p, one])

        counts = [{"n": popxl.variable(0)} for _ in range(2)]
        graph = ir.create_graph(swap, {"a": one, "b": one}, counts)
        yield from ops.repeat(graph, 3, {"b": two, "a": one}, counts=counts)
        yield from (count["n"] for count in counts)

        with ir.create_empty_graph() as empty:
            popxl.graph_output(-popxl.graph_input(**SPEC, name="x"))
        yield from ops.call(empty, x=two)

    assert run(build, *np.float32([1, 2, 5])) == [15] * 6 + [5, 8, 3, 3, -2]


def test_errors():
    def partly(p: list[tuple[popxl.Tensor, TensorByRef]]):
        pass

    with popxl.Ir().main_graph as main:
        t = popxl.variable(1.0)
        graph = main.ir.create_graph(lambda x, p, n: None, t, {"a": t, "b": [t]}, 3)
        p = {"a": t, "b": [t]}
        for error, message, args, kwargs in [
            (ValueError, r"lacks \['b'\] and also has \['c'\]", (t, {"a": t, "c": t}), {}),
            (ValueError, r"p\['b'\]` must be a list or tuple of 1", (t,), {"p": p | {"b": t}}),
            (ValueError, "not made from one", (p, t), {}),
            (ValueError, "Too many inputs", (t, p, p), {}),
            (ValueError, "Not enough inputs", (), {"p": p}),
            (ValueError, "specified twice", (t, p), {"x": t}),
            (TypeError, r"no input `n`. It takes \['x', 'p'\]", (t, p), {"n": 3}),
        ]:
            with pytest.raises(error, match=message):
                ops.call(graph, *args, **kwargs)
        with pytest.raises(TypeError, match="only a part of a nest"):
            main.ir.create_graph(partly, [(t, t), (t, t)])
        with pytest.raises(TypeError, match="mixes tensors"):
            main.ir.create_graph(lambda p: None, [t, [1]])
