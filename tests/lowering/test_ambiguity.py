"""Which unordered programs a Session refuses."""

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.errors import PopartError
from popxl.ops import var_updates
from tests.lowering.helpers import graph_of, here, lowered
from tests.programs import store

REFUSED, ACCEPTED = [], []


def refused(build):
    REFUSED.append(build)


def accepted(build):
    ACCEPTED.append(build)


def one():
    return popxl.constant(1.0)


def bump(x: popxl.TensorByRef):
    x += 1
    return x


@refused
def read_after_write(x):
    x += 1
    x * 2


@refused
def read_before_write(x):
    x * 2
    x += 1


@refused
def two_writes(x):
    x += 1
    x += 2


@refused
def overlapping_views(x):
    ops.relu_(ops.slice_(x, 0, 2))
    ops.relu_(ops.slice_(x, 3, 0, -1))


@refused
def a_copying_op_is_a_read(x):
    x.reshape((2, 2))
    x += 1


@refused
def a_site_reads_its_inputs(x):
    ops.call(graph_of(lambda x: None, x), x)
    x += 1


@refused
def an_update_beside_a_read(x):
    var_updates.accumulator_zero_(x)
    store(x)


@refused
def a_remote_load_beside_a_read(x):
    ops.remote_load_(popxl.remote_buffer(x.shape, x.dtype), 0, x)
    store(x)


@refused
def inside_a_callee(x):
    def callee(x):
        x += 1
        return x * 2

    graph = graph_of(callee, x)
    with popxl.in_sequence():
        ops.call(graph, x)


@refused
def successive_sequences(x):
    with popxl.in_sequence():
        x += 1
    with popxl.in_sequence():
        x * 2


@refused
def adjacent_unordered_blocks(x):
    with popxl.in_sequence():
        with popxl.in_sequence(False):
            x += 1
        with popxl.in_sequence(False):
            x * 2


@refused
def passed_over(x):
    with popxl.in_sequence():
        x += 1
        with popxl.in_sequence("pass"):
            x * 2


@accepted
def a_chain_of_writers(x):
    ops.add_(ops.add_(x, one()), one()) * 2


@accepted
def ordered_through_the_operand(x):
    x += x * 2


@accepted
def being_an_output(x):
    ops.call(graph_of(bump, x), x)


@accepted
def a_view_that_nothing_reads(x):
    x.reshape_((2, 2))
    x += 1


@accepted
def disjoint_views(x):
    ops.relu_(ops.slice_(x, 0, 4, 2))
    ops.relu_(ops.slice_(x, 1, 4, 2))


@accepted
def no_elements_to_share(x):
    empty = ops.init((0,), x.dtype)
    ops.relu_(empty)
    store(empty)


@accepted
def a_site_by_reference_beside_a_read(x):
    ops.call(graph_of(bump, x), x)
    x * 2


@accepted
def a_time_step_beside_a_read(x):
    step = popxl.variable(0.0)
    var_updates.adam_updater(x, x, time_step=step, beta1=0.9, beta2=0.9)
    step * 2


@accepted
def unordered_transfers(x):
    buffer, stream = popxl.remote_buffer(x.shape, x.dtype), popxl.d2h_stream(x.shape, x.dtype)
    ops.remote_store(buffer, 0, x)
    ops.host_store(stream, ops.remote_load(buffer, 0))
    ops.host_store(stream, x)


@accepted
def an_update_from_its_own_target(x):
    var_updates.copy_var_update_(x, x + 1)


@accepted
def the_other_operand_of_an_update(x):
    var_updates.accumulate_(popxl.variable(np.zeros(4, np.float32)), x)
    x += 1


@accepted
def a_constant_target(x):
    c = one()
    c += 1
    c * 2


@accepted
def around_an_unordered_block(x):
    with popxl.in_sequence():
        x += 1
        with popxl.in_sequence(False):
            x * 2
            x * 3
        with popxl.in_sequence("pass"):
            one() * 2
        x += 1


@accepted
def around_a_merged_exchange(x):
    buffer = popxl.remote_buffer(x.shape, x.dtype, 2)
    with popxl.in_sequence():
        x += 1
        with popxl.transforms.merge_exchange():
            ops.remote_store(buffer, 0, x)
            ops.remote_load(buffer, 1)
            store(x)
        x += 1


@accepted
def a_graph_that_nothing_calls(x):
    graph_of(lambda x: (ops.relu_(x), x * 2), x)
    store(x)


def ir_of(build):
    ir = popxl.Ir()
    with ir.main_graph:
        build(popxl.variable(np.zeros(4, np.float32), name="x"))
    return ir


@pytest.mark.parametrize("build", REFUSED)
def test_refused(build):
    with pytest.raises(PopartError, match="^Inplacing ambiguity detected."):
        popxl.Session(ir_of(build))


@pytest.mark.parametrize("build", ACCEPTED)
def test_accepted(build):
    lowered(ir_of(build))


def test_the_error_names_both_ops_and_both_lines():
    ir = popxl.Ir()
    with ir.main_graph:
        x = popxl.variable(1.0, name="x")
        written, _ = here(), ops.relu_(x)
        read, _ = here(), x * 2
    with pytest.raises(PopartError) as raised:
        popxl.Session(ir)
    assert f"`relu_` at {written} writes 'x' and `mul` at {read} reads 'x'" in str(raised.value)


def test_with_the_check_off_ops_run_in_the_order_they_were_made():
    ir = popxl.Ir()
    ir.options.enableInplaceAmbiguityChecking = False
    with ir.main_graph:
        x = popxl.variable(1.0)
        before = store(x * 2)
        x += 1
        after = store(x * 2)
    with popxl.Session(ir) as session:
        assert session.run() == {before: 2, after: 4}
