import numpy as np
import pytest

import popart
import popxl
from popxl import ops
from popxl.core import edit
from tests.programs import PLACEMENTS, load, run, store

SCALAR = popxl.TensorSpec((), popxl.float32)


@pytest.mark.parametrize(("cond", "expected"), [(True, [15, 13, 3]), ([False], [7, 18, 3])])
def test_each_branch_has_its_own_inputs_and_cannot_write_the_parent(cond, expected):
    def bump(a):
        a += 10
        return a

    def build(cond, x):
        ir = popxl.gir()
        product = ir.create_graph(lambda a, b: a * b, x, x)
        seven = ir.create_graph(lambda: popxl.constant(7.0))
        both = ir.create_graph(bump, x)
        return [
            *ops.conditional(cond, product, seven, [x], then_inputs_dict={product.inputs[1]: 5}),
            *ops.conditional(cond, both, both, [x], [8]),
            x,
        ]

    assert run(build, np.array(cond), np.float32(3)) == expected


def test_only_the_chosen_branch_transfers_even_if_it_has_no_outputs():
    ir = popxl.Ir()
    ir.num_host_transfers = 2
    with ir.main_graph, popxl.in_sequence():
        source, sinks = popxl.h2d_stream((), popxl.int32), []
        echo = ir.create_graph(lambda: sinks.append(store(ops.host_load(source))))
        flags, flag = load(np.array(True))
        assert ops.conditional(ops.logical_not(flag), echo, ir.create_empty_graph()) == ()
        ops.conditional(flag, echo, ir.create_empty_graph())
        after = store(ops.host_load(source))
    with popxl.Session(ir, "cpu") as session:
        outputs = session.run({source: np.int32([5, 6]), flags: np.array([True, True])})

    assert (outputs[sinks[0]][0], outputs[after][0]) == (5, 6)


@pytest.mark.parametrize(
    ("cond", "otherwise", "arguments", "error", "message"),
    [
        (True, lambda a: (a, a), [1], ValueError, "same number of outputs"),
        (True, lambda a: a.reshape((1,)), [1], popart.popart_exception, "same types"),
        (True, lambda a: a, [1, 2], ValueError, "^Too many inputs"),
        (True, lambda a: a, None, ValueError, "^Not enough inputs"),
        (1, lambda a: a, [1], popart.popart_exception, "one bool"),
        ([True, True], lambda a: a, [1], popart.popart_exception, "one bool"),
    ],
)
def test_a_bad_conditional_is_refused_at_once(cond, otherwise, arguments, error, message):
    ir = popxl.Ir()
    branches = ir.create_graph(lambda a: a, SCALAR), ir.create_graph(otherwise, SCALAR)
    with ir.main_graph:
        cond = popxl.constant(cond)
        with pytest.raises(error, match=message):
            ops.conditional(cond, *branches, [1], arguments)
    assert ir.main_graph.tensors == (cond,)


def test_site_info():
    ir = popxl.Ir()
    with ir.main_graph:
        cond, x, y, z = popxl.constant(True), *(popxl.variable(1.0) for _ in range(3))
        then, otherwise = (ir.create_graph(lambda a, b: a + b, x, x) for _ in range(2))
        site = ops.conditional_with_info(cond, then, otherwise, [x, y], [y, z])

    assert site.called_graph == (then, otherwise)
    assert site.inputs == (cond, x, y, y, z) == tuple(map(site.parent_input, range(5)))
    assert site.graph_to_parent_input_index(1) == 2
    assert site.graph_to_parent_input_index(1, then_branch=False) == 4
    assert [site.parent_to_graph_input_index(i) for i in (1, 2, 3, 4)] == [0, 1, 0, 1]
    assert [site.is_parent_index_in_then_branch(i) for i in (2, 3)] == [True, False]
    assert site.graph_to_parent_output_index(0, False) == site.parent_to_graph_output_index(0) == 0
    assert site.graph_to_parent(otherwise.inputs[1]) == z
    assert site.graph_to_parent(otherwise.outputs[0]) == site.parent_output(0) == site.outputs[0]
    assert site.parent_to_graph(y) == then.inputs[1]
    assert site.parent_to_graph(z) == otherwise.inputs[1]
    for lookup, argument in [
        (site.graph_to_parent_input_index, 2),
        (site.parent_to_graph_input_index, 0),
        (site.parent_to_graph_input_index, 5),
        (site.is_parent_index_in_then_branch, 0),
        (site.graph_to_parent_output_index, 1),
        (site.parent_to_graph_output_index, -1),
        (site.parent_input, 5),
        (site.parent_output, 1),
        (site.parent_to_graph, cond),
    ]:
        with pytest.raises(IndexError):
            lookup(argument)
    for lookup in site.graph_to_parent, site.parent_to_graph:
        with pytest.raises(ValueError, match="an input"):
            lookup(site.outputs[0])
    with pytest.raises(NotImplementedError):
        site.set_parent_input_modified(x)


@pytest.mark.long
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_only_the_branch_that_runs_writes_what_it_takes_by_reference(placement):
    def bump(by_value, t: popxl.TensorByRef):
        t += 10
        by_value += 1
        return by_value

    def double(t: popxl.TensorByRef, flag: popxl.TensorByRef):
        ops.var_updates.copy_var_update_(flag, ~flag)
        return ops.add_(t, t)

    def build(cond, x):
        # The two sides write views that overlap, and one of them the condition itself.
        head, tail = ops.slice_(x, 0, 2), ops.slice_(x, 1, 3)
        then = popxl.gir().create_graph(bump, tail, head)
        otherwise = popxl.gir().create_graph(double, tail, cond)
        return [
            *ops.conditional(cond, then, otherwise, [tail, head], [tail, cond], allow_by_ref=True),
            x,
            cond,
        ]

    cond, x = np.array([True, False, False, True]), np.tile(np.int32([1, 2, 3]), (4, 1))
    y, x, after = run(build, cond, x, replicas=4, placement=placement)
    np.testing.assert_array_equal(y, np.where(cond[:, None], [3, 4], [4, 6]))
    np.testing.assert_array_equal(x, np.where(cond[:, None], [11, 12, 3], [1, 4, 6]))
    assert after.all()


def test_a_branch_takes_a_reference_only_when_that_is_asked_for():
    def bump(t: popxl.TensorByRef):
        t += 1

    ir = popxl.Ir()
    with ir.main_graph:
        x = popxl.variable(1)
        branch = ir.create_graph(bump, x)
        with pytest.raises(NotImplementedError, match="by reference.*allow_by_ref=True"):
            ops.conditional(popxl.constant(True), branch, branch, [x], [x])


def test_a_reference_at_a_call_is_none_at_a_branch_and_survives_a_new_operand():
    def build(x, y):
        plain = popxl.gir().create_graph(lambda t: (ops.add_(t, t), None)[1], x)
        declared = popxl.gir().create_empty_graph()
        with declared:
            ops.relu_(popxl.graph_input((), popxl.float32, by_ref=True))
        ops.call_with_info(plain, x).set_parent_input_modified(x)
        ops.conditional(popxl.constant(True), plain, declared, [x], [y], allow_by_ref=True)
        spare = popxl.gir().create_empty_graph()
        ops.conditional(popxl.constant(False), spare, declared, [], [y], allow_by_ref=True)
        edit.pass_down(x._value, spare._body)
        return x, y

    assert run(build, np.float32(3), np.float32(-1)) == [6, 0]
