import pytest

import popxl
from popxl import ops
from popxl.errors import PopartInternalError


def pass_twice(site):
    site.inputs, site.by_ref = site.inputs[:1] * 2, frozenset({0, 1})


def set_inputs(node, *values):
    node.inputs = values


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda main, callee: callee.outputs.pop(0), "but it now returns"),
        (lambda main, callee: callee.outputs.pop(), "but it now returns"),
        (lambda main, callee: callee.outputs.reverse(), "but it now returns"),
        (lambda main, callee: callee.inputs.pop(), "gained or lost|more operands"),
        (lambda main, callee: callee.inputs.reverse(), "of another type"),
        (lambda main, callee: callee.nodes.pop(), "the output .* is not defined"),
        (lambda main, callee: pass_twice(main.nodes[-1]), "by reference twice"),
        (lambda main, callee: callee.sites.clear(), "not recorded as running"),
        (lambda main, callee: main.nodes.pop(0), "is not defined before it"),
        (lambda main, callee: main.nodes.pop(1), "ordered after an op"),
        (lambda main, callee: main.nodes.pop(), "from an op that it does not have"),
        (lambda main, callee: main.values.pop("early"), "not recorded as a result"),
        (lambda main, callee: set_inputs(main.nodes[1], *callee.inputs[:1]), "not defined before"),
    ],
)
def test_a_direct_edit_is_reported_when_the_session_is_made(damage, message):
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        x = ops.identity(popxl.variable(1.0), "early")
        ops.negate(x)
        graph = ir.create_graph(lambda a, b: (a + 1, b + 2), x, popxl.constant([1, 2]))
        ops.call(graph, x, popxl.constant([1, 2]))
    damage(ir.main_graph._body, graph._body)
    with pytest.raises(PopartInternalError, match=message):
        popxl.Session(ir, "cpu")
