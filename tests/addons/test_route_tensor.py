import numpy as np
import pytest

import popxl
from popxl import ops
from popxl_addons import is_subgraph, route_tensor_into_graph
from tests.programs import run


def diamond(ir):
    """Return a graph that the current one runs 1 + 2 * 3 times, and the graph in between."""
    leaf = ir.create_empty_graph("leaf")
    with ir.create_empty_graph("middle") as middle:
        ops.call(leaf)
        ops.call(leaf)
    ops.call(leaf)
    ops.repeat(middle, 3)
    return leaf, middle


@pytest.mark.parametrize(("modified", "expected"), [(True, 17), (False, 10)])
def test_a_tensor_takes_every_path_down(modified, expected):
    def build(t):
        leaf, middle = diamond(t.ir)
        assert is_subgraph(popxl.gcg(), leaf) and not is_subgraph(leaf, middle)
        with leaf:
            routed = route_tensor_into_graph(t, modified=modified)
            routed += 1
        assert route_tensor_into_graph(t, leaf) is routed and route_tensor_into_graph(t) is t
        assert [x.name for x in leaf.inputs + middle.inputs] == [t.name] * 2
        return t

    assert run(build, np.int32(10)) == expected


def test_an_input_is_used_again_only_if_it_always_holds_the_tensor():
    def build(a, b, condition):
        graphs = [a.ir.create_graph(lambda x: x + 100, a) for _ in range(4)]
        results = [*ops.call(graphs[0], a), *ops.call(graphs[1], a), *ops.call(graphs[1], b)]
        results += ops.repeat(graphs[2], 2, a)
        results += ops.conditional(condition, graphs[3], graphs[3], [b], [a])
        with pytest.raises(RuntimeError, match="branch"):
            route_tensor_into_graph(a, graphs[3], modified=True)
        for graph in graphs:
            with graph:
                ops.add_(graph.outputs[0], route_tensor_into_graph(a))
        assert [len(graph.inputs) for graph in graphs] == [1, 2, 2, 2]
        return results

    assert run(build, np.int32(1), np.int32(20), True) == [102, 102, 121, 203, 121]


def test_a_route_that_is_refused_changes_nothing(ir):
    leaf, middle = diamond(ir)
    early = popxl.variable(1)
    with pytest.raises(ValueError, match="is not in the graph.*is not in a known parent graph"):
        route_tensor_into_graph(early, ir.create_empty_graph())
    with pytest.raises(ValueError, match="is made after"):
        route_tensor_into_graph(early + 1, leaf)
    with pytest.raises(TypeError, match="True or False"):
        route_tensor_into_graph(early, leaf, modified=[])
    with leaf:
        popxl.graph_input((), popxl.int32)
    with pytest.raises(ValueError, match="must bind"):
        route_tensor_into_graph(early, leaf)
    assert len(leaf.inputs) == 1 and not middle.inputs
