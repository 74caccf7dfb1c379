"""A CPU reads a large variable that no op writes from its host copy, and nobody can tell."""

import numpy as np
import pytest

import popxl
from popxl import ops
from tests.programs import PLACEMENTS, store
from tests.runtime.models import assert_same_bits

SIZE = 1 << 17


def summing(replicas=1):
    """Return an Ir, its variable of ones, and a function that gives the mean that a run sees."""
    ir = popxl.Ir(replicas)
    with ir.main_graph:
        data = np.ones((replicas, SIZE), "f").squeeze()
        w = popxl.variable(data, name="w", replica_grouping=ir.replica_grouping(group_size=1))
        stream = store(ops.mean(w))
    return ir, w, lambda session: session.run()[stream].mean()


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_a_variable_that_is_only_read_takes_its_memory_once(placement):
    ir, w, seen = summing(4)
    with popxl.Session(ir, placement=placement) as session:
        assert seen(session) == 1
        session.weights_to_host()
        w._weight.host[...] = 2  # Nothing public can do this.
        assert seen(session) == 2


def test_a_view_of_the_host_copy_never_reaches_the_device_by_itself():
    ir, w, seen = summing()
    with popxl.Session(ir) as session:
        view = session.get_tensor_data(w)
        view[...] = 2
        assert seen(session) == 1
        session.weights_from_host()
        view[...] = 3
        assert seen(session) == 2
    assert (view == 3).all()


def test_another_session_writes_the_host_copy_but_not_this_device():
    ir, w, seen = summing()
    with popxl.Session(ir) as first, popxl.Session(ir) as second:
        second.write_variable_data(w, np.full(SIZE, 2, "f"))
        assert (seen(first), seen(second)) == (1, 2)
        first.weights_to_host()
        assert [each.get_tensor_data(w)[0] for each in (first, second)] == [1, 2]
        first.weights_from_host()
        assert seen(first) == 2


def test_a_variable_that_one_entry_point_writes_keeps_its_host_copy():
    ir, w, seen = summing()
    with ir.entry_point("grow"):
        w += 1
    with popxl.Session(ir) as session:
        session.run(entry_point="grow")
        assert seen(session) == 2
        session.weights_from_host()
        assert seen(session) == 1


@pytest.mark.parametrize("last", [0.0, -0.0, 1.0])
def test_a_large_variable_is_a_copy_of_its_data(last):
    ir, data = popxl.Ir(), np.zeros(SIZE, "f")
    data[-1] = last
    expected = data.copy()
    with ir.main_graph:
        w = popxl.variable(data)
        store(ops.sum(w))
    data[:] = 5
    assert_same_bits(popxl.Session(ir).get_tensor_data(w), expected)
