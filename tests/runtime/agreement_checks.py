"""The script in which 3 instances of 2 replicas disagree, in one way after another."""

import contextlib
import os
import sys
import time
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy
from numpy.testing import assert_array_equal, assert_raises_regex

import popart
import popdist
import popxl
from popxl import ops
from tests.programs import store

RANK = popdist.getInstanceIndex()
IS_ODD_ONE = RANK == 2
FOLDER = Path(sys.argv[1])


def program(rate=0.5, op=ops.mul, axis=0, name="w", size=2, stride=1, factor=2, extra=False):
    ir = popxl.Ir("popdist")
    with ir.main_graph, popxl.in_sequence():
        w = popxl.variable(np.ones((2, 2), "f"), name=name)
        x = op(ops.sum(w, axis), popxl.constant(rate))
        x = ops.collectives.replicated_all_reduce(x, group=ir.replica_grouping(stride, size))
        x = popxl.custom_op(lambda x: jax.pure_callback(lambda x: x, x, x) * factor)(x)
        store(x + popxl.constant(np.float32([1, 2] * 5) * (2 if extra else 1))[:2])
    return ir


def programs_that_differ_are_refused():
    for change, message in (
        ({"rate": 0.25}, r"0: the constant float32\[\] = 0.5 of `mul` at .*checks.py:.*2: .* 0.25"),
        ({"op": ops.add}, r"0: mul\(.*2: add\("),
        ({"axis": 1}, r"0: sum\(.*\(0,\).*2: sum\(.*\(1,\)"),
        ({"name": "v"}, "0: the variable 'w'.*2: the variable 'v'"),
        ({"size": 3}, "0: replicated_all_reduce"),
        ({"factor": 3}, "0: <lambda>.*other operands or content"),
        ({"extra": True}, r"0: the constant float32\[10\].*other operands or content"),
    ):
        with assert_raises_regex(RuntimeError, f"(?s)different programs.*instance {message}"):
            popxl.Session(program(**change) if IS_ODD_ONE else program())


def sessions_that_differ_are_refused():
    with assert_raises_regex(RuntimeError, "(?s)check_nans=False.*check_nans=True"):
        popxl.Session(program(), check_nans=IS_ODD_ONE)
    with assert_raises_regex(RuntimeError, "(?s)placement mixed.*placement spread"):
        popxl.Session(program(), placement="spread" if IS_ODD_ONE else "folded")
    ir = program()
    ir.options.enableStochasticRounding = IS_ODD_ONE
    with assert_raises_regex(RuntimeError, "enableStochasticRounding=True"):
        popxl.Session(ir)


def what_changes_no_value_may_differ():
    ir = popxl.Ir("popdist")
    with ir.main_graph, popxl.name_scope(f"scope{RANK}"):
        x = popxl.constant(1.0, name=f"one{RANK}")
        x = popxl.custom_op(lambda x: jax.pure_callback(lambda x: x + RANK, x, x))(x)
        total = store(ops.collectives.replicated_all_reduce(x))
    with popxl.Session(ir) as session:
        assert_array_equal(session.run()[total], [12, 12])


def variables():
    """Return a Session and a variable of each kind. Instances hold the replicas 01, 23 and 45."""
    ir = popxl.Ir("popdist")
    zeros, groups = lambda *shape: np.zeros(shape, "f"), ir.replica_grouping
    with ir.main_graph:
        memmap = np.memmap(FOLDER / f"{RANK}.raw", "f", "w+", shape=(1 << 20,))
        made = [
            popxl.variable(zeros(3), name="shared"),
            popxl.variable(memmap, name="mapped"),
            popxl.variable(zeros(3, 2), name="own", replica_grouping=groups(1, 2)),
            popxl.variable(zeros(2, 2), name="halves", replica_grouping=groups(1, 3)),
            popxl.remote_variable(
                zeros(2), popxl.remote_buffer((2,), popxl.float32), 0, name="far"
            ),
            popxl.replica_sharded_variable(zeros(11), name="sharded")[0],
        ]
        store(made[2] + made[3])
    return popxl.Session(ir), {variable.name: variable for variable in made}


def with_a_one_at(variable, index):
    data = np.zeros(variable.shape_on_host, "f")
    data[index] = IS_ODD_ONE
    return data


def shared_values_that_differ_are_refused():
    session, named = variables()
    for name, index, where in (
        ("shared", 2, "'shared' differs between instances 0 and 2"),
        ("mapped", 654321, "'mapped' differs between instances 0 and 2"),
        ("halves", (1, 1), r"'halves' \(group 1\) differs between instances 1 and 2"),
        ("far", 0, "'far' differs"),
        ("sharded", 10, "'sharded' differs between instances 1 and 2"),
    ):
        session.write_variable_data(named[name], with_a_one_at(named[name], index))
        with assert_raises_regex(RuntimeError, where):
            session.__enter__()
        assert not session.is_attached
        session.write_variable_data(named[name], np.zeros(named[name].shape_on_host, "f"))
    with session, assert_raises_regex(RuntimeError, "'far' differs.* So do 'shared'"):
        session.write_variables_data(
            {named[name]: with_a_one_at(named[name], 0) for name in ("shared", "far")}
        )


def values_that_no_other_instance_uses_may_differ():
    session, named = variables()
    session.write_variable_data(named["own"], np.full((3, 2), RANK, "f"))
    session.write_variable_data(named["halves"], with_a_one_at(named["halves"], 0))
    with session:
        if IS_ODD_ONE:
            session.write_variable_data(named["own"], np.full((3, 2), 7, "f"))
        (found,) = session.run().values()
    assert_array_equal(found, np.full((2, 2), [0, 1, 7][RANK]))


def values_may_differ_until_a_load_replaces_them():
    session, named = variables()
    session.save_variables(FOLDER / "saved")
    session.write_variable_data(named["shared"], np.full(3, RANK, "f"))
    session.load_variables(FOLDER / "saved")
    with session:
        assert_array_equal(session.get_tensor_data(named["shared"]), [0, 0, 0])


def runs_that_differ_are_refused_before_they_touch_the_state():
    def counters():
        ir = popxl.Ir("popdist")
        with ir.main_graph:
            count = popxl.variable(0)
        for name in ("up", "down"):
            with ir.entry_point(name):
                step = popxl.constant(1 if name == "up" else -1)
                ops.add_(count, ops.collectives.replicated_all_reduce(step))
        return popxl.Session(ir), count

    (first, count), (second, other) = counters(), counters()
    with first, second:
        first.run(entry_point="up")
        with assert_raises_regex(popart.popart_runtime_error, "'(up|down)'.*same calls"):
            first.run(entry_point="down" if IS_ODD_ONE else "up")
        with assert_raises_regex(popart.popart_runtime_error, "same calls"):
            (second if IS_ODD_ONE else first).run(entry_point="up")
        first.run(entry_point="up")
        second.run(entry_point="up")
        if not IS_ODD_ONE:
            with assert_raises_regex(popart.popart_runtime_error, "instance 2 to leave a Session"):
                second.run(entry_point="up")
    assert (first.get_tensor_data(count), second.get_tensor_data(other)) == (12, 6)


def spread_counter():
    """Each instance fills only its own rows. A run adds 1 to those of `count`."""
    ir, rows = popxl.Ir("popdist"), np.where(np.arange(6) // 2 == RANK, 10 * RANK, -1)
    with ir.main_graph:
        own = ir.replica_grouping(group_size=1)
        count, fixed = (popxl.variable(rows, name=name, replica_grouping=own) for name in "cf")
        whole = popxl.variable(0)
        whole += 1
        count += 1 + 0 * fixed
    return popxl.Session(ir), count, fixed, whole


def an_exception_in_one_instance_loses_nothing_in_any():
    session, count, fixed, _ = spread_counter()
    with contextlib.suppress(ZeroDivisionError, popart.popart_runtime_error), session:
        session.save_variables(FOLDER / "unchanged")
        while True:
            session.run()
            1 / (not IS_ODD_ONE)
    assert_array_equal(session.get_tensor_data(count), [1, 1, 11, 11, 21, 21])
    for rows in (
        session.get_tensor_data(fixed),
        safetensors.numpy.load_file(FOLDER / "unchanged")["f"],
    ):
        assert_array_equal(rows, [0, 0, 10, 10, 20, 20])


def an_instance_that_fails_does_not_wait_for_ever_and_keeps_what_it_holds_whole():
    session, count, _, whole = spread_counter()
    os.environ["POPXL_LINK_TIMEOUT"] = "1"
    with assert_raises_regex(ZeroDivisionError if IS_ODD_ONE else RuntimeError, ""), session:
        session.run()
        1 / (not IS_ODD_ONE)
        while not (FOLDER / "left").exists():
            time.sleep(0.05)
    (FOLDER / "left").touch()
    assert session.get_tensor_data(whole) == 1 and not count.in_sync_with_ipu


if __name__ == "__main__":
    programs_that_differ_are_refused()
    sessions_that_differ_are_refused()
    what_changes_no_value_may_differ()
    shared_values_that_differ_are_refused()
    values_that_no_other_instance_uses_may_differ()
    values_may_differ_until_a_load_replaces_them()
    runs_that_differ_are_refused_before_they_touch_the_state()
    an_exception_in_one_instance_loses_nothing_in_any()
    an_instance_that_fails_does_not_wait_for_ever_and_keeps_what_it_holds_whole()
    print("every check has held")
