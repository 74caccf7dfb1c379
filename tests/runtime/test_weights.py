"""Reading and writing every kind of variable."""

import itertools

import jax
import numpy as np
import pytest
import torch

import popxl
from popxl import ops
from tests.programs import PLACEMENTS, load, store
from tests.runtime.models import DTYPES, KINDS, assert_same_bits, growing, mapped, sample, summer

ASSIGNMENTS = [[0] * 8, [0, 1] * 4, [0, 0, 1, 1, 1, 1, 0, 0], list(range(8))]


def holders(kind, grouping, replica):
    """Return the replica that each of the 7 elements in `replica`'s row is read back from."""
    if "sharded" not in kind:
        return np.full(7, replica)
    members = np.flatnonzero(np.equal(grouping.assignment, grouping.assignment[replica]))
    return members[np.arange(7) // -(-7 // grouping.const_rg.group_size)]


@pytest.mark.long
@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("mode", ["one_per_group", "all_replicas"])
def test_every_kind_and_grouping_round_trips(tmp_path, placement, mode):
    ir, cases = popxl.Ir(8), {}
    with ir.main_graph, popxl.in_sequence():
        x, own_number = load(np.float32(0))
        for i, (kind, assignment) in enumerate(itertools.product(KINDS, ASSIGNMENTS)):
            grouping = ir.replica_grouping_from_assignments(assignment)
            rows = 100 * np.arange(grouping.num_groups * 7, dtype="f").reshape(-1, 7)
            data = rows if len(rows) > 1 else rows[0]
            file = mapped(tmp_path / str(i), data) if grouping.is_const else data
            t = growing(kind, file, own_number, replica_grouping=grouping, retrieval_mode=mode)
            cases[t] = kind, grouping, rows

    def expected(t, runs, mode=mode):
        kind, grouping, rows = cases[t]
        groups = grouping.assignment
        shown = range(8) if mode == "all_replicas" else map(groups.index, range(len(rows)))
        result = [rows[groups[r]] + runs * holders(kind, grouping, r) for r in shown]
        return np.squeeze(result).astype("f")

    def check(runs):
        for t, data in session.get_tensors_data(cases).items():
            assert_same_bits(data, expected(t, runs))

    session = popxl.Session(ir, "ipu_model", placement=placement)
    check(runs=0)
    with session:
        for runs in (1, 2):
            session.run({x: np.arange(8, dtype="f")})
            check(runs)
    check(runs=2)
    for i, t in enumerate(cases):
        if t.replica_grouping.is_const:
            on_disk = np.fromfile(tmp_path / str(i), "f").reshape(t.shape_on_host)
            assert_same_bits(on_disk, expected(t, 2, "one_per_group"))
    with session:
        if mode == "one_per_group":
            session.write_variables_data({t: expected(t, 0) for t in cases})
            session.run({x: np.arange(8, dtype="f")})
            check(runs=1)
        else:
            # An upload gives a whole group what its first member had.
            assert len(np.unique(session.get_tensor_data(next(iter(cases))), axis=0)) == 1


@pytest.mark.long
@pytest.mark.parametrize(
    ("replicas", "placement", "shape"),
    [(1, None, ()), (2, "spread", (0, 3)), (2, "folded", (2, 3))],
)
def test_every_dtype_passes_through_streams_and_variables_unchanged(replicas, placement, shape):
    ir, cases = popxl.Ir(replicas), []
    with ir.main_graph, popxl.in_sequence():
        for dtype in DTYPES:
            data = sample(dtype, shape)
            plain = popxl.variable(data, dtype)
            buffer = popxl.remote_buffer(shape, dtype, entries=2)
            remote = popxl.remote_variable(data, buffer, 1, dtype)
            olds = store(plain), store(ops.remote_load(buffer, 1))
            x, new = load(data)
            ops.var_updates.copy_var_update_(plain, new)
            ops.remote_store(buffer, 1, new)
            cases += [(x, plain, olds[0]), (x, remote, olds[1])]

    with popxl.Session(ir, placement=placement) as session:
        full = session._full_input_shape(shape)
        inputs = {x: sample(x.dtype, full, seed=1) for x, _, _ in cases}
        outputs = session.run(inputs)
        for x, t, old in cases:
            assert_same_bits(outputs[old], np.broadcast_to(sample(t.dtype, shape), full))
            first = inputs[x][0, ...] if replicas > 1 else inputs[x]
            assert_same_bits(session.get_tensor_data(t), first)
        session.write_variables_data({t: sample(t.dtype, shape, seed=2) for _, t, _ in cases})
        session.run_with_outputs(inputs, outputs)
        for _, t, old in cases:
            assert_same_bits(outputs[old], np.broadcast_to(sample(t.dtype, shape, seed=2), full))


def test_a_buffer_keeps_its_other_entries_through_writes_and_uploads():
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        buffer = popxl.remote_buffer((), popxl.int32, entries=2)
        weight = popxl.remote_variable(np.int32(1), buffer)
        total = ops.remote_load(buffer, 0) + ops.remote_load(buffer, 1)
        ops.remote_store(buffer, 1, total)
        y = store(total)
    with popxl.Session(ir) as session:
        assert session.run()[y] == 1
        session.write_variable_data(weight, 10)
        assert session.run()[y] == 11
        session.weights_from_host()
        assert session.run()[y] == 21


def test_refused_writes_and_reads_change_nothing():
    model = summer(replicas=2)
    with model.ir.main_graph:
        unused = popxl.variable(1.0, name="unused", retrieval_mode="all_replicas")
        small = popxl.variable(1.0, popxl.float8_143, name="small")
        constant = popxl.constant(1.0, name="c")
    session = popxl.Session(model.ir)
    for t, data, error, message in [
        (constant, 1.0, TypeError, "^Tensor c is not of type"),
        (summer().count, 1, ValueError, "'count' belongs to"),
        (small, 1.0, TypeError, "'small' takes a NumPy array of dtype float8_143"),
        (model.total, None, TypeError, "not numeric"),
        (model.count, np.array(0.5), TypeError, "'count' holds 0.5"),
        ("count", 1, ValueError, "twice"),
        ("totl", 1, ValueError, r"no tensor named 'totl'.*\['total'"),
        ("c", 1.0, TypeError, "^Tensor c is not of type"),
        (model.total, np.ones((1, 2), "f"), ValueError, r"shape \(2,\).*shape \(1, 2\)"),
        (unused, 1.0, NotImplementedError, "all_replicas"),
    ]:
        with pytest.raises(error, match=message):
            session.write_variables_data({model.count: 5, t: data})
        assert session.get_tensor_data(model.count) == 0
    for stream in (model.x, model.x.tensor_id):
        with pytest.raises(TypeError, match="is not of type Constant or Variable"):
            session.get_tensor_data(stream)
    assert session.get_tensor_data(unused).tolist() == [1, 1]


def test_writes_take_what_variable_takes_and_names_stand_for_tensors(tmp_path):
    ir, values = popxl.Ir(), [[1, 2], [3, 100]]
    with ir.main_graph, popxl.name_scope("layer"):
        types = popxl.float32, popxl.bfloat16, popxl.uint8
        variables = [popxl.variable(np.zeros((2, 2)), dtype, dtype.name) for dtype in types]
        store(popxl.constant(7, name="seven"))
    forms = [values, np.float64(values), np.int64(values).T.copy().T, jax.numpy.array(values)]
    forms += [torch.tensor(values, dtype=torch.bfloat16, requires_grad=True)]
    forms += [mapped(tmp_path / "doubles", np.float64(values), "r")]
    names = [t.name for t in variables]
    with popxl.Session(ir) as session:
        for data in forms:
            session.write_variables_data(dict.fromkeys(variables, np.zeros((2, 2))))
            session.write_variables_data(dict.fromkeys(names, data))
            found = session.get_tensors_data(names)
            for t in variables:
                assert_same_bits(found[t.name], np.array(values, t.dtype.as_numpy()))
        assert session.get_tensor_data("layer/seven") == 7


def test_variables_can_be_swapped_through_their_own_views():
    ir, data = popxl.Ir(), [sample(popxl.float8_143, (2, 2), seed) for seed in (0, 1)]
    with ir.main_graph:
        a, b = (popxl.variable(x.view("u1").view(popxl.float8_143._native)) for x in data)
        store(a)
    session = popxl.Session(ir)
    session.write_variables_data({a: session.get_tensor_data(b).T, b: session.get_tensor_data(a)})
    assert_same_bits(session.get_tensor_data(a), data[1].T)
    assert_same_bits(session.get_tensor_data(b), data[0])


def test_a_memmap_changes_only_by_a_download_or_a_write(tmp_path):
    file = mapped(tmp_path / "total", np.zeros(1024, "f"))
    model = summer(file)
    with popxl.Session(model.ir) as session:
        file[:] = 50
        assert model.step(session)[0] == 1 and file[0] == 50
        assert session.get_tensor_data(model.total) is file and file[0] == 1
        session.write_variable_data(model.total, np.full(1024, 7, ">f4"))
        assert model.step(session)[0] == 8 and file[0] == 7


def test_a_read_only_memmap_that_is_written_affects_only_itself(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("POPART_LOG_LEVEL", "INFO")
    model = summer(mapped(tmp_path / "total", np.zeros(2, "f"), "r"))
    with popxl.Session(model.ir) as session:
        assert "will not be copied to the host on exit: ['total']" in capfd.readouterr().err
        session.weights_to_host()
        assert [model.step(session)[0] for _ in range(2)] == [1, 2]
        with pytest.raises(Exception, match=r"\['total'\].*read-only") as caught:
            session.weights_to_host()
        assert caught.type is Exception
        with pytest.raises(ValueError, match="'total' is backed by a read-only"):
            session.write_variable_data(model.total, np.ones(2, "f"))
        model.step(session)
        assert session.get_tensor_data(model.total).tolist() == [3, 3]
        model.step(session)
    assert "The changes to ['total'] are dropped" in capfd.readouterr().err
    assert session.get_tensor_data(model.count) == 4
    assert session.get_tensor_data(model.total).tolist() == [0, 0]
    with pytest.raises(RuntimeError, match=r"\['total'\] never reached the host"):
        session.save_variables(tmp_path / "saved")


@pytest.mark.parametrize("is_computed", [False, True])
def test_a_frozen_entry_does_not_hinder_its_neighbour(tmp_path, is_computed, capfd):
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        buffer = popxl.remote_buffer((2,), popxl.float32, 2)
        popxl.remote_variable(mapped(tmp_path / "frozen", np.ones(2, "f"), "r"), buffer, 0)
        trained = popxl.remote_variable(np.zeros(2, "f"), buffer, 1)
        offset = popxl.variable(1) if is_computed else 1
        ops.remote_store(buffer, offset, ops.remote_load(buffer, 0) + ops.remote_load(buffer, 1))
    with popxl.Session(ir) as session:
        session.run()
        session.weights_to_host()
        session.run()
    session.save_variables(tmp_path / "saved")
    assert session.get_tensor_data(trained).tolist() == [2, 2] and not capfd.readouterr().err


def test_a_memmap_with_an_irregular_grouping_is_updated(tmp_path, capfd):
    ir, file = popxl.Ir(4), mapped(tmp_path / "w", np.float32([[1], [2]]))
    with ir.main_graph:
        grouping = ir.replica_grouping_from_assignments([0, 1, 1, 0])
        w = growing("plain", file, 10, replica_grouping=grouping)
    with popxl.Session(ir) as session:
        session.run()
    assert capfd.readouterr().err.count("np.memmap data and a non-const replica grouping") == 1
    assert np.fromfile(tmp_path / "w", "f").tolist() == [11, 12]
    assert session.get_tensor_data(w) is file


def test_a_remote_variable_must_fit_its_slot_or_repeat_one_row():
    with popxl.Ir(2).main_graph:
        buffer = popxl.remote_buffer((3,), popxl.float32)
        for data in np.ones(4), np.ones((3, 3)), np.eye(2, 3):
            with pytest.raises(ValueError, match="Give the buffer the variable's shape"):
                popxl.remote_variable(data, buffer)
        assert popxl.remote_variable(np.ones((2, 3)), buffer).shape == (2, 3)


def test_a_session_on_the_device_of_another_keeps_its_work_when_that_one_leaves():
    first, second = summer(), summer()
    with popxl.Session(first.ir) as host, popxl.Session(second.ir, host._device) as guest:
        second.step(guest)
    assert not guest.is_attached and guest.get_tensor_data(second.count) == 1
