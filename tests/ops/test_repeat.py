import numpy as np
import pytest

import popart
import popxl
from popxl import ops
from tests.programs import run, store


def repeated(fn, count, *arrays):
    """Return the loop's results, then its arguments as it leaves them."""

    def build(*tensors):
        return *ops.repeat(popxl.gir().create_graph(fn, *tensors), count, *tensors), *tensors

    return run(build, *np.int32(arrays))


def count_by_value(c, s):
    s += 1
    return c + s


def count_by_ref(c, s: popxl.TensorByRef):
    return count_by_value(c, s)


def carry_by_ref(c: popxl.TensorByRef):
    return c + 1


def write_carry(c: popxl.TensorByRef):
    c += 1
    return c


def only_write(s: popxl.TensorByRef):
    s += 2


@pytest.mark.parametrize(
    ("fn", "count", "arguments", "expected"),
    [
        (count_by_value, 3, [0, 0], [3, 0, 0]),
        (count_by_ref, 3, [0, 0], [6, 0, 3]),
        (count_by_ref, 0, [4, 5], [4, 4, 5]),
        (carry_by_ref, 3, [0], [3, 2]),
        (carry_by_ref, 1, [0], [1, 0]),
        (carry_by_ref, 0, [7], [7, 7]),
        (write_carry, 3, [0], [3, 3]),
        (only_write, np.int64(1000), [1], [2001]),
        (lambda a, b: (b, a), 3, [1, 2], [2, 1, 1, 2]),
        (lambda a, b: [a + b] * 2, 3, [1, 2], [12, 12, 1, 2]),
    ],
)
def test_what_each_iteration_sees(fn, count, arguments, expected):
    assert repeated(fn, count, *arguments) == expected


def test_outputs_are_carried_by_position_however_inputs_are_bound():
    def build(x):
        graph = popxl.gir().create_graph(lambda a, b: a * b, x, x)
        a, b = graph.inputs
        return *ops.repeat(graph, 3, inputs_dict={b: x, a: 5}), *ops.repeat(graph, 3, x, x)

    assert run(build, np.int32(2)) == [40, 16]


def test_transfers_happen_in_every_iteration():
    ir = popxl.Ir()
    ir.num_host_transfers = 3
    with ir.main_graph:
        source, sinks = popxl.h2d_stream((), popxl.int32), []

        def body(total):
            total = total + ops.host_load(source)
            sinks.append(store(total))
            return total

        zero = popxl.constant(0)
        ops.repeat(ir.create_graph(body, zero), 3, zero)
    with popxl.Session(ir, "cpu") as session:
        outputs = session.run({source: np.int32([1, 2, 3])})

    np.testing.assert_array_equal(outputs[sinks[0]], [1, 3, 6])


@pytest.mark.parametrize(
    ("fn", "count", "error", "message"),
    [
        (lambda a: a, -1, ValueError, "^Repeat count must be >= 0"),
        (lambda a: a, 2.0, TypeError, "repeat_count"),
        (lambda a: (a, a), 2, ValueError, "^To repeat the subgraph"),
        (lambda a: a.reshape((1,)), 2, popart.popart_exception, "carried to input 0"),
        (lambda a: ops.cast(a, popxl.int32), 2, popart.popart_exception, "carried to input 0"),
    ],
)
def test_a_bad_loop_is_refused_at_once(fn, count, error, message):
    ir = popxl.Ir()
    graph = ir.create_graph(fn, popxl.TensorSpec((), popxl.float32))
    with ir.main_graph, pytest.raises(error, match=message):
        ops.repeat(graph, count, 1.0)
    assert ir.main_graph.tensors == ()


def test_site_info_keeps_popxl_numbering_and_names_the_users_graph():
    def build(c, s):
        graph = popxl.gir().create_graph(count_by_value, c, s)
        site = ops.repeat_with_info(graph, 3, c, s)

        assert isinstance(site, ops.CallSiteInfo) and site.called_graph == graph
        assert site.inputs == (c, s) == (site.parent_input(2), site.parent_input(3))
        assert site.outputs == (site.parent_output(0),) == (site.graph_to_parent(*graph.outputs),)
        assert site.graph_to_parent(graph.inputs[1]) == s
        assert site.parent_to_graph(s) == graph.inputs[1]
        assert site.graph_to_parent_input_index(2) == site.parent_to_graph_input_index(2) == 2
        assert site.graph_to_parent_output_index(1) == 0
        assert site.parent_to_graph_output_index(0) == 1
        for idx in 0, 1, 4:
            with pytest.raises(IndexError):
                site.parent_input(idx)
        site.set_parent_input_modified(s)
        return *site.outputs, s

    assert run(build, np.int32(0), np.int32(0)) == [6, 3]
