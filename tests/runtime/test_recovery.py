"""What is left of a Session after a fault, a signal or a failure."""

import ctypes
import faulthandler
import os
import signal
import sys
import threading
from unittest import mock

import jax
import numpy as np
import pytest
from jax.experimental import io_callback

import popart
import popxl
from popxl import ops
from tests.programs import store
from tests.runtime.models import faulty, finish, mapped, start_python, summer

SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP


def calling(callback):
    """Return a `Summer` that calls `callback()` in the middle of each run."""

    def on_host(x):
        callback()
        return x

    op = popxl.custom_op(lambda x: io_callback(on_host, jax.ShapeDtypeStruct(x.shape, x.dtype), x))
    return summer(then=lambda amount: store(op(amount)))


def cause_fault(model, session):
    with pytest.raises(popart.popart_runtime_error, match="offset.*is 10.*partly updated"):
        model.step(session, 10)


@pytest.fixture
def handle():
    """`signal.signal`, undone at the end. A test runner may have been started ignoring Ctrl-C."""
    before = {number: signal.getsignal(number) for number in SIGNALS}
    signal.signal(signal.SIGINT, signal.default_int_handler)
    yield signal.signal
    for number, handler in before.items():
        signal.signal(number, handler)


def test_a_fault_never_reaches_the_host_copies_unasked(tmp_path, capfd):
    file = mapped(tmp_path / "total", np.zeros(2, "f"))
    model = faulty(file)
    with popxl.Session(model.ir) as session:
        model.step(session)
        session.weights_to_host()
        cause_fault(model, session)
        assert session.get_tensor_data(model.total).tolist() == [11, 11]
        assert file.tolist() == [1, 1]
        session.weights_from_host()
        assert model.step(session).tolist() == [2, 2]
        cause_fault(model, session)
        session.write_variable_data(model.count, 0)
    assert file.tolist() == [1, 1]
    assert "A fault may have partly updated ['total']" in capfd.readouterr().err
    assert session.get_tensor_data(model.total).tolist() == [12, 12]


@pytest.mark.parametrize("accept", ["run", "download"])
def test_the_state_after_a_fault_can_be_accepted(accept):
    model = faulty()
    with popxl.Session(model.ir) as session:
        cause_fault(model, session)
        model.step(session, 0) if accept == "run" else session.weights_to_host()
    assert session.get_tensor_data(model.total).tolist() == [10, 10]


def test_a_certain_fault_changes_nothing():
    model = summer()
    with model.ir.main_graph, popxl.in_sequence():
        ops.host_store(model.y, popxl.constant([0.0, 0.0]))
    model.ir.options.enableInplaceAmbiguityChecking = False
    with popxl.Session(model.ir) as session:
        with pytest.raises(popart.popart_runtime_error, match="Nothing has run"):
            model.step(session)
        assert model.count.in_sync_with_ipu
    assert session.get_tensor_data(model.count) == 0


@pytest.mark.parametrize("is_first_run", [True, False])
def test_ctrl_c_at_any_point_of_a_run_leaves_whole_state(handle, is_first_run):
    model = summer()
    session = popxl.Session(model.ir).__enter__()
    if not is_first_run:
        model.step(session)
    events = []

    def interrupt_late(frame, event, arg):
        """Press Ctrl-C just as the executable returns, or at one other call or return."""
        is_return = event == "return" and frame.f_code.co_name == "aot_cache_miss"
        events.append(event)
        if is_return if is_first_run else len(events) == point:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    for point in range(1, 2 if is_first_run else 1000):  # noqa: B007
        events.clear()
        try:
            sys.setprofile(interrupt_late)
            model.step(session)
            sys.setprofile(None)
        except KeyboardInterrupt:
            total = model.step(session)
            assert total[0] == session.get_tensor_data(model.count)
        else:
            break
    assert session.get_tensor_data(model.count) >= (2 if is_first_run else 30)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("number", SIGNALS)
def test_a_handler_sees_the_finished_run_however_often_its_signal_comes(handle, number):
    model, seen = calling(lambda: [signal.raise_signal(number) for _ in range(3)]), []
    with popxl.Session(model.ir) as session:
        handle(number, lambda *_: seen.append(int(session.get_tensor_data(model.count))))
        model.step(session)
    assert seen == [1]


def test_a_handler_that_raises_keeps_no_other_from_running(handle):
    model, seen = calling(lambda: [signal.raise_signal(number) for number in SIGNALS]), []
    for number in SIGNALS[1:]:
        handle(number, lambda number, frame: seen.append(number))
    handlers = list(map(signal.getsignal, SIGNALS))
    with pytest.raises(KeyboardInterrupt), popxl.Session(model.ir) as session:
        model.step(session)
    assert sorted(seen) == sorted(SIGNALS[1:]) and handlers == list(map(signal.getsignal, SIGNALS))
    assert session.get_tensor_data(model.count) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="It reads glibc's `struct sigaction`.")
def test_a_run_leaves_the_flags_of_handlers_alone(handle):
    def restarts():
        action = (ctypes.c_int * 64)()
        ctypes.CDLL(None).sigaction(signal.SIGUSR1, None, action)
        return bool(action[34] & 0x10000000)

    handle(signal.SIGUSR1, print)
    model = summer()
    with popxl.Session(model.ir) as session:
        for wanted in (True, False, True):
            signal.siginterrupt(signal.SIGUSR1, not wanted)
            model.step(session)
            assert restarts() == wanted


def test_a_thread_that_waits_gets_its_turn_before_the_next_run():
    seen = []
    reader = threading.Thread(target=lambda: seen.append(int(session.get_tensor_data(model.count))))

    def start_reading():
        if reader.ident is None:
            reader.start()
            reader.join(0.2)

    model = calling(start_reading)
    with popxl.Session(model.ir) as session:
        for _ in range(50):
            model.step(session)
        reader.join()
    assert seen == [1]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_handler_installed_from_c_stays_during_and_after_a_run(handle, number, tmp_path):
    model, seen = calling(lambda: os.kill(os.getpid(), number)), []
    handle(number, lambda *_: seen.append(number))
    with (tmp_path / "dump").open("w") as dump:
        faulthandler.register(number, dump, all_threads=True, chain=True)
        try:
            with popxl.Session(model.ir) as session:
                model.step(session)
            signal.raise_signal(number)
        finally:
            faulthandler.unregister(number)
    assert len(seen) == (tmp_path / "dump").read_text().count(" in pytest_pyfunc_call") == 2


def test_a_second_ctrl_c_stops_waiting_and_the_next_call_waits_instead(handle, capfd):
    def interrupt_twice(array):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    model, array_type = faulty(), type(jax.device_put(0))
    with popxl.Session(model.ir) as session:
        for count, amount in enumerate((1, 10), 1):
            waiting = mock.patch.multiple(
                array_type, is_ready=lambda _: False, block_until_ready=interrupt_twice
            )
            with pytest.raises(KeyboardInterrupt), waiting:
                model.step(session, amount)
            assert session.get_tensor_data(model.count) == count
    assert "In the interrupted run, `remote_store`" in capfd.readouterr().err
    assert session.get_tensor_data(model.count) == 2


def test_lost_state_is_reported_until_it_is_restored(tmp_path, capfd):
    broken = threading.Event()
    model = calling(lambda: 1 / (not broken.is_set()))
    with popxl.Session(model.ir) as session:
        model.step(session)
        session.save_variables(tmp_path / "good")
        for restore in (
            session.weights_from_host,
            lambda: session.load_variables(tmp_path / "good"),
        ):
            broken.set()
            with pytest.raises(popart.popart_runtime_error, match=r"(?s)run failed.*is lost"):
                model.step(session)
            broken.clear()
            for call in (
                lambda: model.step(session),
                lambda: session.get_tensor_data(model.count),
                lambda: session.write_variable_data(model.count, 5),
                lambda: session.save_variables(tmp_path / "good"),
                session.weights_to_host,
            ):
                with pytest.raises(popart.popart_runtime_error, match="is lost.*weights_from_host"):
                    call()
            restore()
            assert model.step(session).tolist() == [2, 2]
        broken.set()
        with pytest.raises(popart.popart_runtime_error):
            model.step(session)
    assert "The changes to ['total', 'count'] are dropped" in capfd.readouterr().err
    assert session.get_tensor_data(model.count) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="It limits the address space.")
@pytest.mark.long
def test_a_run_that_memory_does_not_suffice_for_changes_nothing():
    script = """
import resource, jax.numpy as jnp, popxl, pytest
from tests.programs import store
from tests.runtime.models import summer

hungry = popxl.custom_op(lambda x: jnp.outer(jnp.arange(1 << 24) * x[0], x).ravel())
model = summer(then=lambda amount: store(hungry(amount)))
with popxl.Session(model.ir) as session:
    model.step(session)
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    _, hard = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 25), hard))
    with pytest.raises(MemoryError, match="Nothing has run"):
        model.step(session)
    resource.setrlimit(resource.RLIMIT_AS, (hard, hard))
    print(session.get_tensor_data(model.count), model.step(session))
"""
    assert finish(start_python(script))[0] == "1 [2. 2.]\n"


@pytest.mark.skipif(sys.platform != "linux", reason="It limits the address space.")
@pytest.mark.long
@pytest.mark.parametrize("runs", [0, 1])
def test_an_allocation_that_fails_in_xla_gives_one_error_in_any_run(runs):
    script = """
import resource, sys, jax.numpy as jnp, popart, popxl, pytest
from tests.programs import store
from tests.runtime.models import summer

hungry = popxl.custom_op(lambda x: jnp.outer(jnp.arange(3 << 20, dtype="f") * x[0], x).ravel())
model = summer(then=lambda amount: store(hungry(amount)))
with popxl.Session(model.ir) as session:
    kept = [session.run({model.x: [1.0, 1.0]}) for _ in range(int(sys.argv[1]))]
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    _, hard = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + (8 << 20), hard))
    with pytest.raises(MemoryError, match="is lost|No state has changed") as caught:
        model.step(session)
    resource.setrlimit(resource.RLIMIT_AS, (hard, hard))
    session.weights_from_host()
    print(isinstance(caught.value, popart.popart_runtime_error), model.step(session))
"""
    environment = {"MALLOC_MMAP_THRESHOLD_": "1000000", "MALLOC_ARENA_MAX": "1"}
    assert finish(start_python(script, runs, **environment))[0] == "True [1. 1.]\n"


def test_a_part_of_a_checkpoint_recovers_from_lost_state(tmp_path, capfd):
    broken = threading.Event()
    model = calling(lambda: 1 / (not broken.is_set()))
    with popxl.Session(model.ir) as session:
        model.step(session)
        session.save_variables(tmp_path / "count", ["count"])
        broken.set()
        with pytest.raises(popart.popart_runtime_error):
            model.step(session)
        broken.clear()
        session.load_variables(tmp_path / "count", strict=False)
        assert "['total'] are not in the checkpoint" in capfd.readouterr().err
        assert model.step(session).tolist() == [1, 1]
    assert session.get_tensor_data(model.count) == 2


def test_a_failed_download_says_what_it_overwrote_and_can_be_repeated(tmp_path):
    file = mapped(tmp_path / "total", np.zeros(2, "f"))
    model = summer(file)
    with popxl.Session(model.ir) as session:
        count = session.get_tensor_data(model.count)
        model.step(session)
        failing = mock.patch("popxl.runtime.state.copies.absorb", side_effect=OSError)
        with failing, pytest.raises(OSError, match="copy of 'total' may be partly overwritten"):
            session.weights_to_host()
        assert count == 0
        assert session.get_tensor_data(model.count) == 1 and file.tolist() == [1, 1]


def test_ctrl_c_waits_for_a_download(tmp_path, handle):
    file, flushed = mapped(tmp_path / "total", np.zeros(2, "f")), []
    file.flush = lambda: flushed.extend(signal.raise_signal(signal.SIGINT) for _ in range(3))
    model = summer(file)
    with pytest.raises(KeyboardInterrupt), popxl.Session(model.ir) as session:
        model.step(session)
    assert len(flushed) == 3 and model.count.in_sync_with_ipu and not session.is_attached
