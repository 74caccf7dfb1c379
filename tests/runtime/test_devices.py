"""Choosing, attaching and locking devices."""

import os
import subprocess
import sys
import threading
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import popart
import popxl
from popxl.runtime.devices import info
from popxl.utils import _to_device_info

HOLDER = """
import os, sys, popart
device = popart.DeviceManager().acquireAvailableDevice()
if os.fork() == 0:  # Like a data loader, this outlives its parent.
    print("held", flush=True)
sys.stdin.read()
os._exit(0)
"""


def counter(replicas=1):
    ir = popxl.Ir(replicas)
    with ir.main_graph:
        count = popxl.variable(0)
        count += 1
    return ir, count


@pytest.fixture
def locks(tmp_path, monkeypatch):
    monkeypatch.setenv("POPXL_DEVICE_LOCK_DIR", str(tmp_path / "locks"))
    monkeypatch.setenv("POPXL_DEVICE_TIMEOUT", "0")


@pytest.fixture
def become(monkeypatch):
    """Return a function that makes this process an instance of the job with the given name."""

    def become(job, rank=0):
        monkeypatch.setenv("POPXL_NUM_INSTANCES", "2")
        monkeypatch.setenv("POPXL_INSTANCE_INDEX", str(rank))
        monkeypatch.setenv("POPXL_COORDINATOR", "127.0.0.1:1")
        monkeypatch.setenv("POPXL_POPRUN_JOB", job)

    return become


@pytest.fixture
def four_gpus(monkeypatch):
    gpus = [SimpleNamespace(local_hardware_id=number) for number in range(4)]
    monkeypatch.setattr(info, "local_gpus", lambda: gpus)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return gpus


def test_the_manager_makes_each_kind():
    manager = popart.DeviceManager()
    made = [
        manager.enumerateDevices(numIpus=4)[0],
        manager.acquireAvailableDevice(numIpus=2),
        manager.createIpuModelDevice({"numIPUs": "8", "tilesPerIPU": 4}),
        manager.createCpuDevice(),
        _to_device_info("ipu_hw", 16),
    ]
    assert all(isinstance(device, popart.DeviceInfo) for device in made)
    assert [(device.numIpus, device.isAttached, device.id) for device in made] == [
        (4, False, 0),
        (2, True, 0),
        (8, False, 0),
        (1, False, 0),
        (16, False, 0),
    ]
    for device in made:
        assert device.attach() and device.tryAttachUntilTimeout() and device.isAttached
        device.detach()
        assert not device.isAttached


def test_bad_devices_are_refused(monkeypatch):
    with pytest.raises(ValueError, match="^Incorrect device type provided: 'ipu2'"):
        popxl.Session(counter()[0], "ipu2")
    with pytest.raises(ValueError, match="at least one IPU"):
        popart.DeviceManager().enumerateDevices(0)
    monkeypatch.setattr(info, "local_gpus", list)
    with pytest.raises(RuntimeError, match="`cuda` extra"):
        popxl.Session(counter()[0], "gpu")
    monkeypatch.setenv("POPXL_DEVICE_TIMEOUT", "soon")
    with pytest.raises(ValueError, match="POPXL_DEVICE_TIMEOUT is 'soon'"):
        _to_device_info("ipu_hw").tryAttachUntilTimeout()


def test_a_session_attaches_a_detached_device_and_logs_it(monkeypatch, capfd):
    monkeypatch.setenv("POPART_LOG_LEVEL", "INFO")
    (ir, count), device = counter(4), popart.DeviceManager().enumerateDevices()[0]
    with popxl.Session(ir, device) as session:
        assert device.isAttached
        session.run()
    assert not device.isAttached and session.get_tensor_data(count) == 1
    assert f"({jax.devices()[0].device_kind})" in capfd.readouterr().err.split("Attached to")[1]


def test_a_session_leaves_an_attached_device_attached():
    (ir, count), device = counter(), popart.DeviceManager().acquireAvailableDevice()
    session = popxl.Session(ir, device)
    session.run()
    with session:
        session.run()
    assert session.is_attached and session.get_tensor_data(count) == 2


@pytest.mark.parametrize("attached", [False, True])
@pytest.mark.parametrize(("kind", "count"), [("ipu_model", 4), ("ipu_hw", 2)])
def test_entering_refuses_a_device_of_another_kind_or_count(kind, count, attached):
    session, other = popxl.Session(counter(2)[0], "ipu_model"), _to_device_info(kind, count)
    if attached:
        other.attach()
    session._set_device(other)
    with pytest.raises(RuntimeError, match="compiled for .*'ipu_model', numIpus=2"):
        session.__enter__()
    session._set_device(fitting := _to_device_info("ipu_model", 2))
    with session:
        assert fitting.isAttached


@pytest.mark.long
def test_another_process_holds_the_device_until_it_is_killed(locks, monkeypatch, capsys):
    ir, count = counter()
    session = popxl.Session(ir, "ipu_hw")
    with subprocess.Popen(
        [sys.executable, "-c", HOLDER], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        assert holder.stdout.readline() == b"held\n"
        assert not _to_device_info("ipu_hw").attach()
        assert not _to_device_info("ipu_hw").tryAttachUntilTimeout()
        assert _to_device_info("ipu_model").attach()
        with pytest.raises(RuntimeError, match="Failed to acquire"):
            popart.DeviceManager().acquireAvailableDevice()

        monkeypatch.setenv("POPXL_DEVICE_TIMEOUT", "1.15")
        with pytest.raises(RuntimeError, match="within 1.15 seconds"):
            session.__enter__()
        assert not session.is_attached
        waiting, outcome = capsys.readouterr().err.splitlines(keepends=True)[1:][-2:]
        assert waiting.startswith("Waiting for a device. Matching: ") and waiting.isascii()
        assert outcome.startswith("Gave up")

        monkeypatch.setenv("POPXL_DEVICE_TIMEOUT", "60")
        threading.Timer(0.3, holder.kill).start()
        with session:
            assert holder.wait() < 0
            session.run()
    assert session.get_tensor_data(count) == 1


def test_a_job_shares_its_locks_and_the_last_holder_frees_them(locks, become):
    first, second, rival = (_to_device_info("ipu_hw") for _ in range(3))
    become("a", rank=0)
    with popxl.Session(counter()[0], "ipu_hw"):
        assert first.attach()
    become("a", rank=1)
    assert second.attach()
    become("b")
    first.detach()
    assert not rival.attach()
    del second
    assert rival.attach()


def test_each_gpu_is_locked_on_its_own_and_a_device_takes_all_or_none(locks, become, four_gpus):
    manager = popart.DeviceManager()
    assert [len(manager.enumerateDevices(n)) for n in (1, 2, 4, 8)] == [4, 2, 1, 1]
    become("a")
    second = manager.enumerateDevices(1)[1]
    assert second.attach()
    become("b")
    pair = manager.acquireAvailableDevice(2)
    assert pair.id == 1 and info.accelerators(pair) == four_gpus[2:]
    become("c")
    assert [device.attach() for device in manager.enumerateDevices(1)] == [True] + [False] * 3


def test_a_gpu_has_one_lock_however_it_is_numbered(locks, become, four_gpus, monkeypatch):
    become("a")
    held = popart.DeviceManager().enumerateDevices(1)[3]
    assert held.attach()
    become("b")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,2,1,0")
    assert popart.DeviceManager().acquireAvailableDevice().id == 1


def test_the_lock_folder_may_be_under_a_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("POPXL_DEVICE_LOCK_DIR", "~/locks")
    assert _to_device_info("ipu_hw").attach() and os.listdir(tmp_path) == ["locks"]


def test_an_unusable_lock_folder_is_reported(locks, tmp_path):
    (tmp_path / "locks").write_text("a file")
    with pytest.raises(RuntimeError, match="Set POPXL_DEVICE_LOCK_DIR"):
        _to_device_info("ipu_hw").attach()


@pytest.mark.parametrize("description", ["ipu_hw", "ipu21"])
def test_offline_fills_the_cache_for_a_later_run(description, locks, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("POPXL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("POPXL_OFFLINE_DEVICE", "ipu2")
    offline = popxl.Session(counter(2)[0], description)
    with pytest.raises(RuntimeError, match="POPXL_OFFLINE_DEVICE"):
        offline.__enter__()
    assert not offline._device.attach() and os.listdir(tmp_path) == ["cache"]

    monkeypatch.delenv("POPXL_OFFLINE_DEVICE")
    monkeypatch.setenv("POPART_LOG_LEVEL", "INFO")
    ir, count = counter(2)
    with popxl.Session(ir, "ipu_hw") as session:
        session.run()
    assert "Loading serialized PopART executable" in capfd.readouterr().err
    np.testing.assert_array_equal(session.get_tensor_data(count), 1)

    offline._set_device(_to_device_info("ipu_hw", 2))
    with offline:
        offline.run()
