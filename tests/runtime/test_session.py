"""Attaching, detaching, and when variables cross between the host and the device."""

import jax
import numpy as np
import pytest

import popart
import popxl
from popxl import ops
from tests.programs import store
from tests.runtime.models import device_arrays, summer

UPLOAD, DOWNLOAD = "Writing weights from host, ", "Writing weights to host complete."


@pytest.fixture
def transfers(monkeypatch, capfd):
    """A function that returns the numbers of uploads and downloads since it was last called."""
    monkeypatch.setenv("POPART_LOG_LEVEL", "DEBUG")

    def count():
        log = capfd.readouterr().err
        return log.count(UPLOAD), log.count(DOWNLOAD)

    return count


def attached_device():
    device = popart.DeviceManager().createCpuDevice()
    assert device.attach()
    return device


def test_only_the_outermost_block_transfers(transfers):
    model = summer()
    session = popxl.Session(model.ir)
    assert (session.is_attached, transfers()) == (False, (0, 0))
    with session as entered:
        assert entered is session and transfers() == (1, 0)
        with session:
            assert session._was_attached_stack == [False, True]
            model.step(session)
        assert (session.is_attached, transfers()) == (True, (0, 0))
    assert (session.is_attached, transfers()) == (False, (0, 1))
    assert session.get_tensor_data(model.count) == 1


@pytest.mark.parametrize(
    "call", ["run", "run_with_outputs", "weights_from_host", "weights_to_host"]
)
def test_a_detached_session_refuses_to_touch_the_device(call):
    with pytest.raises(ValueError, match=f"Must be attached.*`{call}`"):
        getattr(popxl.Session(summer().ir), call)()


def test_a_read_downloads_only_what_is_stale(transfers):
    model = summer()
    with model.ir.main_graph:
        constant = popxl.constant(7)
    with popxl.Session(model.ir) as session:
        view = session.get_tensor_data(model.count)
        model.step(session)
        assert session.get_tensor_data(constant) == 7
        assert (view, model.count.in_sync_with_ipu, transfers()) == (0, False, (1, 0))
        assert len(session.get_tensors_data(t for t in (model.total, model.count))) == 2
        session.get_tensor_data(model.total)
        assert (view, model.count.in_sync_with_ipu, transfers()) == (1, True, (0, 1))
        session.weights_to_host()
        assert transfers() == (0, 1)


def test_attaching_logs_each_variable_once(monkeypatch, capfd):
    monkeypatch.setenv("POPART_LOG_LEVEL", "TRACE")
    with popxl.Session(summer().ir) as session:
        session.weights_from_host()
    log = capfd.readouterr().err
    assert log.count("Reusing TensorData for d2hWeightBuffer of tensor total\n") == 1
    assert log.count("Reusing TensorData") == 2
    assert log.count("Starting compilation") == 1


def test_changes_that_were_not_downloaded_are_gone_at_the_next_entry():
    model = summer()
    session = popxl.Session(model.ir)
    session.weights_to_host_on_exit = False
    for _ in range(2):
        with session:
            assert model.step(session).tolist() == [1, 1]
            session.weights_from_host()
            assert model.step(session).tolist() == [1, 1]
    assert session.get_tensor_data(model.count) == 0


def test_a_write_leaves_the_other_variables_on_the_device_alone(transfers):
    model = summer()
    with popxl.Session(model.ir) as session:
        model.step(session)
        transfers()
        session.write_variable_data(model.count, 10)
        assert transfers() == (1, 0)
        assert model.step(session).tolist() == [2, 2]
        assert session.get_tensor_data(model.count) == 11


def test_detaching_by_hand_copies_nothing():
    model = summer()
    session = popxl.Session(model.ir).__enter__()
    model.step(session)
    assert session._was_attached_stack.pop() is False
    session._device.detach()
    session._pb_session.setEngineIsLoaded(False)
    assert not session.is_attached and session.get_tensor_data(model.count) == 0
    with session:
        assert model.step(session).tolist() == [1, 1]
        session._was_attached_stack.pop()
        session._device.detach()
    assert session.get_tensor_data(model.count) == 0


def test_detaching_by_hand_frees_the_device_arrays_at_once():
    ir = popxl.Ir()
    with ir.main_graph:
        ops.add_(popxl.variable(np.zeros(4321)), popxl.constant(1.0))
    session = popxl.Session(ir).__enter__()
    assert (4321,) in [array.shape for array in device_arrays()]
    session._device.detach()
    assert (4321,) not in [array.shape for array in device_arrays()]


def test_a_buffer_cannot_be_retyped_under_a_session():
    ir = popxl.Ir()
    with ir.main_graph:
        buffer = popxl.remote_buffer((2,), popxl.float32)
        store(ops.remote_load(buffer, 0))
    popxl.Session(ir)
    with pytest.raises(RuntimeError, match="once the Ir has a Session"):
        buffer.set_remote_buffer_info(popxl.float32, (3,), 1)


def test_an_attached_device_is_used_as_it_is(transfers):
    device, models = attached_device(), [summer(), summer(np.ones(2, "f"))]
    sessions = [popxl.Session(model.ir, device) for model in models]
    assert transfers() == (2, 0)
    for step in (1, 2):
        for start, (model, session) in enumerate(zip(models, sessions, strict=True)):
            with session:
                assert model.step(session)[0] == start + step
    assert (device.isAttached, transfers()) == (True, (0, 0))


def test_a_session_follows_a_device_that_something_else_attaches():
    device, model = popart.DeviceManager().createCpuDevice(), summer()
    session = popxl.Session(model.ir, device)
    with popxl.Session(summer().ir, device):
        assert model.step(session).tolist() == [1, 1]
    session.write_variable_data(model.total, np.full(2, 5, "f"))
    device.attach()
    assert model.step(session).tolist() == [6, 6]


def test_a_new_device_is_used_from_the_next_entry_on():
    model, new = summer(), popart.DeviceManager().createCpuDevice()
    with popxl.Session(model.ir) as session:
        old = session._device
        session._set_device(new)
        with session:
            model.step(session)
    assert not old.isAttached
    with session:
        assert new.isAttached and model.step(session).tolist() == [2, 2]

    unfit = popart.DeviceManager().createIpuModelDevice({"numIPUs": 2})
    unfit.attach()
    session._set_device(unfit)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="compiled for"), session:
            pass
    with pytest.raises(RuntimeError, match="compiled for"):
        model.step(session)


def test_a_subclass_may_use_any_attribute_name():
    names = ["state", "inputs", "_state", "_weights", "_lock", "_streams", "_program", "_runner"]

    class Task(popxl.Session):
        def __init__(self, ir):
            vars(self).update(dict.fromkeys(names, "before"))
            super().__init__(ir, attached_device())
            assert {getattr(self, name) for name in names} == {"before"}
            vars(self).update(dict.fromkeys(names, "after"))

    model = summer()
    with Task(model.ir) as session:
        assert model.step(session).tolist() == [1, 1]
        assert session.ir is model.ir
        with pytest.raises(AttributeError):
            session.ir = popxl.Ir()


def test_a_failed_upload_detaches_again():
    class Failing(popxl.Session):
        def weights_from_host(self):
            raise MemoryError

    session = Failing(summer().ir)
    with pytest.raises(MemoryError), session:
        pass
    assert not session.is_attached and session._was_attached_stack == []


def test_each_session_of_an_ir_reads_its_own_device(transfers):
    model = summer()
    with popxl.Session(model.ir) as first, popxl.Session(model.ir) as second:
        model.step(first)
        transfers()
        assert (second.get_tensor_data(model.count), transfers()) == (0, (0, 0))
        model.step(second)
        model.step(second)
        assert [int(s.get_tensor_data(model.count)) for s in (first, second, first)] == [1, 2, 1]
        second.write_variable_data(model.count, 7)
        assert [int(s.get_tensor_data(model.count)) for s in (first, second)] == [1, 7]
        first.weights_from_host()
        transfers()
        assert (first.get_tensor_data(model.count), transfers()) == (7, (0, 0))


def test_later_changes_to_the_ir_do_not_reach_the_session(tmp_path):
    ir = popxl.Ir()
    with ir.main_graph:
        buffer = popxl.remote_buffer((2,), popxl.float32)
        weight = popxl.remote_variable(np.ones(2, "f"), buffer)
        y = store(ops.remote_load(buffer, 0))
    session = popxl.Session(ir)
    ir.num_host_transfers, buffer.entries = 3, 2
    with ir.main_graph:
        late = popxl.remote_variable(np.zeros(2, "f"), buffer, offset=1)
        store(popxl.variable(1.0) + 1)
    with session:
        session.write_variable_data(late, np.full(2, 9, "f"))
        assert {stream: x.tolist() for stream, x in session.run().items()} == {y: [1, 1]}
        assert session.get_tensor_data(late).tolist() == [9, 9]
        session.save_variables(tmp_path / "weights")
    assert session.get_tensor_data(weight).tolist() == [1, 1]
    assert session.report().remote_buffer_bytes == 8


def test_what_is_no_program_is_refused():
    with pytest.raises(TypeError, match="takes a `popxl.Ir`, not Graph"):
        popxl.Session(popxl.Ir().main_graph)
    with pytest.raises(RuntimeError, match="no ops"):
        popxl.Session(popxl.Ir())


@pytest.mark.parametrize("placement", ["spread", "folded"])
def test_the_users_own_mesh_is_no_obstacle(placement):
    ir = popxl.Ir(2)
    with ir.main_graph:
        total = store(ops.collectives.replicated_all_reduce(popxl.variable(3)))
    with (
        jax.set_mesh(jax.make_mesh((1,), ("theirs",))),
        popxl.Session(ir, placement=placement) as s,
    ):
        assert s.run()[total].tolist() == [6, 6]
