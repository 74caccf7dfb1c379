"""However an instance ends, the others raise. These jobs have no launcher that would end them."""

import contextlib
import signal
import subprocess
import sys

import pytest

from tests.runtime.jobs import (
    PATIENCE,
    TRAINING,
    assert_all_raise,
    free_port,
    launch,
    read_until,
    started,
)

pytestmark = pytest.mark.long


@contextlib.contextmanager
def job_of(count, command):
    common = {"POPXL_NUM_INSTANCES": str(count), "POPXL_COORDINATOR": f"127.0.0.1:{free_port()}"}
    common["POPXL_LINK_TIMEOUT"] = "2"
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(started(command, **common, POPXL_INSTANCE_INDEX=str(rank)))
            for rank in range(count)
        ]


@pytest.mark.parametrize(
    ("act", "status", "message"),
    [
        ("exit", 3, "instance 0 has ended"),
        ("raise in a run", 1, "(?s)instance 0 was stopped by .*ZeroDivisionError"),
    ],
)
def test_when_instance_0_stops_the_other_raises(act, status, message):
    with job_of(2, [*TRAINING, act]) as (first, second):
        read_until("acting", first)
        assert_all_raise([second], message)
        assert first.wait(PATIENCE) == status


def test_a_second_ctrl_c_abandons_a_run_that_would_never_end():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # Children inherit SIG_IGN.
    try:
        with job_of(2, [*TRAINING, "stall in a run"]) as (first, second):
            read_until("acting", first)
            second.send_signal(signal.SIGINT)
            with pytest.raises(subprocess.TimeoutExpired):
                second.wait(0.5)
            second.send_signal(signal.SIGINT)
            # Its own thread is stuck where severing cannot reach it, as it would be in NCCL.
            assert_all_raise([first], "instance 1 was stopped by KeyboardInterrupt", stalled=first)
            assert second.wait(PATIENCE) == -signal.SIGINT
    finally:
        signal.signal(signal.SIGINT, previous)


def test_a_slow_instance_is_waited_for():
    with job_of(2, [*TRAINING, "be slow"]) as instances:
        for instance in instances:
            stdout, stderr = instance.communicate(timeout=PATIENCE)
            assert instance.returncode == 0 and "total 33" in stdout, stderr


def test_under_poprun_the_others_clean_up_and_the_status_is_that_of_the_cause():
    status, stdout, stderr = launch("--num-instances", 2, *TRAINING, "exit")
    assert (status, stdout.count("cleaned up")) == (3, 2) and "instance 0 has ended" in stderr


def test_poprun_interrupts_an_instance_that_cannot_notice_a_failure(tmp_path):
    script = """
import os, signal, sys, time
signal.signal(signal.SIGINT, signal.default_int_handler)
while os.environ["POPXL_INSTANCE_INDEX"] == "0":
    time.sleep(0.05)
    os.path.exists(sys.argv[1]) and sys.exit(4)
try:
    open(sys.argv[1], "w").close()
    time.sleep(600)
finally:
    print("cleaned up")
"""
    arguments = "--num-instances", 2, sys.executable, "-c", script, tmp_path / "ready"
    assert launch(*arguments, POPXL_LINK_TIMEOUT="1")[:2] == (4, "[1] cleaned up\n")


@pytest.mark.parametrize("rank", [0, 1])
def test_under_poprun_nobody_waits_for_an_instance_that_ended_before_joining(rank):
    script = f"import popdist; popdist.getInstanceIndex() == {rank} or popdist.init()"
    status, _, stderr = launch("--num-instances", 2, sys.executable, "-c", script)
    assert status == 1 and f"instance {rank} has ended" in stderr


def test_after_a_failure_to_join_the_process_can_still_work_alone():
    script = """
import os, numpy as np, popdist, pytest
from popxl._base import jax_internals
from tests.programs import run
if popdist.getInstanceIndex() == 0:
    jax_internals.start_job_backends = lambda *arguments: os._exit(0)
for _ in range(2):
    with pytest.raises(RuntimeError, match="instance 0 has ended"):
        popdist.init()
print(run(lambda x: x + 1, np.int32(1)))
"""
    with job_of(2, [sys.executable, "-c", script]) as (_, second):
        stdout, stderr = second.communicate(timeout=PATIENCE)
    assert stdout == "2\n", stderr
