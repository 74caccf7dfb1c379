"""Mistakes that are found when a Session is made."""

import os
import traceback

import jax
import numpy as np
import pytest

import popxl
from popxl import ops
from popxl._build.emit import emit
from popxl.core.gradient import STOP
from popxl.core.op import define_op
from popxl.errors import PopartError, PopartInternalError
from popxl.ops.collectives import replicated_all_gather, replicated_all_reduce
from tests.lowering.helpers import graph_of, here
from tests.programs import store


@define_op(infer=lambda t: t, grad=STOP)
def _untraceable(t):
    return t.reshape(7)


@define_op(infer=lambda t: t, grad=STOP)
def _mistyped(t):
    return t.astype(np.int32)


def result_too_large(x):
    return here(), ops.add_(ops.init((1,), x.dtype), x)


def wrong_dtype(x):
    return here(), ops.exp(ops.cast(x, popxl.bool))


def input_added_after_the_site(x):
    graph = graph_of(lambda: None)
    site = here(), ops.call(graph)
    with graph:
        popxl.graph_input((), x.dtype, "late")
    return site


def handle_of_a_remote_variable(x):
    handle = popxl.remote_variable(1.0, popxl.remote_buffer((), popxl.float32))
    return here(), handle * 2


def input_of_the_main_graph(x):
    return here(), popxl.graph_input((), x.dtype) * 2


def offset_of_two_elements(x):
    return here(), ops.remote_load(popxl.remote_buffer((), x.dtype), popxl.constant([0, 0]))


def buffer_changed_after_use(x):
    buffer = popxl.remote_buffer(x.shape, x.dtype)
    transfer = here(), ops.remote_store(buffer, 0, x)
    buffer.set_remote_buffer_info(x.dtype, (3,), 1)
    return transfer


def grouping_made_too_early(x):
    group = popxl.gir().replica_grouping()
    popxl.gir().replication_factor = 2
    return here(), replicated_all_reduce(x, group=group)


def too_few_shards(x):
    return here(), replicated_all_gather(ops.init((2,), x.dtype, meta_shape=(4,)))


def refused_by_jax(x):
    return here(), store(emit(_untraceable, x))


@pytest.mark.parametrize(
    ("build", "op", "problem"),
    [
        (result_too_large, "add_", "shape \\(2,\\) cannot be written"),
        (wrong_dtype, "exp", "ops.cast"),
        (input_added_after_the_site, "call", "nothing is bound to .*'late'"),
        (handle_of_a_remote_variable, "mul", "ops.remote_load"),
        (input_of_the_main_graph, "mul", "input of the main graph"),
        (offset_of_two_elements, "remote_load", "one int32 or uint32"),
        (buffer_changed_after_use, "remote_store", "no longer fits"),
        (grouping_made_too_early, "replicated_all_reduce", "made for 1 replicas"),
        (too_few_shards, "replicated_all_gather", "do not fill"),
        (refused_by_jax, "untraceable", "cannot be compiled"),
    ],
)
def test_the_error_names_the_op_and_its_line_and_shows_nothing_of_jax(build, op, problem):
    ir = popxl.Ir()
    with ir.main_graph:
        line, _ = build(popxl.variable([1.0, 2.0]))
    with pytest.raises(PopartError, match=f"^`{op}` at {line}: .*{problem}") as raised:
        popxl.Session(ir)
    shown = "".join(traceback.format_exception(raised.value))
    assert os.path.dirname(jax.__file__) not in shown
    assert shown.count("Traceback") == 1


def test_an_op_must_give_the_type_that_it_declared():
    ir = popxl.Ir()
    with ir.main_graph:
        line, _ = here(), store(emit(_mistyped, popxl.variable(1.0)))
    with pytest.raises(PopartInternalError, match=f"{line}: .*float32.*int32"):
        popxl.Session(ir)


def test_a_refused_ir_can_be_put_right():
    ir = popxl.Ir()
    with pytest.raises(RuntimeError, match="no ops"):
        popxl.Session(ir)
    with ir.main_graph:
        out = store(popxl.constant(3))
    ir.num_host_transfers = 0
    with pytest.raises(ValueError, match="num_host_transfers"):
        popxl.Session(ir)
    ir.num_host_transfers = 1
    with popxl.Session(ir) as session:
        assert session.run() == {out: 3}
