"""Each program is run after its edit, and making its Session verifies it."""

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.context import get_current_context
from popxl.core import edit
from popxl.errors import PopartError
from tests.programs import run, store

X = np.int32([1, 2, 3, 4])


def three_outputs(t):
    return t.ir.create_graph(lambda x: (x + 1, x + 2, x + 3), t)


def loop_from(start, count):
    body = popxl.gcg()._body
    return edit.move_into_loop(body, start, "loop", count, get_current_context()._origin())


def mark():
    return len(popxl.gcg()._body.nodes)


def test_calls_follow_appended_outputs_and_loops_keep_theirs():
    def build(t):
        graph = t.ir.create_graph(lambda x: x * 2, t)
        call, loop = ops.call_with_info(graph, t), ops.repeat_with_info(graph, 2, t)
        edit.append_outputs(graph._body, graph._body.inputs + graph._body.outputs)
        return call.outputs + loop.outputs

    np.testing.assert_array_equal(run(build, X), [2 * X, X, 2 * X, 4 * X])


def test_callers_keep_the_right_results_when_an_output_is_removed():
    def build(t):
        graph = three_outputs(t)
        site = ops.call_with_info(graph, t)
        first, removed, last = site.outputs
        used = last * 10
        edit.remove_outputs(graph._body, [1])
        assert site.outputs == (first, last) and removed not in popxl.gcg()
        return first, used, ops.call(graph, t)[1]

    np.testing.assert_array_equal(run(build, X), [X + 1, (X + 3) * 10, X + 3])


@pytest.mark.parametrize(
    "use",
    [
        lambda graph, t: -ops.call(graph, t)[0],
        lambda graph, t: popxl.graph_output(ops.call(graph, t)[0]),
        lambda graph, t: ops.repeat(graph, 2, t),
        lambda graph, t: ops.conditional(popxl.constant(True), graph, graph, [t], [t]),
    ],
)
def test_an_output_that_a_caller_needs_is_not_removed(use):
    ir = popxl.Ir()
    with ir.create_empty_graph():
        t = popxl.constant(X)
        graph = ir.create_graph(lambda x: x + 1, t)
        ops.call(graph, t)
        use(graph, t)
    before = ir.listing()
    with pytest.raises(ValueError, match="cannot be removed"):
        edit.remove_outputs(graph._body, [0])
    with pytest.raises(ValueError, match="none is at 1"):
        edit.remove_outputs(graph._body, [1])
    assert ir.listing() == before


def test_operands_are_added_to_calls_loops_and_either_branch():
    def build(t, total, yes, no):
        graph, other = (t.ir.create_graph(ops.identity, t) for _ in range(2))
        sites = [ops.call_with_info(graph, t), ops.repeat_with_info(graph, 3, t)]
        branches = [ops.conditional_with_info(c, other, graph, [t], [t]) for c in (yes, no)]
        with pytest.raises(ValueError, match="no unbound input"):
            edit.add_operand(sites[0]._site, total._value)
        for each in (graph, other):
            with each:
                added = popxl.graph_input((), popxl.int32)
                ops.add_(each.outputs[0], added)
                added += 1
        with pytest.raises(ValueError, match="made after"):
            edit.add_operand(sites[0]._site, (total + 1)._value)
        with pytest.raises(ValueError, match="by reference"):
            edit.add_operand(branches[0]._site, total._value, by_ref=True)
        for site in sites:
            edit.add_operand(site._site, total._value, by_ref=True)
        for site in branches:
            edit.add_operand(site._site, total._value, callee=1)
            edit.add_operand(site._site, popxl.constant(100)._value, callee=0)
        return [site.outputs[0] for site in sites + branches]

    found = run(build, X, np.int32(10), True, False)
    np.testing.assert_array_equal(found, [X + 10, X + 11 + 12 + 13, X + 100, X + 14])


def test_views_and_aliases_from_before_a_moved_block_share_storage_inside_it():
    def build(t):
        middle = ops.slice_(t, 1, 3)
        alias = ops.add_(t, popxl.constant(10))
        inner = ops.slice_(ops.add_(middle, popxl.constant(0)), 0, 1)
        start = mark()
        middle += ops.sum(alias)
        inner += 1
        loop = loop_from(start, 2)
        assert loop.inputs == (t._value,)
        return t, middle

    x = X + 10
    for _ in range(2):
        x[1:3] += x.sum()
        x[1] += 1
    found, middle = run(build, X)
    assert found.tolist() == x.tolist() and middle.tolist() == x[1:3].tolist()


def test_moved_sites_keep_their_callees_and_references():
    def bump(x: popxl.TensorByRef, by):
        x += by

    def build(t):
        kept, moved = t.ir.create_graph(bump, t, t), t.ir.create_graph(bump, t, t)
        ops.call(kept, t, X)
        start = mark()
        ops.call(kept, t, 10 * X)
        ops.repeat(moved, 2, t, 100 * X)
        loop_body = loop_from(start, 3).callees[0]
        assert list(popxl.gcg()._body.callees) == [kept._body, loop_body]
        assert [parent for parent, _ in kept._body.sites] == [popxl.gcg()._body, loop_body]
        return t

    np.testing.assert_array_equal(run(build, X), 632 * X)


@pytest.mark.parametrize("ordered", [True, False])
def test_the_loop_takes_the_place_of_its_ops_in_a_sequence(ordered):
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence(ordered):
        v = popxl.variable(1)
        v += 1
        start = mark()
        sink = store(v * 2)
        loop_from(start, 1)
        v += 10
    if ordered:
        with popxl.Session(ir, "cpu") as session:
            assert session.run()[sink] == 4
    else:
        with pytest.raises(PopartError, match="ambiguity"):
            popxl.Session(ir, "cpu")


def test_a_loop_stays_ordered_after_the_write_whose_result_it_reads():
    ir = popxl.Ir()
    with ir.main_graph:
        written = ops.add_(popxl.variable(1), popxl.constant(1))
        start = mark()
        sink = store(written)
        loop_from(start, 1)
    with popxl.Session(ir, "cpu") as session:
        assert session.run()[sink] == 2


def test_merged_transfers_can_move():
    def build(t):
        buffer = popxl.remote_buffer(t.shape, t.dtype, 2)
        with popxl.transforms.merge_exchange():
            ops.remote_store(buffer, 0, t)
            start = mark()
            ops.remote_store(buffer, 1, t)
        t += ops.remote_load(buffer, 1)
        loop_from(start, 3)
        return t, ops.remote_load(buffer, 0)

    np.testing.assert_array_equal(run(build, X), [8 * X, X])


def test_the_producer_of_an_output_does_not_move():
    ir = popxl.Ir()
    graph = ir.create_graph(ops.negate, popxl.TensorSpec((), popxl.int32))
    before = ir.listing()
    with graph, pytest.raises(ValueError, match="is an output"):
        loop_from(0, 2)
    assert ir.listing() == before
